"""Messages for a person. They go to standard error, and text from data never acts on the terminal."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SILENT = ContextVar("silent", default=False)
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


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


@contextmanager
def silenced(silent: bool) -> Iterator[None]:
    """For the processes of a run that would only repeat the first."""
    token = _SILENT.set(silent)
    try:
        yield
    finally:
        _SILENT.reset(token)


def is_silenced() -> bool:
    return _SILENT.get()


def say(label: str, text: str) -> None:
    """Print `label: text`, with further lines indented under the first."""
    if is_silenced():
        return
    indent = "\n" + " " * (len(label) + 2)
    print(f"{label}: " + printable(text).replace("\n", indent), file=sys.stderr, flush=True)
