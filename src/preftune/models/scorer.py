"""The one interface through which methods, evaluation and commands use a model."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from preftune.data.trees import Tree
from preftune.kinds import Role
from preftune.models.devices import Compute


class Scores(NamedTuple):
    totals: Tensor
    """For each branch, in order: a reward, or the summed log-probability of an answer or a verdict."""
    values: Tensor
    """What was summed, flat and in order: a value for each of a policy's answer tokens, else one a branch."""


class Scorer(nn.Module):
    """Token trees in, float32 numbers per answer out. One call is one forward pass of the model."""

    path: ClassVar[str]

    def __init__(self, model: Any, role: Role, compute: Compute) -> None:
        super().__init__()
        self.model: Any = model
        self.role, self.compute = role, compute

    def forward(self, trees: Sequence[Tree]) -> Scores:
        score = {"policy": self.log_probs, "reward": self.rewards, "judge": self.label_logits}[self.role]
        with self.compute.autocast():
            values = score(trees).float()
        if self.role == "judge":  # the two labels share all the probability
            values = values.view(-1, 2).log_softmax(1).flatten()
        if self.role != "policy":
            return Scores(values, values)
        counts = [count for tree in trees for count in tree.answer_lengths]
        # Padding to a rectangle, unlike index_add, sums in the same order every time on a GPU.
        filled = torch.arange(max(counts), device=values.device) < self.tensor(counts)[:, None]
        per_answer = values.new_zeros(filled.shape).masked_scatter(filled, values)
        return Scores(per_answer.sum(1), values)

    def log_probs(self, trees: Sequence[Tree]) -> Tensor:
        raise NotImplementedError

    def label_logits(self, trees: Sequence[Tree]) -> Tensor:
        """For branches that score one token each. Only the difference within each two of them counts."""
        raise NotImplementedError

    def rewards(self, trees: Sequence[Tree]) -> Tensor:
        raise NotImplementedError

    def cost(self, tree: Tree, depth: int) -> int:
        """The tokens that `tree` adds to a pass whose longest path has `depth` of them."""
        raise NotImplementedError

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.compute.device)
