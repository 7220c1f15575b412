"""Choose the path: the fast one where it is known to work and proves it on this model, else the plain."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from preftune.console import say
from preftune.data.trees import Tokens, Tree
from preftune.errors import first_line
from preftune.models.blueprint import Blueprint
from preftune.models.devices import Compute
from preftune.models.families import why_not_fast
from preftune.models.fast import FastScorer
from preftune.models.fast_seq2seq import FastSeq2SeqScorer
from preftune.models.fast_stack import FastStackScorer
from preftune.models.origin import unwrap
from preftune.models.plain import PlainScorer
from preftune.models.scorer import Scorer
from preftune.options.common import ModelOptions

# Relative to the largest score. Half precision differs that much between any two kernels.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_PROBE_TEXT = "Water boils sooner in a covered pot, and the tea is ready before the toast has browned."


@contextmanager
def open_scorer(
    model: Any, blueprint: Blueprint, options: ModelOptions, compute: Compute
) -> Iterator[Scorer]:
    model.eval()
    body = unwrap(model)
    scorer: Scorer = PlainScorer(body, blueprint.role, compute)
    with ExitStack() as stack:
        if options.fast_path:
            obstacle = why_not_fast(body)
            if obstacle is None:
                fast = _fast_scorer(body, blueprint, compute)
                obstacle = _disagreement(fast, scorer, _probe_trees(blueprint))
            if obstacle is None:
                scorer = fast
                stack.enter_context(fast.engaged())
                if options.attn_implementation:
                    say(
                        "note",
                        "the fast path has its own attention; --attn_implementation is for --fast_path=False",
                    )
            else:
                say(
                    "note",
                    f"using the slower, plain path instead of the fast one: {obstacle}",
                )
        yield scorer


def _fast_scorer(model: Any, blueprint: Blueprint, compute: Compute) -> FastScorer:
    if blueprint.origin.family == "encoder-decoder":
        return FastSeq2SeqScorer(model, blueprint.role, compute)
    return FastStackScorer(model, blueprint.role, compute, blueprint.origin.family)


@torch.no_grad()
def _disagreement(fast: FastScorer, plain: Scorer, trees: list[Tree]) -> str | None:
    expected = plain(trees).values
    try:
        with fast.engaged():
            difference = float((fast(trees).values - expected).abs().max())
    except Exception as error:  # whatever a model or a release does differently, the plain path is there
        return f"its probe failed ({first_line(error)})"
    if not difference <= _TOLERANCE[fast.compute.dtype] * max(1, float(expected.abs().max())):
        return f"on a probe it differed from the model's own forward by {difference:.2g}"
    return None


def _probe_trees(blueprint: Blueprint) -> list[Tree]:
    """Two trees of unequal shape, so that a leak between rows or branches would show."""
    words = blueprint.tokenizer(_PROBE_TEXT, add_special_tokens=False)["input_ids"]
    ids = np.resize(words, min(16, blueprint.feeder.feeding.max_length)).astype(np.int32)
    start = Tokens.of(ids[:1] if blueprint.origin.family == "encoder-decoder" else [], scored=False)
    trees = []
    for row, fork in ((ids, len(ids) // 2), (ids[:0:-1].copy(), len(ids) // 4)):
        answers = (row[-1:], row[1:2]) if blueprint.role == "judge" else (row[fork:], row[: len(row) // 4])
        trees.append(Tree(row[:fork], tuple(start + Tokens.of(answer, scored=True) for answer in answers)))
    return trees
