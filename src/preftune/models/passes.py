"""Cut trees into forward passes by their tokens, and score many without gradients."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from preftune.data.trees import Item, Tree
from preftune.errors import NotFinite
from preftune.models.scorer import Scorer
from preftune.progress import progress


def cut_into_passes(trees: Sequence[Tree], scorer: Scorer) -> list[list[int]]:
    """Indices, longest rows first. A row that is over the budget by itself goes alone."""
    passes: list[list[int]] = []
    room = depth = 0
    for index in sorted(range(len(trees)), key=lambda index: -trees[index].depth):
        if scorer.cost(trees[index], depth) > room or not passes:
            passes.append([])
            room, depth = scorer.compute.max_batch_tokens, trees[index].depth
        passes[-1].append(index)
        room -= scorer.cost(trees[index], depth)
    return passes


@torch.no_grad()
def score_trees(
    scorer: Scorer, trees: Sequence[Tree], advance: Callable[[int, str], None] | None = None
) -> Tensor:
    """[trees, branches] on the CPU, in the order given. Trees with the same prefix share its work."""
    groups = _sharing_a_prefix(trees, scorer)
    merged = [Tree.joined([trees[index] for index in group]) for group in groups]
    totals = torch.empty(len(trees), len(trees[0].branches))
    for part in cut_into_passes(merged, scorer):
        rows = [index for number in part for index in groups[number]]
        totals[rows] = scorer([merged[number] for number in part]).totals.view(len(rows), -1).cpu()
        if advance:
            advance(len(rows), "")
    return totals


def _sharing_a_prefix(trees: Sequence[Tree], scorer: Scorer) -> list[list[int]]:
    """Groups of indices, each within the budget of a pass."""
    by_prefix: dict[bytes, list[list[int]]] = defaultdict(list)
    latest: dict[bytes, Tree] = {}
    for index, tree in enumerate(trees):
        key = tree.prefix.tobytes()
        joined = Tree.joined([latest[key], tree]) if key in latest else None
        if joined and scorer.cost(joined, joined.depth) <= scorer.compute.max_batch_tokens:
            by_prefix[key][-1].append(index)
            latest[key] = joined
        else:
            by_prefix[key].append([index])
            latest[key] = tree
    return [group for groups in by_prefix.values() for group in groups]


def score_all(scorer: Scorer, items: Sequence[Item], label: str) -> Tensor:
    """[rows, answers]: the branches of each row's tree, and then those of its aside."""
    trees = [tree for item in items for tree in item.trees]
    with progress(label, len(trees)) as advance:
        totals = score_trees(scorer, trees, advance).view(len(items), -1)
    if broken := (~totals.isfinite().all(1)).nonzero().flatten().tolist():
        raise NotFinite(
            f"the model's score is not finite for {name_rows([items[row] for row in broken])}.",
            "Try --dtype float32. If the model was being trained, lower --learning_rate.",
        )
    return totals


def name_rows(items: Sequence[Item], most: int = 8) -> str:
    places = list(dict.fromkeys(item.example.row.where for item in items))
    more = f"; and {len(places) - most:,} more" if len(places) > most else ""
    return "; ".join(places[:most]) + more
