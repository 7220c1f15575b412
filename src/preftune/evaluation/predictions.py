"""Labelled examples as a linear problem, and how good its cross-validated predictions are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from preftune.data.examples import Example, Labelled, Pair
from preftune.data.transcripts import log_lengths
from preftune.evaluation.intervals import (
    Estimate,
    Units,
    auc_interval,
    balanced_accuracy,
    share_interval,
    units_of,
)
from preftune.evaluation.linear import FOLDS, Problem, Values
from preftune.kinds import Metrics


def problem_of(
    examples: Sequence[Example], features: Any, *, by_score: bool, length_control: bool = False
) -> Problem:
    """`features` has a row for each completion. `by_score` fits the scores of the rows that have one."""
    size, first = len(examples), examples[0]
    if isinstance(first, Pair):
        features, targets, controls = features[::2] - features[1::2], np.ones(size), np.empty((size, 0))
    else:
        labelled = [own for own in examples if isinstance(own, Labelled)]
        by_score = by_score and all(own.score is not None for own in labelled)
        targets = np.array([own.score if by_score else own.good for own in labelled], dtype=float)
        controls = np.ones((size, 1))
    controls = np.column_stack([controls, length_terms(examples)]) if length_control else controls
    offsets = -np.array([own.margin if by_score and isinstance(own, Pair) else 0.0 for own in examples])
    return Problem(
        features, targets, controls, offsets, units_of(examples), by_score and not isinstance(first, Pair)
    )


def length_terms(examples: Sequence[Example]) -> Values:
    """A completion's log length; of a pair, the chosen one's less the rejected one's."""
    lengths = np.array([*map(log_lengths, examples)])
    return lengths[:, 0] - lengths[:, 1:].sum(1)


@dataclass(frozen=True)
class Predictions:
    """Pairs are measured by accuracy, and good and bad completions by AUC."""

    examples: Sequence[Example]
    units: Units
    values: Values

    def take(self, rows: Any) -> Self:
        examples = [self.examples[place] for place in np.flatnonzero(rows).tolist()]
        return type(self)(examples, self.units[rows], self.values[rows])

    @property
    def value(self) -> float:
        return self._estimate.value

    def metrics(self) -> Metrics:
        lengths = length_terms(self.examples)
        by_length = replace(self, values=lengths).value
        metrics: Metrics = {
            "n": len(self.examples),
            "value": self.value,
            "by_length": max(by_length, 1 - by_length),
        }
        if not self._has_pairs:
            return metrics | {
                "metric": "auc",
                "interval": auc_interval(self._estimate, self.units, self._labels),
            }
        metrics |= {"metric": "accuracy", "interval": share_interval(self._outcomes, self.units)}
        return metrics | balanced_accuracy(self._outcomes, np.sign(lengths), self.units)

    def curve(self, on_fewer: dict[float, Values]) -> Metrics:
        """The metric by the rows that each fit saw, and what the last doubling of them gained."""
        points = {share: replace(self, values=values) for share, values in on_fewer.items()} | {1.0: self}
        gain, seen = self._estimate - points[0.5]._estimate, len(self.examples) * (1 - 1 / FOLDS)
        return {
            "curve": [[round(share * seen), own.value] for share, own in points.items()],
            "doubling_gain": gain.value,
            "doubling_gain_interval": gain.interval(self.units),
        }

    @property
    def _has_pairs(self) -> bool:
        return isinstance(self.examples[0], Pair)

    @property
    def _outcomes(self) -> Values:
        return (1 + np.sign(self.values)) / 2

    @property
    def _labels(self) -> list[bool]:
        return [isinstance(own, Labelled) and own.good for own in self.examples]

    @property
    def _estimate(self) -> Estimate:
        return Estimate.mean(self._outcomes) if self._has_pairs else Estimate.auc(self.values, self._labels)
