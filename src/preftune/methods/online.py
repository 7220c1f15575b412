"""What PPO and GRPO share: they learn from the policy's own completions, and their rewards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from preftune.config.rollouts import EpisodeOptions, ServerOptions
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
    weights: torch.Tensor | None = None
    """Importance weights, where the completions were drawn from another distribution than `log_probs`."""
    lengths: Sequence[int] = ()
    """After `flat_tokens`, the tokens of each completion."""

    @property
    def ref_log_ratio(self) -> torch.Tensor:
        """Its sum over a completion estimates the KL divergence from the reference."""
        return self.log_probs - self.ref_log_probs

    def flat_tokens(self, rows: list[int], device: torch.device) -> Self:
        """The same fields in one dimension: the real tokens of these completions, one after another."""
        mask, tensors = (
            self.mask[rows],
            {name: own for name, own in vars(self).items() if torch.is_tensor(own)},
        )
        columns: dict[str, Any] = {name: to_device(own[rows][mask], device) for name, own in tensors.items()}
        return replace(self, **columns, lengths=mask.sum(1).tolist())

    def weighted(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.weights is None else loss * self.weights

    def length_of_each(self) -> torch.Tensor:
        """After `flat_tokens`, the length of each token's completion."""
        lengths = torch.tensor(self.lengths)
        return to_device(lengths.repeat_interleave(lengths), self.log_probs.device)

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


def probability_ratio(log_probs: torch.Tensor, old: Rollout, *, by_sequence: bool = False) -> torch.Tensor:
    """Of each token; `by_sequence`, the geometric mean over its completion (Zheng et al. 2025, eq. 7)."""
    gaps = log_probs - old.log_probs
    if by_sequence:
        gaps = torch.cat([own.mean().expand_as(own) for own in gaps.split(list(old.lengths))])
    return gaps.clamp(max=_LARGEST_EXPONENT).exp()


def clipped_policy_loss(
    log_probs: torch.Tensor, old: Rollout, low: float, high: float, *, by_sequence: bool = False
) -> Losses:
    """Per token (Schulman et al. 2017, eq. 7)."""
    ratio = probability_ratio(log_probs, old, by_sequence=by_sequence)
    unclipped, clipped = -old.advantages * ratio, -old.advantages * ratio.clamp(1 - low, 1 + high)
    metrics = {"clip_fraction": (clipped > unclipped).float(), "step_kl": k3(old.log_probs, log_probs)}
    return Losses(old.weighted(torch.where(clipped > unclipped, clipped, unclipped)), metrics)


def overlong_penalty(length: int, budget: int, buffer: int) -> float:
    """From 0, `buffer` tokens before the budget, to 1 at the budget (Yu et al. 2025, eq. 13)."""
    return max(0, length - (budget - buffer)) / buffer


@dataclass(frozen=True, kw_only=True)
class OnlineMethod(ServerOptions, EpisodeOptions, ReferenceOptions, BaseMethod):
    """Steps (each samples completions, rewards them, and makes one or more updates)"""

    role = "policy"
    kinds = (Example, Opening)
    has_value_head: ClassVar[bool] = False
    kl_flag: ClassVar[str]
    takes_sampler_log_probs: ClassVar[bool] = True
    """Whether its advantages may rest on the sampler's log-probabilities, which differ by rounding."""

    batch_size: Annotated[
        int | None,
        About("prompts per step (default: 64 for ppo, else 8)", at_least=1, replaces=PER_DEVICE),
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
    top_k: Annotated[int, About("sample among so many likeliest tokens; 0 for all", at_least=0)] = 0
    top_p: Annotated[
        float, About("sample among the likeliest tokens that have this much probability", above=0, at_most=1)
    ] = 1.0
    overlap_rollouts: Annotated[
        bool, About("have the server sample the next step during this one's updates, one step stale")
    ] = False
    vllm_importance_sampling_cap: Annotated[
        float,
        About(
            "the most weight that a token from the server gets",
            aliases=("vllm_importance_sampling_clip_max",),
            at_least=1,
        ),
    ] = 3.0
    overlong_buffer: Annotated[
        int | None,
        About(
            "a penalty on the reward, that grows from 0 to 1 over so many last tokens of the budget",
            aliases=("soft_punish_cache",),
            at_least=1,
        ),
    ] = None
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
        self.check_server("overlap_rollouts", "vllm_importance_sampling_cap")
        if self.max_new_tokens and (self.overlong_buffer or 0) > self.max_new_tokens:
            raise PreftuneError(
                f"--overlong_buffer is {self.overlong_buffer}, but the budget is {self.max_new_tokens}.",
                "Lower it, or raise --max_new_tokens.",
            )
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

    @property
    def sampling_rounds(self) -> int:
        """The most batches of prompts that a step samples, to find groups whose rewards differ."""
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
