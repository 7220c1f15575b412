"""Know a model again by its weights, under any name and wherever it has been moved."""

import torch
from torch import nn
from xxhash import xxh3_64

_VALUES_OF_EACH_TENSOR = 4096


def fingerprint(model: nn.Module) -> str:
    """In bfloat16, so that it is the same whether the model was loaded in that or in float32."""
    digest = xxh3_64()
    for parameter in model.parameters():
        values = parameter.detach().flatten()[:_VALUES_OF_EACH_TENSOR]
        digest.update(values.to("cpu", torch.bfloat16).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:8]
