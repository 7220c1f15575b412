"""A win rate, and whether length explains it."""

from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from preftune.evaluation.intervals import Units, share_interval
from preftune.kinds import Metrics

_SIMILAR = 0.9
"""Two completions are of similar length if the shorter has this share of the longer's characters."""


def describe_wins(outcomes: NDArray[np.float64], sizes: NDArray[np.int64], units: Units) -> Metrics:
    """`outcomes` are the model's, from 0 to 1. `sizes` are its characters and the baseline's."""
    similar = sizes.min(1) >= _SIMILAR * sizes.max(1)
    metrics: Metrics = {
        "win_rate": fmean(outcomes),
        "interval": share_interval(outcomes, units),
        "wins": int((outcomes > 0.5).sum()),
        "ties": int((outcomes == 0.5).sum()),
        "losses": int((outcomes < 0.5).sum()),
        "similar_length_n": int(similar.sum()),
    }
    if similar.any():
        metrics["similar_length_win_rate"] = fmean(outcomes[similar])
        metrics["similar_length_interval"] = share_interval(outcomes[similar], units[similar])
    if (unequal := sizes[:, 0] != sizes[:, 1]).any():
        longer_wins = np.where(sizes[:, 0] > sizes[:, 1], outcomes, 1 - outcomes)[unequal]
        metrics["longer_wins"] = fmean(longer_wins)
        metrics["longer_wins_interval"] = share_interval(longer_wins, units[unequal])
        metrics["model_is_longer"] = fmean((sizes[:, 0] > sizes[:, 1])[unequal])
    return metrics
