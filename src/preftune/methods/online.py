"""What PPO and GRPO share: they learn from the policy's own completions, and their rewards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from preftune.config.sampling import RewardOptions
from preftune.config.schema import About
from preftune.config.training import PER_DEVICE, ReferenceOptions, Schedule
from preftune.data.examples import Example, Opening
from preftune.errors import PreftuneError
from preftune.kinds import Ranking
from preftune.methods.base import BaseMethod, Losses
from preftune.tensors import to_device, torch

if TYPE_CHECKING:
    from preftune.data.trees import Item

_LARGEST_EXPONENT = 10.0


@dataclass(frozen=True)
class Rollout:
    """A step's numbers from before its updates: [completions, tokens], padded with zeros on the right."""

    mask: torch.Tensor
    log_probs: torch.Tensor
    ref_log_probs: torch.Tensor
    values: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor

    @property
    def ref_log_ratio(self) -> torch.Tensor:
        """Its sum over a completion estimates the KL divergence from the reference."""
        return self.log_probs - self.ref_log_probs

    def flat_tokens(self, rows: list[int], device: torch.device) -> Self:
        """The same fields in one dimension: the real tokens of these completions, one after another."""
        columns = {field.name: getattr(self, field.name)[rows][self.mask[rows]] for field in fields(self)}
        return replace(self, **{name: to_device(column, device) for name, column in columns.items()})

    def replace_old(self, rows: list[int], tokens: Self) -> None:
        """Overwrite these completions' log-probabilities and values with those of their `flat_tokens`."""
        for whole, own in ((self.log_probs, tokens.log_probs), (self.values, tokens.values)):
            whole[rows] = whole[rows].masked_scatter(self.mask[rows], own.cpu())


def centred(values: torch.Tensor) -> torch.Tensor:
    """Less their mean: exactly zero if they are equal but for rounding, so that no residue is scaled up."""
    return torch.zeros_like(values) if all_equal(values) else values - values.mean()


def all_equal(values: torch.Tensor) -> bool:
    return bool(values.max() - values.min() <= 1e-6 * values.abs().max())


def k3(log_probs: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Per token, an estimate of the KL divergence from `other` that is never negative (Schulman 2020)."""
    gap = (other - log_probs).clamp(max=_LARGEST_EXPONENT)
    return gap.expm1() - gap


def clipped_policy_loss(log_probs: torch.Tensor, old: Rollout, low: float, high: float) -> Losses:
    """Per token (Schulman et al. 2017, eq. 7)."""
    ratio = (log_probs - old.log_probs).clamp(max=_LARGEST_EXPONENT).exp()
    unclipped, clipped = -old.advantages * ratio, -old.advantages * ratio.clamp(1 - low, 1 + high)
    metrics = {"clip_fraction": (clipped > unclipped).float(), "step_kl": k3(old.log_probs, log_probs)}
    return Losses(torch.where(clipped > unclipped, clipped, unclipped), metrics)


@dataclass(frozen=True, kw_only=True)
class OnlineMethod(RewardOptions, ReferenceOptions, BaseMethod):
    """Steps (each samples completions, rewards them, and makes one or more updates)"""

    role = "policy"
    kinds = (Example, Opening)
    has_value_head: ClassVar[bool] = False
    kl_flag: ClassVar[str]

    batch_size: Annotated[
        int | None,
        About("prompts per step (default: 64 for ppo, 8 for grpo)", at_least=1, replaces=PER_DEVICE),
    ] = None
    mini_batch_size: Annotated[
        int | None, About("the most completions in one update (default: all of the step's)", at_least=1)
    ] = None
    lr_scheduler_type: Annotated[Schedule, About("how the learning rate moves after the warm-up")] = (
        "constant"
    )
    temperature: Annotated[float, About("of the policy and the reference, to sample and score", above=0)] = (
        1.0
    )
    target_kl: Annotated[
        float | None, About("end a step's updates once step_kl is over 1.5 times this", above=0)
    ] = None
    normalize_rewards: Annotated[
        bool, About("by the mean and deviation of all rewards so far", aliases=("use_score_norm",))
    ] = False
    reward_clip: Annotated[
        float | None, About("after that, keep rewards within ± this", aliases=("score_clip",), above=0)
    ] = None
    logged_samples: Annotated[int, About("completions of each step that go to samples.jsonl", at_least=0)] = (
        16
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.judge is self.model and not isinstance(self.model, str):
            raise PreftuneError("the judge is the very model that is trained.", "Pass a copy, or its name.")
        if self.ref_model == "none" and self.initial_kl_coef:
            raise PreftuneError(
                "the KL penalty needs a reference.", f"Remove --ref_model, or set {self.kl_flag} to 0."
            )

    @property
    def ranking(self) -> Ranking:
        return "likelihood" if self.ref_model == "none" else "implicit_reward"

    @property
    def reads_columns(self) -> bool:
        return True

    @property
    def initial_kl_coef(self) -> float:
        """At the start of the run."""
        raise NotImplementedError

    def next_kl_coef(self, weight: float, kl: float, completions: int) -> float:
        return weight

    @property
    def epochs_per_step(self) -> int:
        """Passes over each step's completions."""
        raise NotImplementedError

    @property
    def completions_per_prompt(self) -> int:
        return 1

    def num_items(self, items: Sequence[Item]) -> int:
        return sum(item.tree.completion_lengths[0] for item in items)

    def keeps_completion(self, *, finished: bool) -> bool:
        return True

    @property
    def learns_from_advantages_alone(self) -> bool:
        """Whether a completion with no advantage has no gradient."""
        return False

    def compute_advantages(
        self, rollout: Rollout, rewards: torch.Tensor, groups: list[list[int]], kl_coef: float
    ) -> tuple[Rollout, dict[str, float]]:
        """With its advantages, and metrics about them. A group is the completions to one prompt."""
        raise NotImplementedError

    def token_losses(self, log_probs: torch.Tensor, values: torch.Tensor | None, old: Rollout) -> Losses:
        """Each tensor has one value per token, as from `Rollout.flat_tokens`."""
        raise NotImplementedError
