"""The gradient of one update, accumulated over its micro-batches and over all processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from preftune.data.trees import Item
from preftune.errors import UserCodeFailed
from preftune.methods.base import BaseMethod, Losses, MetricSums, not_finite, rows_not_finite
from preftune.models.scoring.micro_batches import MicroBatch, run_in_micro_batches
from preftune.models.scoring.scorer import Scores, at_fault, retry_on_oom
from preftune.training.engines.base import Engine, dropout

ComputeLoss = Callable[[list[int], Scores], Losses]
"""From a micro-batch's indices within the update's items, and the model's outputs, to its losses."""


@dataclass
class _OfThisRank:
    indices: list[int] = field(default_factory=list)
    losses: list[Losses] = field(default_factory=list)
    router_losses: list[Tensor] = field(default_factory=list)
    failure: UserCodeFailed | None = None

    def metrics(self, method: BaseMethod, items: Sequence[Item]) -> MetricSums:
        if self.failure:
            raise self.failure
        if not self.losses:
            return MetricSums()
        sums = MetricSums.of(self.losses, method.num_items([items[index] for index in self.indices]))
        if self.router_losses:
            sums.add(MetricSums.of_values("aux_loss", torch.cat(self.router_losses)))
        return sums


def accumulate_gradients(
    engine: Engine,
    method: BaseMethod,
    items: Sequence[Item],
    compute_loss: ComputeLoss,
    *,
    num_items: int,
    dropout_seed: int,
) -> MetricSums:
    """The summed loss is divided by `num_items`. Raises NotFinite with the rows at fault."""
    scorer, distributed = engine.scorer, engine.scorer.compute.distributed

    def attempt() -> _OfThisRank:
        engine.zero_grad()
        with dropout(
            scorer, dropout_seed, everywhere=not method.disable_dropout, in_adapter=method.has_adapter_dropout
        ):
            return _backward(engine, method, items, compute_loss, num_items)

    own, metrics = retry_on_oom(attempt, [item.tree for item in items], scorer), MetricSums()
    for of_a_rank in distributed.on_each(partial(own.metrics, method, items)):
        metrics.add(of_a_rank)
    if not math.isfinite(metrics.sums["loss"]):
        by_rank = distributed.gather(rows_not_finite(items, own.indices, own.losses))
        broken = sorted(index for of_a_rank in by_rank for index in of_a_rank)
        raise not_finite("loss", method, at_fault([items[index] for index in broken], scorer) or items)
    return metrics


def _backward(
    engine: Engine, method: BaseMethod, items: Sequence[Item], compute_loss: ComputeLoss, num_items: int
) -> _OfThisRank:
    own, world_size = _OfThisRank(), engine.scorer.compute.distributed.world_size
    denominator = num_items / world_size  # the engine averages over ranks
    sequences = sum(len(item.tree.branches) for item in items) / world_size

    def scaled_loss(indices: list[int], scores: Scores) -> Tensor:
        if indices and not own.failure:
            try:
                own.losses.append(compute_loss(indices, scores))
                loss = own.losses[-1].loss.sum() / denominator
                if scores.router_loss is None:
                    return loss
                own.router_losses.append(scores.router_loss.detach())
                return loss + method.router_aux_loss_coef * scores.router_loss.sum() / sequences
            except UserCodeFailed as failure:  # raised later, or the other ranks would wait for this one
                own.failure = failure
        return 0 * scores.sum_of_outputs()  # keeps this rank in the gradient's all-reduce

    def backward(micro_batch: MicroBatch) -> None:
        indices, trees, is_last = micro_batch
        own.indices.extend(indices)
        engine.backward(trees, partial(scaled_loss, indices), sync_gradients=is_last)

    run_in_micro_batches([item.tree for item in items], engine.scorer, backward, training=True)
    return own
