"""Training on rows that bring their own answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from preftune.data.trees import Item
from preftune.evaluation.figures import batch_of, describe
from preftune.methods.base import Losses
from preftune.models.cache import cached_scores
from preftune.models.passes import score_all, score_trees
from preftune.models.scorer import Scorer, Scores
from preftune.training.loop import Figures, Outcome, Step
from preftune.training.plan import Plan
from preftune.training.rig import Rig
from preftune.training.tally import Tally, total_weight


class Reference(NamedTuple):
    """The reference's scores, computed once, so that it need not stay in memory."""

    train: Tensor
    held_out: Tensor | None
    is_the_model: bool


def score_reference(
    scorer: Scorer, plan: Plan, items: Sequence[Item], held_out: Sequence[Item], clock: Outcome
) -> tuple[Tensor, Tensor | None]:
    seen = plan.rows_seen()
    with clock.timed():
        scores = cached_scores(scorer, [items[row] for row in seen], "reference")
    train = scores.new_full((len(items), scores.shape[1]), torch.nan)
    train[seen] = scores
    return train, cached_scores(scorer, held_out, "held-out reference") if held_out else None


@dataclass(frozen=True)
class OfflineCourse:
    rig: Rig
    items: Sequence[Item]
    held_out: Sequence[Item]
    reference: Reference | None

    def step(self, number: int, rows: list[int]) -> Step:
        method, learner = self.rig.method, self.rig.learner
        items = list(map(method.draw, (self.items[row] for row in rows), self.rig.plan.coins(number, rows)))
        reference = self.reference.train[rows] if self.reference else None
        aside = self._aside(items, reference)

        def losses(places: list[int], scores: Scores) -> Losses:
            part = [items[place] for place in places]
            own = None if reference is None else reference[places]
            batch = batch_of(part, scores.totals.view(len(part), -1), own)
            return method.losses(replace(batch, aside=aside))

        tally = learner.backward(items, losses)
        return Step(tally, sum(item.tree.size for item in items), learner.apply(items))

    def evaluate(self, number: int) -> Figures:
        method, reference = self.rig.method, self.reference
        known = reference.held_out if reference and reference.is_the_model and number == 0 else None
        scores = score_all(self.rig.scorer, self.held_out, "evaluating") if known is None else known
        batch = batch_of(self.held_out, scores, reference.held_out if reference else None)
        tally = Tally.of([method.losses(batch)], total_weight(method, self.held_out))
        return tally.means() | describe(batch, method.ranking)

    def _aside(self, items: Sequence[Item], reference: Tensor | None) -> Tensor | None:
        """Scored for the whole update before any of its passes, so that each of them sees the same."""
        asides = [item.aside for item in items if item.aside]
        if not asides:
            return None
        scores = score_trees(self.rig.scorer, asides)
        if reference is not None:
            scores -= reference[:, -scores.shape[1] :]
        return scores.to(self.rig.scorer.compute.device)
