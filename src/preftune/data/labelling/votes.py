"""A vote as a row of the output, which every command reads as it is; and such rows read back as votes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from preftune.console import quote
from preftune.data.cells import column_value, is_blank
from preftune.data.examples import Row, Text
from preftune.data.fields import read_label, read_list, word_of
from preftune.data.files.sources import open_sources
from preftune.data.files.text import Dialect
from preftune.data.labelling.tasks import Task, carried, key_of
from preftune.data.layouts.sampled import RATER_KIND, SCORED_BY, VOTE_END_MARKS
from preftune.data.row_log import RowLog
from preftune.errors import BadRow, PreftuneError

Values = dict[str, Any]

RESULTS = {"A": 1.0, "B": 0.0, "tie": 0.5, "both_bad": 0.5}
"""For each winner, the first completion's result."""
BY_UNCERTAINTY = "uncertainty"
COLUMNS = {
    *("prompt", "tools", "answers", "winner", "models", "unedited", *VOTE_END_MARKS, "swapped"),
    *("completion", "label", "score", "original_completion", "finished"),
    *("rater", RATER_KIND, SCORED_BY, "reason", "problem", "certainty", "picked_by"),
}


def winner_of(result: float | None) -> str | None:
    return None if result is None else "A" if result > 0.5 else "B" if result < 0.5 else "tie"


def vote_row(task: Task, verdict: Values, kept: Sequence[str], edits: Sequence[str | None] = ()) -> Values:
    """`verdict` has the winner, label or score, and who gave it. `edits` replace the completions."""
    example, given = task.example, task.completions
    texts = [
        own if edit is None else _spaced_like(own, edit) for own, edit in zip(given, edits, strict=False)
    ]
    texts, edited = texts or given, bool(texts) and texts != given
    row: Values = {"prompt": example.prompt} | ({"tools": example.tools} if example.tools else {})
    finished = [
        own.finished or own.completion != text for own, text in zip(task.candidates, texts, strict=True)
    ]
    if len(given) == 1:
        row |= {"completion": texts[0], **verdict, "finished": finished[0]}
        row |= {"original_completion": given[0]} if edited else {}
    else:
        models = [candidate.model for candidate in task.candidates]
        row |= {"answers": texts, **verdict, **dict(zip(VOTE_END_MARKS, finished, strict=True))}
        row |= ({"models": models} if all(models) else {}) | ({"unedited": given} if edited else {})
    row |= carried(example.row, kept)
    return row | {"split": verdict["split"]} if row.get("split") == "train" and "split" in verdict else row


def _spaced_like(original: Text, edit: str) -> Text:
    """White space around a completion would give away which one was edited."""
    assert isinstance(original, str)
    if edit.strip() == original.strip().replace("\r\n", "\n"):
        return original
    return original[: len(original) - len(original.lstrip())] + edit.strip()


class Vote(NamedTuple):
    key: str
    """Its task's."""
    rater: str
    result: float | None
    """The first completion's: 1, ½ or 0. None for a skip, or where a judge gave no verdict."""
    row: Row

    @classmethod
    def of(cls, row: Row) -> "Vote":
        if row.damage:
            raise row.damage
        values = row.values
        if (
            not {"prompt", "rater", RATER_KIND} <= values.keys()
            or not {"answers", "completion"} & values.keys()
        ):
            raise BadRow("this is not a vote that `preftune label` wrote.", "Name a file of such votes")
        if word_of(values[RATER_KIND]) not in ("person", "model"):
            raise BadRow(f"{RATER_KIND} is {quote(values[RATER_KIND])}.", "Use person or model")
        if "answers" not in values:
            result = None if is_blank(values.get("label")) else float(read_label(values["label"]))
            texts = [values.get("original_completion", values["completion"])]
        elif is_blank(winner := values.get("winner")) or (isinstance(winner, str) and winner in RESULTS):
            result, texts = (
                RESULTS.get(winner or ""),
                read_list("answers", values.get("unedited") or values["answers"]),
            )
        else:
            raise BadRow(f"the winner is {quote(winner)}.", f"Use one of {', '.join(RESULTS)}")
        try:
            return cls(key_of(values["prompt"], texts), str(values["rater"]), result, row)
        except (TypeError, AttributeError):
            raise BadRow("the prompt or a completion is neither text nor messages.", "Correct it") from None

    @property
    def is_a_persons(self) -> bool:
        return word_of(self.row.values[RATER_KIND]) == "person"

    @property
    def is_on_a_pair(self) -> bool:
        return "answers" in self.row.values

    @property
    def is_edited(self) -> bool:
        return any(not is_blank(self.row.values.get(name)) for name in ("unedited", "original_completion"))

    @property
    def answers(self) -> list[Text]:
        return read_list("answers", self.row.values["answers"])

    @property
    def models(self) -> list[str]:
        return [*map(str, read_list("models", column_value(self.row, "models") or []))]


def read_votes(name: str, row_log: RowLog) -> Iterator[Vote]:
    """From a file of votes, or one that `compare --output` wrote."""
    if not Path(name).expanduser().is_file():
        raise PreftuneError(f"there is no file {name}.", "Give --votes what `preftune label` wrote.")
    comparison = comparison_in(name)
    (source,) = open_sources(rows_of_comparison(comparison) if comparison else name)
    for row in source.part(source.only_split, "--votes").rows(Dialect()):
        row_log.read += 1
        with row_log.reading(row):
            yield Vote.of(row)


def comparison_in(data: Any) -> Values | None:
    """If `data` names a file that `compare --output` wrote."""
    name = data[0] if isinstance(data, list) and len(data) == 1 else data
    if isinstance(name, str) and name.endswith(".json"):
        with suppress(OSError, ValueError):  # the reader of data says what is wrong with it
            content = json.loads(Path(name).expanduser().read_bytes())
            if isinstance(content, dict) and {"win_rate", "samples", "scored_by"} <= content.keys():
                return content
    return None


def rows_of_comparison(comparison: Values) -> list[Values]:
    """Its pairs, with the scorer's verdicts as votes."""
    names = [comparison["model"], comparison["baseline"]]
    return [
        {
            "prompt": row["prompt"],
            "answers": [row.get(f"{side}turns") or row[f"{side}completion"] for side in ("", "baseline_")],
            "winner": winner_of(
                0.5 + (row["reward"] > row["baseline_reward"]) - (row["reward"] < row["baseline_reward"])
            ),
            "rater": " and ".join(comparison["scored_by"]),
            RATER_KIND: "person" if comparison.get("by_people") else "model",
            **dict(zip(VOTE_END_MARKS, (row["finished"], row["baseline_finished"]), strict=True)),
            "models": names if names[0] != names[1] else ["the model", "the baseline"],
        }
        for row in comparison["samples"]
    ]
