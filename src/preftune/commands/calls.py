"""A command as a Python function: its signature, its docstring, and messages that name arguments."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any

from preftune.commands import COMMANDS
from preftune.config.schema import Option, Setting, options_of, spellings
from preftune.config.sweeping import SweepOptions
from preftune.config.training import MethodChoice
from preftune.console import console_settings, say
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.training.result import Run

_TOKEN = re.compile(
    r"""(?P<adds>\b(?:[Aa]dd|[Pp]ass) )?(?<![\w/.-])--(?P<name>[a-z]\w*)"""
    r"""(?: (?P<word>'\{.*?\}'|\d+(?:\.\d+|(?: \d+)*)\b|\w[\w-]*))?"""
    r"""|`[^`\n]*`|"(?:[^"\\\n]|\\.)*"|^\$ .*""",
    re.MULTILINE,
)
"""A flag with the word that follows it; or a command line or a user's text, which stay as they are."""
_DATA = ("data", "dataset_name", "eval_data")


def python_call(name: str, returns: str, example: str) -> Callable[..., Any]:
    command = COMMANDS[name]
    options = options_of(command.options).values()
    positional = [option.name for option in options if option.about.positional]

    def call(*arguments: Any, **values: Any) -> Any:
        if len(arguments) > len(positional):
            raise TypeError(f"preftune.{name} takes its options as keyword arguments, as in {example}")
        given = [*zip(positional, arguments, strict=False), *values.items()]
        with called_from_python() as warned:
            resolved = command.resolve(
                Setting(key, _as_data(own) if key in _DATA else own) for key, own in given
            )
            with console_settings(quiet=resolved.quiet):
                result = command.run(resolved)
                _say_verdict(result, warned)
                return list(result) if isinstance(result, Iterator) else result

    call.__name__ = call.__qualname__ = name
    call.__module__ = "preftune"
    call.__doc__ = docstring(
        f"{command.summary}\n\nReturns {returns}.", f"preftune.{name}({example})", options
    )
    call.__signature__ = signature_of(command.options)  # type: ignore[attr-defined]
    return call


def docstring(about: str, example: str, options: Iterable[Option]) -> str:
    arguments = "\n".join(f"    {option.name}: {option.explanation}" for option in options)
    return (
        f"{about}\n\nExample:\n{textwrap.indent(example, '    ')}\n\nArgs:\n{arguments.replace('--', '')}\n"
    )


def signature_of(cls: type) -> Signature:
    """Names and defaults. The types are in api.pyi, where editors find them."""
    parameters = [
        Parameter(
            option.name,
            Parameter.POSITIONAL_OR_KEYWORD if option.about.positional else Parameter.KEYWORD_ONLY,
            default=None if option.required else option.default,  # a recipe may give it
        )
        for option in options_of(cls).values()
    ]
    parameters += (
        [Parameter("options", Parameter.VAR_KEYWORD)] if issubclass(cls, MethodChoice | SweepOptions) else []
    )
    return Signature(sorted(parameters, key=lambda parameter: parameter.kind))


@contextmanager
def called_from_python() -> Iterator[set[str]]:
    """Messages and errors name arguments instead of flags. Yields the warnings that have been printed."""
    warned: set[str] = set()
    try:
        with console_settings(reword=as_arguments, warned=warned):
            yield warned
    except PreftuneError as error:
        error.args = error.problem, error.remedy = as_arguments(error.problem), as_arguments(error.remedy)
        raise


def as_arguments(text: str) -> str:
    """`Add --use_peft, or --dtype float32` becomes ``Add `use_peft=True`, or `dtype="float32"` ``."""
    text = text.replace("The command's --help lists", "The function's help() lists")
    return _TOKEN.sub(_as_argument, text) if "--" in text else text


def _as_argument(match: re.Match[str]) -> str:
    if not match["name"]:
        return match[0]
    known = [own for command in COMMANDS.values() if (own := spellings(command.options).get(match["name"]))]
    name, word, adds = (
        "as_" if match["name"] == "as" else match["name"],
        match["word"] or "",
        match["adds"] or "",
    )
    if word in ("True", "False") or word.startswith("'"):
        value = word.strip("'")
    elif word[:1].isdigit():
        value = f"[{word.replace(' ', ', ')}]" if " " in word else word
    elif word in ("none", "chatml") or re.search(r"[_\d]", word) or any(word in own.choices for own in known):
        value = f'"{word}"'
    else:  # the sentence goes on
        switch = "=True" if adds and known and known[0].kinds[0] is bool else ""
        return f"{adds}`{name}{switch}` {word}".rstrip()
    return f"{adds}`{name}={value}`"


def _as_data(value: Any) -> Any:
    from preftune.data.files.sources import prompts_as_rows

    return prompts_as_rows(value)


def _say_verdict(result: Any, warned: set[str]) -> None:
    summary = result.summary if isinstance(result, Run) else result
    if isinstance(summary, dict) and "verdict" in summary and Distributed.from_env().is_main:
        for warning in summary.get("warnings", []):
            if warning not in warned:
                say("warning", warning)
        say("verdict", summary["verdict"])
