"""Proximal policy optimisation, with a value head on the policy."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated

from preftune.config.schema import About
from preftune.errors import PreftuneError
from preftune.methods.base import Losses
from preftune.methods.online import OnlineMethod, Rollout, all_equal, centred, clipped_policy_loss
from preftune.tensors import F, torch


def token_rewards(rollout: Rollout, rewards: torch.Tensor, kl_coef: float) -> torch.Tensor:
    """The KL penalty on every token, and the reward on the last (Ziegler et al. 2019)."""
    last = F.one_hot(rollout.mask.sum(1) - 1, rollout.mask.shape[1])
    return last * rewards[:, None] - kl_coef * rollout.ref_log_ratio


def gae(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """Generalised advantage estimates (Schulman et al. 2016), from rows with zeros after their ends."""
    advantages = rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += gamma * lam * advantages[:, token + 1]
    return advantages


def whitened(values: torch.Tensor) -> torch.Tensor:
    deviations = centred(values)
    return deviations / (deviations.square().mean().sqrt() + 1e-8)


def clipped_value_loss(values: torch.Tensor, old: Rollout, clip: float) -> torch.Tensor:
    """Half the larger of the clipped and the unclipped squared error."""
    clipped = values.clamp(old.values - clip, old.values + clip)
    return torch.maximum((values - old.returns) ** 2, (clipped - old.returns) ** 2) / 2


@dataclass(frozen=True, kw_only=True)
class PPO(OnlineMethod):
    """PPO"""

    name = "ppo"
    title = "PPO"
    full_learning_rate = 1.41e-5
    default_batch_size = 64
    has_value_head = True
    kl_flag = "--kl_coef"

    num_ppo_epochs: Annotated[
        int, About("passes over each step's completions", aliases=("ppo_epochs",), at_least=1)
    ] = 4
    kl_coef: Annotated[
        float, About("weight of the KL penalty, or its start", aliases=("init_kl_coef",), at_least=0)
    ] = 0.1
    adaptive_kl_target: Annotated[
        float | None, About("steer that weight towards this KL per completion", aliases=("target",), above=0)
    ] = None
    horizon: Annotated[int, About("completions over which it moves by at most a fifth", at_least=1)] = 10_000
    gamma: Annotated[float, About("discount per token", at_least=0, at_most=1)] = 1.0
    lam: Annotated[float, About("GAE's lambda: lower trusts the value head more", at_least=0, at_most=1)] = (
        0.95
    )
    cliprange: Annotated[float, About("clips a token's probability ratio to 1 ± this", above=0)] = 0.2
    cliprange_value: Annotated[float, About("clips the change in its value", above=0)] = 0.2
    vf_coef: Annotated[float, About("weight of the value loss", at_least=0)] = 0.1
    value_learning_rate: Annotated[
        float | None, About("the value head's peak learning rate (default: --learning_rate)", above=0)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.horizon != PPO.horizon and not self.adaptive_kl_target:
            raise PreftuneError(
                "--horizon is given, but the KL weight is fixed.", "Add --adaptive_kl_target."
            )
        if self.adaptive_kl_target and not self.kl_coef:
            raise PreftuneError("a KL weight of 0 cannot adapt.", "Raise --kl_coef.")
        if self.value_learning_rate and self.learning_rate == 0:
            raise PreftuneError(
                "--value_learning_rate is given, but nothing learns.", "Raise --learning_rate."
            )

    @property
    def value_head_rate(self) -> float:
        own, others = self.value_learning_rate, self.learning_rate
        return own / others if own and others else 1.0

    @property
    def initial_kl_coef(self) -> float:
        return self.kl_coef

    def next_kl_coef(self, weight: float, kl: float, completions: int) -> float:
        """Ziegler et al. 2019, section 2.2."""
        if not self.adaptive_kl_target:
            return weight
        error = min(max(kl / self.adaptive_kl_target - 1, -0.2), 0.2)
        return weight * (1 + error * min(1, completions / self.horizon))

    @property
    def epochs_per_step(self) -> int:
        return self.num_ppo_epochs

    def compute_advantages(
        self, rollout: Rollout, rewards: torch.Tensor, groups: list[list[int]], kl_coef: float
    ) -> tuple[Rollout, dict[str, float]]:
        mask = rollout.mask
        advantages = gae(token_rewards(rollout, rewards, kl_coef), rollout.values, self.gamma, self.lam)
        returns = advantages + rollout.values
        metrics = {"kl_coef": kl_coef}
        if not all_equal(returns[mask]):
            metrics["explained_variance"] = float(1 - advantages[mask].var() / returns[mask].var())
        advantages[mask] = whitened(advantages[mask])
        return replace(rollout, advantages=advantages.float(), returns=returns.float()), metrics

    def token_losses(self, log_probs: torch.Tensor, values: torch.Tensor | None, old: Rollout) -> Losses:
        assert values is not None
        policy = clipped_policy_loss(log_probs, old, self.cliprange, self.cliprange)
        value = clipped_value_loss(values, old, self.cliprange_value)
        metrics = {"policy_loss": policy.loss, "value_loss": value, **policy.metrics}
        return Losses(policy.loss + self.vf_coef * value, metrics)
