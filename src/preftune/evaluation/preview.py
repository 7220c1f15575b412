"""Rows as a model would read them, without loading its weights."""

import random
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from preftune.config.inference import CheckOptions
from preftune.data.examples import Example, Pair
from preftune.data.layouts.stream import Stream
from preftune.data.processors.base import Processor
from preftune.data.processors.clipping import clipped, size_of
from preftune.data.trees import Item, Tokens, Tree, shared_tokens
from preftune.errors import PreftuneError
from preftune.models.loading.info import require_role
from preftune.models.loading.locating import locate_model
from preftune.models.loading.spec import make_spec
from preftune.progress import progress

_UNLIMITED = 10**9
_ROWS_TRIED, _ROWS_IN_A_STEP = 2048, 8


def preview_tokens(
    examples: Iterable[Example], stream: Stream, forms: set[type], options: CheckOptions
) -> dict[str, Any]:
    info = locate_model(options)
    role = options.as_ or info.role or "reward"
    require_role(info, role, merging=True)
    if (role == "judge" and stream.kind is not Pair) or (role == "reward" and stream.kind is Example):
        raise PreftuneError(f"a {role} model cannot learn from {stream.layout}.", "Give it pairs.")
    processor = make_spec(info, role, options, forms=forms, training=True).processor
    untruncated = copy(processor)
    untruncated.config = replace(
        processor.config, max_length=_UNLIMITED, max_prompt_length=None, max_completion_length=None
    )
    budget, row_log = int(stream.kind is Example), stream.row_log
    lengths = []
    trees: list[Tree] = []
    shown: list[dict[str, Any]] = []
    items = processor.stream(
        examples,
        row_log,
        drop_overlong=options.overlong == "drop",
        training=not budget,
        completion_budget=budget,
    )
    with progress("tokenising", stream.rows) as advance:
        for item in items:
            truncated = any(
                row_log.noted.get(cut, [""])[-1] == item.example.row.where
                for cut in ("prompt_cut", "answer_cut")
            )
            short = clipped(item.example, processor.config.max_length, set())
            tree = (untruncated.encode_one(short, set(), budget) if truncated else item).tree
            # Of a huge row, only the ends are tokenised.
            scale = _size(item.example) / _size(short) if short is not item.example else 1
            lengths.append((round(scale * tree.max_seq_len), max(tree.completion_lengths)))
            if len(trees) < _ROWS_TRIED:
                trees.append(item.tree)
            if len(shown) < options.preview:
                shown.append(_shown(item, processor, apart=info.family == "encoder-decoder"))
            advance(1, "")
    whole, completion = np.percentile(lengths, [50, 90, 99, 100], axis=0, method="higher").T.tolist()
    names = ("median", "p90", "p99", "longest")
    tokens = {
        "row": dict(zip(names, whole, strict=True)),
        "answer": dict(zip(names, completion, strict=True)),
    }
    report = {"role": role, "max_length": processor.config.max_length, "tokens": tokens, "preview": shown}
    return report | ({"shared_fraction": _shared_fraction(trees)} if info.family == "decoder" else {})


def _shared_fraction(trees: list[Tree]) -> float:
    """In steps of the usual size, drawn at random."""
    drawn = random.Random(0).sample(trees, len(trees))
    steps = (drawn[start : start + _ROWS_IN_A_STEP] for start in range(0, len(drawn), _ROWS_IN_A_STEP))
    return sum(map(shared_tokens, steps)) / sum(tree.num_tokens for tree in trees)


def _size(example: Example) -> int:
    return 1 + size_of(example.prompt) + max(map(size_of, example.completions), default=0)


def _shown(item: Item, processor: Processor, *, apart: bool) -> dict[str, Any]:
    tree: Tree = item.tree
    names = (
        ["chosen", "rejected"]
        if len(tree.branches) == 2
        else ["answer" if item.example.completions else "prompt"]
    )
    texts = dict(zip(names, tree.branches if apart else tree.paths(), strict=True))
    source = {"source": Tokens.of(tree.prefix, scored=False)} if apart else {}
    return {"where": item.example.row.where} | {
        name: _stretches(own, processor) for name, own in (source | texts).items()
    }


def _stretches(tokens: Tokens, processor: Processor) -> list[dict[str, Any]]:
    """Each is decoded with all before it, since a token's text may depend on its place."""
    stretches, end, before = [], 0, ""
    for scored, run in groupby(tokens.scored.tolist()):
        end += len(list(run))
        text = processor.vocabulary.decode(tokens.ids[:end].tolist(), tags=True)
        stretches.append({"text": text[len(before) :], "scored": scored})
        before = text
    return stretches
