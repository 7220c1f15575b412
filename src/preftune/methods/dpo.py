"""Direct preference optimisation and its close variants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Annotated, Any, Literal

from preftune.config.schema import About
from preftune.config.training import WinRateOptions
from preftune.console import quote
from preftune.data.examples import Pair
from preftune.errors import PreftuneError
from preftune.kinds import Ranking
from preftune.methods.base import Batch, ImplicitRewards, Losses, Method
from preftune.tensors import F, torch, wins

_RANKINGS: dict[str, Ranking] = {
    "ipo": "mean_implicit_reward",
    "sigmoid_norm": "mean_implicit_reward",
    "simpo": "mean_likelihood",
}
_BETAS = {"simpo": 2.0, "sigmoid_norm": 5.0}
_SMOOTHED = {"sigmoid", "sigmoid_norm", "robust", "simpo"}


def sigmoid_loss(margin: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Rafailov et al. 2023, eq. 7, where a label is wrong with probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


def hinge_loss(margin: torch.Tensor) -> torch.Tensor:
    """SLiC's loss on log-ratios to the reference (Liu et al. 2023)."""
    return F.relu(1 - margin)


def ipo_loss(gap: torch.Tensor, beta: float) -> torch.Tensor:
    """IPO (Azar et al. 2023), on the gap between per-token mean log-ratios."""
    return (gap - 1 / (2 * beta)) ** 2


def robust_loss(margin: torch.Tensor, flipped: float) -> torch.Tensor:
    """On average the loss of the true labels, if a share of them is `flipped` (Chowdhury et al. 2024)."""
    return (flipped * F.logsigmoid(-margin) - (1 - flipped) * F.logsigmoid(margin)) / (1 - 2 * flipped)


