"""Pairs from a model's own completions: ranked by a reward, or set against a reference."""

from collections.abc import Iterator
from typing import Any

from preftune.config.decoding import PairsOptions
from preftune.console import count, say
from preftune.data.cells import column_value, plain
from preftune.data.examples import Example, Labelled, Pair, Row, as_completion, recast
from preftune.data.layouts.columns import require_column
from preftune.data.layouts.conversions import matches_among
from preftune.data.layouts.sampled import END_MARKS, RATER_KIND, SAMPLED_FROM, SCORED_BY, SCORER_SEPARATOR
from preftune.data.processors.base import ProcessorConfig
from preftune.data.references import first_completion, likely_column, reference_of
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError
from preftune.naming import short_name

Candidate = dict[str, Any]

_SIDES = ("chosen", "rejected")
_SCORES = ("chosen_score", "rejected_score")
_WRITTEN = {"prompt", "tools", *_SIDES, *_SCORES, *END_MARKS[Pair], SAMPLED_FROM, SCORED_BY, RATER_KIND}
_SAME_SCORE = 1e-6


class PairMaker:
    """Making it settles the references, so that a row without one stops the job before it begins."""

    def __init__(self, options: PairsOptions, split: Split) -> None:
        self._options, self._row_log = options, split.row_log
        self._made = self._unfinished = 0
        if clashes := _WRITTEN & set(map(plain, options.keep_columns or [])):
            raise PreftuneError(
                f"--keep_columns names {min(clashes)}, which is written anyway.", "Remove it."
            )
        self._references: dict[Row, Candidate] = {}
        if not options.reward_count:
            self._read_references(split)

    def _read_references(self, split: Split) -> None:
        """From the data's own chosen or good completions, unless a column is named or it has none."""
        column = self._options.reference_column
        if not column and not split.examples[0].completions:
            column = likely_column(split.examples, split.columns)
            if column is None:
                raise PreftuneError(
                    "nothing says which completion is the better one.",
                    "Give --reward_model, --reward_function or --judge, or name good completions in "
                    "--reference_column.",
                )
        if column:
            require_column(split.rows, column, "--reference_column")
        source = f"the column {column}" if column else "the data's own completion"
        say("pairing", f"{source} is chosen, and what the model generates is rejected")
        for example in split.examples:
            with split.row_log.reading(example.row):
                text = (
                    reference_of(example, column)
                    if column
                    else first_completion(example.prompt, example.completions[0])
                )
                if isinstance(example, Labelled) and not example.good:
                    split.row_log.drop(example.row, "bad_label")
                elif not text.strip():
                    split.row_log.drop(example.row, "no_reference")
                else:
                    finished = not example.completions or example.completions[0] not in example.unfinished
                    self._references[example.row] = {
                        "completion": self._joinable(example, text),
                        "finished": finished,
                    }
        split.examples = [recast(Example, e) for e in split.examples if e.row in self._references]
        # A conversion makes rows of its own.
        split.rows = list(dict.fromkeys([*split.rows, *self._references]))
        split.row_log.require_rows()

    def _joinable(self, example: Example, reference: str) -> str:
        """A transcript's completion begins with a space, which must not give away which of the two it is."""
        after_a_label = isinstance(example.prompt, str) and example.prompt.endswith("Assistant:")
        return f" {reference}" if after_a_label and not reference[:1].isspace() else reference

    def pairs(self, example: Example, work: dict[str, Any], config: ProcessorConfig) -> list[dict[str, Any]]:
        """From the `completions` to a prompt. Each pair that is left out is entered in the row log."""
        distinct = list(
            {_words(completion): completion for completion in reversed(work["replies"])}.values()
        )[::-1]
        judged = [completion for completion in distinct if completion.get("reward", 0) is not None]
        candidates = list(self._candidates(example, judged))
        self._row_log.added += max(0, len(candidates) - 1)
        if not candidates:
            self._row_log.drop(
                example.row,
                "identical" if len(distinct) == 1 else "tie" if judged == distinct else "not_judged",
            )
        rows = []
        for better, worse in candidates:
            if reason := self._objection(better, worse):
                self._row_log.drop(example.row, reason)
                continue
            self._made += 1
            self._unfinished += not (better["finished"] and worse["finished"])
            rows.append(
                self._row(example, (better, worse), work["scorers"]) | self._carried(example.row, config)
            )
        return rows

    def conclude(self, *, kept: bool) -> None:
        """`kept` is whether the completions are in a file."""
        self._row_log.report("pairs")
        if self._unfinished:
            say(
                "note",
                f"{self._unfinished:,} of {count(self._made, 'pair')} have a completion that the budget "
                "truncated. It is marked, and is trained on without an end token.",
            )
        if not self._made:
            close = "small_gap" in self._row_log.dropped
            raise PreftuneError(
                "no pair is left.",
                f"Lower --min_gap{'; the replies are kept for that' if kept else ''}."
                if close
                else "Mend the reward; or raise --num_samples or --temperature, with --resume False.",
            )

    def _candidates(
        self, example: Example, completions: list[Candidate]
    ) -> Iterator[tuple[Candidate, Candidate]]:
        if self._options.reward_count:
            matches = matches_among(
                [completion["reward"] for completion in completions], self._options.pairing or "best_worst"
            )
            return ((completions[better], completions[worse]) for better, worse in matches)
        reference = self._references[example.row]
        if self._options.prompt_tokens:  # the reference may be the very text that the prompt opens
            reference = reference | {"completion": reference["completion"].removeprefix(example.prompt)}
        return ((reference, completion) for completion in completions)

    def _objection(self, better: Candidate, worse: Candidate) -> str | None:
        if _words(better) == _words(worse):
            return "identical"
        if not self._options.reward_count:
            return None
        gap = better["reward"] - worse["reward"]
        if gap <= _SAME_SCORE * abs(better["reward"]):
            return "tie"
        return "small_gap" if gap < self._options.min_gap else None

    def _row(
        self, example: Example, completions: tuple[Candidate, Candidate], scorers: list[str]
    ) -> dict[str, Any]:
        row: dict[str, Any] = {"prompt": example.prompt}
        row |= zip(
            _SIDES,
            (as_completion(example.prompt, completion["completion"]) for completion in completions),
            strict=True,
        )
        row |= {"tools": example.tools} if example.tools else {}
        row |= zip(END_MARKS[Pair], (completion["finished"] for completion in completions), strict=True)
        row[SAMPLED_FROM] = short_name(self._options.model, "model")
        if scorers:
            row |= zip(_SCORES, (completion["reward"] for completion in completions), strict=True)
            row[SCORED_BY] = SCORER_SEPARATOR.join(scorers)
            row |= {RATER_KIND: "model"} if self._options.reward_model or self._options.judge else {}
        return row

    def _carried(self, row: Row, config: ProcessorConfig) -> dict[str, Any]:
        """Those asked for, and the language, which the tokens may depend on."""
        present = [name for name in ("lang", *config.language_columns) if column_value(row, name) is not None]
        return {name: column_value(row, name) for name in (*present, *(self._options.keep_columns or []))}


def _words(completion: Candidate) -> str:
    return " ".join(completion["completion"].split())
