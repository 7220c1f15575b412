"""Lay token trees out as one flat run, with no padding and each shared prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preftune.data.trees import Ids, Tokens, Tree

Indices = NDArray[np.int64]
Reading = Literal["next_tokens", "last_token", "first_token"]


class Segment(NamedTuple):
    """Tokens that attend to one another, and to a prefix elsewhere in the run."""

    own: range
    prefix: range = range(0)


@dataclass(frozen=True)
class Packed:
    ids: Ids
    positions: Indices
    segments: list[Segment]
    read_at: Indices
    """The places whose hidden states the head needs, branch by branch."""
    targets: Ids
    """With `next_tokens`, the token that each of those places predicts."""
    paths: list[Indices]
    """For each branch, the places of its prefix and of its own tokens."""


def pack(trees: Sequence[Tree], reading: Reading) -> Packed:
    """`first_token` is for encoders: their prefix sees the completion too, so nothing can be shared."""
    runs: list[Ids] = []
    segments: list[Segment] = []
    read_at: list[Indices] = []
    targets: list[Ids] = []
    paths: list[Indices] = []

    def place(ids: Ids, prefix: range = range(0)) -> range:
        start = segments[-1].own.stop if segments else 0
        own = range(start, start + len(ids))
        if own:
            runs.append(ids)
            segments.append(Segment(own, prefix))
        return own

    for tree in trees:
        shares = reading != "first_token" and len(tree.branches) > 1
        prefix = place(tree.prefix) if shares else range(0)
        branches: Sequence[Tokens] = tree.branches if shares else tree.paths()
        for branch in branches:
            # The last token predicts nothing, so a policy need not read it.
            own = place(branch.ids[:-1] if reading == "next_tokens" else branch.ids, prefix)
            places = np.r_[prefix.start : prefix.stop, own.start : own.stop].astype(np.int64)
            if reading == "next_tokens":
                read_at.append(places[len(prefix) + np.flatnonzero(branch.scored) - 1])
            else:
                read_at.append(places[-1:] if reading == "last_token" else places[:1])
            targets.append(branch.ids[branch.scored])
            paths.append(places)

    positions = np.concatenate([len(segment.prefix) + np.arange(len(segment.own)) for segment in segments])
    return Packed(
        np.concatenate(runs), positions, segments, np.concatenate(read_at), np.concatenate(targets), paths
    )


def pack_apart(trees: Sequence[Tree]) -> tuple[Packed, Packed, list[Segment]]:
    """For an encoder-decoder: the sources, the targets, and which targets attend to which source."""
    nothing = trees[0].prefix[:0]
    sources = pack([Tree(nothing, (Tokens.of(tree.prefix, scored=False),)) for tree in trees], "first_token")
    targets = pack([Tree(nothing, tree.branches) for tree in trees], "next_tokens")
    edges = np.cumsum([0, *(sum(len(branch) - 1 for branch in tree.branches) for tree in trees)])
    crossings = [
        Segment(range(start, stop), source.own)
        for (start, stop), source in zip(pairwise(edges), sources.segments, strict=True)
    ]
    return sources, targets, crossings
