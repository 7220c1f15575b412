"""What a run is to learn from, and in which order, before its model is loaded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from preftune.data.trees import Item
from preftune.methods.base import Method
from preftune.methods.online import OnlineMethod
from preftune.training.checkpoints.resuming import Start
from preftune.training.checkpoints.sameness import digest_of_items
from preftune.training.loop import Course
from preftune.training.mixture import Mixture
from preftune.training.plan import Plan
from preftune.training.rig import Rig
from preftune.training.setup import Setup


class Syllabus(ABC):
    def __init__(self, method: Method, setup: Setup, items: Sequence[Item], held_out: Sequence[Item]) -> None:
        self.method, self.setup, self.items, self.held_out = method, setup, items, held_out
        self.plan = Plan(method, len(items), Mixture.of((item.example.stratum for item in items), method))

    def inputs(self) -> dict[str, Any]:
        """What a resumed run must have in common with the one that was begun, besides its options."""
        online = isinstance(self.method, OnlineMethod)
        parts = {"the training data": self.items, "the held-out data": self.held_out}
        return {name: digest_of_items(items, whole_rows=online) for name, items in parts.items()}

    @abstractmethod
    def begun(self, start: Start) -> AbstractContextManager[tuple[Rig, Course]]:
        """With the models loaded."""
