"""A reference other than the model in training: loaded, scored and let go."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from preftune.console import say
from preftune.errors import PreftuneError
from preftune.models.blueprint import Blueprint
from preftune.models.devices import Compute
from preftune.models.loading import load_trained
from preftune.models.origin import Origin, require_role
from preftune.models.probe import open_scorer
from preftune.models.scorer import Scorer
from preftune.models.tokenizer import load_tokenizer
from preftune.options.common import ModelOptions


@contextmanager
def open_reference(
    reference: Origin, policy: Blueprint, options: ModelOptions, compute: Compute
) -> Iterator[Scorer]:
    """It is fed the policy's very tokens, and gets the same rows for any that were added."""
    require_role(reference, "policy")
    if problem := _mismatch(reference, policy):
        raise PreftuneError(
            f"{reference.name} {problem}.", "Give --ref_model the model that the policy was trained from."
        )
    model = load_trained(reference, policy, options, compute)
    with open_scorer(model, policy, options, compute) as scorer:
        yield scorer


def _mismatch(reference: Origin, policy: Blueprint) -> str | None:
    if reference.family != policy.origin.family:
        return f"is of another family ({reference.family}) than the policy ({policy.origin.family})"
    if reference.positions and reference.positions < policy.feeder.feeding.max_length:
        return f"has only {reference.positions} positions, fewer than --max_length"
    if reference.name == policy.origin.name or not getattr(reference.live, "name_or_path", True):
        return None
    try:
        theirs = load_tokenizer(replace(reference, live=None), None).get_vocab()
    except PreftuneError:
        say("note", f"{reference.name} has no tokenizer; it is taken to have the policy's vocabulary")
        return None
    ours = policy.tokenizer.get_vocab()
    if any(ours.get(token) != index for token, index in theirs.items()):
        return "has another vocabulary than the policy"
    return None
