"""Kahneman-Tversky optimisation, from completions labelled good or bad."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from preftune.config.schema import About
from preftune.config.training import WinRateOptions
from preftune.console import count, say
from preftune.data.examples import Example, Labelled, Pair
from preftune.data.unpairing import mismatched, unpaired
from preftune.errors import PreftuneError
from preftune.kinds import Ranking
from preftune.methods.base import Batch, ImplicitRewards, Losses, Method
from preftune.tensors import torch

if TYPE_CHECKING:
    from preftune.data.processors.base import Processor
    from preftune.data.trees import Item


def kto_loss(
    log_ratio: torch.Tensor, baseline: torch.Tensor, good: torch.Tensor, beta: float
) -> torch.Tensor:
    """Per-answer loss before its class's weight (Ethayarajh et al. 2024): 1 − σ(±β (Δ − z))."""
    gain = beta * (log_ratio - baseline)
    return torch.sigmoid(torch.where(good, -gain, gain))


@dataclass(frozen=True, kw_only=True)
class KTO(WinRateOptions, Method):
    """KTO"""

    name = "kto"
    title = "KTO"
    kinds = (Labelled, Pair)
    full_learning_rate = 5e-6
    loss_options = ("desirable_weight", "undesirable_weight")

    beta: Annotated[float, About("higher stays closer to the reference", above=0)] = 0.1
    desirable_weight: Annotated[
        float | None,
        About("weight of a good completion (default: so that both classes count the same)", at_least=0),
    ] = None
    undesirable_weight: Annotated[
        float | None,
        About("weight of a bad completion (if only one weight is given, the other is 1)", at_least=0),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.desirable_weight == self.undesirable_weight == 0:
            raise PreftuneError("both of KTO's weights are 0.", "Raise one, or leave both out.")

    @property
    def ranking(self) -> Ranking:
        return "implicit_reward"

    @property
    def reward_scale(self) -> float:
        return self.beta

    @classmethod
    def implicit_rewards(cls, options: Mapping[str, Any]) -> ImplicitRewards:
        return ImplicitRewards(("good_reward", "bad_reward"), False, "raise --desirable_weight")

    def prepare_dataset(self, items: Sequence[Item], processor: Processor) -> Sequence[Item]:
        """Each completion on its own, with a completion of another prompt as its auxiliary tree."""
        return mismatched(unpaired(items), processor, self.seed)

    def with_data_defaults(self, items: Sequence[Item]) -> Self:
        if self.loss_name:
            return self
        good = sum(_is_good(item.example) for item in items)
        bad = len(items) - good
        given = (self.desirable_weight, self.undesirable_weight)
        weights = [1.0 if weight is None else weight for weight in given]
        if given == (None, None) and good and bad:
            weights = [len(items) / (2 * number) for number in (good, bad)]  # their mean over the rows is 1
        say(
            "labels",
            f"{count(good, 'good completion')} at weight {weights[0]:.3g}, {bad:,} bad at {weights[1]:.3g}",
        )
        if not good or not bad:
            say(
                "warning",
                f"all completions are {'good' if good else 'bad'}, so there is no contrast to learn from",
            )
        elif not 0.5 * weights[1] * bad <= weights[0] * good <= 2 * weights[1] * bad:
            say(
                "warning",
                "one class counts over twice as much as the other; without weights they are balanced",
            )
        if items[0].auxiliary is None:
            say(
                "warning",
                "all completions have the same prompt, so none can be mismatched: KTO's baseline stays 0",
            )
        return replace(self, desirable_weight=weights[0], undesirable_weight=weights[1])

    def loss(self, batch: Batch) -> Losses:
        log_ratio = (batch.logps - batch.ref_logps)[:, 0]
        kl = log_ratio.new_zeros(()) if batch.auxiliary is None else batch.auxiliary.mean().clamp(min=0)
        good = batch.labels
        weight = torch.where(good, self.desirable_weight or 0.0, self.undesirable_weight or 0.0)
        reward = self.beta * log_ratio
        return Losses(
            weight * kto_loss(log_ratio, kl, good, self.beta),
            {
                "good_reward": reward.where(good, torch.nan),
                "bad_reward": reward.where(~good, torch.nan),
                "kl": kl.expand_as(reward),
            },
        )


def _is_good(example: Example) -> bool:
    return isinstance(example, Labelled) and example.good
