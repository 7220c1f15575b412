"""Where a model runs, and in what precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from preftune.options.common import ModelOptions

# On a CPU, larger passes only outgrow the caches; a GPU needs more to be busy.
_TOKENS_PER_PASS = {"cpu": 1024, "mps": 2048, "cuda": 4096}


@dataclass(frozen=True)
class Compute:
    """`dtype` is for arithmetic and frozen weights. Trained weights and scores are always float32."""

    device: torch.device
    dtype: torch.dtype
    max_batch_tokens: int

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> AbstractContextManager[object]:
        half = self.dtype != torch.float32
        # Within a caller's own autocast, cached copies of the weights would outlive an update.
        return torch.autocast(self.device.type, self.dtype if half else None, half, cache_enabled=False)


def choose_compute(options: ModelOptions) -> Compute:
    kind = "cpu"
    if not options.use_cpu:
        kind = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    precision = options.precision
    if precision == "auto":
        native = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if native else "float32"
    return Compute(
        torch.device(kind), getattr(torch, precision), options.max_batch_tokens or _TOKENS_PER_PASS[kind]
    )
