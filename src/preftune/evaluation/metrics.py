"""Who wins a pair. The losses log these too, so nothing heavy is imported here."""

from __future__ import annotations

from statistics import fmean

from preftune.lazy import torch


def wins(preference: torch.Tensor) -> torch.Tensor:
    """From [pairs, 2]: 1 where the chosen answer is ahead, 0 where it is behind, and ½ for a tie."""
    chosen, rejected = preference.detach().unbind(1)
    tied = torch.isclose(chosen, rejected, rtol=1e-6, atol=1e-7)  # equal but for rounding
    return torch.where(tied, 0.5, (chosen > rejected).float())


def accuracy(preference: torch.Tensor) -> float:
    return fmean(wins(preference).tolist())


def order_figures(chosen_first: torch.Tensor, chosen_second: torch.Tensor) -> dict[str, float]:
    """From a judge's two verdicts on each pair, as [pairs, 2] with the chosen answer's label in front."""
    first, second = wins(chosen_first).double(), wins(chosen_second).double()
    return {
        "single_order_accuracy": float((first + second).mean() / 2),
        "consistency": float(((first == second) & (first != 0.5)).double().mean()),
        "share_a": float((first + 1 - second).mean() / 2),
    }
