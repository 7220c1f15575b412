"""Prompts, completions and rewards that a Python caller hands over, checked and made into samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from preftune.console import count, quote, say
from preftune.data.examples import Demonstration, Example, Row, as_completion, recast
from preftune.data.fields import finite_number
from preftune.data.layouts.shapes import read_prompt
from preftune.data.messages import read_text
from preftune.data.processors.base import Processor
from preftune.data.row_log import NOTES, RowLog
from preftune.data.trees import Item
from preftune.errors import BadRow, PreftuneError
from preftune.generation.generator import Completion, Sample, up_to_the_end


def as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | dict) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise PreftuneError(f"{name} is {quote(values)}.", "Pass a list with at least one entry.")
    return listed


def read_rewards(rewards: Any, completions: int) -> list[float]:
    values = as_list("rewards", rewards)
    if len(values) != completions:
        raise PreftuneError(
            f"there are {count(len(values), 'reward')}.", f"Pass one for each completion: {completions}."
        )
    numbers = [finite_number(value) for value in values]
    if None in numbers:
        place = numbers.index(None)
        raise PreftuneError(f"rewards[{place}] is {quote(values[place])}.", "Pass a finite number.")
    return [number for number in numbers if number is not None]


class StepInputs:
    """No row is ever left out, since the caller's lists must stay aligned."""

    def __init__(
        self, processor: Processor, budget: int, pose: Callable[[Example], Example], *, needs_template: bool
    ) -> None:
        self._pose = pose
        self._processor, self._budget, self._needs_template = processor, budget, needs_template
        self._rows, self._noted = 0, Counter[str]()
        self._warned: set[str] = set()
        self._cut_off: set[str] = set()

    def summary(self) -> dict[str, Any]:
        return RowLog("prompts", read=self._rows).as_dict() | {"noted": dict(self._noted)}

    def restore(self, summary: dict[str, Any]) -> None:
        self._rows, self._noted = summary.get("read", 0), Counter(summary.get("noted", {}))

    def prompts(self, prompts: Any) -> list[Item]:
        return [
            self._prompt(place, prompt, set()) for place, prompt in enumerate(as_list("prompts", prompts))
        ]

    def remember(self, samples: list[Sample]) -> None:
        self._cut_off = {sample.completion.strip() for sample in samples if not sample.completion.finished}

    def samples(self, prompts: Any, completions: Any) -> list[Sample]:
        """With one completion to each prompt, equal prompts are one row, and so one group."""
        prompts, completions = as_list("prompts", prompts), as_list("replies", completions)
        each, spare = divmod(len(completions), len(prompts))
        if spare:
            raise PreftuneError(
                f"there are {len(completions)} completions to {count(len(prompts), 'prompt')}.",
                "Pass equally many for each, one prompt's after the other's.",
            )
        notes: list[set[str]] = [set() for _ in prompts]
        items = [self._prompt(place, prompt, notes[place]) for place, prompt in enumerate(prompts)]
        if each == 1:
            firsts: dict[str, Item] = {}
            items = [firsts.setdefault(str(item.example.prompt), item) for item in items]
        samples = []
        for place, completion in enumerate(completions):
            with self._reading(f"replies[{place}]", own := notes[place // each]):
                samples.append(self._sample(items[place // each], completion, own))
        self._notice_echoes(samples, completions)
        self._rows += len(prompts)
        self._noted.update(note for own in notes for note in own)
        return samples

    def _prompt(self, place: int, prompt: Any, notes: set[str]) -> Item:
        row = Row({"prompt": prompt}, f"prompts[{place}]")
        with self._reading(row.where, notes):
            example = self._pose(read_prompt(row, row.values))
            if self._needs_template and not isinstance(example.prompt, str):
                raise BadRow(
                    "the model has no chat template.", "Create the trainer with chat_template='chatml'"
                )
            return self._processor.encode_one(example, notes, self._budget)

    def _sample(self, prompt: Item, completion: Any, notes: set[str]) -> Sample:
        if isinstance(completion, Completion) and completion.origin and self._known(completion.ids):
            own = completion.origin[1]
            if own.example.row.values == prompt.example.row.values:  # its row says which group it is in
                example = replace(own.example, row=prompt.example.row)
                return replace(own, item=own.item._replace(example=example))
            if own.episode:
                raise BadRow("this episode is of another prompt.", "Keep the order of `generate`")
        if isinstance(completion, Completion):
            sample = (
                Sample.of(prompt, self._processor, completion.ids) if self._known(completion.ids) else None
            )
            if completion.prompt != prompt.example.prompt:
                self._warn("a completion is passed with another prompt than it was generated for")
            if sample and sample.completion == completion:  # else another tokenizer's
                return self._fitting(sample)
        if isinstance(completion, str):
            if completion.strip() in self._cut_off:
                self._warn(
                    "a completion that was truncated is passed as plain text, so it is trained on as finished"
                )
            asked = prompt.example
            text = read_text("the completion", as_completion(asked.prompt, completion))
            example = recast(Demonstration, asked, completion=text)
            return Sample.of_item(self._processor.encode_one(example, notes), self._processor)
        return self._fitting(Sample.of(prompt, self._processor, self._ids(completion, prompt)))

    def _ids(self, completion: Any, prompt: Item) -> list[int]:
        """Without what transformers' generate puts around a completion: a decoder's start, and padding."""
        ids = completion.tolist() if hasattr(completion, "tolist") else completion
        if not isinstance(ids, list | tuple) or not ids or not self._known(ids):
            raise BadRow(
                f"{quote(completion)} is neither text nor the model's token ids.", "Pass one of the two"
            )
        ids, lead, vocabulary = list(ids), prompt.tree.branches[0].ids.tolist(), self._processor.vocabulary
        if len(ids) > len(lead) and ids[: len(lead)] == lead:
            del ids[: len(lead)]
        end = len(up_to_the_end(ids, vocabulary.end_ids))
        if any(map(vocabulary.is_content, ids[end:])):
            raise BadRow(
                "there are tokens after the end token.", "Pass the completion alone, without its prompt"
            )
        while end > 1 and not vocabulary.is_content(ids[end - 1]) and ids[end - 1] not in vocabulary.end_ids:
            end -= 1
        return ids[:end]

    def _known(self, ids: Iterable[Any]) -> bool:
        return all(type(token) is int and 0 <= token < self._processor.vocabulary.size for token in ids)

    def _fitting(self, sample: Sample) -> Sample:
        if len(sample.completion.ids) > self._budget:
            raise BadRow(
                f"it has {len(sample.completion.ids)} tokens, but room was left for {self._budget}.",
                "Create the trainer with a larger max_new_tokens",
            )
        return sample

    def _notice_echoes(self, samples: list[Sample], completions: list[Any]) -> None:
        """A model may echo a prompt, but hardly every one."""

        def echoes(sample: Sample, completion: Any) -> bool:
            prompt = sample.example.prompt
            made_elsewhere = not isinstance(completion, Completion) and isinstance(prompt, str)
            return made_elsewhere and bool(prompt) and sample.plain.lstrip().startswith(str(prompt).strip())

        if all(map(echoes, samples, completions)):
            self._warn(
                "every completion begins with its prompt, which is then trained on; pass the completion alone"
            )

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            say("warning", text)

    @contextmanager
    def _reading(self, where: str, notes: set[str]) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            raise PreftuneError(f"{where}: {error.problem}", f"{error.remedy}.") from None
        for note in sorted(notes - self._warned):
            say("warning", f"{NOTES[note]} (first: {where})")
        self._warned |= notes
