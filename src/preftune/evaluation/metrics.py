"""Accuracy on pairs, with its uncertainty and its baseline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

from preftune.data.examples import Example
from preftune.data.transcripts import last_reply
from preftune.lazy import torch

_Z = NormalDist().inv_cdf(0.975)


def wins(preference: torch.Tensor) -> torch.Tensor:
    """From [pairs, 2]: 1 where the chosen answer is ahead, 0 where it is behind, and ½ for a tie."""
    chosen, rejected = preference.detach().unbind(1)
    tied = torch.isclose(chosen, rejected, rtol=1e-6, atol=1e-7)  # equal but for rounding
    return torch.where(tied, 0.5, (chosen > rejected).float())


def wilson_interval(share: float, n: int) -> list[float]:
    """95% (Wilson 1927). Unlike the normal interval, it has a width at 0% and 100% too."""
    centre = share + _Z**2 / (2 * n)
    spread = _Z * math.sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2))
    low, high = ((centre + sign * spread) / (1 + _Z**2 / n) for sign in (-1, 1))
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


def mean_interval(values: Sequence[float]) -> list[float]:
    """95%, by the normal approximation."""
    spread = _Z * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return [fmean(values) - spread, fmean(values) + spread]


def length_baseline(pairs: Sequence[Example]) -> float:
    """How often the chosen answer's last reply has more characters than the rejected one's."""
    lengths = ([len(last_reply(pair.prompt, answer)) for answer in pair.answers] for pair in pairs)
    return fmean(chosen > rejected for chosen, rejected in lengths)


def accuracy(preference: torch.Tensor) -> float:
    return fmean(wins(preference).tolist())


def pair_figures(pairs: Sequence[Example], preference: torch.Tensor) -> dict[str, Any]:
    share = accuracy(preference)
    return {
        "accuracy": share,
        "interval": wilson_interval(share, len(pairs)),
        "ties": int((wins(preference) == 0.5).sum()),
        "length_baseline": length_baseline(pairs),
    }


def order_figures(chosen_first: torch.Tensor, chosen_second: torch.Tensor) -> dict[str, float]:
    """From a judge's two verdicts on each pair, as [pairs, 2] with the chosen answer's label in front."""
    first, second = wins(chosen_first).double(), wins(chosen_second).double()
    return {
        "single_order_accuracy": float((first + second).mean() / 2),
        "consistency": float(((first == second) & (first != 0.5)).double().mean()),
        "share_a": float((first + 1 - second).mean() / 2),
    }


def area_under_curve(good: torch.Tensor, bad: torch.Tensor) -> float:
    """How often a good answer is ahead of a bad one, over all combinations. A tie counts half."""
    ordered = bad.sort().values
    beaten = torch.searchsorted(ordered, good) + torch.searchsorted(ordered, good, right=True)
    return float(beaten.double().mean() / (2 * len(bad)))
