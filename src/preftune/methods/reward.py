"""Reward models: Bradley-Terry on pairs, or pointwise on thumbs and scores."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from preftune.config.schema import About
from preftune.config.training import LossOptions, OptimizerOptions
from preftune.data.examples import Example, Labelled, Pair
from preftune.data.row_log import RowLog
from preftune.data.transcripts import log_lengths
from preftune.errors import PreftuneError
from preftune.kinds import Ranking
from preftune.methods.base import BaseMethod, Batch, Losses
from preftune.tensors import F, torch, wins

_FOR_STEPS = (
    *(own.name for own in fields(OptimizerOptions) if own.name != "seed"),
    *("center_rewards_coefficient", "loss_function", "source_weights", "weight_by", "dry_run"),
    *("save_strategy", "save_steps", "load_best_model_at_end", "early_stopping_patience"),
)


def bradley_terry_loss(chosen: torch.Tensor, rejected: torch.Tensor, margin: torch.Tensor) -> torch.Tensor:
    """Per-pair loss from the two rewards (Bradley and Terry 1952; Stiennon et al. 2020)."""
    return -F.logsigmoid(chosen - rejected - margin)


@dataclass(frozen=True, kw_only=True)
class Reward(LossOptions, BaseMethod):
    """Reward model"""

    name = "reward"
    title = "Reward model"
    role = "reward"
    kinds = (Pair,)
    full_learning_rate = 2e-5
    loss_options = ("center_rewards_coefficient", "length_control")

    fit_head: Annotated[
        Literal["only", "first"] | None,
        About("fit the head on frozen states, with a cross-validated penalty: only that, or then fine-tune"),
    ] = None
    num_hidden_layers: Annotated[
        int | None,
        About("keep only the model's first layers; a head often reads the middle best", at_least=1),
    ] = None
    criterion_column: Annotated[
        str | None, About("with --fit_head only, a head for each value of this column, such as subset")
    ] = None
    length_control: Annotated[
        bool, About("explain what length can by a term of its own, which the reward then goes without")
    ] = False
    pointwise: Annotated[
        bool, About("learn from each completion's thumb, or with --threshold its score, and not from pairs")
    ] = False
    center_rewards_coefficient: Annotated[
        float, About("weight of (chosen + rejected)², which keeps rewards around zero", at_least=0)
    ] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pointwise:
            object.__setattr__(self, "kinds", (Labelled,))
        if self.pointwise and self.center_rewards_coefficient:
            raise PreftuneError("--center_rewards_coefficient is for pairs.", "Remove it, or --pointwise.")
        if self.criterion_column and self.fit_head != "only":
            raise PreftuneError("--criterion_column is for heads on frozen states.", "Add --fit_head only.")
        if self.fit_head and (self.fsdp or self.deepspeed not in (None, "none")):
            raise PreftuneError("--fit_head needs the whole model on a device.", "Do without sharding.")
        for name in _FOR_STEPS if not self.takes_steps else ():
            if getattr(self, name) != getattr(Reward, name):
                raise PreftuneError(
                    f"--{name} is given, but --fit_head only takes no steps.",
                    "Remove it, or use --fit_head first.",
                )

    @property
    def takes_steps(self) -> bool:
        return self.fit_head != "only"

    @property
    def ranking(self) -> Ranking:
        return "reward"

    def select(self, example: Example, row_log: RowLog) -> Example:
        """With its margin, which only this method uses."""
        return example

    def loss(self, batch: Batch, length_coefficient: float = 0.0) -> Losses:
        rewards = batch.scores
        if length_coefficient:  # as in ODIN (Chen et al. 2024), but the length's term is fixed beforehand
            lengths = [length for example in batch.examples for length in log_lengths(example)]
            rewards = rewards + length_coefficient * batch.tensor(lengths).view_as(rewards)
        if self.pointwise:
            return Losses(_pointwise_loss(rewards[:, 0], batch), {})
        chosen, rejected = batch.scores.unbind(1)
        margin = batch.tensor([pair.margin for pair in batch.examples if isinstance(pair, Pair)])
        centring = self.center_rewards_coefficient * (chosen + rejected) ** 2
        return Losses(
            bradley_terry_loss(rewards[:, 0], rewards[:, 1], margin) + centring,
            {"accuracy": wins(batch.scores), "chosen_reward": chosen, "rejected_reward": rejected},
        )


def _pointwise_loss(rewards: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Half the squared error to a score, or else the cross-entropy of a thumb."""
    scores = [own.score if isinstance(own, Labelled) else None for own in batch.examples]
    of_thumbs = F.binary_cross_entropy_with_logits(rewards, batch.labels.to(rewards), reduction="none")
    of_scores = (rewards - batch.tensor([score or 0.0 for score in scores])) ** 2 / 2
    return torch.where(batch.tensor([score is None for score in scores]).bool(), of_thumbs, of_scores)
