"""Log-probabilities of given tokens, without ever holding tokens × vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = 2**25
"""Logits computed at a time: 128 MB."""
KEPT_LOGITS = 2**26
"""Logits kept for the backward pass. The rest are computed again, which costs one more product."""


@dataclass(frozen=True)
class Head:
    """A model's output layer, with what the model does to its result."""

    layer: Any
    dtype: torch.dtype
    bias: Tensor | None = None
    softcap: float | None = None

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        rows = max(1, CHUNK_LOGITS // self.layer.weight.shape[0])
        if self._is_a_matrix:
            keep = KEPT_LOGITS if torch.is_grad_enabled() else 0
            cooled = hidden if temperature == 1 else hidden / temperature
            return _MatrixLogProbs.apply(cooled, self.layer.weight, targets, self.dtype, rows, keep)

        def of_chunk(states: Tensor, wanted: Tensor) -> Tensor:
            return token_log_probs(self._all_logits(states), wanted, temperature)

        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        if len(targets) <= rows or not torch.is_grad_enabled():
            return torch.cat([of_chunk(*chunk) for chunk in chunks])
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    def logits(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Of the targets alone, which takes only their rows of the matrix."""
        if self._is_a_matrix:
            return (hidden.float() * F.embedding(targets, self.layer.weight).float()).sum(1)
        return self._all_logits(hidden).gather(1, targets[:, None]).squeeze(1)

    @property
    def _is_a_matrix(self) -> bool:
        layer = self.layer
        if type(layer) is not nn.Linear or layer._forward_hooks or layer._forward_pre_hooks:
            return False
        return layer.bias is None and self.bias is None and not self.softcap

    def _all_logits(self, hidden: Tensor) -> Tensor:
        """Anything more than a matrix (an adapter, a bias, a soft cap) goes through the module itself."""
        logits = self.layer(hidden).float()
        if self.bias is not None:
            logits = logits + self.bias
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


def token_log_probs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return -F.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def _log_softmax(states: Tensor, weight: Tensor) -> Tensor:
    logits = (states @ weight.T).float()
    return torch.log_softmax(logits, -1, out=logits)


class _MatrixLogProbs(torch.autograd.Function):
    """One buffer a chunk serves as logits, log-probabilities and gradient in turn."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, dtype: torch.dtype, rows: int, keep: int
    ) -> Tensor:
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        ctx.save_for_backward(hidden, weight, targets)
        ctx.rows, ctx.kept = rows, {}
        picked = []
        for start in range(0, len(targets), rows):
            log_probs = _log_softmax(hidden[start : start + rows], weight)
            picked.append(log_probs.gather(1, targets[start : start + rows, None]).squeeze(1))
            if (keep := keep - log_probs.numel()) >= 0:
                ctx.kept[start] = log_probs
            del log_probs
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        hidden_grads, weight_grad = [], None
        for start in range(0, len(targets), ctx.rows):
            chunk = slice(start, start + ctx.rows)
            log_probs = ctx.kept.pop(start) if start in ctx.kept else _log_softmax(hidden[chunk], weight)
            # d log p / d logits = one-hot − p. Sign and upstream factor go on the small matrices.
            factor = -upstream[chunk, None]
            excess = log_probs.exp_().scatter_add_(1, targets[chunk, None], torch.full_like(factor, -1))
            excess = excess.to(weight.dtype)
            hidden_grads.append((excess @ weight) * factor)
            if ctx.needs_input_grad[1]:
                scaled = (hidden[chunk] * factor).to(weight.dtype)
                if weight_grad is None:
                    weight_grad = (excess.T @ scaled).float()
                elif weight.dtype == torch.float32:
                    weight_grad.addmm_(excess.T, scaled)
                else:
                    weight_grad += excess.T @ scaled
        return torch.cat(hidden_grads), weight_grad, None, None, None, None
