"""The plan of a run: the rows, the seeds and the learning rate of each step, and what is due after it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from preftune.config.training import MixOptions, TrainOptions
from preftune.console import count, quote, say
from preftune.data.clusters import Clusters
from preftune.data.fields import score_of
from preftune.errors import PreftuneError

_CYCLES = 5  # keeps their random numbers apart from all others


@dataclass(frozen=True)
class Mixture:
    """Draws rows so that each source, or each value of a column, gets its share of an epoch."""

    members: list[NDArray[np.int64]]
    quotas: list[int]

    @classmethod
    def of(cls, strata: Iterable[str], options: MixOptions) -> Self | None:
        """`strata` has one for each row, and is read only if there are weights."""
        if not options.source_weights and not options.weight_by:
            return None
        rows: dict[str, list[int]] = {}
        for row, stratum in enumerate(strata):
            rows.setdefault(stratum, []).append(row)
        weights = np.array(_weights(list(rows), options))
        total = sum(map(len, rows.values()))
        quotas = np.diff(np.round(total * weights.cumsum() / weights.sum()), prepend=0).astype(int).tolist()
        lines = (
            f"{name}: {count(len(own), 'row')}, {quota:,} drawn an epoch"
            for (name, own), quota in zip(rows.items(), quotas, strict=True)
        )
        say("mixing", "\n".join(lines))
        return cls([np.array(own) for own in rows.values()], quotas)

    def rows_of(self, seed: int, epoch: int) -> NDArray[np.int64]:
        """No row comes again until all of its stratum have come, in this epoch or in earlier ones."""
        drawn = []
        for number, (rows, quota) in enumerate(zip(self.members, self.quotas, strict=True)):
            first, start = divmod(epoch * quota, len(rows))
            cycles = range(first, first + (start + quota) // len(rows) + 1)
            orders = [
                np.random.default_rng([seed, cycle, _CYCLES, number]).permutation(rows) for cycle in cycles
            ]
            drawn.append(np.concatenate(orders)[start : start + quota])
        return np.concatenate(drawn)


@dataclass(frozen=True)
class Plan:
    """Depends on the seed and the number of rows alone, never on devices or the token budget."""

    options: TrainOptions
    num_rows: int
    """0 where the caller runs the loop and brings the rows."""
    mixture: Mixture | None = None
    clusters: Clusters | None = None
    """If given, an epoch's rows of one cluster follow one another."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(max(1, self.num_rows) / self.options.global_batch_size)

    @property
    def steps(self) -> int:
        if self.options.max_steps > 0:
            return self.options.max_steps
        return math.ceil(self.options.num_train_epochs * self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        return self._in_steps(self.options.warmup_steps)

    @cached_property
    def learning_rate(self) -> Callable[[int], float]:
        """As a function of the number of completed steps, so it has no state to be saved."""
        peak, shape = self.options.learning_rate, self.options.lr_scheduler_type
        assert peak is not None
        shape = "constant_with_warmup" if shape == "constant" else shape  # or transformers ignores a warm-up
        unused_optimizer = torch.optim.SGD([torch.zeros(())], lr=peak)
        floor = {"min_lr_rate": self.options.min_lr_rate} if shape == "cosine_with_min_lr" else None
        (factor,) = transformers.get_scheduler(
            shape, unused_optimizer, self.warmup_steps, self.steps, floor
        ).lr_lambdas
        return lambda taken: peak * factor(taken)

    def batches(self) -> Iterator[list[int]]:
        """The rows of each step. An epoch's last batch may be short."""
        size = self.options.global_batch_size
        orders = map(self._order, itertools.count())
        batches = (
            order[start : start + size].tolist()
            for order in orders
            for start in range(0, self.num_rows, size)
        )
        return islice(batches, self.steps)

    def _order(self, epoch: int) -> NDArray[np.int64]:
        seed = self.options.seed
        rows = self.mixture.rows_of(seed, epoch) if self.mixture else np.arange(self.num_rows)
        generator = np.random.default_rng([seed, epoch])
        rows = generator.permutation(rows)
        if self.clusters is None:
            return rows
        # A row that mixing draws again goes with its cluster's next turn, and not beside itself.
        drawn: dict[int, Iterator[int]] = defaultdict(itertools.count)
        turns = [(self.clusters[row], next(drawn[row])) for row in rows]
        distinct, owners = np.unique(turns, axis=0, return_inverse=True)
        return rows[np.argsort(generator.permutation(len(distinct))[owners.ravel()], kind="stable")]

    def spare_rows(self, step: int, used: list[int]) -> list[int]:
        """The other rows of the step's epoch, each once, in an order of the step's own."""
        rows = self._order((step - 1) // self.steps_per_epoch)
        rows = np.random.default_rng(self.seed_of("spare rows", step)).permutation(rows[~np.isin(rows, used)])
        return list(dict.fromkeys(rows.tolist()))

    def swaps(self, step: int, rows: list[int]) -> list[bool]:
        """For each row, whether a judge sees its pair swapped. In each epoch, another half of them are."""
        return _swaps(self.options.seed, (step - 1) // self.steps_per_epoch, self.num_rows)[rows].tolist()

    def seed_of(self, purpose: str, *place: int) -> int:
        """Keyed by where the run stands, so that a checkpoint needs no generator's state."""
        return int(
            np.random.SeedSequence([self.options.seed, *purpose.encode(), *place]).generate_state(1)[0]
        )

    def rows_seen(self) -> list[int]:
        updates = islice(self.batches(), None if self.mixture else self.steps_per_epoch)
        return sorted({row for rows in updates for row in rows})

    def logs_at(self, step: int) -> bool:
        return (
            not self.num_rows or step == self.steps or step % self._in_steps(self.options.logging_steps) == 0
        )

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
def _swaps(seed: int, epoch: int, rows: int) -> NDArray[np.bool_]:
    generator = np.random.default_rng([seed, epoch, 1])
    return (generator.permutation(rows) + generator.integers(2)) % 2 == 1


def _weights(names: list[str], options: MixOptions) -> list[float]:
    if options.source_weights and len(options.source_weights) != len(names):
        raise PreftuneError("a source has no row left to train on.", "Remove it, and its weight.")
    given = {str(name): score_of(weight) for name, weight in (options.weights or {}).items()}
    if given and given.keys() != set(names):
        raise PreftuneError(
            f"--weights has {quote(sorted(given), 200)}, "
            f"but {options.weight_by} has {quote(sorted(names), 200)}.",
            "Give each value one weight, which may be 0.",
        )
    by_value = [given.get(name, 1.0) for name in names]
    weights = options.source_weights or by_value
    usable = [weight for weight in weights if weight is not None and weight >= 0]
    if len(usable) < len(weights) or not any(usable):
        raise PreftuneError("the weights cannot be shares.", "Give numbers from 0 up, and not all 0.")
    return usable
