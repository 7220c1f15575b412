"""From rows to tasks: a prompt with the completions that are to be compared, or rated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat, zip_longest
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from preftune.config.labelling import LabelOptions
from preftune.data.cells import column_value, is_blank
from preftune.data.examples import Example, Row, Text, Unranked, content_of
from preftune.data.fields import read_list, score_of, word_of
from preftune.data.layouts.recognition import Wanted
from preftune.data.layouts.sampled import VOTE_END_MARKS
from preftune.data.layouts.stream import Stream
from preftune.data.row_log import RowLog
from preftune.data.splits.choosing import inference_parts
from preftune.errors import PreftuneError

_OF_A_ROW = ("models", "model", "model_a", "model_b", "finished", *VOTE_END_MARKS, "certainty")


class Candidate(NamedTuple):
    completion: Text
    model: str = ""
    """Which wrote it, where that is known. Whoever votes never sees it."""
    finished: bool = True


@dataclass(frozen=True, slots=True)
class Task:
    example: Example
    candidates: tuple[Candidate, ...]
    certainty: float | None = None
    """How sure a model is of its label. The least sure are asked first."""

    @property
    def completions(self) -> list[Text]:
        return [candidate.completion for candidate in self.candidates]

    @property
    def key(self) -> str:
        return key_of(self.example.prompt, self.completions)

    def between(self, first: int, second: int) -> "Task":
        """The model that the task lists first stays first, by which `compare` knows it."""
        both, models = (
            (self.candidates[first], self.candidates[second]),
            [own.model for own in self.candidates],
        )
        return replace(self, candidates=tuple(sorted(both, key=lambda own: models.index(own.model))))

    @property
    def has_several_models(self) -> bool:
        return len({candidate.model for candidate in self.candidates}) > 1

    def in_pairs(self) -> list["Task"]:
        """Neighbours, so that each completion is seen once. An odd last one meets the one before it."""
        size = len(self.candidates)
        if size <= 2:
            return [self]
        return [self.between(min(place, size - 2), min(place + 1, size - 1)) for place in range(0, size, 2)]


def simplest(completion: Text) -> Text:
    """A single turn that has nothing but its text, as that text."""
    if isinstance(completion, str) or len(completion) != 1 or completion[0].keys() != {"role", "content"}:
        return completion
    return content_of(completion[0])


def key_of(prompt: Text, completions: Sequence[Text]) -> str:
    """The same for the same texts, in whichever order, file or run."""
    texts = [_as_text(prompt), *sorted(map(_as_text, completions))]
    return xxh3_128_hexdigest("\0".join(texts).encode(errors="replace"))


def _as_text(text: Text) -> str:
    return text.strip() if isinstance(text, str) else str([sorted(message.items()) for message in text])


def read_tasks(options: LabelOptions) -> tuple[list[Task], RowLog]:
    """All have several candidates, or all have one."""
    parts = inference_parts(options)
    stream = Stream(parts, options, Wanted((Unranked,)), None)
    for column in options.keep_columns or []:
        if not stream.has_column(column):
            raise PreftuneError(f"--keep_columns names {column}, which the data lacks.", "Correct it.")
    present = [column for column in _OF_A_ROW if stream.has_column(column)]
    row_log, tasks = stream.row_log, []
    for example in stream.examples():
        with row_log.reading(example.row):
            tasks.append(
                _task(example, {name: column_value(example.row, name) for name in present}, len(parts))
            )

    if options.to == "unpaired":
        row_log.added += sum(len(task.candidates) - 1 for task in tasks)
        tasks = [Task(task.example, (own,)) for task in tasks for own in task.candidates]
    elif any(map(_has_a_choice, grouped := _by_prompt(tasks))) or options.to:
        row_log.added += len(grouped) - len(tasks)
        tasks = list(_comparable(grouped, row_log))
        if "single" in row_log.dropped:
            row_log.remark("note", "to rate every completion alone instead, pass --to unpaired")
    distinct: dict[str, Task] = {}
    for task in tasks:
        if distinct.setdefault(task.key, task) is not task:
            row_log.drop(task.example.row, "repeated")
    row_log.require_rows()
    return list(distinct.values()), row_log


def _task(example: Example, values: dict[str, Any], sources: int) -> Task:
    """`values` are the row's, of the columns that `generate` and `label` write beside a completion."""
    completions = example.completions
    source = example.stratum if sources > 1 and len(completions) == 1 else ""
    if len(completions) == 1:
        models, marks = [values.get("model")], [values.get("finished")]
    else:
        listed = values.get("models")
        models = read_list("models", listed) if listed else [values.get("model_a"), values.get("model_b")]
        marks = [values.get(name) for name in VOTE_END_MARKS]
    candidates = [
        Candidate(
            simplest(own),
            " ".join(map(str, filter(None, [source, model]))),
            mark is None or word_of(mark) != "false",
        )
        for own, model, mark in zip(
            completions, chain(models, repeat(None)), chain(marks, repeat(None)), strict=False
        )
    ]
    certainty = None if is_blank(values.get("certainty")) else score_of(values["certainty"])
    return Task(example, tuple(candidates), certainty)


def _by_prompt(tasks: list[Task]) -> list[Task]:
    """Single completions to one prompt become one task, in which their models take turns."""
    groups: dict[Any, list[Task]] = defaultdict(list)
    for place, task in enumerate(tasks):
        example = task.example
        alone = len(task.candidates) > 1 or not example.prompt
        groups[place if alone else (_as_text(example.prompt), str(example.tools))].append(task)
    return [own[0] if len(own) == 1 else Task(own[0].example, _in_turns(own)) for own in groups.values()]


def _in_turns(tasks: list[Task]) -> tuple[Candidate, ...]:
    by_model: dict[str, list[Candidate]] = defaultdict(list)
    for task in tasks:
        by_model[task.candidates[0].model] += task.candidates
    return tuple(own for turn in zip_longest(*by_model.values()) for own in turn if own)


def _has_a_choice(task: Task) -> bool:
    return len({_as_text(own) for own in task.completions}) > 1


def _comparable(tasks: list[Task], row_log: RowLog) -> Iterator[Task]:
    for task in tasks:
        distinct: dict[str, Candidate] = {}
        for candidate in task.candidates:
            distinct.setdefault(_as_text(candidate.completion), candidate)
        if len(distinct) == 1:
            row_log.drop(task.example.row, "identical" if len(task.candidates) > 1 else "single")
        elif len(distinct) == len(task.candidates):
            yield task
        else:
            row_log.note(task.example.row, "repeated_answer")
            yield replace(task, candidates=tuple(distinct.values()))


def carried(row: Row, columns: Sequence[str]) -> dict[str, Any]:
    """Those asked for, the row's split, and its language, which the tokens may depend on."""
    present = [name for name in ("lang", "split") if not is_blank(column_value(row, name))]
    return {name: column_value(row, name) for name in (*present, *columns)}
