"""torch's FSDP2. It is applied here, since on a CPU accelerate passes over its own plugin without a word."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from preftune.data.trees import Tree
from preftune.models.scoring.scorer import Scores
from preftune.training.engines.base import Engine, make_optimizer
from preftune.training.engines.gathered import GatheredModel, cast_in_turn


class Fsdp(Engine):
    """Layers are gathered in turn; embeddings and heads for a micro-batch, as the scorer reads them."""

    name = "fsdp"

    def _start(self) -> None:
        self._gathered_model, compute = GatheredModel(self.scorer), self.scorer.compute
        self.scorer = self._gathered_model.sharded_copy
        mesh = init_device_mesh(compute.device.type, (compute.distributed.world_size,))
        for module in cast_in_turn(self.scorer, "--fsdp"):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        assert all(isinstance(parameter, DTensor) for parameter in self.scorer.parameters())
        self.optimizer = make_optimizer(self.scorer, self._options)

    def backward(
        self, trees: Sequence[Tree], loss_fn: Callable[[Scores], Tensor], *, sync_gradients: bool
    ) -> None:
        self._gathered_model.free()
        self.scaler.scale(loss_fn(self.scorer(trees))).backward()

    def gather_weights(self, *, to_save: bool = False) -> None:
        self._gathered_model.gather(lambda parameter: self._full_tensor(parameter.detach()), to_save=to_save)

    def _full_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _placed(self, key: str, value: Tensor, parameter: Any) -> Tensor:
        value = super()._placed(key, value, parameter)
        if not value.ndim:
            return value
        return distribute_tensor(
            value, parameter.device_mesh, parameter.placements, src_data_rank=None
        ).clone()
