"""The loss and a method's figures, added up over passes and updates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from preftune.data.trees import Item
from preftune.methods.base import Losses, Method


@dataclass
class Tally:
    """Sums, so that means come out the same however the rows were divided."""

    sums: Counter[str] = field(default_factory=Counter)
    weights: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, parts: Sequence[Losses], weight: int) -> "Tally":
        columns = [torch.stack([part.loss, *part.figures.values()]).detach() for part in parts]
        loss, *figures = torch.cat(columns, dim=1).cpu().double()
        sums, weights = {"loss": float(loss.sum())}, {"loss": weight}
        for name, values in zip(parts[0].figures, figures, strict=True):
            sums[name], weights[name] = float(values.nansum()), int((~values.isnan()).sum())
        return cls(Counter(sums), Counter(weights))

    @classmethod
    def of_means(cls, figures: dict[str, float]) -> "Tally":
        return cls(Counter(figures), Counter(figures.keys()))

    def add(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        self.weights.update(other.weights)

    def means(self) -> dict[str, float]:
        """Without the figures that applied to no row."""
        return {name: total / self.weights[name] for name, total in self.sums.items() if self.weights[name]}


def total_weight(method: Method, items: Sequence[Item]) -> int:
    return sum(method.weight(item.tree.answer_lengths) for item in items)
