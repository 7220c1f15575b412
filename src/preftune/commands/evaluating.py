"""`eval`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from preftune.console import say
from preftune.data.examples import Demonstration, Labelled, Pair
from preftune.data.splits import inference_split
from preftune.errors import PreftuneError
from preftune.kinds import Ranking, Role
from preftune.models.record import saved_columns
from preftune.options.inference import EvalOptions

if TYPE_CHECKING:
    from preftune.models.origin import Origin


def main(options: EvalOptions) -> dict[str, Any]:
    saved = saved_columns(options.model, options.model_revision)
    split = inference_split(options, (Pair, Labelled, Demonstration), saved)
    split.limit(options.max_eval_rows, seed=0)
    rated = isinstance(split.examples[0], Pair | Labelled)

    from preftune.evaluation.figures import batch_of, describe
    from preftune.evaluation.subject import Subject

    subject = Subject.of(options, split)
    origin, role = subject.blueprint.origin, subject.blueprint.role
    if not rated and role == "reward":
        raise PreftuneError(
            f"a reward model is measured on pairs or labelled answers, and {split.ledger.source} has none.",
            "Give --data columns named chosen and rejected.",
        )
    may_have_reference = rated and role == "policy"
    if options.ref_model not in (None, "none") and not may_have_reference:
        raise PreftuneError(
            "--ref_model is only for a policy measured on pairs or labelled answers.", "Remove it."
        )

    reference = _reference(options, origin) if may_have_reference else None
    reference_scores = None if reference is None else subject.reference_scores(reference)
    ranking = _ranking(origin, role, has_reference=reference is not None)
    figures = describe(batch_of(subject.items, subject.scores(), reference_scores), ranking)
    return figures | {"rows": split.ledger.as_dict()}


def _reference(options: EvalOptions, policy: Origin) -> Origin | None:
    from preftune.models.locating import locate, locate_reference

    record, trusted = policy.record, options.trust_remote_code
    if options.ref_model is not None:
        return None if options.ref_model == "none" else locate_reference(options.ref_model, policy)
    if record is None or not record.ranking.endswith("implicit_reward"):
        return None
    problem = "the run began with a model in memory."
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


def _ranking(origin: Origin, role: Role, *, has_reference: bool) -> Ranking:
    """A policy's is as it was trained, as far as the reference allows."""
    if role != "policy":
        return "verdict" if role == "judge" else "reward"
    trained = origin.record.ranking if origin.record and origin.role == "policy" else "likelihood"
    if trained.endswith("implicit_reward") == has_reference:
        return trained
    return "implicit_reward" if has_reference else "likelihood"
