"""Attention over a flat run of token trees (Wang and Hegde 2024, arXiv:2410.20305).

Each segment is given its prefix's keys and values by index, and attends causally, aligned at the
lower right. Segments of similar size form a group that is one call of the fused kernel, so the
number of calls does not grow with the rows, and nothing is ever as large as the run squared.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from preftune.models.packing import Indices, Segment

TREE_ATTENTION = "preftune_tree"

Sight = Literal["causal", "mutual", "across"]
"""What a token sees besides its prefix: its segment up to itself, all of it, or none of it."""


class _Group:
    """Segments padded to one shape. Padding repeats a segment's last token, and is masked or unread."""

    def __init__(self, segments: list[Segment], sight: Sight, device: torch.device) -> None:
        self._causal, self._device = sight == "causal", device
        own_start, self._own, prefix_start, self._before = np.array(
            [[s.own.start, len(s.own), s.prefix.start, len(s.prefix)] for s in segments]
        ).T[..., None]
        self._seen = seen = self._before + (0 if sight == "across" else self._own)
        key = np.minimum(np.arange(seen.max()), seen - 1)
        self.queries: Indices = own_start + np.minimum(np.arange(self._own.max()), self._own - 1)
        self.keys: Indices = np.where(key < self._before, prefix_start + key, own_start + key - self._before)
        self.real = np.arange(self._own.max()) < self._own
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        softcap: float | None,
        bias: Tensor | None,
        **options: Any,
    ) -> Tensor:
        query, key, value = (
            x.unflatten(0, (len(self.real), -1)).transpose(1, 2) for x in (query, key, value)
        )
        window = window if window and window < key.shape[2] else None
        regular = not self._before.any() if self._causal else (self._seen == key.shape[2]).all()
        if softcap:
            output = _soft_capped(query, key, value, self._mask(window), softcap, **options)
        elif bias is not None:
            bias = bias[..., : query.shape[2], : key.shape[2]]
            if self._causal or not regular:
                bias = bias.masked_fill(~self._mask(None), -math.inf)
            output = _biased(query, key, value, bias.to(query.dtype), **options)
        elif window is None and regular:
            output = F.scaled_dot_product_attention(query, key, value, is_causal=self._causal, **options)
        else:
            output = F.scaled_dot_product_attention(query, key, value, self._mask(window), **options)
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, window: int | None) -> Tensor:
        """[segments, 1, queries, keys], true where a key is visible. Made once for all layers."""
        if window not in self._masks:
            before, seen = (
                torch.as_tensor(x, device=self._device)[:, None, None] for x in (self._before, self._seen)
            )
            key = torch.arange(self.keys.shape[1], device=self._device)
            query = torch.arange(self.queries.shape[1], device=self._device)[:, None]
            latest = torch.minimum(before + query, seen - 1) if self._causal else seen - 1
            self._masks[window] = (key <= latest) & (key > latest - (window or len(key)))
        return self._masks[window]


class Layout:
    """Who attends to whom in one packed pass."""

    def __init__(self, segments: Sequence[Segment], sight: Sight, device: torch.device) -> None:
        self.longest = max(len(segment.own) for segment in segments)
        # A CPU pays for padding, a GPU for every call.
        step = math.log(1.1 if device.type == "cpu" else 2)
        similar = defaultdict(list)
        for segment in segments:
            sizes = len(segment.own), len(segment.prefix) + (0 if sight == "across" else len(segment.own))
            similar[bool(segment.prefix), *(math.log(max(size, 32)) // step for size in sizes)].append(
                segment
            )
        self.groups = [_Group(members, sight, device) for members in similar.values()]

        queries = np.concatenate([group.queries.ravel() for group in self.groups])
        keys = np.concatenate([group.keys.ravel() for group in self.groups])
        real = np.flatnonzero(np.concatenate([group.real.ravel() for group in self.groups]))
        self.queries, self.keys, self.outputs = (
            torch.as_tensor(indices, device=device)
            for indices in (queries, keys, real[queries[real].argsort()])
        )


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    cross_layout: Layout | None = None,
    position_bias: Tensor | int | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out, as transformers expects."""
    if cross_layout is not None and not module.is_causal:
        tree_layout = cross_layout
    groups, heads = tree_layout.groups, query.shape[1]
    bias = position_bias if isinstance(position_bias, Tensor) else None

    def by_group(states: Tensor, index: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        gathered = states.squeeze(0).transpose(0, 1).index_select(0, index)
        if gathered.shape[1] != heads:
            gathered = gathered.repeat_interleave(heads // gathered.shape[1], dim=1)
        return gathered.split(sizes)

    queries = by_group(query, tree_layout.queries, [group.queries.size for group in groups])
    keys, values = (
        by_group(x, tree_layout.keys, [group.keys.size for group in groups]) for x in (key, value)
    )
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = [
        group.attend(q, k, v, sliding_window, softcap, bias, scale=scale, dropout_p=dropout)
        for group, q, k, v in zip(groups, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs).index_select(0, tree_layout.outputs).unsqueeze(0), None


def _biased(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *, scale: float, dropout_p: float
) -> Tensor:
    """A CPU's fused kernel has no gradient for the bias, and torch's fallback is slower than this."""
    if not bias.requires_grad or bias.device.type != "cpu":
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale, dropout_p=dropout_p)
    weights = ((query * scale) @ key.mT).add_(bias).softmax(-1)
    return F.dropout(weights, dropout_p) @ value


def _soft_capped(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, cap: float, *, scale: float, dropout_p: float
) -> Tensor:
    """Gemma 2 bounds its attention logits, which the fused kernel cannot do."""
    logits = cap * torch.tanh(query @ key.transpose(-1, -2) * (scale / cap))
    weights = logits.masked_fill(~mask, -math.inf).softmax(-1, dtype=torch.float32)
    return F.dropout(weights, dropout_p).to(value.dtype) @ value


AttentionInterface.register(TREE_ATTENTION, tree_attention)
