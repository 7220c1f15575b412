"""The fast path: the model's own layers on packed trees, with each token computed once."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from preftune.data.trees import Tree
from preftune.kinds import Role
from preftune.models.devices import Compute
from preftune.models.fast.attention import TREE_ATTENTION
from preftune.models.fast.head import Head
from preftune.models.fast.kernels import faster_layers
from preftune.models.fast.layouts import Layout, Sight
from preftune.models.fast.packing import Segment
from preftune.models.patches import attending_with
from preftune.models.scoring.scorer import Scorer


class FastScorer(Scorer):
    path = "fast"

    def __init__(self, model: Any, role: Role, compute: Compute) -> None:
        super().__init__(model, role, compute)
        self.varlen = False
        """Whether the variable-length kernel has proved itself."""

    def log_probs(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        states, targets = self._predictors(trees)
        return self._head().log_probs(states, targets, self.temperature), states

    def label_logits(self, trees: Sequence[Tree]) -> Tensor:
        return self._head().logits(*self._predictors(trees))

    @contextmanager
    def patched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(super().patched())
            stack.enter_context(attending_with(self.model, TREE_ATTENTION))
            if not self.sharded:
                stack.enter_context(faster_layers(self.model))
            if self.owns_gradients and self.compute.device.type == "cpu":
                # Otherwise each micro-batch fills and adds a gradient as large as the whole table.
                for table in _trained_tables(self.model):
                    stack.callback(setattr, table, "sparse", table.sparse)
                    table.sparse = True
            for change in self._changes():
                stack.enter_context(change)
            yield

    @property
    def _may_fold(self) -> bool:
        """It reads weights outside their own layer, and trades a GPU's best kernels for fewer products."""
        return not self.sharded and self.compute.device.type == "cpu"

    def _layout(self, segments: Sequence[Segment], sight: Sight) -> Layout:
        return Layout(segments, sight, self.compute.device, self.compute.dtype if self.varlen else None)

    def _changes(self) -> Iterator[AbstractContextManager[Any]]:
        """What this family of models needs besides, while it is patched."""
        raise NotImplementedError

    def _head(self) -> Head:
        raise NotImplementedError

    def _predictors(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        """For each scored token, the hidden state that predicts it, and its id."""
        raise NotImplementedError


def _trained_tables(model: nn.Module) -> Iterator[nn.Embedding]:
    """Without those under an adapter, which would take the setting over for sums of weights."""
    for name, module in model.named_modules():
        adapted = name.endswith("base_layer") or hasattr(module, "parametrizations")
        if isinstance(module, nn.Embedding) and module.weight.requires_grad and not adapted:
            yield module
