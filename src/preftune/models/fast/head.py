"""Log-probabilities of given tokens, without ever holding tokens × vocabulary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from preftune.models.devices import gpu_memory
from preftune.models.fast.kernels import FEW_ROWS, is_bare, product

CHUNK_LOGITS = 2**25
"""Logits at a time, of a head that is more than a matrix: 128 MB."""
KEPT_LOGITS = 2**26
"""Logits kept for the backward pass. The rest are computed again, which costs one more product."""
BLOCK_LOGITS = 2**20
"""Logits at a time, of a matrix: few enough to stay in a CPU's cache."""
NARROWEST_BLOCK = 512
_BLOCKS_IN_ONE_ON_A_GPU = 64
_SHARE_OF_A_GPU_KEPT = 1 / 32


@dataclass(frozen=True)
class Head:
    """A model's output layer, with what the model does to its result."""

    layer: Any
    dtype: torch.dtype
    bias: Tensor | None = None
    scale: float = 1
    softcap: float | None = None
    owns_gradients: bool = False
    """As for a scorer."""

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        if self._is_a_matrix:
            cooled = hidden if temperature == self.scale else hidden / (temperature / self.scale)
            keep = kept_logits(hidden.device) if torch.is_grad_enabled() else 0
            return _MatrixLogProbs.apply(cooled, self.layer.weight, targets[:, None], self, keep)

        def of_chunk(states: Tensor, wanted: Tensor) -> Tensor:
            return token_log_probs(self.all_logits(states), wanted, temperature)

        rows = max(1, CHUNK_LOGITS // self.layer.weight.shape[0])
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        if len(targets) <= rows or not torch.is_grad_enabled():
            return torch.cat([of_chunk(*chunk) for chunk in chunks])
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def logits(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Of the targets alone, which takes only their rows of the matrix."""
        if self._is_a_matrix:
            rows = F.embedding(targets, self.layer.weight, sparse=self.owns_gradients and hidden.is_cpu)
            return (hidden.float() * rows.float()).sum(1) * self.scale
        return self.all_logits(hidden).gather(1, targets[:, None]).squeeze(1)

    @property
    def _is_a_matrix(self) -> bool:
        plain = is_bare(self.layer, nn.Linear) and self.layer.bias is None
        return plain and self.bias is None and not self.softcap

    def all_logits(self, hidden: Tensor) -> Tensor:
        """Anything more than a matrix (an adapter, a bias, a soft cap) goes through the module itself."""
        logits = self.layer(hidden).float()
        if self.bias is not None:
            logits = logits + self.bias
        if self.scale != 1:
            logits = logits * self.scale
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


def token_log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -F.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def kept_logits(device: torch.device) -> int:
    if device.type != "cuda":
        return KEPT_LOGITS
    return int(_SHARE_OF_A_GPU_KEPT * gpu_memory(device) / torch.float32.itemsize)


def _blocks(weight: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's rows of the matrix, the targets' columns in it, and whether they do lie in it."""
    logits = BLOCK_LOGITS * (1 if weight.is_cpu else _BLOCKS_IN_ONE_ON_A_GPU)
    width = NARROWEST_BLOCK * max(1, logits // (len(targets) * NARROWEST_BLOCK))
    owners, columns = targets // width, targets % width
    for number, start in enumerate(range(0, len(weight), width)):
        inside = owners == number
        yield slice(start, start + width), columns * inside, inside


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """The sum is in float32, whatever the factors are in."""
    if left.dtype == total.dtype and len(left) > FEW_ROWS:
        total.addmm_(left, right)
    else:
        total += product(left, right)


class _MatrixLogProbs(torch.autograd.Function):
    """A block of the vocabulary at a time, with a running softmax (Milakov and Gimelshein 2018).

    One buffer a block serves as logits, probabilities and gradient in turn.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, keep: int) -> Tensor:
        hidden, ctx.head, ctx.kept = hidden.to(head.dtype), head, {}
        picked = total = torch.zeros_like(targets, dtype=torch.float32)
        peak = torch.full_like(total, -torch.inf)
        for block, columns, inside in _blocks(weight, targets):
            logits = product(hidden, weight[block].to(head.dtype).T).float()
            picked = torch.where(inside, logits.gather(1, columns), picked)
            earlier, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
            odds = logits.sub_(peak).exp_()
            total = total * (earlier - peak).exp() + odds.sum(1, keepdim=True)
            if (keep := keep - odds.numel()) >= 0:
                ctx.kept[block.start] = odds, peak
        ctx.save_for_backward(hidden, weight, targets, peak, total)
        return (picked - peak - total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, peak, total = ctx.saved_tensors
        # d log p / d logits = one-hot − p. Sign and upstream factor go on the small matrices.
        factor = -upstream[:, None]
        scaled = (hidden * factor).to(hidden.dtype)
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        so_far = weight.grad if ctx.head.owns_gradients and ctx.needs_input_grad[1] else None
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] and so_far is None else so_far
        for block, columns, inside in _blocks(weight, targets):
            matrix = weight[block].to(hidden.dtype)
            odds, level = ctx.kept.pop(block.start, (None, peak))
            odds = product(hidden, matrix.T).float().sub_(peak).exp_() if odds is None else odds
            excess = odds.mul_((level - peak).exp() / total).scatter_add_(1, columns, -inside.float())
            excess = excess.to(hidden.dtype)
            _add_product(hidden_grad, excess, matrix)
            if weight_grad is not None:
                _add_product(weight_grad[block], excess.T, scaled)
        return hidden_grad * factor, weight_grad if so_far is None else None, None, None, None
