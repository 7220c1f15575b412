"""Messages for a person. They go to standard error, and text from data never acts on the terminal."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_EVEN_WITHOUT_NOTES = ("warning", "error", "training", "stopping", "resuming")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quote(value: object, limit: int = 60) -> str:
    """A short, one-line view of a user's value."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def excerpt(text: str | list[dict[str, Any]], limit: int) -> str:
    """A text or some turns, at most so long. The middle goes, since both ends tell more."""
    if not isinstance(text, str):
        turns = [f"{turn['role']}: " * (len(text) > 1) + str(turn.get("content") or "") for turn in text]
        text = "\n\n".join(turns)
    return text if len(text) <= limit else f"{text[: limit // 2]} […] {text[-limit // 2 :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(frozen=True)
class _Settings:
    silent: bool = False
    """For the processes of a run that would only repeat the main one."""
    quiet: bool = False
    """Only warnings and errors."""
    notes: bool = True
    """False for the trials of a sweep, which show their progress but would repeat all else."""
    reword: Callable[[str], str] = str
    warned: set[str] | None = None
    """If given, each warning is added to it."""


_SETTINGS: ContextVar[_Settings] = ContextVar("console", default=_Settings())  # noqa: B039 (it is frozen)


@contextmanager
def console_settings(**changes: Any) -> Iterator[None]:
    token = _SETTINGS.set(replace(_SETTINGS.get(), **changes))
    try:
        yield
    finally:
        _SETTINGS.reset(token)


@contextmanager
def warnings_kept() -> Iterator[set[str]]:
    """Those that are printed meanwhile, for a result that is to hold them too."""
    outer, own = _SETTINGS.get().warned, set[str]()
    with console_settings(warned=own):
        yield own
    if outer is not None:
        outer |= own


def is_quiet() -> bool:
    return _SETTINGS.get().silent or _SETTINGS.get().quiet


def say(label: str, text: str) -> None:
    """Print `label: text`, with further lines indented under the first."""
    settings = _SETTINGS.get()
    if settings.silent or (settings.quiet and label not in ("warning", "error")):
        return
    if not settings.notes and (label not in _EVEN_WITHOUT_NOTES or text in (settings.warned or ())):
        return
    if label == "warning" and settings.warned is not None:
        settings.warned.add(text)
    text, indent = text if label == "options" else settings.reword(text), "\n" + " " * (len(label) + 2)
    print(f"{label}: " + printable(text).replace("\n", indent), file=sys.stderr, flush=True)
