"""`eval`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from preftune.config.inference import EvalOptions
from preftune.config.sampling import listed
from preftune.console import say, warnings_kept
from preftune.data.examples import Demonstration, Labelled, Pair
from preftune.data.layouts.columns import require_column
from preftune.data.lazy import mapped, taken
from preftune.data.splits.choosing import inference_split
from preftune.data.splits.overlap import overlap_with
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError
from preftune.evaluation import diagnostics, verdicts
from preftune.evaluation.history import History
from preftune.kinds import Ranking, Role
from preftune.methods.base import Batch
from preftune.models.loading.record import saved_columns

if TYPE_CHECKING:
    from preftune.evaluation.evaluator import Evaluator
    from preftune.evaluation.generation_eval import GenerationEval, Prediction
    from preftune.evaluation.metrics import Evaluation
    from preftune.models.loading.info import ModelInfo

    Measured = tuple[Evaluation, Sequence[Prediction], set[str]]
    """With what a policy generated, and any warnings about its weights."""


def main(options: EvalOptions) -> dict[str, Any]:
    saved = saved_columns(options.model, options.model_revision)
    split = inference_split(options, (Pair, Labelled, Demonstration), saved)
    if options.by:
        require_column(split.rows, options.by, "--by")
    split.limit(options.max_eval_rows, seed=0)

    judged = None
    if options.judge:
        from preftune.evaluation.judge_eval import JudgeEval
        from preftune.rewards.api.judge import ApiJudge

        _require_rated(split, "a judge")
        judge = ApiJudge(str(options.judge), options)
        split.row_log.report("data")
        if options.dry_run:
            return {"dry_run": {"judge": judge.forecast((own, own.completions) for own in split.examples)}}
        judged = JudgeEval.of(judge, split)

    from preftune.evaluation.generation_eval import chrf_metrics
    from preftune.evaluation.metrics import places_by

    measure = _of_functions if options.reward_function else _of_a_model
    measured, predictions, about_weights = (
        (judged.evaluation(), [], set()) if judged else measure(options, split)
    )
    metrics = measured.metrics | chrf_metrics(predictions) | (judged.metrics() if judged else {})
    if measured.batch.ref_scores is not None:
        change = measured.change_from_reference()
        # Beside a stranger, a higher loss is no sign of collapse.
        metrics |= change if options.ref_model is None else {"movement": change["movement"]}
    if options.by:
        written = places_by(mapped(lambda own: own.sample.example, predictions), options.by)
        metrics["by_column"] = options.by
        metrics["by"] = {
            name: measured.of_rows(rows).metrics | chrf_metrics(taken(predictions, written.get(name, [])))
            for name, rows in places_by(measured.batch.examples, options.by).items()
        }
    if measured.ranked:
        metrics["mistakes"] = measured.ranked.mistakes(options.preview)
    if predictions:
        metrics["samples"] = [p.as_dict() for p in predictions[: options.preview]]
    metrics |= overlap_with(options.model, measured.batch.examples) | diagnostics.replaced_weights(
        about_weights
    )
    run = History.of_model(options.model)
    verdict = verdicts.on_evaluation(metrics | {"rows": split.row_log.as_dict()}, run)
    metrics |= (verdict.as_dict() if verdict else {}) | {
        "warnings": [*sorted(about_weights), *diagnostics.of_evaluation(metrics, run)]
    }
    return metrics | {"rows": split.row_log.as_dict()}


def _of_functions(options: EvalOptions, split: Split) -> Measured:
    from preftune.evaluation.given_rewards import GivenRewards
    from preftune.evaluation.metrics import Evaluation

    _require_rated(split, "a reward function")
    split.row_log.report("data")
    batch = GivenRewards(listed(options.reward_function), split.examples).batch()
    return Evaluation(batch, "reward", in_log_odds=False), [], set()


def _of_a_model(options: EvalOptions, split: Split) -> Measured:
    from preftune.evaluation.evaluator import Evaluator
    from preftune.evaluation.metrics import Evaluation
    from preftune.generation.local_sampler import make_local_sampler

    evaluator = Evaluator.of(options, split)
    info, role = evaluator.spec.info, evaluator.spec.role
    if role == "reward":
        _require_rated(split, "a reward model")
    may_have_reference = isinstance(split.examples[0], Pair | Labelled) and role == "policy"
    if options.ref_model not in (None, "none") and not may_have_reference:
        raise PreftuneError(
            "--ref_model is only for a policy measured on pairs or labelled completions.", "Remove it."
        )

    reference = _reference(options, info) if may_have_reference else None
    ranking = _ranking(info, role, has_reference=reference is not None)
    if options.beta and ranking != "implicit_reward":
        raise PreftuneError(
            f"--beta is given, but the model is ranked by {ranking}.", "Remove it, or add --ref_model."
        )
    generation_eval = _generation_eval(evaluator, split, options)
    with warnings_kept() as about_weights:
        reference_scores = None if reference is None else evaluator.reference_scores(reference)
        scores = evaluator.scores()
    beta = options.beta or (info.record.beta if info.record else None)
    measured = Evaluation(Batch.of(evaluator.items, scores, reference_scores), ranking, beta)
    predictions = (
        generation_eval.run(make_local_sampler(evaluator.scorer, evaluator.spec)) if generation_eval else []
    )
    return measured, predictions, about_weights


def _require_rated(split: Split, scorer: str) -> None:
    if not isinstance(split.examples[0], Pair | Labelled):
        raise PreftuneError(
            f"{scorer} is measured on pairs or labelled rows, and {split.row_log.source} has none.",
            "Give --data columns named chosen and rejected, or a label; or add --threshold for scores.",
        )


def _generation_eval(evaluator: Evaluator, split: Split, options: EvalOptions) -> GenerationEval | None:
    """By default only where a completion can be expected to be near its reference."""
    from preftune.evaluation.generation_eval import GenerationEval

    spec = evaluator.spec
    not_greedy = options.num_beams > 1 or options.generation_temperature
    asked = options.predict_with_generate or options.max_new_tokens or not_greedy
    if asked and (spec.role != "policy" or options.predict_with_generate is False):
        raise PreftuneError(
            "options for generation are given, but nothing is generated here.",
            "Remove --predict_with_generate, --max_new_tokens, --num_beams and --generation_temperature.",
        )
    usual = type(split.examples[0]) is Demonstration or spec.info.family == "encoder-decoder"
    if not asked and not (usual and spec.role == "policy" and options.predict_with_generate is None):
        return None
    generation_eval = GenerationEval(evaluator.items, spec, split.columns, options)
    generation_eval.report_prompts(required=bool(asked))
    return generation_eval


def _reference(options: EvalOptions, policy: ModelInfo) -> ModelInfo | None:
    from preftune.models.loading.locating import locate, locate_reference

    record, trusted = policy.record, options.trust_remote_code
    if options.ref_model is not None:
        return None if options.ref_model == "none" else locate_reference(options.ref_model, policy)
    if record is None or not record.ranking.endswith("implicit_reward"):
        return None
    problem = "its run recorded none that can be loaded."
    if record.reference:
        # A base that is now elsewhere is so for the reference too.
        name, base = (
            policy.weights[0] if place and place == policy.declared_base else place
            for place in (record.reference, record.reference_base)
        )
        try:
            return locate(
                name, record.reference_revision if name == record.reference else None, trusted, base
            )
        except PreftuneError as error:
            problem = error.problem
    say("warning", f"ranking by likelihood, for want of the reference: {problem}\nName it with --ref_model.")
    return None


def _ranking(info: ModelInfo, role: Role, *, has_reference: bool) -> Ranking:
    """A policy's is as it was trained, as far as the reference allows."""
    if role != "policy":
        return "verdict" if role == "judge" else "reward"
    trained = info.record.ranking if info.record and info.role == "policy" else "likelihood"
    if trained.endswith("implicit_reward") == has_reference:
        return trained
    return "implicit_reward" if has_reference else "likelihood"
