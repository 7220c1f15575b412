"""Changes to a model that last for one run. A model that was passed in is handed back as it came."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from preftune.models.devices import without_cudnn_attention
from preftune.models.parts import layers_of

_WORTH_COMPILING = ("RMSNorm", "T5LayerNorm", "MLP", "FFN", "ActDense", "Intermediate")


@contextmanager
def replaced_method(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get(name)
    setattr(module, name, method)
    try:
        yield
    finally:
        delattr(module, name)
        if earlier is not None:
            setattr(module, name, earlier)


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return replaced_method(module, "forward", forward)


@contextmanager
def attending_with(model: nn.Module, implementation: str) -> Iterator[None]:
    """Set on each configuration, since the model's own setter would give all its parts the same one back."""
    configs = {id(m.config): m.config for m in model.modules() if isinstance(m, PreTrainedModel)}
    with ExitStack() as stack:
        for config in configs.values():
            stack.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
            config._attn_implementation_internal = implementation
        yield


@contextmanager
def head_inputs(model: Any, wanted: bool) -> Iterator[list[Tensor]]:
    """The states that the model hands to its vocabulary head, which a value head reads too."""
    states: list[Tensor] = []
    with ExitStack() as stack:
        if wanted:
            head = model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: states.extend(inputs)))
        yield states


@contextmanager
def generation_settings(model: Any, settings: Any) -> Iterator[None]:
    own, model.generation_config = model.generation_config, settings
    try:
        yield
    finally:
        model.generation_config = own


@contextmanager
def checkpointed(model: Any) -> Iterator[None]:
    """Recompute each layer's activations in the backward pass.

    transformers' own switch works only in training mode, and we keep dropout off by staying out of it.
    """
    with ExitStack() as stack:
        for layer in layers_of(model, "--gradient_checkpointing"):
            # The backward pass chooses the attention's kernel again, outside `Compute.autocast`.
            forward = without_cudnn_attention()(layer.forward)
            stack.enter_context(replaced_forward(layer, partial(_recomputed, forward)))
        yield


@contextmanager
def compiled(model: Any) -> Iterator[None]:
    """torch.compile on the norms and feed-forward blocks, whose only varying size is the number of tokens."""
    parts: list[str] = []
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if type(module).__name__.endswith(_WORTH_COMPILING) and not name.startswith(tuple(parts)):
                parts.append(f"{name}.")
                stack.enter_context(replaced_forward(module, torch.compile(module.forward, dynamic=True)))
        yield


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
