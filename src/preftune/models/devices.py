"""Where a model runs, in what precision, and how much of the work fits at a time."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from preftune.config.common import ModelOptions
from preftune.console import say
from preftune.distributed import Distributed
from preftune.errors import OutOfMemory

T = TypeVar("T")

# On a CPU, larger micro-batches only outgrow the caches; a GPU needs more to be busy, if they fit.
_MICRO_BATCH_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 16384}
_WITH_NO_VOCABULARY_HEAD = _MICRO_BATCH_TOKENS | {"cpu": 512}
"""To train a reward model or a judge. It is as fast, and holds half the activations."""


@dataclass
class Compute:
    """`dtype` is for arithmetic and frozen weights. Trained weights and scores are always float32."""

    device: torch.device
    dtype: torch.dtype
    max_batch_tokens: int
    distributed: Distributed = field(default_factory=Distributed)
    """The processes among which scoring and sampling are divided."""
    budget_follows_memory: bool = False
    """Then `max_batch_tokens` is only a ceiling, until a model is loaded."""

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def on_cpu(self) -> "Compute":
        return replace(self, device=torch.device("cpu"))

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Around every forward pass."""
        half = self.dtype != torch.float32
        # Within a caller's own autocast, cached copies of the weights would outlive an update.
        casting = torch.autocast(self.device.type, self.dtype if half else None, half, cache_enabled=False)
        with casting, without_cudnn_attention():
            yield

    def retry_on_oom(self, attempt: Callable[[], T], least: int, *, may_retry: bool = True) -> T:
        """Halve the token budget for good whenever memory runs out. Below `least`, that gains nothing."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Out here, the traceback no longer holds the failed micro-batch's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            if self.max_batch_tokens <= least:
                raise OutOfMemory(
                    "out of memory, even with one row at a time.",
                    "Lower --max_length. In training, --gradient_checkpointing, --use_peft and "
                    "--load_in_4bit help too.",
                )
            if (
                self.distributed.world_size > 1 or not may_retry
            ):  # the others are waiting in the middle of the update
                raise OutOfMemory(
                    "out of memory, and with several processes or DeepSpeed the update cannot be tried "
                    "again.",
                    f"Lower --max_batch_tokens from {self.max_batch_tokens:,}, and add --resume.",
                )
            self.max_batch_tokens = max(least, self.max_batch_tokens // 2)
            say("note", f"out of memory, so --max_batch_tokens is now {self.max_batch_tokens:,}")


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """From Hopper on it is torch's first choice, and it builds a plan for each new shape: each of ours.

    It has also given NaN gradients and corrupt text (pytorch#196678 and #193893).
    """
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an error of its own for it."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "ALLOC_FAILED"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def gpu_memory(device: torch.device) -> int:
    """The bytes of it that this process may use."""
    share = torch.cuda.get_per_process_memory_fraction(device)
    return int(share * torch.cuda.get_device_properties(device).total_memory)


def choose_compute(options: ModelOptions, distributed: Distributed | None = None) -> Compute:
    kind = "cpu"
    if not options.use_cpu:
        alone_on_a_mac = torch.backends.mps.is_available() and (
            distributed is None or distributed.world_size == 1
        )
        kind = "cuda" if torch.cuda.is_available() else "mps" if alone_on_a_mac else "cpu"
    precision = options.precision
    if precision == "auto":
        native = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if native else "float32"
    policy = getattr(options, "role", "policy") == "policy"
    budget = options.max_batch_tokens or (_MICRO_BATCH_TOKENS if policy else _WITH_NO_VOCABULARY_HEAD)[kind]
    is_open = kind == "cuda" and options.max_batch_tokens is None
    # transformers takes "cuda" without an index for the first GPU, whichever is this process's.
    device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
    return Compute(device, getattr(torch, precision), budget, distributed or Distributed(), is_open)
