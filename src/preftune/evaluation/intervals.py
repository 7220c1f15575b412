"""95% intervals. The unit that is drawn is a cluster of rows, such as those that share a prompt.

The variance is the cluster-robust one, corrected for clusters of unequal size (Bell and McCaffrey 2002).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtrit

from preftune.data.clusters import Clusters, clusters_of, keys_in
from preftune.data.examples import Demonstration, Example, recast

Interval = list[float]
Units = Clusters

_UPPER = 0.975
_FEWEST_FOR_THE_NORMAL = 40
"""With fewer rows, Wilson's interval misses an even chance up to 8% of the time."""


def units_of(examples: Sequence[Example], completions: Sequence[str] | None = None) -> Units:
    """With `completions`, each stands in for its example's own."""
    if completions is None:
        return clusters_of(keys_in(examples))
    rows = zip(examples, completions, strict=True)
    return clusters_of(keys_in(recast(Demonstration, example, completion=own) for example, own in rows))


@dataclass(frozen=True)
class Estimate:
    """A metric, and how far each row pulls it. Two on the same rows subtract to a paired difference."""

    value: float
    pulls: NDArray[np.float64]

    @classmethod
    def mean(cls, values: ArrayLike) -> Self:
        return cls.ratio(values, np.ones_like(values))

    @classmethod
    def ratio(cls, totals: ArrayLike, sizes: ArrayLike) -> Self:
        top, bottom = np.asarray(totals, dtype=float), np.asarray(sizes, dtype=float)
        value = math.fsum(top) / bottom.sum()
        return cls(float(value), (top - value * bottom) / bottom.sum())

    @classmethod
    def auc(cls, values: ArrayLike, labels: ArrayLike) -> Self:
        """How often a good completion is ahead of a bad one, a tie counting half (DeLong et al. 1988)."""
        scores, good = np.asarray(values), np.asarray(labels, dtype=bool)
        of_good = cls.mean(_share_below(scores[good], scores[~good]))
        pulls = np.empty(len(scores))
        pulls[good], pulls[~good] = of_good.pulls, -cls.mean(_share_below(scores[~good], scores[good])).pulls
        return cls(of_good.value, pulls)

    def __sub__(self, other: Self) -> "Estimate":
        return Estimate(self.value - other.value, self.pulls - other.pulls)

    def variance(self, units: Units) -> float:
        others = 1 - np.bincount(units) / len(units)  # a large cluster drags the estimate toward itself
        return float((np.square(np.bincount(units, self.pulls)) / np.where(others, others, 1)).sum())

    def interval(self, units: Units) -> Interval | None:
        """Student's. One cluster gives none."""
        if count_of(units) < 2:
            return None
        spread = _quantile(units) * math.sqrt(self.variance(units))
        return [self.value - spread, self.value + spread]


def share_interval(outcomes: ArrayLike, units: Units) -> Interval:
    """For the mean of wins (1), losses (0) and ties (½). On independent rows without ties, Wilson's (1927).

    Unlike the normal interval, it has a width at 0% and 100% too.
    """
    values = np.asarray(outcomes, dtype=float)
    rows, drawn, estimate = len(values), count_of(units), Estimate.mean(values)
    # Ties narrow it. Two decided rows are imagined, so that nothing but ties does not close it.
    undecided = float((values * (1 - values)).sum()) / (rows + 2)
    if drawn == rows:
        quantile = float(ndtri(_UPPER)) if rows >= _FEWEST_FOR_THE_NORMAL else _quantile(units)
        return _score_interval(estimate.value, rows, quantile, undecided)
    if drawn == 1:
        return [0.0, 1.0]
    if np.ptp(values):
        worth = rows * min(
            1.0, estimate.variance(np.arange(rows)) / (estimate.variance(units) or math.ulp(0))
        )
    else:  # nothing shows how alike a cluster's rows are, so they are taken to be copies
        worth = _effective_count(units)
    return _score_interval(estimate.value, worth, _quantile(units), undecided)


