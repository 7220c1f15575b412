"""Odds-ratio preference optimisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from preftune.config.schema import About
from preftune.config.training import WinRateOptions
from preftune.data.examples import Pair
from preftune.kinds import Ranking
from preftune.methods.base import Batch, Losses, Method
from preftune.tensors import F, torch, wins

_NEAREST_TO_CERTAIN = -1e-7  # float32 rounds a smaller doubt to none


def log_odds(log_p: torch.Tensor) -> torch.Tensor:
    """log p − log(1 − p). The bound moves the value alone, so a certain completion still gets a gradient."""
    bounded = log_p + (log_p.clamp(max=_NEAREST_TO_CERTAIN) - log_p).detach()
    return bounded - torch.log(-torch.expm1(bounded))


def odds_ratio_loss(chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Per-pair loss from each completion's mean log-probability (Hong et al. 2024, eq. 7)."""
    return -F.logsigmoid(log_odds(chosen) - log_odds(rejected))


@dataclass(frozen=True, kw_only=True)
class ORPO(WinRateOptions, Method):
    """ORPO"""

    name = "orpo"
    title = "ORPO"
    kinds = (Pair,)
    full_learning_rate = 2e-5
    imitates = True
    loss_options = ("beta",)

    beta: Annotated[float, About("weight of the odds-ratio term; 0 leaves plain SFT", at_least=0)] = 0.1

    @property
    def ranking(self) -> Ranking:
        return "mean_likelihood"

    def loss(self, batch: Batch) -> Losses:
        means = batch.logps / batch.lengths
        chosen, rejected = means.unbind(1)
        penalty = odds_ratio_loss(chosen, rejected)
        return Losses(
            -chosen + self.beta * penalty,
            {
                "accuracy": wins(means),
                "nll_loss": -chosen,
                "odds_ratio_loss": penalty,
                "chosen_logp": batch.logps[:, 0],
                "rejected_logp": batch.logps[:, 1],
            },
        )
