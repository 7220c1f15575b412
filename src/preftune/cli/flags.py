"""Read a command's flags, and write its help."""

import re
import shutil
import textwrap
from collections import defaultdict
from typing import Any

from preftune.cli.guides import GUIDES
from preftune.commands import COMMANDS, Command
from preftune.config.schema import Option, Setting, options_of, spellings
from preftune.errors import PreftuneError

_FLAG = re.compile(r"--?([A-Za-z][^=]*)(?:=(.*))?", re.DOTALL)
_HELP_COLUMN = 34


def read_flags(command: Command, arguments: list[str]) -> Any:
    """The command's options, resolved."""
    flags = _split(command, arguments)
    options = _options_class(command, flags)
    return command.resolve([_setting(options, name, values) for name, values in flags], options)


def _split(command: Command, arguments: list[str]) -> list[tuple[str, list[str]]]:
    """`--flag value`, `--flag=value`, `--flag one two` for a list, and a bare `--flag` for true."""
    flags: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if flag := _FLAG.fullmatch(argument):
            flags.append((flag[1], [] if flag[2] is None else [flag[2]]))
        elif flags:
            flags[-1][1].append(argument)
        elif bare := _positional(command):
            flags.append((bare.name, [argument]))
        else:
            raise PreftuneError(f"{argument} follows no option.", "Write options as --name value.")
    return flags


def _options_class(command: Command, flags: list[tuple[str, list[str]]]) -> type:
    known = spellings(command.options)
    return command.options_for(
        [_setting(command.options, *flag) for flag in flags if flag[0].replace("-", "_") in known]
    )


def _setting(options: type, name: str, values: list[str]) -> Setting:
    option = spellings(options).get(name.replace("-", "_"))
    if option is None:  # another tool's, or a mistake
        return Setting(name, values if len(values) > 1 else values[0] if values else True)
    if not values and option.kinds[0] is not bool and not option.about.alone:
        raise PreftuneError(f"--{name} has no value.", f"Write it as --{name} VALUE.")
    listed = option.takes_many or (option.about.several and len(values) > 1)
    if len(values) > 1 and not listed:
        raise PreftuneError(
            f"--{name} takes one value, but got {len(values)}: {' '.join(values)}.",
            "Put quotes around a value that has spaces, and around a glob.",
        )
    return Setting(name, values if listed else values[0] if values else True)


def _positional(command: Command) -> Option | None:
    return next((option for option in options_of(command.options).values() if option.about.positional), None)


def overview() -> str:
    summaries = {name: command.summary for name, command in COMMANDS.items()}
    summaries |= {name: guide.summary for name, guide in GUIDES.items()}
    commands = "\n".join(f"  {name:12}{summary}" for name, summary in summaries.items())
    return (
        "usage: preftune COMMAND [options]\n\n"
        "Teach a language model what people prefer, and see whether it worked.\n\n"
        f"{commands}\n\n`preftune COMMAND --help` lists a command's options."
    )


def command_help(command: Command, arguments: list[str]) -> str:
    """Of `train`, with the options of the method that the arguments name."""
    flags = _split(command, arguments) if command.name == "train" else []
    options = options_of(_options_class(command, flags)).values()
    sections = defaultdict(list)
    for option in options:
        sections[option.section].append(_describe(option))
    required = "".join(
        f" {option.name.upper()}…"
        if option.takes_many and option.about.positional
        else f" --{option.name} {option.name.upper()}"
        for option in options
        if option.required
    )
    blocks = [f"{heading}:\n" + "\n".join(lines) for heading, lines in sections.items()]
    return "\n\n".join([f"usage: preftune {command.name}{required} [options]", command.summary, *blocks])


def _describe(option: Option) -> str:
    return textwrap.fill(
        option.explanation,
        width=max(80, min(120, shutil.get_terminal_size().columns)),
        initial_indent=f"  {option.flag}".ljust(_HELP_COLUMN),
        subsequent_indent=" " * _HELP_COLUMN,
        break_on_hyphens=False,
    )