def balanced_accuracy(outcomes: NDArray[np.float64], signs: NDArray[Any], units: Units) -> dict[str, Any]:
    """The mean of the accuracies where the longer wins and where the shorter does. Length alone gets ½."""
    sides = [signs > 0, signs < 0]
    if not all(side.any() for side in sides):
        return {}
    longer, shorter = (Estimate.ratio(outcomes * side, side) for side in sides)
    mean = Estimate((longer.value + shorter.value) / 2, (longer.pulls + shorter.pulls) / 2)
    ends = [share_interval(outcomes[side], units[side]) for side in sides]
    # Where a side is all right or all wrong its variance is 0, so the sides' own intervals are averaged.
    interval = mean.interval(units) if longer.pulls.any() and shorter.pulls.any() else None
    interval = np.clip(interval or np.mean(ends, axis=0), 0, 1).tolist()
    return {"balanced_accuracy": mean.value, "balanced_interval": interval}


def corrected_share(predicted: ArrayLike, labels: ArrayLike, units: Units) -> tuple[float, Interval]:
    """A judge's share, corrected by people's `labels` on a random part of the rows. The others are NaN.

    This is PPI++ (Angelopoulos et al. 2023): the judge counts only as far as it predicts those labels.
    """
    judged, given = np.asarray(predicted, dtype=float), np.asarray(labels, dtype=float)
    known = ~np.isnan(given)
    own, theirs = judged[known], given[known]
    weight = float(np.clip(np.cov(own, theirs)[0, 1] / own.var(ddof=1), 0, 1)) if np.ptp(own) else 0.0
    if not weight or known.all():
        return float(theirs.mean()), share_interval(theirs, units[known])
    of_all, correction = Estimate.mean(weight * judged), Estimate.mean(theirs - weight * own)
    pulls = of_all.pulls.copy()
    pulls[known] += correction.pulls * math.sqrt(len(own) / max(1, len(own) - 2))
    share = float(np.clip(of_all.value + correction.value, 0.5 / len(judged), 1 - 0.5 / len(judged)))
    # One more disagreement is imagined, since few labels may happen to show none.
    variance = Estimate(share, pulls).variance(units) + (weight / len(own)) ** 2
    return share, _score_interval(share, share * (1 - share) / variance, _quantile(units[known]), 0)


def auc_interval(auc: Estimate, units: Units, labels: ArrayLike) -> Interval:
    """As for a share of so many rows as would give its variance: at 0 and 1, those of the rarer class."""
    good = np.asarray(labels, dtype=bool)
    rarer = min(units[good], units[~good], key=_effective_count)
    if (variance := auc.variance(units)) < 1e-20:
        return share_interval([auc.value] * len(rarer), rarer)
    return _score_interval(auc.value, auc.value * (1 - auc.value) / variance, _quantile(rarer), 0)


def gain_interval(outcomes: ArrayLike, earlier: ArrayLike, units: Units) -> Interval:
    """For the difference between two shares on the same rows."""
    after, before = np.asarray(outcomes, dtype=float), np.asarray(earlier, dtype=float)
    if (before == 0.5).all():
        return [end - 0.5 for end in share_interval(after, units)]
    return [2 * end - 1 for end in share_interval((after - before + 1) / 2, units)]


def _score_interval(share: float, rows: float, quantile: float, undecided: float) -> Interval:
    """The shares p from which the one seen is at most `quantile` deviations away, at p's own variance."""
    weight = quantile**2 / rows
    centre = (share + weight / 2) / (1 + weight)
    spread = math.sqrt(max(0.0, centre**2 - (share**2 + weight * undecided) / (1 + weight)))
    return [max(0.0, min(centre - spread, share)), min(1.0, max(centre + spread, share))]


def _share_below(values: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    ordered = np.sort(others)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / (2 * len(others))


def count_of(units: Units) -> int:
    return len(np.unique(units))


def _effective_count(units: Units) -> float:
    """So many clusters of one size would be worth as much (Kish 1965)."""
    return len(units) ** 2 / float(np.square(np.bincount(units)).sum())


def _quantile(units: Units) -> float:
    return float(stdtrit(max(1, _effective_count(units) - 1), _UPPER))


def smallest_gain(clusters: int) -> float:
    """In a share that starts at one half: what so many clusters show four times in five."""
    return float(ndtri(_UPPER) + ndtri(0.8)) / (2 * math.sqrt(clusters))
