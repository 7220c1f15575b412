"""`chat`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from preftune.config.serving import START, ChatOptions
from preftune.console import printable, say
from preftune.data.examples import Message
from preftune.errors import PreftuneError
from preftune.evaluation.history import History
from preftune.naming import short_name
from preftune.run_format import OPTIONS_OF_THE_INPUTS, run_folder_of

if TYPE_CHECKING:
    from preftune.evaluation.loaded import LoadedPolicy


@dataclass
class Side:
    """One policy, and the conversation as it has gone with that one."""

    name: str
    policy: LoadedPolicy
    turns: list[Message] = field(default_factory=list)

    def answer(self, question: str, options: ChatOptions, on_text: Callable[[str], object]) -> list[Message]:
        """The two new turns."""
        example = self.policy.example(question)
        asked = example.prompt
        new = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        completion = self.policy.generate(
            replace(example, prompt=[*self.turns, *new]) if self.policy.holds_conversations else example,
            system_prompt=options.system_prompt,
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed + len(self.turns),
            on_text=on_text,
        )
        on_text(completion + ("" if completion.finished else " […]"))
        return [*new, {"role": "assistant", "content": str(completion)}]


def main(options: ChatOptions) -> dict[str, Any]:
    models = (
        {"model": options} if options.baseline is None else {"baseline": _baseline(options), "model": options}
    )
    sides = [_load(role, own) for role, own in models.items()]
    if options.baseline == START:
        sides[0].policy.columns = sides[1].policy.columns
    if options.prompt is None:
        say("chat", "type a question; /reset starts again, and /exit or Ctrl-D ends")
        for side in sides:
            if not side.policy.holds_conversations:
                say("note", f"{side.name} was not trained on conversations, so it gets each line alone")
    for question in _questions() if options.prompt is None else [options.prompt]:
        if question == "/reset" and options.prompt is None:
            for side in sides:
                side.turns = []
            continue
        try:
            show = _stream if len(sides) == 1 else _side_by_side
            for side, new in zip(sides, show(sides, question, options), strict=True):
                side.turns += new
        except (KeyboardInterrupt, PreftuneError) as error:
            if options.prompt is not None:
                raise
            say("\nnot answered", str(error) or "interrupted")
    return {role: side.turns for role, side in zip(models, sides, strict=True)}


def _baseline(options: ChatOptions) -> ChatOptions:
    own = replace(options, base_model=None, model_revision=None, tokenizer=None)
    if options.baseline != START:
        return replace(own, model=options.baseline or "")
    folder = run_folder_of(options.model)
    recipe = History.read(folder).options if folder else {}
    if not recipe.get("model"):
        raise PreftuneError("--model is not a run that names its start.", "Name a model in --baseline.")
    names = ("model_revision", "base_model", "src_lang", "tgt_lang", "language_codes", *OPTIONS_OF_THE_INPUTS)
    as_in_the_run: dict[str, Any] = {name: recipe.get(name) for name in names if getattr(own, name) is None}
    return replace(own, model=recipe["model"], **as_in_the_run)


def _load(role: str, options: ChatOptions) -> Side:
    from preftune.evaluation.loaded import LoadedPolicy, spec_to_load

    spec = spec_to_load(options)
    if spec.role != "policy":
        raise PreftuneError(f"{spec.info.name} scores text, and generates none.", "See `preftune score`.")
    return Side(short_name(options.model, role), LoadedPolicy(spec, options))


def _questions() -> Iterator[str]:
    if at_a_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` its editing keys)
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input("\n> " if at_a_terminal else "").strip()) != "/exit":
            if line:
                yield line


def _stream(sides: list[Side], question: str, options: ChatOptions) -> list[list[Message]]:
    shown = 0

    def show(text: str) -> None:
        nonlocal shown
        print(printable(text[shown:].replace("\t", "    ")), end="", flush=True)
        shown = max(shown, len(text))

    turns = sides[0].answer(question, options, show)
    print()
    return [turns]


def _side_by_side(sides: list[Side], question: str, options: ChatOptions) -> list[list[Message]]:
    from rich import box
    from rich.console import Console
    from rich.live import Live
    from rich.table import Column, Table
    from rich.text import Text

    cells = [Text() for _ in sides]
    columns = [Column(Text(printable(side.name)), ratio=1, overflow="fold") for side in sides]
    table = Table(*columns, box=box.SIMPLE_HEAD, expand=True)
    table.add_row(*cells)

    def into(cell: Text) -> Callable[[str], None]:
        return lambda text: setattr(cell, "plain", printable(text.replace("\t", "    ")))

    with Live(table, console=Console(), redirect_stderr=False):
        turns = [side.answer(question, options, into(cell)) for side, cell in zip(sides, cells, strict=True)]
    print()
    return turns
