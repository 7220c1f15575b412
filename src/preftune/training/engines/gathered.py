"""A sharded copy trains. The model that was handed in stays an ordinary one, to sample from and to save."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Literal

import torch
from torch import Tensor, nn

from preftune.models.parts import layers_of
from preftune.models.precision import castable
from preftune.models.scoring.scorer import Scorer


class GatheredModel:
    """Holds no weights but while they are gathered into it."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._filled: Literal["to save", "everywhere"] | None = None
        taken_over = {id(p): nn.Parameter(p.data, p.requires_grad) for p in scorer.parameters()}
        self.sharded_copy: Scorer = deepcopy(scorer, {**taken_over, id(scorer.compute): scorer.compute})
        self.sharded_copy.sharded = True
        self._free_weights()

    def gather(self, whole: Callable[[nn.Parameter], Tensor], *, to_save: bool) -> None:
        """`whole` gathers one of the copy's parameters, and needs every process."""
        if self._filled == "everywhere" or (self._filled and to_save):
            return
        shards, compute = (
            dict(self.sharded_copy.named_parameters(remove_duplicate=False)),
            self._scorer.compute,
        )
        for name, parameter in self._scorer.named_parameters():
            gathered = whole(shards[name])
            if not to_save or compute.distributed.is_main:
                parameter.data = gathered.cpu() if to_save else gathered
        self._scorer.to("cpu" if to_save else compute.device)  # its buffers
        self._filled = "to save" if to_save else "everywhere"

    def free(self) -> None:
        if self._filled:
            self._free_weights()

    def _free_weights(self) -> None:
        for parameter in self._scorer.parameters():
            parameter.data = torch.empty(0, dtype=parameter.dtype)
        self._scorer.to(self._scorer.compute.device)
        self._filled = None


def cast_in_turn(scorer: Scorer, option: str) -> Iterator[nn.Module]:
    """Each layer, and then the whole, to be sharded before the next is read from its file."""
    frozen = {p for p in castable(scorer.model, scorer.compute.dtype) if not p.requires_grad}
    waiting = {parameter for parameter in scorer.parameters() if parameter.is_floating_point()}
    for module in (*layers_of(scorer.model, option), scorer):
        for parameter in [parameter for parameter in module.parameters() if parameter in waiting]:
            waiting.remove(parameter)
            dtype = scorer.compute.dtype if parameter in frozen else torch.float32
            parameter.data = parameter.data.to(dtype)
        yield module
