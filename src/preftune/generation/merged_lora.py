"""LoRA merged into copies of the weights for a rollout, where that is quicker."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import nn
from transformers.pytorch_utils import Conv1D

from preftune.models.devices import Compute
from preftune.models.fast.kernels import is_bare
from preftune.models.patches import replaced_forward

_FEWEST_STEPS = 16
"""Of decoding. Merging takes about as long as the adapters do in so many."""
_MOST_WEIGHTS = 2**29
"""2 GB of copies. In a larger model the adapters' small products hardly count."""


@contextmanager
def merged_lora(model: nn.Module, compute: Compute, steps: int) -> Iterator[None]:
    """Only in float32: half precision would round a young adapter away, and the trainer would not."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers: list[Any] = [module for module in model.modules() if _is_plain_lora(module)]
    layers = [layer for layer in layers if uses[layer.base_layer.weight] == 1]  # not a tied head
    small = sum(layer.base_layer.weight.numel() for layer in layers) <= _MOST_WEIGHTS
    quicker = compute.device.type == "cpu" and small and steps >= _FEWEST_STEPS
    with ExitStack() as stack:
        for layer in layers if quicker and compute.dtype == torch.float32 else ():
            (name,), weight = layer.active_adapters, layer.base_layer.weight
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = layer.get_delta_weight(name).add_(weight).contiguous()
            stack.enter_context(replaced_forward(layer, layer.base_layer.__call__))
        yield


def _is_plain_lora(layer: Any) -> bool:
    if not is_bare(layer, Linear) or layer.merged or layer.disable_adapters or layer.lora_variant:
        return False
    one_adapter = list(layer.lora_A) == list(layer.active_adapters) and len(layer.lora_A) == 1
    base = layer.base_layer
    in_float32 = is_bare(base, nn.Linear, Conv1D) and base.weight.dtype == torch.float32
    return one_adapter and in_float32 and not any(layer.lora_bias.values())
