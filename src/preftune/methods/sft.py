"""Supervised fine-tuning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from preftune.config.training import WinRateOptions
from preftune.data.examples import Demonstration, Example, Labelled, Pair, recast
from preftune.data.row_log import RowLog
from preftune.kinds import Ranking
from preftune.methods.base import Batch, Losses, Method

if TYPE_CHECKING:
    from preftune.data.trees import Item


@dataclass(frozen=True, kw_only=True)
class SFT(WinRateOptions, Method):
    name = "sft"
    title = "SFT"
    kinds = (Demonstration, Pair, Labelled)
    full_learning_rate = 2e-5
    imitates = True

    @property
    def ranking(self) -> Ranking:
        return "likelihood"

    def select(self, example: Example, row_log: RowLog) -> Example | None:
        if isinstance(example, Labelled) and not example.good:
            row_log.drop(example.row, "bad_label")
            return None
        if isinstance(example, Pair | Labelled):
            return recast(Demonstration, example, completion=example.completions[0])
        return example

    def num_items(self, items: Sequence[Item]) -> int:
        return sum(item.tree.completion_lengths[0] for item in items)

    def loss(self, batch: Batch) -> Losses:
        return Losses(-batch.logps[:, 0], {})
