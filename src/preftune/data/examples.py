"""Rows as they were read, and the typed examples that they stand for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from xxhash import xxh3_128_digest

from preftune.errors import BadRow

if TYPE_CHECKING:
    from preftune.data.trees import Item

Message = dict[str, Any]
Text = str | list[Message]
E = TypeVar("E", bound="Example")

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
WEIGHT_KEYS = ("weight", "loss", "train")
"""OpenAI's, ms-swift's and Axolotl's: a turn with 0 or false there is context only."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    values: dict[str, Any]
    where: str
    """For messages: `feedback.csv, line 214`."""
    damage: BadRow | None = None
    """Set if the row could not be parsed. Whether that stops the run is decided later."""
    tabular: bool = False
    """From a table, where a list can only be written as text."""
    padded: bool = False
    """From Arrow, which gives each object the keys of all the others, as nulls."""
    original: dict[str, Any] | None = None
    """The values as the file has them, if an export was opened into more."""
    key: Hashable = field(default_factory=count().__next__)
    """The same for a row and for its copies from a file."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Row) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


@dataclass(frozen=True, kw_only=True)
class Example:
    """A prompt alone. The subclasses add completions."""

    row: Row
    prompt: Text
    tools: list[dict[str, Any]] | None = None
    stratum: str = ""
    """The source, or the value of a column, by which it is weighted."""
    unfinished: Sequence[Text] = ()
    """Those of the completions that a budget truncated. A policy is not taught to end there."""

    @property
    def completions(self) -> tuple[Text, ...]:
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
    def completions(self) -> tuple[Text, ...]:
        return self.chosen, self.rejected


@dataclass(frozen=True, kw_only=True)
class Demonstration(Example):
    completion: Text
    scope: Literal["completion", "conversation", "document"] = "completion"
    """What a policy is scored on: the completion, every assistant turn, or a text that has no turns."""

    @property
    def completions(self) -> tuple[Text, ...]:
        return (self.completion,)


@dataclass(frozen=True, kw_only=True)
class Labelled(Demonstration):
    good: bool
    score: float | None = None
    """Where a threshold made the label: how far the rating is above it."""


@dataclass(frozen=True, kw_only=True)
class Unranked(Example):
    """Any number of completions, to be labelled."""

    candidates: tuple[Text, ...]

    @property
    def completions(self) -> tuple[Text, ...]:
        return self.candidates


@dataclass(frozen=True, kw_only=True)
class Rated(Unranked):
    """Completions on their way to being pairs or labelled. A higher score is better."""

    scores: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Log(Demonstration):
    """A conversation up to its last reply, with all the feedback in it."""

    ratings: tuple[Rated, ...]
    """Of one reply each. A label is 1 or 0."""
    pairs: tuple[Pair, ...]


Kinds = tuple[type[Example], ...]
KIND_NAMES: dict[type[Example], str] = {
    Pair: "pairs",
    Labelled: "unpaired",
    Demonstration: "demonstrations",
    Example: "prompts",
    Opening: "prompts",
}


def recast(kind: type[E], example: Example, **completions: Any) -> E:
    """The same prompt with other completions."""
    shared: dict[str, Any] = {
        "row": example.row,
        "prompt": example.prompt,
        "tools": example.tools,
        "stratum": example.stratum,
        "unfinished": example.unfinished,
    }
    return kind(**shared | completions)


def with_completions(example: E, completions: Sequence[Text]) -> E:
    if tuple(completions) == example.completions:
        return example
    names = ("chosen", "rejected") if isinstance(example, Pair) else ("completion",)
    own: dict[str, Any] = dict(zip(names, completions, strict=False))
    own = {"candidates": tuple(completions)} if isinstance(example, Unranked) else own
    changed = zip(example.completions, completions, strict=True)
    return replace(example, unfinished=tuple(new for old, new in changed if old in example.unfinished), **own)


def prompt_hash(example: Example) -> bytes:
    """To group by, without holding every prompt in memory."""
    return xxh3_128_digest(str(example.prompt).encode())


def is_trained_on(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key, True) for key in WEIGHT_KEYS)


def has_a_system_turn(prompt: Text) -> bool:
    return not isinstance(prompt, str) and bool(prompt) and prompt[0]["role"] in ("system", "developer")


def reasoning_of(message: Message) -> str:
    return next((own for key in REASONING_KEYS if isinstance(own := message.get(key), str) and own), "")


def content_of(message: Message) -> str:
    return message.get("content") or ""


def as_completion(prompt: Text, completion: str) -> Text:
    """In the form of the prompt: a string, or a turn."""
    return str(completion) if isinstance(prompt, str) else [{"role": "assistant", "content": str(completion)}]


def name_rows(items: "Sequence[Item]", most: int = 8) -> str:
    places = list(dict.fromkeys(item.example.row.where for item in items))
    more = f"; and {len(places) - most:,} more" if len(places) > most else ""
    return "; ".join(places[:most]) + more
