"""One update: passes cut by tokens, a loss normalised over all of them, one optimizer step."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from transformers import get_scheduler

from preftune.data.trees import Item
from preftune.errors import NotFinite
from preftune.evaluation.figures import batch_of
from preftune.methods.base import Method
from preftune.models.passes import cut_into_passes, name_rows, score_trees
from preftune.models.patches import dropout
from preftune.models.scorer import Scorer
from preftune.training.plan import Plan
from preftune.training.tally import Tally, total_weight


class Learner:
    def __init__(self, method: Method, scorer: Scorer, plan: Plan, accelerator: Accelerator) -> None:
        self.scorer = scorer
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

    def update(self, items: Sequence[Item], reference: Tensor | None) -> tuple[Tally, dict[str, Any]]:
        """Raises NotFinite before any weight has changed."""
        method, weight = self._method, total_weight(self._method, items)
        passes = cut_into_passes([item.tree for item in items], self.scorer)
        aside = self._aside(items, reference)
        parts = []
        with dropout(self.scorer, everywhere=not method.disable_dropout, in_adapter=method.lora_dropout > 0):
            for rows in passes:
                with nullcontext() if rows is passes[-1] else self._accelerator.no_sync(self._wrapped):
                    part = [items[row] for row in rows]
                    scores = self._wrapped([item.tree for item in part]).totals.view(len(part), -1)
                    batch = batch_of(part, scores, None if reference is None else reference[rows])
                    parts.append(method.losses(replace(batch, aside=aside)))
                    self._accelerator.backward(self._scaler.scale(parts[-1].loss.sum() / weight))

        tally = Tally.of(parts, weight)
        self._scaler.unscale_(self._optimizer)
        norm = float(self._accelerator.clip_grad_norm_(self._parameters, method.max_grad_norm or math.inf))
        # In float16 an overflow is routine: the scaler skips the update and lowers its scale.
        overflow = self._scaler.is_enabled() and self._scaler.get_scale() > 1 and not math.isfinite(norm)
        if not math.isfinite(tally.sums["loss"]) or not (math.isfinite(norm) or overflow):
            finite = torch.cat([part.loss for part in parts]).isfinite().tolist()
            ordered = [items[row] for rows in passes for row in rows]
            culprits = [item for item, fine in zip(ordered, finite, strict=True) if not fine]
            raise NotFinite(
                f"the {'loss' if culprits else 'gradient'} is not finite for {name_rows(culprits or items)}.",
                "Lower --learning_rate, try --dtype float32, or check those rows.",
            )

        rate = self._schedule.get_last_lr()[0]
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._schedule.step()
        return tally, {"grad_norm": None if overflow else norm, "learning_rate": rate}

    def _aside(self, items: Sequence[Item], reference: Tensor | None) -> Tensor | None:
        """Scored for the whole update before any of its passes, so that each of them sees the same."""
        asides = [item.aside for item in items if item.aside]
        if not asides:
            return None
        scores = score_trees(self.scorer, asides)
        if reference is not None:
            scores -= reference[:, -scores.shape[1] :]
        return scores.to(self.scorer.compute.device)
