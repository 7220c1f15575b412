"""Direct preference optimisation and its close variants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from preftune.config.schema import About
from preftune.config.training import WinRateOptions
from preftune.data.examples import Pair
from preftune.errors import PreftuneError
from preftune.kinds import Ranking
from preftune.methods.base import Batch, ImplicitRewards, Losses, Method
from preftune.tensors import F, torch, wins

_RANKINGS: dict[str, Ranking] = {
    "sigmoid": "implicit_reward",
    "hinge": "implicit_reward",
    "ipo": "mean_implicit_reward",
    "simpo": "mean_likelihood",
}


def sigmoid_loss(margin: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Rafailov et al. 2023, eq. 7, where a label is wrong with probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def hinge_loss(margin: torch.Tensor) -> torch.Tensor:
    """SLiC's loss on log-ratios to the reference (Liu et al. 2023)."""
    return F.relu(1 - margin)


def ipo_loss(gap: torch.Tensor, beta: float) -> torch.Tensor:
    """IPO (Azar et al. 2023), on the gap between per-token mean log-ratios."""
    return (gap - 1 / (2 * beta)) ** 2


@dataclass(frozen=True, kw_only=True)
class DPO(WinRateOptions, Method):
    """DPO"""

    name = "dpo"
    title = "DPO"
    kinds = (Pair,)
    full_learning_rate = 5e-6
    loss_options = ("label_smoothing", "simpo_gamma", "sft_weight")

    loss_type: Annotated[Literal["sigmoid", "ipo", "hinge", "simpo"], About("simpo needs no reference")] = (
        "sigmoid"
    )
    beta: Annotated[
        float | None, About("higher stays closer to the reference (default: 0.1, or 2 for simpo)", above=0)
    ] = None
    label_smoothing: Annotated[
        float, About("share of labels taken to be wrong (sigmoid and simpo)", at_least=0, below=0.5)
    ] = 0.0
    simpo_gamma: Annotated[float, About("simpo's target margin", at_least=0)] = 0.5
    sft_weight: Annotated[
        float, About("weight of the chosen completion's per-token loss", aliases=("rpo_alpha",), at_least=0)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing and self.loss_type in ("ipo", "hinge"):
            raise PreftuneError(
                f"the {self.loss_type} loss has no label smoothing.", "Remove --label_smoothing."
            )
        if self.simpo_gamma != DPO.simpo_gamma and self.loss_type != "simpo":
            raise PreftuneError("--simpo_gamma is given for another loss.", "Add --loss_type simpo.")
        if self.beta is None:
            object.__setattr__(self, "beta", 2.0 if self.loss_type == "simpo" else 0.1)

    @property
    def ranking(self) -> Ranking:
        return _RANKINGS[self.loss_type]

    @property
    def reward_scale(self) -> float | None:
        return self.beta if self.loss_type == "sigmoid" else None

    @classmethod
    def implicit_rewards(cls, options: Mapping[str, Any]) -> ImplicitRewards | None:
        kind = options.get("loss_type")
        logged = ImplicitRewards(("chosen_reward", "rejected_reward"), kind == "ipo", "add --sft_weight 0.2")
        return None if kind == "simpo" else logged

    def loss(self, batch: Batch) -> Losses:
        assert self.beta is not None
        log_ratios = batch.logps if self.loss_type == "simpo" else batch.logps - batch.ref_logps
        if self.loss_type in ("ipo", "simpo"):
            log_ratios = log_ratios / batch.lengths
        chosen, rejected = log_ratios.unbind(1)
        margin = self.beta * (chosen - rejected)
        match self.loss_type:
            case "sigmoid":
                loss = sigmoid_loss(margin, self.label_smoothing)
            case "simpo":  # Meng et al. 2024
                loss = sigmoid_loss(margin - self.simpo_gamma, self.label_smoothing)
            case "hinge":
                loss = hinge_loss(margin)
            case "ipo":
                loss = ipo_loss(chosen - rejected, self.beta)
        return Losses(
            loss - self.sft_weight * (batch.logps / batch.lengths)[:, 0],
            {
                "accuracy": wins(log_ratios),
                "chosen_reward": self.beta * chosen,
                "rejected_reward": self.beta * rejected,
                "chosen_logp": batch.logps[:, 0],
                "rejected_logp": batch.logps[:, 1],
            },
        )
