"""Lay token trees out as one flat run, with no padding and each common beginning once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preftune.data.trees import Ids, Tokens, Tree, common_length

Indices = NDArray[np.int64]
Reading = Literal["next_tokens", "last_token", "first_token"]

_LEAST_SHARE = 1 / 16
"""Of a sequence. A token or two in common would spare less than a mask on its attention costs."""
_NO_IDS = np.empty(0, np.int32)


class Segment(NamedTuple):
    """Tokens that attend to one another, and to those at the places in `prefix`."""

    own: range
    prefix: range | Indices = range(0)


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


def is_worth_sharing(common: int, length: int) -> bool:
    return common >= _LEAST_SHARE * length


def pack(trees: Sequence[Tree], reading: Reading, *, share: bool = True, held: Ids = _NO_IDS) -> Packed:
    """To `share` is to lay the sequences out as one prefix tree of any depth, each after its closest kin.

    All begin with the `held` tokens, which were read earlier. Those have the places before 0.
    """
    paths = [path for tree in trees for path in tree.paths()]
    # The last token predicts nothing, so a policy need not read it.
    sequences = [path.ids[:-1] if reading == "next_tokens" else path.ids for path in paths]
    order = list(range(len(paths)))
    if share:  # downwards, so that a sequence that another contains adds no segment
        order.sort(key=lambda index: sequences[index].tobytes(), reverse=True)

    runs, segments, places = [], [], [np.empty(0, np.int64)] * len(paths)
    previous, before, end = held, np.arange(-len(held), 0), 0
    for index in order:
        ids = sequences[index]
        common = common_length(ids, previous) if share else 0
        common = common if is_worth_sharing(common, len(ids)) else len(held)
        own = range(end, end + len(ids) - common)
        if own:
            runs.append(ids[common:])
            segments.append(Segment(own, before[:common]))
        before = np.concatenate([before[:common], np.arange(own.start, own.stop)])
        previous, end = ids, own.stop
        places[index] = before

    def read(path: Tokens, own: Indices) -> Indices:
        if reading == "next_tokens":
            return own[np.flatnonzero(path.scored) - 1]
        return own[-1:] if reading == "last_token" else own[:1]

    return Packed(
        np.concatenate(runs),
        np.concatenate([len(prefix) + np.arange(len(own)) for own, prefix in segments]),
        segments,
        np.concatenate(list(map(read, paths, places))),
        np.concatenate([path.ids[path.scored] for path in paths]),
        places,
    )


def whole(ids: Ids) -> Tree:
    """One sequence, with nothing to score."""
    return Tree(_NO_IDS, (Tokens.of(ids, scored=False),))


def pack_apart(trees: Sequence[Tree]) -> tuple[Packed, Packed, list[Segment]]:
    """For an encoder-decoder: the sources, the targets, and which targets attend to which source."""
    sources = pack([whole(tree.prefix) for tree in trees], "first_token", share=False)
    targets = pack([Tree(_NO_IDS, tree.branches) for tree in trees], "next_tokens", share=False)
    edges = np.cumsum([0, *(sum(len(branch) - 1 for branch in tree.branches) for tree in trees)])
    crossings = [
        Segment(range(start, stop), source.own)
        for (start, stop), source in zip(pairwise(edges), sources.segments, strict=True)
    ]
    return sources, targets, crossings
