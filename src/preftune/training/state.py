"""How far a run has come, as its checkpoints store it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from preftune.kinds import Metrics
from preftune.methods.base import MetricSums
from preftune.run_format import BEST_EVALUATION, METRIC_SUMS, TRAINER_STATE, from_stored, to_stored
from preftune.training.checkpoints import BestEvaluation, State


@dataclass
class TrainerState:
    step: int = 0
    seconds: float = 0.0
    """Spent on the reference, the rollouts and the updates, without evaluating and saving."""
    tokens: int = 0
    shared_tokens: int = 0
    evaluations: dict[str, Metrics] = field(default_factory=dict)
    best: BestEvaluation = field(default_factory=BestEvaluation)
    since_logged: MetricSums = field(default_factory=MetricSums)
    unlogged_metrics: Metrics | None = None
    """The last step's gradient norm and learning rate, until that step has been evaluated and logged."""
    unlogged_samples: list[dict[str, Any]] = field(default_factory=list)
    log_sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of each log that belong to this state. A resumed run truncates the rest."""

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - started

    def state_dict(self) -> State:
        best = to_stored(BEST_EVALUATION, vars(self.best))
        sums = to_stored(METRIC_SUMS, vars(self.since_logged))
        return to_stored(TRAINER_STATE, vars(self) | {"best": best, "since_logged": sums})

    @classmethod
    def from_state_dict(cls, stored: State) -> Self:
        fields = from_stored(TRAINER_STATE, stored)
        fields["best"] = BestEvaluation(**from_stored(BEST_EVALUATION, fields["best"]))
        sums = from_stored(METRIC_SUMS, fields["since_logged"])
        fields["since_logged"] = MetricSums(Counter(sums["sums"]), Counter(sums["counts"]))
        return cls(**fields)
