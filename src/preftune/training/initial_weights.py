"""The reference of an online run that names no other."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class InitialWeights:
    """A frozen copy of the trainable parameters, swapped in to act as the reference."""

    def __init__(self, model: nn.Module, *, sharded: bool) -> None:
        # Shards are copies, so the weights that they are cut from never change, and can stay in their files.
        self._kept = {
            p: p.data if sharded else p.detach().clone() for p in model.parameters() if p.requires_grad
        }

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        current = {parameter: parameter.data for parameter in self._kept}
        try:
            for parameter, kept in self._kept.items():  # under sharding, they wait in the host's memory
                parameter.data = kept.to(parameter.device, parameter.dtype)
            yield
        finally:
            for parameter, weights in current.items():
                parameter.data = weights
