"""One update: passes cut by tokens, a loss normalised over all of them, one optimizer step."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import get_scheduler

from preftune.data.trees import Item
from preftune.errors import NotFinite
from preftune.methods.base import Losses, Method
from preftune.models.passes import cut_into_passes, name_rows
from preftune.models.patches import dropout
from preftune.models.scorer import Scorer, Scores
from preftune.training.plan import Plan
from preftune.training.tally import Tally, total_weight


class Learner:
    def __init__(self, method: Method, scorer: Scorer, plan: Plan, accelerator: Accelerator) -> None:
        self.scorer, self.overflows = scorer, 0
        self._method, self._accelerator = method, accelerator
        self._parameters = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
        assert method.learning_rate is not None
        self._optimizer = torch.optim.AdamW(
            [
                {"params": [p for p in self._parameters if p.ndim > 1], "weight_decay": method.weight_decay},
                {"params": [p for p in self._parameters if p.ndim <= 1], "weight_decay": 0.0},
            ],
            lr=method.learning_rate,
            betas=(method.adam_beta1, method.adam_beta2),
            eps=method.adam_epsilon,
            fused=True,
        )
        # transformers' "constant" would ignore a warm-up.
        shape = "constant_with_warmup" if method.lr_scheduler_type == "constant" else method.lr_scheduler_type
        self._schedule = get_scheduler(shape, self._optimizer, plan.warmup_steps, plan.steps)
        compute = scorer.compute
        self._scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
        self._wrapped = accelerator.prepare_model(scorer)

    def backward(self, items: Sequence[Item], losses: Callable[[list[int], Scores], Losses]) -> Tally:
        """Add up the gradient of one update. `losses` gets the places of some items, and their scores."""
        method, weight = self._method, total_weight(self._method, items)
        passes = cut_into_passes([item.tree for item in items], self.scorer)
        parts = []
        self._optimizer.zero_grad()
        with dropout(self.scorer, everywhere=not method.disable_dropout, in_adapter=method.lora_dropout > 0):
            for one in passes:
                with nullcontext() if one is passes[-1] else self._accelerator.no_sync(self._wrapped):
                    parts.append(losses(one.rows, self._wrapped(one.trees)))
                    self._accelerator.backward(self._scaler.scale(parts[-1].loss.sum() / weight))

        tally = Tally.of(parts, weight)
        if not math.isfinite(tally.sums["loss"]):
            ordered = [items[row] for one in passes for row in one.rows]
            raise _not_finite("loss", _culprits(ordered, torch.cat([part.loss for part in parts])))
        return tally

    def apply(self, items: Sequence[Item]) -> float | None:
        """The gradient's norm, or None if float16 overflowed. Raises NotFinite before any weight changes."""
        self._scaler.unscale_(self._optimizer)
        most = self._method.max_grad_norm or math.inf
        norm = float(self._accelerator.clip_grad_norm_(self._parameters, most))
        # In float16 an overflow is routine: the scaler skips the update and lowers its scale.
        if not math.isfinite(norm) and not (self._scaler.is_enabled() and self._scaler.get_scale() > 1):
            raise _not_finite("gradient", items)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.overflows += not math.isfinite(norm)
        return norm if math.isfinite(norm) else None

    def end_step(self) -> float:
        """Move the schedule on, and return the learning rate that the step had."""
        self._optimizer.zero_grad()
        rate = self._schedule.get_last_lr()[0]
        with warnings.catch_warnings():  # torch objects if the first step had no update
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._schedule.step()
        return rate


def _culprits(items: list[Item], losses: Tensor) -> list[Item]:
    sizes = 1 if len(losses) == len(items) else [item.tree.answer_lengths[0] for item in items]
    broken = [item for item, own in zip(items, losses.split(sizes), strict=True) if not own.isfinite().all()]
    return broken or items


def _not_finite(what: str, items: Sequence[Item]) -> NotFinite:
    return NotFinite(
        f"the {what} is not finite for {name_rows(items)}.",
        "Lower --learning_rate, try --dtype float32, or check those rows.",
    )
