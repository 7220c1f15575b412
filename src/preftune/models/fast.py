"""The fast path: the model's own layers on packed trees, with each token computed once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers.activations import NewGELUActivation

from preftune.data.trees import Tree
from preftune.models.attention import TREE_ATTENTION
from preftune.models.head import Head
from preftune.models.patches import replaced_forward
from preftune.models.scorer import Scorer


class FastScorer(Scorer):
    path = "fast"

    def log_probs(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        states, targets = self._predictors(trees)
        return self._head().log_probs(states, targets, self.temperature), states

    def label_logits(self, trees: Sequence[Tree]) -> Tensor:
        return self._head().logits(*self._predictors(trees))

    def cost(self, tree: Tree, depth: int) -> int:
        return tree.size

    def _head(self) -> Head:
        raise NotImplementedError

    def _predictors(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        """For each scored token, the hidden state that predicts it, and its id."""
        raise NotImplementedError


@contextmanager
def tree_attention_in(model: Any, *parts: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in (model, *parts):
            stack.callback(owner.set_attn_implementation, owner.config._attn_implementation)
            owner.set_attn_implementation(TREE_ATTENTION)
        for module in model.modules():
            if isinstance(module, NewGELUActivation):  # the same function, in one operation
                stack.enter_context(replaced_forward(module, partial(F.gelu, approximate="tanh")))
        yield
