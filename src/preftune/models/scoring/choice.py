"""Make a scorer: on the fastest path that proves itself on this model."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from preftune.config.common import ModelOptions
from preftune.console import say
from preftune.data.trees import Tree
from preftune.distributed import Distributed
from preftune.errors import PreftuneError
from preftune.kinds import Sharding
from preftune.models.budget import fit_budget
from preftune.models.devices import Compute, choose_compute
from preftune.models.fast.base import FastScorer
from preftune.models.fast.capability import why_not_packed
from preftune.models.fast.seq2seq import FastSeq2SeqScorer
from preftune.models.fast.stack import FastStackScorer
from preftune.models.fast.varlen import try_varlen
from preftune.models.loading.info import ModelInfo, require_role, unwrap
from preftune.models.loading.spec import ModelSpec
from preftune.models.loading.tokenizer import load_tokenizer
from preftune.models.loading.weights import has_a_fingerprint, load_trained, warn_if_replaced
from preftune.models.patches import attending_with, compiled
from preftune.models.probe import disagreement, probe_trees, tolerance_for
from preftune.models.scoring.plain import ChunkedHeadScorer, PlainScorer
from preftune.models.scoring.scorer import Scorer
from preftune.models.scoring.value_head import say_if_value_head_unused


def load_scorer(
    info: ModelInfo, spec: ModelSpec, options: ModelOptions, distributed: Distributed | None = None
) -> Scorer:
    """A trained model, for inference."""
    compute = choose_compute(options, distributed)
    if not info.record:  # a run of ppo is known to be a policy
        say_if_value_head_unused(info)
    return choose_scorer(load_trained(info, spec, options, compute), spec, options, compute)


def choose_scorer(
    model: Any,
    spec: ModelSpec,
    options: ModelOptions,
    compute: Compute,
    *,
    training: bool = False,
    sharding: Sharding = "nothing",
) -> Scorer:
    """With the token budget fitted to the memory that is left. Weights to be sharded are on the CPU."""
    body = unwrap(model.eval())
    if sharding == "weights":
        # As they are in their files, and with an attention that a CPU has.
        with attending_with(body, "eager"):
            scorer = _fastest(body, spec, options, replace(compute.on_cpu(), dtype=body.dtype))
        scorer.compute = compute
        try_varlen(scorer)
    else:
        scorer = _fastest(body, spec, options, compute)
    fit_budget(model, options, compute, path=scorer.path, training=training, sharding=sharding)
    return scorer


def _fastest(model: Any, spec: ModelSpec, options: ModelOptions, compute: Compute) -> Scorer:
    plain = PlainScorer(model, spec.role, compute)
    plain.output = spec.label or 0
    if not options.fast_path:
        return plain
    trees = probe_trees(spec)
    expected = cache(lambda: _probed(plain, trees))

    def differs(scorer: Scorer) -> str | None:
        scorer.output = plain.output
        try_varlen(scorer)
        return disagreement(lambda: _probed(scorer, trees), expected(), tolerance_for(model, compute))

    obstacle = why_not_packed(model, spec, compute)
    if obstacle is None and (obstacle := differs(fast := _fast_scorer(model, spec, compute))) is None:
        if options.attn_implementation:
            say(
                "note",
                "the fast path scores with its own attention; --attn_implementation is for the plain path",
            )
        return fast
    padded = ChunkedHeadScorer(model, spec.role, compute)
    if spec.role == "policy" and spec.info.family == "decoder" and differs(padded) is None:
        say("note", f"padding rows instead of packing them, which is slower: {obstacle}")
        return padded
    say("note", f"using the slower, plain path instead of the fast one: {obstacle}")
    return plain


def compiles(scorer: Scorer, spec: ModelSpec) -> bool:
    """Whether torch.compile gives the same scores and gradients as without it."""
    trees, trained = probe_trees(spec), list(scorer.trained().values())

    def results(change: AbstractContextManager[None]) -> Tensor:
        with torch.enable_grad(), change, scorer.patched():
            scores = scorer(trees).per_token
            gradients = torch.autograd.grad(scores[0].sum(), trained, allow_unused=True)
        sizes = torch.stack([gradient.norm() for gradient in gradients if gradient is not None])
        return torch.cat([scores.detach().flatten(), sizes.log1p()])

    tolerance = tolerance_for(scorer.model, scorer.compute)
    if obstacle := disagreement(lambda: results(compiled(scorer.model)), results(nullcontext()), tolerance):
        say("note", f"going on without --torch_compile: {obstacle}")
    return obstacle is None


def _fast_scorer(model: Any, spec: ModelSpec, compute: Compute) -> FastScorer:
    if spec.info.family == "encoder-decoder":
        return FastSeq2SeqScorer(model, spec.role, compute)
    return FastStackScorer(model, spec.role, compute, spec.info.family)


@torch.no_grad()
def _probed(scorer: Scorer, trees: list[Tree]) -> Tensor:
    with scorer.patched():
        return scorer(trees).per_token


def load_reference(
    reference: ModelInfo, policy: ModelSpec, options: ModelOptions, distributed: Distributed | None = None
) -> Scorer:
    """It gets the policy's very tokens, and gets the same rows for any that were added."""
    require_role(reference, "policy")
    if problem := why_not_a_reference(reference, policy):
        raise PreftuneError(
            f"{reference.name} {problem}.", "Give --ref_model the model that the policy was trained from."
        )
    return load_scorer(reference, policy, options, distributed)


def load_checked_reference(reference: ModelInfo, policy: ModelSpec, options: ModelOptions) -> Scorer:
    """With a warning if it is the one of the policy's run by name, but no longer by its weights."""
    scorer, record = load_reference(reference, policy, options), policy.info.record
    if record and reference.name == record.reference and has_a_fingerprint(policy, scorer.compute):
        warn_if_replaced(f"the reference {reference.name}", record.reference_fingerprint, scorer.model)
    return scorer


def why_not_a_reference(reference: ModelInfo, policy: ModelSpec) -> str | None:
    if reference.family != policy.info.family:
        return f"is of another family ({reference.family}) than the policy ({policy.info.family})"
    if reference.positions and reference.positions < policy.processor.config.max_length:
        return f"has only {reference.positions} positions, fewer than --max_length"
    if reference.name == policy.info.name or not getattr(reference.live, "name_or_path", True):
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
