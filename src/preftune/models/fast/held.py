"""A prefix that several micro-batches share, read once for all of them.

Its keys and values stand in for it. Their gradients add up over the micro-batches, and then go back through
the prefix in one pass.
"""

import torch
from torch import Tensor, nn

from preftune.data.trees import Ids


class HeldPrefix:
    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self._computed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._detached: dict[nn.Module, list[Tensor]] = {}

    def keep(self, attention: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """In the prefix's own forward pass, which checkpointing may make again."""
        if attention not in self._computed:
            self._computed[attention] = key, value
            # In half precision, a sum of hundreds of gradients would stop growing.
            self._detached[attention] = [
                x.detach().float().requires_grad_(x.requires_grad) for x in (key, value)
            ]
        return key, value

    def prepend(self, attention: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """In each micro-batch's. All are [tokens, heads, width]."""
        held_key, held_value = self._detached[attention]
        return torch.cat([held_key.to(key.dtype), key]), torch.cat([held_value.to(value.dtype), value])

    def backward(self) -> None:
        gradients = {
            computed: detached.grad.to(computed.dtype)
            for attention, both in self._computed.items()
            for computed, detached in zip(both, self._detached[attention], strict=True)
            if detached.grad is not None
        }
        if gradients:
            torch.autograd.backward(list(gradients), list(gradients.values()))
