"""The processes of a run: what launched them, what they need, and which engine they train with."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, get_args

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState

from preftune.config.training import TrainOptions
from preftune.console import say
from preftune.distributed import Distributed
from preftune.errors import PreftuneError, require_package
from preftune.kinds import Sharding
from preftune.models.devices import choose_compute
from preftune.models.loading.spec import ModelSpec
from preftune.models.scoring.scorer import Scorer
from preftune.training.engines.base import Engine
from preftune.training.engines.zero_config import check_settings, read_settings

T = TypeVar("T", bound=TrainOptions)

_READ_HERE = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED")
_LONGEST_WAIT = timedelta(hours=2)
"""For the main process, which writes checkpoints and uploads alone."""


def as_launched(options: T) -> T:
    """With what `accelerate launch` was told, where the options say nothing."""
    asked = os.environ.get
    changes: dict[str, Any] = {}
    if options.precision == "auto" and (half := asked("ACCELERATE_MIXED_PRECISION")) in ("bf16", "fp16"):
        changes[str(half)] = True
    if asked("ACCELERATE_USE_CPU", "").lower() == "true":
        changes["use_cpu"] = True
    if options.deepspeed == "none":
        changes["deepspeed"] = None
    elif not options.fsdp and not options.deepspeed:
        changes["fsdp"] = asked("ACCELERATE_USE_FSDP") == "true"
        if asked("ACCELERATE_USE_DEEPSPEED") == "true":
            zero: dict[str, Any] = {"stage": int(asked("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))}
            for part in ("optimizer", "param"):
                if (device := asked(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE", "none")) != "none":
                    zero[f"offload_{part}"] = {"device": device}
            changes["deepspeed"] = asked("ACCELERATE_DEEPSPEED_CONFIG_FILE") or {"zero_optimization": zero}
    return replace(options, **changes)


def check_runtime(options: TrainOptions, spec: ModelSpec, distributed: Distributed) -> None:
    """On resolved options, before any weights are loaded."""
    for tracker in options.trackers:
        require_package(tracker, f"--report_to {tracker}")
    if options.optim.endswith("bit"):
        require_package("bitsandbytes", f"--optim {options.optim}")
    if options.deepspeed:
        require_package("deepspeed", "--deepspeed")
        check_settings(options)
    if options.fsdp and distributed.world_size == 1:
        say("note", "with one process, --fsdp has nothing to shard; start several with torchrun")
    if (options.deepspeed or shards_weights(options, distributed)) and not options.optim.startswith(
        "adamw_torch"
    ):
        raise PreftuneError(
            f"--optim {options.optim} cannot be sharded.", "Remove it, or --fsdp or --deepspeed."
        )
    if options.torch_compile and shards_weights(options, distributed):
        raise PreftuneError(
            "sharded weights cannot be compiled.", "Remove --torch_compile, or use neither --fsdp nor ZeRO 3."
        )
    if spec.is_quantized and shards_weights(options, distributed):
        raise PreftuneError(
            "quantised weights cannot be sharded.", "Load them unquantised, or use neither --fsdp nor ZeRO 3."
        )


def sharding_of(options: TrainOptions, distributed: Distributed) -> Sharding:
    if options.deepspeed:
        return get_args(Sharding)[read_settings(options)["zero_optimization"]["stage"]]
    return "weights" if options.fsdp and distributed.world_size > 1 else "nothing"


def shards_weights(options: TrainOptions, distributed: Distributed) -> bool:
    return sharding_of(options, distributed) == "weights"


def join(options: TrainOptions, distributed: Distributed) -> Accelerator:
    """Connect to the other processes, and take this one's device."""
    # accelerate keeps its settings for the whole process, and one program may make several runs.
    AcceleratorState._reset_state(reset_partial_state=True)
    device, connected = choose_compute(options, distributed).device.type, torch.distributed.is_initialized()
    with _hidden(_READ_HERE):
        # The scorer sets the precision itself, so that training, scoring and the probe all agree.
        accelerator = Accelerator(
            cpu=device == "cpu",
            mixed_precision="no",
            device_placement=False,
            kwargs_handlers=[
                DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True),
                InitProcessGroupKwargs(timeout=_LONGEST_WAIT),
            ],
        )
    if torch.distributed.is_initialized() and not connected:
        atexit.register(_disconnect)
    return accelerator


def _disconnect() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        # A gloo thread that lets go of its last tensors while the interpreter ends aborts the process.
        time.sleep(0.5)


def start_engine(scorer: Scorer, options: TrainOptions, accelerator: Accelerator) -> Engine:
    if options.deepspeed:
        from preftune.training.engines.zero import Zero

        return Zero(scorer, options, accelerator)
    if shards_weights(options, scorer.compute.distributed):
        from preftune.training.engines.fsdp import Fsdp

        return Fsdp(scorer, options, accelerator)
    return Engine(scorer, options, accelerator)


@contextmanager
def _hidden(names: tuple[str, ...]) -> Iterator[None]:
    kept = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(kept)
