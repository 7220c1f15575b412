"""Draw rows so that each source, or each value of a column, gets its share of an epoch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from preftune.console import count, quote, say
from preftune.data.fields import score_of
from preftune.errors import PreftuneError
from preftune.options.training import MixOptions

_CYCLES = 5  # keeps their random numbers apart from all others


@dataclass(frozen=True)
class Mixture:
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
