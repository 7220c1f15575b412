"""Examples in, token trees out. The subclasses decide what each kind of model sees."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from preftune.console import count
from preftune.data import transcripts
from preftune.data.cells import column_value
from preftune.data.examples import Example, Text, reasoning_of
from preftune.data.processors.clipping import clipped
from preftune.data.processors.dialogues import lost_tool_call
from preftune.data.processors.vocabulary import SpellingCheck, Vocabulary
from preftune.data.row_log import RowLog
from preftune.data.trees import Item, Tokens, Tree
from preftune.errors import BadRow, LeftOut
from preftune.placeholders import Form


@dataclass(frozen=True)
class ProcessorConfig:
    """Saved with the model, so that later commands tokenise its inputs the same way."""

    max_length: int
    strings_as_turns: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    split_special_tokens: bool = True
    max_prompt_length: int | None = None
    max_completion_length: int | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None
    language_codes: dict[str, str] = field(default_factory=dict)
    judge_template: str | None = None
    judge_labels: list[str] | None = None
    trained_on_messages: bool = False
    """For an encoder or an encoder-decoder, which reads turns under role labels. It gets strings so too."""

    @property
    def labels_strings(self) -> bool:
        return self.trained_on_messages and self.strings_as_turns

    @property
    def language_columns(self) -> list[str]:
        return [name for code in (self.src_lang, self.tgt_lang) for name in Form.of(code or "").names]


class Processor(ABC):
    templates_strings = False
    """Whether plain strings go through a chat template."""
    manner: tuple[object, ...]
    """What its tokens depend on, besides its vocabulary and its config."""

    def __init__(self, vocabulary: Vocabulary, config: ProcessorConfig) -> None:
        self.vocabulary, self.config = vocabulary, config

    def encode(self, examples: Iterable[Example], row_log: RowLog, **settings: Any) -> list[Item]:
        return list(self.stream(examples, row_log, **settings))

    def stream(
        self,
        examples: Iterable[Example],
        row_log: RowLog,
        *,
        drop_overlong: bool = False,
        training: bool = False,
        completion_budget: int = 0,
    ) -> Iterator[Item]:
        """Outside `training`, rows that could teach nothing are kept: an equal pair is a tie.

        With a `completion_budget`, each is a prompt that leaves so much room. Its branch is what a decoder
        reads before the completion.
        """
        spelling = SpellingCheck(self.vocabulary.unknown_id)
        for example in examples:
            notes = _oddities(example)
            with row_log.reading(example.row):
                try:
                    item = self._either(example, completion_budget, notes, spelling)
                    if drop_overlong and notes & {"prompt_cut", "answer_cut"}:
                        raise LeftOut("overlong")
                    if training:
                        self._require_a_signal(item)
                except LeftOut as drop:
                    row_log.drop(
                        example.row, "overlong" if drop_overlong and str(drop) == "no_room" else str(drop)
                    )
                    continue
                for note in sorted(notes):
                    row_log.note(example.row, note)
                yield item
        spelling.conclude(row_log)
        if lost := row_log.noted.get("reasoning_left_out"):
            row_log.remark(
                "warning",
                f"the reasoning of a scored turn is not shown to the model, in {count(len(lost), 'row')} of "
                f"{row_log.source} (first: {lost[0]}).\n"
                "Use a --chat_template that writes it, or put it in the content.",
            )
        row_log.require_rows()

    def encode_one(self, example: Example, notes: set[str], completion_budget: int = 0) -> Item:
        """For a row that cannot be left out."""
        try:
            return self._either(example, completion_budget, notes, SpellingCheck(None))
        except LeftOut:
            raise BadRow(
                "the length limit leaves no room for the completion.", "Shorten the prompt"
            ) from None

    @property
    def longest_completion(self) -> int:
        return self.config.max_length - 1

    def continues(self, prompt: Text) -> bool:
        """Whether a completion goes on from the prompt's last character."""
        return False

    def graft(self, tree: Tree, completion: Tokens) -> Tree:
        """The tree's prompt with another completion, truncated to the room that the prompt leaves."""
        return Tree(tree.prefix, (completion[: self.config.max_length - len(tree.prefix)],))

    def _either(self, example: Example, budget: int, notes: set[str], spelling: SpellingCheck) -> Item:
        given = transcripts.as_turns(example) if self.config.labels_strings else example
        short = clipped(given, self.config.max_length, notes)
        if budget:
            return Item(example, self._prompt(short, budget, notes, spelling))
        return self._item(short, notes, spelling)._replace(example=example)

    @abstractmethod
    def _item(self, example: Example, notes: set[str], spelling: SpellingCheck) -> Item:
        """Adds to `notes` whatever it truncates or leaves out."""

    def _prompt(self, example: Example, budget: int, notes: set[str], spelling: SpellingCheck) -> Tree:
        raise NotImplementedError

    def _defused(self, value: Any, notes: set[str]) -> Any:
        defused = self.vocabulary.defuse(value) if self.config.split_special_tokens else value
        if defused != value:
            notes.add("quoted_control_token")
        return defused

    def _tells_apart(self, item: Item) -> bool:
        first, *others = item.tree.branches
        return not all(np.array_equal(first.ids, other.ids) for other in others)

    def _require_a_signal(self, item: Item) -> None:
        completions = item.example.completions
        if len(completions) > 1 and not self._tells_apart(item):
            raise LeftOut(
                "identical"
                if all(completion == completions[0] for completion in completions)
                else "identical_tokens"
            )
        if not item.example.prompt and not any(completions):
            raise LeftOut("empty")


def calls_tools(completion: Text) -> bool:
    return not isinstance(completion, str) and any(turn.get("tool_calls") for turn in completion)


def reasons(completion: Text) -> bool:
    return not isinstance(completion, str) and any(map(reasoning_of, completion))


def account_for_tools(example: Example, notes: set[str]) -> None:
    """For a model that is shown only the text of each turn."""
    if any(map(calls_tools, example.completions)):
        raise lost_tool_call()
    if example.tools or calls_tools(example.prompt):
        notes.add("tools_unused")
    if any(map(reasons, example.completions)):
        notes.add("reasoning_left_out")


def _oddities(example: Example) -> set[str]:
    notes = set()
    for completion in example.completions:
        if not transcripts.last_completion(example.prompt, completion) and not calls_tools(completion):
            notes.add("empty_answer")
        if completion in example.unfinished:
            notes.add("unfinished")
    if not example.prompt and (not example.completions or column_value(example.row, "prompt") is not None):
        notes.add("empty_prompt")
    return notes
