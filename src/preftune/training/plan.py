"""Which rows each update sees, and after which updates something happens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from preftune.options.training import TrainOptions
from preftune.training.mixture import Mixture


@dataclass(frozen=True)
class Plan:
    """Depends on the seed and the number of rows alone, never on devices or the token budget."""

    options: TrainOptions
    rows: int
    mixture: Mixture | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.options.rows_per_update)

    @property
    def steps(self) -> int:
        if self.options.max_steps > 0:
            return self.options.max_steps
        return math.ceil(self.options.num_train_epochs * self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        return self._in_steps(self.options.warmup_steps)

    def updates(self) -> Iterator[list[int]]:
        """An epoch's last update may be short."""
        size = self.options.rows_per_update
        orders = map(self._order, count())
        batches = (
            order[start : start + size].tolist() for order in orders for start in range(0, self.rows, size)
        )
        return islice(batches, self.steps)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        seed = self.options.seed
        rows = self.mixture.rows_of(seed, epoch) if self.mixture else np.arange(self.rows)
        return np.random.default_rng([seed, epoch]).permutation(rows)

    def coins(self, step: int, rows: list[int]) -> list[bool]:
        """For each row, a toss that is new in every epoch. Half of an epoch's come up true."""
        return _coins(self.options.seed, (step - 1) // self.steps_per_epoch, self.rows)[rows].tolist()

    def seed_of(self, purpose: str, *place: int) -> int:
        """Keyed by where the run stands, so that a checkpoint needs no generator's state."""
        return int(
            np.random.SeedSequence([self.options.seed, *purpose.encode(), *place]).generate_state(1)[0]
        )

    def rows_seen(self) -> list[int]:
        updates = islice(self.updates(), None if self.mixture else self.steps_per_epoch)
        return sorted({row for rows in updates for row in rows})

    def logs_at(self, step: int) -> bool:
        return step == self.steps or step % self._in_steps(self.options.logging_steps) == 0

    def evaluates_at(self, step: int) -> bool:
        options = self.options
        strategy = options.eval_strategy or ("steps" if options.eval_steps else "epoch")
        return step == self.steps or self._due(step, strategy, options.eval_steps or options.logging_steps)

    def saves_at(self, step: int) -> bool:
        options = self.options
        return self._due(
            step,
            options.save_strategy or ("steps" if options.save_steps else "no"),
            options.save_steps or 500,
        )

    def _due(self, step: int, strategy: str, every: float) -> bool:
        period = self.steps_per_epoch if strategy == "epoch" else self._in_steps(every)
        return strategy != "no" and step % period == 0

    def _in_steps(self, amount: float) -> int:
        return math.ceil(amount * self.steps if amount < 1 else amount)


@lru_cache(maxsize=1)
def _coins(seed: int, epoch: int, rows: int) -> NDArray[np.bool_]:
    generator = np.random.default_rng([seed, epoch, 1])
    return (generator.permutation(rows) + generator.integers(2)) % 2 == 1
