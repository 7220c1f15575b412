"""Divide trees among processes and micro-batches, keeping together those that begin alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from preftune.data.trees import Ids, Tree, common_length, sharing_order

if TYPE_CHECKING:
    from preftune.models.scoring.scorer import Scorer

_LEAST_HELD = 1 / 8
"""Of the token budget. A shorter prefix is not worth a pass of its own."""
_UNHELD = 2
"""The last tokens of a tree's prefix, where a head may read."""


class MicroBatch(NamedTuple):
    indices: list[int]
    """Of the trees that were given, in the order in which the scorer returns their branches."""
    trees: list[Tree]
    """Those trees, joined where they have the same prefix."""
    is_last: bool


class _Row(NamedTuple):
    place: int
    tree: Tree
    overlap: int
    """With the row before it in its group."""


_Rows = list[_Row]


class _Series(NamedTuple):
    """Micro-batches, and a prefix that is read once for all of them."""

    micro_batches: list[_Rows]
    held: Ids | None = None


def run_in_micro_batches(
    trees: Sequence[Tree], scorer: Scorer, run: Callable[[MicroBatch], None], *, training: bool = False
) -> None:
    """This rank's, padded with dummies so that all ranks make the same collective calls."""
    distributed = scorer.compute.distributed
    by_rank = [_planned(share, trees, scorer) for share in _shares(trees, scorer)]
    counts = [sum(len(series.micro_batches) for series in plan) for plan in by_rank]
    lockstep = scorer.sharded or (training and scorer.shards_gradients)
    left = max(counts) if lockstep else max(counts[distributed.rank], training)
    for series in by_rank[distributed.rank]:
        with nullcontext() if series.held is None else scorer.holding(series.held):
            for rows in series.micro_batches:
                left -= 1
                run(MicroBatch([row.place for row in rows], _joined(rows), is_last=not left))
    for after in reversed(range(left)):
        run(MicroBatch([], [min(trees, key=lambda tree: tree.num_tokens)], is_last=not after))


def _shares(trees: Sequence[Tree], scorer: Scorer) -> list[list[int]]:
    """Each rank's trees, in the order in which they share most."""
    order, distributed = sharing_order(trees), scorer.compute.distributed
    if distributed.world_size == 1:
        return [order]
    total = sum(
        _cost(rows, scorer) for rows in _groups(order, trees, scorer, scorer.compute.max_batch_tokens)
    )
    # Or one system prompt would make all rows one group, and leave the other ranks idle.
    groups = _groups(
        order, trees, scorer, min(total // distributed.world_size, scorer.compute.max_batch_tokens)
    )
    shares = distributed.partition([_cost(rows, scorer) for rows in groups])
    return [[row.place for index in share for row in groups[index]] for share in shares]


def _planned(order: list[int], trees: Sequence[Tree], scorer: Scorer) -> list[_Series]:
    groups = _groups(order, trees, scorer, scorer.compute.max_batch_tokens)
    plan = list(_with_held_prefixes(groups, scorer)) if scorer.can_hold else [_Series(groups)]
    others = [rows for series in plan if series.held is None for rows in series.micro_batches]
    return [*(series for series in plan if series.held is not None), _Series(_filled(others, scorer))]


def _groups(order: list[int], trees: Sequence[Tree], scorer: Scorer, budget: int) -> list[_Rows]:
    """Neighbours that overlap, as many as fit.

    What they share counts for half of the budget at most, or a long system prompt would leave each alone.
    """
    groups: list[_Rows] = []
    cost = depth = excused = 0
    for place in order:
        tree = trees[place]
        row = _Row(place, tree, scorer.overlap(tree, groups[-1][-1].tree) if groups else 0)
        if row.overlap:
            if tree.max_seq_len > depth:  # on the plain path, all would be padded to it
                depth = tree.max_seq_len
                cost = _cost(groups[-1], scorer, depth)
            cost += _cost([row], scorer, depth)
            excused = max(excused, row.overlap - budget // 2)
        if row.overlap and cost - excused <= budget:
            groups[-1].append(row)
        else:
            groups.append([row._replace(overlap=0)])
            cost, depth, excused = _cost(groups[-1], scorer), tree.max_seq_len, 0
    return groups


def _with_held_prefixes(groups: list[_Rows], scorer: Scorer) -> Iterator[_Series]:
    """A series takes in the next group as long as that spares more tokens in all."""
    least = max(1, _LEAST_HELD * scorer.compute.max_batch_tokens)
    series: list[_Rows] = []
    held = None
    for rows in groups:
        own = rows[0].tree.prefix
        for row in rows:
            own = own[: common_length(own, row.tree.prefix[:-_UNHELD])]
        if held is not None:
            common = common_length(held, own)
            spared, spared_without = common * len(series), len(held) * (len(series) - 1)
            if common >= least and spared > spared_without:
                series, held = [*series, rows], held[:common]
                continue
            yield _Series(series, held if len(series) > 1 else None)
        series, held = [rows], own
    yield _Series(series, held if len(series) > 1 else None)


def _filled(groups: list[_Rows], scorer: Scorer) -> list[_Rows]:
    """Longest rows first. A group that is over the budget by itself goes alone."""
    micro_batches: list[_Rows] = []
    room = depth = 0
    for rows in sorted(groups, key=lambda rows: (-_depth(rows), rows[0].place)):
        if not micro_batches or _cost(rows, scorer, depth) > room:
            micro_batches.append([])
            room, depth = scorer.compute.max_batch_tokens, _depth(rows)
        micro_batches[-1] += rows
        room -= _cost(rows, scorer, depth)
    return micro_batches


def _depth(rows: _Rows) -> int:
    return max(row.tree.max_seq_len for row in rows)


def _cost(rows: _Rows, scorer: Scorer, depth: int = 0) -> int:
    depth = depth or _depth(rows)
    return sum(scorer.cost(row.tree, depth, row.overlap) for row in rows)


def _joined(rows: _Rows) -> list[Tree]:
    by_prefix = groupby((row.tree for row in rows), key=lambda tree: tree.prefix.tobytes())
    return [Tree.joined(list(own)) for _, own in by_prefix]