def apo_zero_loss(chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Raises the chosen completion's reward, and lowers the other's (D'Oosterlinck et al. 2024, eq. 7)."""
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def apo_down_loss(chosen: torch.Tensor, rejected: torch.Tensor) -> torch.Tensor:
    """Lowers both rewards, and the rejected completion's further (the same, eq. 8)."""
    return torch.sigmoid(chosen) + torch.sigmoid(rejected - chosen)


def _names_in(loss_type: str | list[str] | None) -> list[str]:
    return loss_type if isinstance(loss_type, list) else [loss_type or "sigmoid"]


def _leading(loss_type: str | list[str] | None) -> str:
    """Of several losses, the one that sets the ranking and the default beta."""
    return next((name for name in _names_in(loss_type) if name != "sft"), "sft")


@dataclass(frozen=True, kw_only=True)
class DPO(WinRateOptions, Method):
    """DPO"""

    name = "dpo"
    title = "DPO"
    kinds = (Pair,)
    full_learning_rate = 5e-6
    loss_options = ("label_smoothing", "simpo_gamma", "sft_weight", "loss_weights")

    loss_type: Annotated[
        Literal["sigmoid", "ipo", "hinge", "simpo", "sigmoid_norm", "robust", "apo_zero", "apo_down", "sft"]
        | list[str],
        About("one, or several to add up; simpo needs no reference", several=True),
    ] = "sigmoid"
    loss_weights: Annotated[list[float] | None, About("one for each loss (default: 1 each)", at_least=0)] = (
        None
    )
    beta: Annotated[
        float | None,
        About(
            "higher stays closer to the reference (default: 0.1; 2 for simpo, 5 for sigmoid_norm)", above=0
        ),
    ] = None
    label_smoothing: Annotated[
        float,
        About(
            "share of labels taken to be wrong (sigmoid, sigmoid_norm, robust, simpo)", at_least=0, below=0.5
        ),
    ] = 0.0
    simpo_gamma: Annotated[float, About("simpo's target margin", at_least=0)] = 0.5
    sft_weight: Annotated[
        float, About("weight of the chosen completion's per-token loss", aliases=("rpo_alpha",), at_least=0)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        names = _names_in(self.loss_type)
        if self.label_smoothing and not _SMOOTHED & set(names):
            raise PreftuneError(f"the {names[0]} loss has no label smoothing.", "Remove --label_smoothing.")
        if "robust" in names and not self.label_smoothing:
            raise PreftuneError(
                "the robust loss needs the share of labels that are wrong.", "Add --label_smoothing 0.1."
            )
        if self.simpo_gamma != DPO.simpo_gamma and "simpo" not in names:
            raise PreftuneError("--simpo_gamma is given for another loss.", "Add --loss_type simpo.")
        if _leading(names) == "sft":
            raise PreftuneError("the sft loss alone compares nothing.", "Add another, or use `preftune sft`.")
        if "simpo" in names and set(names) - {"simpo", "sft"}:
            raise PreftuneError("simpo has no reference, and the other losses have one.", "Use it alone.")
        if self.loss_weights and (len(self.loss_weights) != len(names) or not any(self.loss_weights)):
            raise PreftuneError(
                f"--loss_weights is {quote(self.loss_weights)}, for {' and '.join(names)}.",
                "Give one for each, and not all 0.",
            )
        if self.beta is None:
            object.__setattr__(self, "beta", _BETAS.get(_leading(names), 0.1))

    @property
    def ranking(self) -> Ranking:
        return _RANKINGS.get(_leading(self.loss_type), "implicit_reward")

    @property
    def reward_scale(self) -> float | None:
        return self.beta if _leading(self.loss_type) in ("sigmoid", "robust") else None

    @classmethod
    def implicit_rewards(cls, options: Mapping[str, Any]) -> ImplicitRewards | None:
        """apo_down means to make both less likely."""
        kind = _leading(options.get("loss_type"))
        logged = ImplicitRewards(
            ("chosen_reward", "rejected_reward"), kind in _RANKINGS, "add --sft_weight 0.2"
        )
        return None if kind in ("simpo", "apo_down") else logged

    def loss(self, batch: Batch) -> Losses:
        assert self.beta is not None
        names = _names_in(self.loss_type)
        weighted = zip(self.loss_weights or [1.0] * len(names), names, strict=True)
        loss = reduce(add, (weight * self._loss_of(name, batch, self.beta) for weight, name in weighted))
        log_ratios = _log_ratios(_leading(names), batch)
        return Losses(
            loss + self.sft_weight * self._loss_of("sft", batch, self.beta),
            {
                "accuracy": wins(log_ratios),
                "chosen_reward": self.beta * log_ratios[:, 0],
                "rejected_reward": self.beta * log_ratios[:, 1],
                "chosen_logp": batch.logps[:, 0],
                "rejected_logp": batch.logps[:, 1],
            },
        )

    def _loss_of(self, name: str, batch: Batch, beta: float) -> torch.Tensor:
        if name == "sft":
            return -(batch.logps / batch.lengths)[:, 0]
        chosen, rejected = _log_ratios(name, batch).unbind(1)
        margin = beta * (chosen - rejected)
        match name:
            case "simpo":  # Meng et al. 2024
                return sigmoid_loss(margin - self.simpo_gamma, self.label_smoothing)
            case "robust":
                return robust_loss(margin, self.label_smoothing)
            case "hinge":
                return hinge_loss(margin)
            case "ipo":
                return ipo_loss(chosen - rejected, beta)
            case "apo_zero":
                return apo_zero_loss(beta * chosen, beta * rejected)
            case "apo_down":
                return apo_down_loss(beta * chosen, beta * rejected)
        return sigmoid_loss(margin, self.label_smoothing)  # sigmoid_norm is Tülu 3's (Lambert et al. 2024)


def _log_ratios(name: str, batch: Batch) -> torch.Tensor:
    """[pairs, 2], as that loss reads them: without a reference for simpo, and for some per token."""
    log_ratios = batch.logps if name == "simpo" else batch.logps - batch.ref_logps
    return log_ratios / batch.lengths if name in _RANKINGS else log_ratios
