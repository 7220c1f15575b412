"""GRPO and RLOO: a prompt's other completions take the place of a value head."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from preftune.config.schema import About
from preftune.errors import PreftuneError
from preftune.methods.base import Losses
from preftune.methods.online import OnlineMethod, Rollout, centred, clipped_policy_loss, k3
from preftune.tensors import torch

_EPSILON = 1e-4


def leave_one_out(rewards: torch.Tensor) -> torch.Tensor:
    """Each reward less the mean of the others (Ahmadian et al. 2024)."""
    return centred(rewards) * len(rewards) / (len(rewards) - 1)


@dataclass(frozen=True, kw_only=True)
class GRPO(OnlineMethod):
    """GRPO"""

    name = "grpo"
    title = "GRPO"
    full_learning_rate = 1e-5
    kl_flag = "--beta"

    num_generations: Annotated[int, About("completions to each prompt", at_least=2)] = 8
    num_iterations: Annotated[int, About("passes over each step's completions", at_least=1)] = 1
    beta: Annotated[float, About("weight of the KL penalty", at_least=0)] = 0.04
    epsilon: Annotated[float, About("clips a token's probability ratio to 1 ± this", above=0)] = 0.2
    epsilon_high: Annotated[float | None, About("the same upwards (default: --epsilon)", above=0)] = None
    scale_rewards: Annotated[
        Literal["group", "batch", "none"] | None,
        About("whose deviation divides the advantages (default: group, or none with --rloo)"),
    ] = None
    mask_truncated_completions: Annotated[
        bool, About("a completion that its budget truncated counts in its group, but is not trained on")
    ] = False
    rloo: Annotated[bool, About("leave-one-out advantages, with the KL penalty in the reward")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rloo and self.scale_rewards not in (None, "none"):
            raise PreftuneError("RLOO does not scale its advantages.", "Remove --scale_rewards.")

    @property
    def initial_kl_coef(self) -> float:
        return self.beta

    @property
    def epochs_per_step(self) -> int:
        return self.num_iterations

    @property
    def completions_per_prompt(self) -> int:
        return self.num_generations

    @property
    def learns_from_advantages_alone(self) -> bool:
        return (self.rloo or not self.beta) and not self.router_aux_loss_coef

    def keeps_completion(self, *, finished: bool) -> bool:
        return finished or not self.mask_truncated_completions

    def compute_advantages(
        self, rollout: Rollout, rewards: torch.Tensor, groups: list[list[int]], kl_coef: float
    ) -> tuple[Rollout, dict[str, float]]:
        if self.rloo:
            rewards = rewards - kl_coef * rollout.ref_log_ratio.sum(1)
        advantages = torch.zeros_like(rewards)
        for group in groups:
            advantages[group] = self._advantages(rewards[group], rewards)
        return replace(rollout, advantages=advantages.float()[:, None] * rollout.mask), {}

    def _advantages(self, group: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
        """Shao et al. 2024, section 4.1.2."""
        if self.rloo:
            return leave_one_out(group)
        if self.scale_rewards == "none":
            return centred(group)
        return centred(group) / ((batch if self.scale_rewards == "batch" else group).std() + _EPSILON)

    def token_losses(self, log_probs: torch.Tensor, values: torch.Tensor | None, old: Rollout) -> Losses:
        policy = clipped_policy_loss(log_probs, old, self.epsilon, self.epsilon_high or self.epsilon)
        if self.rloo:
            return policy
        return policy._replace(loss=policy.loss + self.beta * k3(log_probs, old.ref_log_probs))
