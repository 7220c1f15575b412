"""The processes of one run. Each has all rows and decides alike; only the models' work is divided."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from preftune.errors import PreftuneError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. A team of one talks to nobody."""

    rank: int = 0
    size: int = 1

    @classmethod
    def launched(cls) -> "Team":
        """As torchrun and `accelerate launch` describe it."""
        size = int(os.environ.get("WORLD_SIZE", "1"))
        return cls(int(os.environ.get("RANK", "0")), size) if size > 1 else cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, own: T) -> list[T]:
        if self.size == 1:
            return [own]
        from accelerate.utils import gather_object

        return gather_object([own])

    def each(self, work: Callable[[], T]) -> list[T]:
        """What every process made of it. If one fails, all do, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        result: T | PreftuneError
        try:
            result = work()
        except PreftuneError as error:
            result = error
        results = []
        for other in self.gather(result):
            if isinstance(other, PreftuneError):
                raise other
            results.append(other)
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Done by one process for all."""
        return self.each(lambda: [work()] if self.leads else [])[0][0]

    def shares(self, costs: Sequence[int]) -> list[list[int]]:
        """For each process, the places of its part of some work. The dearest piece goes to the least busy."""
        shares: list[list[int]] = [[] for _ in range(self.size)]
        loads = [0] * self.size
        for place in sorted(range(len(costs)), key=lambda place: -costs[place]):
            rank = loads.index(min(loads))
            shares[rank].append(place)
            loads[rank] += costs[place]
        return [sorted(share) for share in shares]
