"""Cut trees into forward passes by their tokens, and score many without gradients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from preftune.data.trees import Item, Tree
from preftune.errors import NotFinite
from preftune.models.scorer import Scorer, Scores
from preftune.progress import progress


class Pass(NamedTuple):
    rows: list[int]
    """Indices of the trees that were given, in the order in which the scorer returns their branches."""
    trees: list[Tree]
    """Those trees, joined where they have the same prefix."""


def cut_into_passes(trees: Sequence[Tree], scorer: Scorer) -> list[Pass]:
    """Longest rows first. A row that is over the budget by itself goes alone."""
    passes: list[Pass] = []
    room = depth = 0
    for rows, tree in sorted(_sharing_a_prefix(trees, scorer), key=lambda group: -group[1].depth):
        if scorer.cost(tree, depth) > room or not passes:
            passes.append(Pass([], []))
            room, depth = scorer.compute.max_batch_tokens, tree.depth
        passes[-1].rows.extend(rows)
        passes[-1].trees.append(tree)
        room -= scorer.cost(tree, depth)
    return passes


def _sharing_a_prefix(trees: Sequence[Tree], scorer: Scorer) -> list[tuple[list[int], Tree]]:
    """Groups of indices with their joined tree, each within the budget of a pass."""
    by_prefix: dict[bytes, list[tuple[list[int], Tree]]] = defaultdict(list)
    for index, tree in enumerate(trees):
        groups = by_prefix[tree.prefix.tobytes()]
        joined = Tree.joined([groups[-1][1], tree]) if groups and len(tree.prefix) else None
        if joined and scorer.cost(joined, joined.depth) <= scorer.compute.max_batch_tokens:
            groups[-1] = [*groups[-1][0], index], joined
        else:
            groups.append(([index], tree))
    return [group for groups in by_prefix.values() for group in groups]


@torch.no_grad()
def score_trees(
    scorer: Scorer, trees: Sequence[Tree], advance: Callable[[int, str], None] | None = None
) -> Tensor:
    """[trees, branches] on the CPU, in the order given."""
    totals = torch.empty(len(trees), len(trees[0].branches))
    for rows, joined in cut_into_passes(trees, scorer):
        totals[rows] = scorer(joined).totals.view(len(rows), -1).cpu()
        if advance:
            advance(len(rows), "")
    return totals


@torch.no_grad()
def score_tokens(scorer: Scorer, trees: Sequence[Tree]) -> Scores:
    """For trees of one branch: on the CPU, in the order given."""
    per_token = torch.zeros(len(trees), max(tree.answer_lengths[0] for tree in trees))
    values = None if scorer.value_head is None else torch.zeros_like(per_token)
    for rows, joined in cut_into_passes(trees, scorer):
        scores = scorer(joined)
        width = scores.per_token.shape[1]
        per_token[rows, :width] = scores.per_token.cpu()
        if values is not None:
            values[rows, :width] = scores.values.cpu()
    return Scores(per_token.sum(1), per_token, values)


def score_all(scorer: Scorer, items: Sequence[Item], label: str) -> Tensor:
    """[rows, answers]: the branches of each row's tree, and then those of its aside."""
    trees = [tree for item in items for tree in item.trees]
    with progress(label, len(trees)) as advance:
        totals = score_trees(scorer, trees, advance).view(len(items), -1)
    require_finite(totals, items)
    return totals


def require_finite(scores: Tensor, items: Sequence[Item], whose: str = "the model's") -> None:
    if broken := (~scores.isfinite().all(1)).nonzero().flatten().tolist():
        raise NotFinite(
            f"{whose} score is not finite for {name_rows([items[row] for row in broken])}.",
            "Try --dtype float32. If the model was being trained, lower --learning_rate.",
        )


def name_rows(items: Sequence[Item], most: int = 8) -> str:
    places = list(dict.fromkeys(item.example.row.where for item in items))
    more = f"; and {len(places) - most:,} more" if len(places) > most else ""
    return "; ".join(places[:most]) + more
