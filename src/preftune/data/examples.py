"""Rows as they were read, and the typed examples that they stand for."""

from dataclasses import dataclass
from typing import Any, Literal

from preftune.errors import BadRow

Message = dict[str, Any]
Text = str | list[Message]


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    values: dict[str, Any]
    where: str
    """For messages: `feedback.csv, line 214`."""
    damage: BadRow | None = None
    """Set if the row could not be parsed. Whether that stops the run is decided later."""


@dataclass(frozen=True, kw_only=True)
class Example:
    """A prompt alone. The subclasses add answers."""

    row: Row
    prompt: Text
    tools: list[dict[str, Any]] | None = None

    @property
    def answers(self) -> tuple[Text, ...]:
        return ()


@dataclass(frozen=True, kw_only=True)
class Opening(Example):
    """A text whose first tokens are to be the prompt."""


@dataclass(frozen=True, kw_only=True)
class Pair(Example):
    chosen: Text
    rejected: Text
    margin: float = 0.0

    @property
    def answers(self) -> tuple[Text, ...]:
        return self.chosen, self.rejected


@dataclass(frozen=True, kw_only=True)
class Demonstration(Example):
    completion: Text
    scope: Literal["answer", "conversation", "document"] = "answer"
    """What a policy is scored on: the completion, every assistant turn, or a text that has no turns."""

    @property
    def answers(self) -> tuple[Text, ...]:
        return (self.completion,)


@dataclass(frozen=True, kw_only=True)
class Labelled(Demonstration):
    good: bool


def content_of(message: Message) -> str:
    return message.get("content") or ""


def as_answer(prompt: Text, reply: str) -> Text:
    """In the form of the prompt: a string, or a turn."""
    return str(reply) if isinstance(prompt, str) else [{"role": "assistant", "content": str(reply)}]
