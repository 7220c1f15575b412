"""How many tokens a micro-batch may have on a GPU, from the memory that is free once the model is there."""

from typing import Any, get_args

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from preftune.config.common import ModelOptions
from preftune.kinds import Sharding
from preftune.models.devices import Compute, gpu_memory
from preftune.models.fast.head import kept_logits
from preftune.models.loading.info import unwrap
from preftune.models.parts import attention_heads, expert_weights, find_layers
from preftune.models.routing import experts_per_token

MICRO_BATCHES_IN_THE_CACHE = 16
"""The sampler's key-value cache may hold this many times --max_batch_tokens."""
_FEWEST_TOKENS = 512
_USUAL_LENGTH = 1024
SHARE_USED = 0.6
"""The rest is for what is not counted here, and for the allocator's gaps."""
_BYTES_PER_FEATURE = 5
_BYTES_PER_LOGIT = 14
_FLOAT = torch.float32.itemsize


def fit_budget(
    model: Any,
    options: ModelOptions,
    compute: Compute,
    *,
    path: str = "fast",
    training: bool = False,
    sharding: Sharding = "nothing",
) -> Compute:
    """Lower an open budget to a power of two, so that a little more or less memory does not change a run."""
    if not compute.budget_follows_memory:
        return compute
    room = free_memory(compute.device)
    if training:
        room -= _FLOAT * kept_logits(compute.device) + bytes_to_come(model, compute, sharding)
    fitting = int(SHARE_USED * room / bytes_per_token(unwrap(model), options, path=path, training=training))
    own = 2 ** (max(fitting, _FEWEST_TOKENS).bit_length() - 1)
    compute.max_batch_tokens = min(compute.max_batch_tokens, *compute.distributed.gather(own))
    return compute


def free_memory(device: torch.device) -> int:
    unclaimed, _ = torch.cuda.mem_get_info(device)
    held, used = torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)
    return min(unclaimed + held, gpu_memory(device)) - used


def bytes_to_come(model: Any, compute: Compute, sharding: Sharding) -> int:
    """What training will hold on this device besides activations, and does not yet."""
    processes, stages = compute.distributed.world_size, get_args(Sharding)
    sharded = stages[: stages.index(sharding) + 1]
    optimizer, gradients, weights = (
        1 / processes if part in sharded else 1 for part in ("optimizer", "gradients", "weights")
    )
    each = _FLOAT * (2 * optimizer + gradients) + 2 * weights  # the last is a copy in half precision
    if sharding == "nothing":
        each += _FLOAT * (processes > 1)  # DDP's buckets hold every gradient again
    else:
        each += _FLOAT * optimizer  # ZeRO's own copy of the weights that it steps, or FSDP's shard of them
    frozen = compute.dtype.itemsize * weights if sharding == "weights" else 0
    return int(
        sum(weight.numel() * (each if weight.requires_grad else frozen) for weight in model.parameters())
    )


def bytes_per_token(model: Any, options: ModelOptions, *, path: str = "fast", training: bool) -> int:
    """What a micro-batch holds is roughly what goes into its linear layers and what comes out."""
    config, kinds = model.config.get_text_config(), attention_heads(model.config)
    layers = find_layers(model) or [model]
    soft_capped = bool(getattr(config, "attn_logit_softcapping", None))
    spelt_out = soft_capped or (path != "fast" and config._attn_implementation == "eager")
    attention = spelt_out * 2 * kinds[0].queries * (getattr(options, "max_length", None) or _USUAL_LENGTH)
    top_k = experts_per_token(config)
    features = [_features(layer) + top_k * _features_of_an_expert(layer) + attention for layer in layers]
    if training and not getattr(options, "gradient_checkpointing", False):
        stacks = 1 + model.config.is_encoder_decoder  # a token goes through one of them
        held = sum(features) // stacks + max(features)
    else:
        held = 2 * max(features) + training * len(layers) * config.hidden_size
    if not model.can_generate():
        return _BYTES_PER_FEATURE * held
    logits = config.vocab_size if path == "plain" else 0
    key_width = max(heads.keys * heads.width for heads in kinds)
    cache = MICRO_BATCHES_IN_THE_CACHE * len(layers) * 2 * key_width * model.dtype.itemsize
    return max(_BYTES_PER_FEATURE * held + _BYTES_PER_LOGIT * logits, cache)


def _features(module: Any) -> int:
    module = getattr(module, "base_layer", module)  # an adapter keeps the input in its place
    if isinstance(module, nn.Linear):
        return module.in_features + module.out_features
    return sum(module.weight.shape) if isinstance(module, Conv1D) else sum(map(_features, module.children()))


def _features_of_an_expert(layer: nn.Module) -> int:
    return sum(sum(weight.shape[1:]) for weight in expert_weights(layer).values())
