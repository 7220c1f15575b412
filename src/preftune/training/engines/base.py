"""Backward pass and optimizer step, where every process holds the whole model: one alone, or under DDP."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from torch import Tensor, nn

from preftune.config.training import OptimizerOptions, TrainOptions
from preftune.data.trees import Tree
from preftune.models.scoring.scorer import Scorer, Scores
from preftune.training.engines.sparse_adam import MOST_SPARSE, step_sparse_tables

OptimizerState = dict[str, dict[str, Any]]
"""The optimizer's state under each parameter's name: whole, and the same whatever the engine."""


class Engine:
    """Gradients are averaged over the processes. `scorer` is the one to train: perhaps a sharded copy."""

    name = "ddp"

    def __init__(self, scorer: Scorer, options: TrainOptions, accelerator: Accelerator) -> None:
        self.scorer, self._options, self._accelerator = scorer, options, accelerator
        compute = scorer.compute
        self.scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
        self._start()

    def _start(self) -> None:
        self.optimizer = make_optimizer(self.scorer, self._options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*broadcast_buffers")  # accelerate passes it in any case
            self._wrapped = self._accelerator.prepare_model(self.scorer)
        self.scorer.owns_gradients = self._wrapped is self.scorer
        if self._steps_sparsely:
            self.optimizer.register_step_pre_hook(step_sparse_tables)

    @property
    def _steps_sparsely(self) -> bool:
        return isinstance(self.optimizer, torch.optim.AdamW)

    @cached_property
    def _trained(self) -> dict[str, nn.Parameter]:
        return self.scorer.trained()

    def backward(
        self, trees: Sequence[Tree], loss_fn: Callable[[Scores], Tensor], *, sync_gradients: bool
    ) -> None:
        with nullcontext() if sync_gradients else self._accelerator.no_sync(self._wrapped):
            self.scaler.scale(loss_fn(self._wrapped(trees))).backward()
        self._coalesce_gradients()

    def _coalesce_gradients(self) -> None:
        """An embedding's gradient stays sparse while that saves memory."""
        for parameter in self._trained.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                grad = parameter.grad.coalesce()
                saves = grad._nnz() <= MOST_SPARSE * len(parameter) and self._steps_sparsely
                parameter.grad = grad if saves else grad.to_dense()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def step(self, lr: float) -> float:
        """Unscale, clip and step. Returns the norm before clipping; if it is not finite, nothing steps."""
        self._set_lr(lr)
        self._coalesce_gradients()  # a held prefix adds its own after the last micro-batch
        self.scaler.unscale_(self.optimizer)
        grads = [own.grad for own in self._trained.values() if own.grad is not None]
        total = nn.utils.get_total_norm([grad._values() if grad.is_sparse else grad for grad in grads])
        nn.utils.clip_grads_with_norm_(self._trained.values(), self._options.max_grad_norm or math.inf, total)
        norm = float(self._full_tensor(total))
        if math.isfinite(norm):
            self.scaler.step(self.optimizer)
        self.scaler.update()
        return norm

    def gather_weights(self, *, to_save: bool = False) -> None:
        """Make the model that was handed in whole and current, until the next backward pass.

        `to_save`, it is so only in the main process, and in the host's memory.
        """

    def close(self) -> None:
        """Training is over."""

    def optimizer_state(self) -> OptimizerState:
        """Only the main process keeps what is gathered."""
        moments: OptimizerState = {}
        for name, parameter in self._trained.items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                value = self._full_tensor(value) if isinstance(value, Tensor) else value
                if self.scorer.compute.distributed.is_main:
                    moments.setdefault(name, {})[key] = value.cpu() if isinstance(value, Tensor) else value
        return moments

    def load_optimizer_state(self, moments: OptimizerState, trees: Sequence[Tree]) -> None:
        """`trees` are any that the scorer takes, for an engine that needs a backward pass first."""
        for name, parameter in self._trained.items():
            self.optimizer.state[parameter] = {
                key: self._placed(key, value, parameter) if isinstance(value, Tensor) else value
                for key, value in moments.get(name, {}).items()
            }

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("rate", 1)

    def _full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.to_dense()

    def _placed(self, key: str, value: Tensor, parameter: nn.Parameter) -> Tensor:
        optimizer: Any = self.optimizer
        if key in ("state1", "state2"):  # bitsandbytes' own buffers may be paged
            return optimizer.get_state_buffer(parameter, dtype=value.dtype).copy_(value)
        return value.to(parameter.device, copy=True)


def make_optimizer(scorer: Scorer, options: OptimizerOptions) -> torch.optim.Optimizer:
    rate = options.value_head_rate
    apart = {*scorer.value_head.parameters()} if scorer.value_head is not None and rate != 1 else set()
    trained = [p for p in scorer.parameters() if p.requires_grad and p not in apart]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": options.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        {"params": [p for p in scorer.parameters() if p in apart], "weight_decay": 0.0, "rate": rate},
    ]
    groups = [group for group in groups if group["params"]]
    if options.optim == "adafactor":  # as transformers' Trainer sets it up: the schedule is ours
        return transformers.Adafactor(
            groups, options.learning_rate or 0.0, scale_parameter=False, relative_step=False
        )
    adam: dict[str, Any] = {
        "lr": options.learning_rate or 0.0,
        "betas": (options.adam_beta1, options.adam_beta2),
        "eps": options.adam_epsilon,
    }
    if not options.optim.endswith("bit"):
        return torch.optim.AdamW(groups, **adam, fused=True)
    from bitsandbytes import optim

    kind = {"paged_adamw_32bit": optim.PagedAdamW32bit, "paged_adamw_8bit": optim.PagedAdamW8bit}
    return kind.get(options.optim, optim.AdamW8bit)(groups, **adam)


@contextmanager
def dropout(model: nn.Module, seed: int, *, everywhere: bool, in_adapter: bool) -> Iterator[None]:
    """Switch on the dropout that was asked for. That of a continued adapter counts as the model's own.

    Otherwise the model stays in evaluation mode, the one switch that every form of dropout obeys.
    """
    if not everywhere and not in_adapter:
        yield
        return
    for name, module in model.named_modules():
        module.training = (
            everywhere or hasattr(module, "rank_dropout") or bool(re.search(r"\.[a-z]+_dropout\.", name))
        )
    try:
        with _seeded(seed):
            yield
    finally:
        model.eval()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The caller's own random numbers go on afterwards as if nothing had been drawn."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield
