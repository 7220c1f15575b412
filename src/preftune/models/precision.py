"""Trained weights are float32 and arithmetic may be in half precision. These spare the casts between."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from preftune.models.devices import Compute


def castable(model: Any, dtype: torch.dtype) -> list[nn.Parameter]:
    """The weights that `from_pretrained` would load in `dtype`. A model may keep some in float32."""
    kept = model._get_dtype_plan(dtype)
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and not any(re.search(pattern, name) for pattern in kept)
    ]


@contextmanager
def uncast_adapter_inputs(model: nn.Module, compute: Compute) -> Iterator[None]:
    """PEFT casts each input to its adapter's float32, and autocast casts it straight back."""
    with ExitStack() as stack:
        for module in model.modules() if compute.dtype != torch.float32 else ():
            if getattr(module, "cast_input_dtype_enabled", False):
                stack.callback(setattr, module, "cast_input_dtype_enabled", True)
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        yield


@contextmanager
def weights_cast_once(model: Any, compute: Compute) -> Iterator[None]:
    """For sampling, where autocast would cast each weight for each token, and leave the cache in float32.

    In float16 only linear layers are cast, since a residual stream can overflow it.
    """
    half = compute.dtype != torch.float32
    weights = [p for p in castable(model, compute.dtype) if p.dtype == torch.float32] if half else []
    if compute.dtype == torch.float16:
        linear = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        linear -= {model.get_input_embeddings().weight}
        weights = [weight for weight in weights if weight in linear]
    with ExitStack() as stack:
        for weight in weights:
            stack.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(compute.dtype)
        stack.enter_context(uncast_adapter_inputs(model, compute))
        yield
