"""GRPO and RLOO: a prompt's other completions take the place of a value head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal

from preftune.config.schema import About
from preftune.errors import PreftuneError
from preftune.methods.base import Losses
from preftune.methods.online import OnlineMethod, Rollout, centred, clipped_policy_loss, k3, probability_ratio
from preftune.tensors import torch

if TYPE_CHECKING:
    from preftune.data.trees import Item

_EPSILON = 1e-4
_CISPO_CAP = 5.0


def cispo_loss(log_probs: torch.Tensor, old: Rollout, cap: float, *, by_sequence: bool) -> Losses:
    """The ratio is capped and has no gradient, so no token loses its own (MiniMax 2025, eq. 4 and 5)."""
    ratio = probability_ratio(log_probs.detach(), old, by_sequence=by_sequence)
    capped = (ratio > cap) & (old.advantages != 0)
    metrics = {"clip_fraction": capped.float(), "step_kl": k3(old.log_probs, log_probs)}
    return Losses(old.weighted(-ratio.clamp(max=cap) * old.advantages * log_probs), metrics)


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
    loss_type: Annotated[
        Literal["dapo", "grpo", "dr_grpo", "cispo"],
        About(
            "dapo averages over tokens, grpo over completions, and dr_grpo over budgets; cispo caps the ratio"
        ),
    ] = "dapo"
    importance_sampling_level: Annotated[
        Literal["token", "sequence"], About("a ratio for each token, or one for each completion (GSPO)")
    ] = "token"
    dynamic_sampling: Annotated[
        bool, About("replace groups whose rewards are all equal with those of further prompts")
    ] = False
    max_sampling_rounds: Annotated[
        int, About("batches of prompts that it may sample in a step", at_least=1)
    ] = 4
    beta: Annotated[float, About("weight of the KL penalty", at_least=0)] = 0.04
    epsilon: Annotated[float, About("clips a token's probability ratio to 1 ± this", above=0)] = 0.2
    epsilon_high: Annotated[
        float | None,
        About("the same upwards (default: --epsilon); for cispo, the ratio's cap (default: 5)", above=0),
    ] = None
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
        if self.loss_type == "cispo" and (
            self.epsilon != GRPO.epsilon or (self.epsilon_high or _CISPO_CAP) <= 1
        ):
            raise PreftuneError(
                "cispo has no lower clip, and its --epsilon_high is the cap of the ratio itself.",
                "Remove --epsilon, and give --epsilon_high above 1.",
            )
        if self.max_sampling_rounds != GRPO.max_sampling_rounds and not self.dynamic_sampling:
            raise PreftuneError("--max_sampling_rounds is given alone.", "Add --dynamic_sampling.")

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

    @property
    def sampling_rounds(self) -> int:
        return self.max_sampling_rounds if self.dynamic_sampling else 1

    def num_items(self, items: Sequence[Item]) -> int:
        """Shao et al. 2024, eq. 3; Liu et al. 2025, listing 1; Yu et al. 2025, eq. 12."""
        assert self.max_new_tokens
        each = {"grpo": 1, "dr_grpo": self.max_new_tokens}.get(self.loss_type)
        return each * len(items) if each else super().num_items(items)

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
        by_sequence, low = self.importance_sampling_level == "sequence", self.epsilon
        if self.loss_type == "cispo":
            loss, metrics = cispo_loss(
                log_probs, old, self.epsilon_high or _CISPO_CAP, by_sequence=by_sequence
            )
        else:
            loss, metrics = clipped_policy_loss(
                log_probs, old, low, self.epsilon_high or low, by_sequence=by_sequence
            )
        if not self.rloo:
            loss = loss + self.beta * k3(log_probs, old.ref_log_probs)
        return Losses(loss / old.length_of_each() if self.loss_type == "grpo" else loss, metrics)
