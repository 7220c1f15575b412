"""`score`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from preftune.commands.journal import job_of, journal_of
from preftune.commands.rows import RowOutput
from preftune.config.inference import ScoreOptions
from preftune.config.sampling import listed
from preftune.data.examples import Demonstration, Example, Labelled, Pair, Row
from preftune.data.layouts.sampled import SCORED_BY
from preftune.data.splits.choosing import inference_split
from preftune.data.splits.split import Split
from preftune.models.loading.record import saved_columns

if TYPE_CHECKING:
    from preftune.evaluation.evaluator import Evaluator

_VERDICTS = ("p_chosen", "p_chosen_as_a", "p_chosen_as_b")


def main(options: ScoreOptions) -> Iterator[dict[str, Any]] | dict[str, Any]:
    """Every row comes back, in order. One that was left out has null scores."""
    output = RowOutput(options.output, options.column_prefix)
    saved = saved_columns(options.model, options.model_revision)
    split = inference_split(options, (Pair, Labelled, Demonstration), saved, row_by_row=True)
    names = ["chosen_score", "rejected_score"] if isinstance(split.examples[0], Pair) else ["score"]
    if options.reward_function:
        output.require_free(names, split.rows)
        return _of_functions(split, names, output, options)
    if options.judge:
        return _of_an_api_judge(split, output, options)

    from preftune.evaluation.evaluator import Evaluator

    evaluator = Evaluator.of(options, split)
    judging = evaluator.spec.role == "judge"
    columns = _VERDICTS if judging else names
    output.require_free(columns, split.rows)

    return _scored(evaluator, split.rows, columns, output, options)


def _of_functions(
    split: Split, columns: Sequence[str], output: RowOutput, options: ScoreOptions
) -> Iterator[dict[str, Any]]:
    from preftune.evaluation.given_rewards import GivenRewards

    split.row_log.report("data")
    scores = GivenRewards(listed(options.reward_function), split.examples).by_example()
    scored = zip((example.row for example in split.examples), scores, strict=True)
    return output.write(_extended(split.rows, scored, columns, output))


def _of_an_api_judge(
    split: Split, output: RowOutput, options: ScoreOptions
) -> Iterator[dict[str, Any]] | dict[str, Any]:
    """Its cache lets an interrupted job go on."""
    from preftune.rewards.api.judge import ApiJudge

    examples, judge = list(split.examples), ApiJudge(str(options.judge), options)
    columns = [*(_VERDICTS if isinstance(examples[0], Pair) else ["score"]), "reason", SCORED_BY]
    output.require_free(columns, split.rows)
    split.row_log.report("data")
    if options.dry_run:
        return {"dry_run": {"judge": judge.forecast((own, own.completions) for own in examples)}}

    def judged(example: Example) -> tuple[Row, list[Any]]:
        if isinstance(example, Pair):
            verdict = judge.compare(example, *example.completions)
            values = [verdict.result, *(verdict.orders or (None, None)), verdict.problem or verdict.reason]
        else:
            score = judge.score(example, *example.completions)
            values = [score.value, score.problem or score.reason]
        return example.row, [*values, judge.scorer]

    def rows() -> Iterator[dict[str, Any]]:
        yield from _extended(split.rows, judge.map(judged, examples), columns, output)
        judge.conclude()

    return output.write(rows())


def _scored(
    evaluator: Evaluator,
    rows: Sequence[Row],
    columns: Sequence[str],
    output: RowOutput,
    options: ScoreOptions,
) -> Iterator[dict[str, Any]]:
    job = partial(job_of, options, evaluator.scorer.model, enumerate(evaluator.items))
    with journal_of(output.path, job, resume=options.resume) as journal:
        new = (journal.add({"scores": scores}) for _, scores in evaluator.scores_by_row(journal.done))
        scores = (entry["scores"] for entry in chain(journal.earlier(), new))
        scored = zip((item.example.row for item in evaluator.items), scores, strict=True)
        yield from output.write(_extended(rows, scored, columns, output))


def _extended(
    rows: Sequence[Row], scored: Iterator[tuple[Row, list[Any]]], columns: Sequence[str], output: RowOutput
) -> Iterator[dict[str, Any]]:
    upcoming = next(scored, None)
    for row in rows:
        if upcoming and upcoming[0] == row:
            yield output.extended(row, dict(zip(columns, upcoming[1], strict=True)))
            upcoming = next(scored, None)
        else:
            yield output.extended(row, dict.fromkeys(columns))
