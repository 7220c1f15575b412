"""DeepSpeed's ZeRO (Rajbhandari et al. 2020), with our optimizer, schedule and precision."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import deepspeed
import torch
from accelerate.utils import patch_environment
from deepspeed import utils, zero
from torch import Tensor, nn

from preftune.data.trees import Tree
from preftune.models.parts import layers_of
from preftune.models.scoring.scorer import Scores
from preftune.training.engines.base import Engine, OptimizerState, make_optimizer
from preftune.training.engines.gathered import GatheredModel, cast_in_turn
from preftune.training.engines.zero_config import settings_for

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero(Engine):
    def _start(self) -> None:
        # On a CPU it would spend a minute compiling an all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        with ExitStack() as stack:
            if not torch.distributed.is_initialized():  # alone, it can still offload
                stack.enter_context(_group_of_one(self.scorer.compute.device))
            # ZeRO 3 replaces it for the whole process, by one that rounds differently under autocast.
            stack.callback(setattr, nn.functional, "linear", nn.functional.linear)
            self._initialize()
            self._leave = stack.pop_all().close

    def _initialize(self) -> None:
        utils.logger.setLevel(logging.ERROR)  # it writes to standard output
        settings = settings_for(self._options, self.scorer.model.config.get_text_config().hidden_size)
        stage = settings["zero_optimization"]["stage"]
        self.name = f"zero-{stage}"
        self._gathered_model = GatheredModel(self.scorer) if stage == 3 else None
        if self._gathered_model:
            self.scorer = self._gathered_model.sharded_copy
        self.scorer.shards_gradients = True
        self.optimizer = make_optimizer(self.scorer, self._options)
        self.optimizer.register_step_pre_hook(self._guard)
        if self._gathered_model:  # only now, since the optimizer's groups go by the weights' shapes
            self._partition(settings)
        self._wrapped = deepspeed.initialize(model=self.scorer, optimizer=self.optimizer, config=settings)[0]
        if self._gathered_model:
            self._hold_the_ends(layers_of(self.scorer.model, "ZeRO 3"))
        self._pending = self._refusing = False

    def _partition(self, settings: dict[str, Any]) -> None:
        """A layer at a time. Left to itself, DeepSpeed would first put all of them on the device."""
        offload = settings["zero_optimization"].get("offload_param", {})
        for module in cast_in_turn(self.scorer, "ZeRO 3"):
            zero.Init(
                module,
                config_dict_or_path=settings,
                dtype=torch.float32,
                remote_device=offload.get("device"),
                pin_memory=offload.get("pin_memory", False),
            )
        for buffer in self.scorer.buffers():
            buffer.data = buffer.data.to(self.scorer.compute.device)

    def _hold_the_ends(self, layers: list[nn.Module]) -> None:
        """The scorer reads the embeddings and heads itself, more often the more tokens that it has."""
        within = {id(parameter) for layer in layers for parameter in layer.parameters()}
        for parameter in self.scorer.parameters():
            if id(parameter) not in within:
                zero.register_external_parameter(self.scorer, parameter)
        if head := self.scorer.model.get_output_embeddings():
            for module in head.modules():
                module._forward_pre_hooks.clear()
                module._forward_hooks.clear()

    def backward(
        self, trees: Sequence[Tree], loss_fn: Callable[[Scores], Tensor], *, sync_gradients: bool
    ) -> None:
        if self._gathered_model:
            self._gathered_model.free()
        self._wrapped.set_gradient_accumulation_boundary(sync_gradients)
        self._wrapped.backward(loss_fn(self._wrapped(trees)))
        self._pending = sync_gradients

    def zero_grad(self) -> None:
        """Only a step clears DeepSpeed's buffers, so one is taken that the optimizer sits out."""
        if self._pending:
            self._pending, self._refusing = False, True
            self._wrapped.step()

    def step(self, lr: float) -> float:
        self._set_lr(lr)
        self._pending = self._refusing = False
        fresh = not any(self.optimizer.state.values())
        self._wrapped.step()
        # It maps the state to the weights too early, after the first group's step.
        if fresh and not self._gathered_model:
            self._wrapped.optimizer._hp_optimizer_states_linked = False
            self._wrapped.optimizer._lazy_init_hp_params_optimizer_state()
        return math.nan if self._refusing else float(self._wrapped.get_global_grad_norm())

    def _guard(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """In float32 DeepSpeed steps on any gradient, and reports a norm of NaN as 1."""
        parts = [
            part for group in optimizer.param_groups for part in group["params"] if part.grad is not None
        ]
        finite = all(bool(part.grad.isfinite().all()) for part in parts)
        self._refusing = not all(self.scorer.compute.distributed.gather(finite)) or self._refusing
        for part in parts if self._refusing else []:
            part.grad = None

    def gather_weights(self, *, to_save: bool = False) -> None:
        if self._gathered_model:
            # A prefetch that no module used may still be under way, and its weight cannot be gathered.
            self._wrapped.optimizer.empty_partition_cache()
            self._gathered_model.gather(_gathered, to_save=to_save)

    def close(self) -> None:
        self._wrapped.destroy()
        self._leave()

    def optimizer_state(self) -> OptimizerState:
        steps: Any = next((state["step"] for state in self.optimizer.state.values() if state), None)
        moments: OptimizerState = {}
        for name, parameter in self._trained.items() if steps is not None else ():
            own = {key: utils.safe_get_full_optimizer_state(parameter, key) for key in _MOMENTS}
            if self.scorer.compute.distributed.is_main:
                moments[name] = {
                    key: value.to("cpu", copy=True) for key, value in (own | {"step": steps}).items()
                }
        return moments

    def load_optimizer_state(self, moments: OptimizerState, trees: Sequence[Tree]) -> None:
        """DeepSpeed lays out the optimizer's state in its first step, so an empty one is taken."""
        if not moments:
            return
        with self.scorer.patched():
            self.backward(trees, lambda scores: 0 * scores.sum_of_outputs(), sync_gradients=True)
        self.step(0.0)
        for name, parameter in self._trained.items():
            for key in _MOMENTS if name in moments else ():
                self._put(parameter, key, moments[name][key].to(parameter.device))
        for state in self.optimizer.state.values():
            state["step"].fill_(max(float(own["step"]) for own in moments.values()))

    def _put(self, parameter: nn.Parameter, key: str, whole: Tensor) -> None:
        if not self._gathered_model:
            utils.safe_set_full_optimizer_state(parameter, whole, key)
            return
        distributed = (
            self.scorer.compute.distributed
        )  # ZeRO 3's own setter fails on a size that does not divide evenly
        even = nn.functional.pad(whole.flatten(), (0, -whole.numel() % distributed.world_size))
        utils.safe_set_local_optimizer_state(
            parameter, even.chunk(distributed.world_size)[distributed.rank], key
        )


@contextmanager
def _group_of_one(device: torch.device) -> Iterator[None]:
    """It leaves no trace, or the program's next run would take itself for one of several."""
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=0, world_size=1
    )
    try:
        with patch_environment(local_rank=torch.cuda.current_device() if device.type == "cuda" else 0):
            yield
    finally:
        torch.distributed.destroy_process_group()
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


def _gathered(parameter: nn.Parameter) -> Tensor:
    with zero.GatheredParameters([parameter]):
        return parameter.data.clone()
