"""Prompts in, replies out: a sampler with the budgets, the seeds and the decoding of one command."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from preftune.data.replies.samples import Sample
from preftune.data.trees import Item
from preftune.errors import NotFinite
from preftune.models.loading.blueprint import Blueprint
from preftune.models.scoring.passes import name_rows
from preftune.models.writing.sampling import Request, Sampler
from preftune.progress import progress

T = TypeVar("T")

_REPLIES_AT_A_TIME = 128
_BUDGET, _SAMPLE = 2, 3  # the plan's order and coins have keys of their own


@dataclass(frozen=True)
class Writer:
    sampler: Sampler
    blueprint: Blueprint
    seed: int
    budgets: range

    def write(
        self,
        prompts: Sequence[Item],
        rows: Sequence[int],
        step: int,
        each: int,
        budgets: Sequence[int] | None = None,
    ) -> list[Sample]:
        """`each` replies to every prompt, in order. They depend on the seed, the step and the row."""
        budgets = budgets or [self._budget(step, row) for row in rows]
        requests = [
            Request(prompt.tree, budget, [(self.seed, step, _SAMPLE, row, sample) for sample in range(each)])
            for prompt, row, budget in zip(prompts, rows, budgets, strict=True)
        ]
        samples = [
            Sample.of(prompt, self.blueprint.feeder, *written)
            for prompt, replies in zip(prompts, self.sampler.write(requests), strict=True)
            for written in replies
        ]
        if broken := [s.item for s in samples if s.drawn and math.isnan(s.drawn.log_prob)]:
            raise NotFinite(
                f"the model's probabilities are not finite for {name_rows(broken)}.",
                "Try --dtype float32. If the model was being trained, lower --learning_rate.",
            )
        return samples

    def write_all(self, prompts: Sequence[Item], rows: Sequence[int], each: int, label: str) -> list[Sample]:
        """As `write` outside training, a part at a time."""
        samples = []
        with progress(label, len(prompts)) as advance:
            for part, numbers in zip(in_parts(prompts, each), in_parts(rows, each), strict=True):
                samples += self.write(part, numbers, 0, each)
                advance(len(part), "")
        return samples

    def _budget(self, step: int, row: int) -> int:
        return self.budgets[
            np.random.default_rng((self.seed, step, _BUDGET, row)).integers(len(self.budgets))
        ]


def in_parts(prompts: Sequence[T], each: int) -> Iterator[Sequence[T]]:
    """Large enough to fill a batch with `each` replies to a prompt, and small enough to show progress."""
    size = max(1, _REPLIES_AT_A_TIME // each)
    return (prompts[start : start + size] for start in range(0, len(prompts), size))
