"""Online DPO (Guo et al. 2024): two completions to each prompt, of which the reward picks the chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Annotated

from preftune.config.schema import About
from preftune.errors import PreftuneError
from preftune.methods.base import Losses
from preftune.methods.dpo import sigmoid_loss
from preftune.methods.online import OnlineMethod, Rollout, centred
from preftune.tensors import torch

if TYPE_CHECKING:
    from preftune.data.trees import Item


@dataclass(frozen=True, kw_only=True)
class OnlineDPO(OnlineMethod):
    """Online DPO"""

    name = "online_dpo"
    title = "Online DPO"
    full_learning_rate = 5e-6
    kl_flag = "--beta"
    takes_sampler_log_probs = False

    beta: Annotated[float, About("higher stays closer to the reference", above=0)] = 0.1

    def __post_init__(self) -> None:
        if self.ref_model == "none":
            raise PreftuneError("online DPO needs a reference.", "Remove --ref_model.")
        super().__post_init__()
        for name in ("mini_batch_size", "target_kl", "vllm_importance_sampling_cap"):
            if getattr(self, name) != getattr(OnlineMethod, name):
                raise PreftuneError(
                    "online DPO makes one update a step, with no ratios or weights.", f"Remove --{name}."
                )

    @property
    def initial_kl_coef(self) -> float:
        return self.beta

    @property
    def epochs_per_step(self) -> int:
        return 1

    @property
    def completions_per_prompt(self) -> int:
        return 2

    @property
    def learns_from_advantages_alone(self) -> bool:
        return not self.router_aux_loss_coef

    def num_items(self, items: Sequence[Item]) -> int:
        return len(items)

    def compute_advantages(
        self, rollout: Rollout, rewards: torch.Tensor, groups: list[list[int]], kl_coef: float
    ) -> tuple[Rollout, dict[str, float]]:
        """The gradient of DPO's loss is a policy gradient, with ±β σ(−margin) as the advantage.

        So a pair need not share a micro-batch. `returns` spreads the loss itself over its tokens.
        """
        pairs = torch.tensor([*chain(*groups)]).view(-1, 2)  # a row may have been drawn twice
        signs = torch.stack([centred(pair).sign() for pair in rewards[pairs]]).float()
        margins = self.beta * (signs * rollout.ref_log_ratio.sum(1)[pairs]).sum(1, keepdim=True)
        advantages, losses = torch.zeros(2, len(rewards), 1)
        advantages[pairs, 0] = 2 * self.beta * signs * torch.sigmoid(-margins)  # the mean is over completions
        losses[pairs, 0] = signs.abs() * sigmoid_loss(margins, 0)
        shares = rollout.mask / rollout.mask.sum(1, keepdim=True)
        return replace(rollout, advantages=advantages * rollout.mask, returns=losses * shares), {}

    def token_losses(self, log_probs: torch.Tensor, values: torch.Tensor | None, old: Rollout) -> Losses:
        return Losses(old.returns - old.advantages * (log_probs - log_probs.detach()), {})
