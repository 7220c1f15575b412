"""A key-value cache in which rows share their prompt (Juravsky et al. 2024, arXiv:2402.05099).

It has three parts: what all prompts begin with, the rest of each prompt, and each row's own tokens. Rows that
share a part attend to it in one matrix product. It is allocated once; a row that ends leaves its slot idle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from preftune.data.trees import common_length
from preftune.models.fast.packing import Indices
from preftune.tensors import to_device


class _Parts(NamedTuple):
    """Of one layer's keys, or of its values."""

    common: Tensor
    """[heads, 1, tokens, width]"""
    rest: Tensor
    """[heads, groups, tokens, width], padded."""
    own: Tensor
    """[heads, slots, tokens, width]"""


class SharedCache:
    """A group is `group_size` slots that have one prompt."""

    def __init__(
        self,
        prompts: dict[nn.Module, list[Tensor]],
        paths: Sequence[Indices],
        group_size: int,
        max_new_tokens: int,
        device: torch.device,
    ) -> None:
        """Takes over each layer's keys and values, [tokens, heads, width], with each group's places."""
        self._group_size, self._device, self._written = group_size, device, 0
        self._masks: dict[int | None, Tensor] = {}
        lengths = np.array([len(path) for path in paths])
        places = np.stack([np.pad(path, (0, lengths.max() - len(path)), "edge") for path in paths])
        shared = min(common_length(paths[0], path) for path in paths)
        common, rest = to_device(places[:1, :shared], device), to_device(places[:, shared:], device)

        def parts(states: Tensor) -> _Parts:
            by_head = states.transpose(0, 1)
            own = states.new_empty(len(by_head), len(paths) * group_size, max_new_tokens, states.shape[2])
            return _Parts(by_head[:, common].contiguous(), by_head[:, rest].contiguous(), own)

        self._layers = {layer: [parts(states) for states in prompts.pop(layer)] for layer in list(prompts)}
        self._lengths, self._longest = to_device(lengths, device), int(lengths.max())
        self._place_rows(np.arange(len(paths) * group_size))

    def keep(self, rows: Indices) -> None:
        """Go on with these rows. Once half of the groups have ended, their memory is given back."""
        slots, size = self._slots_on_the_host[rows], self._group_size
        groups, owners = np.unique(slots // size, return_inverse=True)
        if 2 * len(groups) <= len(self._lengths):
            kept = to_device(groups, self._device)
            kept_slots = to_device((groups[:, None] * size + np.arange(size)).ravel(), self._device)
            for both in self._layers.values():
                both[:] = [
                    _Parts(common, rest.index_select(1, kept), own.index_select(1, kept_slots))
                    for common, rest, own in both
                ]
            self._lengths, slots = self._lengths[kept], owners * size + slots % size
        self._place_rows(slots)

    def advance(self) -> Tensor:
        """Begin the next token. Returns its position in each row."""
        self._written += 1
        self._masks.clear()
        return self._lengths[self._slots // self._group_size] + self._written - 1

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """[heads, rows, width] in, [rows, heads, width] out."""
        keys, values = (
            self._with(new, parts) for new, parts in zip((key, value), self._layers[layer], strict=True)
        )
        heads, slots, width = *keys[-1].shape[:2], key.shape[-1]
        rows = (query * (scaling or width**-0.5)).unflatten(0, (heads, -1)).transpose(1, 2)
        queries = rows.new_zeros(heads, slots, *rows.shape[2:]).index_copy_(1, self._slots, rows)

        def against(states: Tensor, part: Tensor) -> Tensor:
            """All queries that share a part are the rows of one matrix."""
            product = states.reshape(heads, len(part[0]), -1, states.shape[-1]) @ part
            return product.view(*states.shape[:-1], part.shape[-1])

        logits = torch.cat([against(queries, part.mT) for part in keys], -1).float()
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        logits += self._mask(sliding_window)
        if s_aux is not None:
            logits = torch.cat([logits, s_aux.view(heads, 1, -1, 1).expand(-1, slots, -1, -1)], -1)
        sizes = [part.shape[2] for part in values]
        weights = logits.softmax(-1)[..., : sum(sizes)].split(sizes, -1)
        first, *others = map(against, weights, values)
        return sum(others, first).transpose(0, 1).index_select(0, self._slots).flatten(1, 2)

    def _with(self, new: Tensor, parts: _Parts) -> list[Tensor]:
        """Write the rows' new token, and return the parts that are not empty."""
        parts.own[:, :, self._written - 1].index_copy_(1, self._slots, new.to(parts.own.dtype))
        return [part for part in (parts.common, parts.rest, parts.own[:, :, : self._written]) if part.numel()]

    def _mask(self, window: int | None) -> Tensor:
        """[slots, 1, keys]: −∞ for padding and for what is beyond the window. All layers share it."""
        if window not in self._masks:
            lengths = self._lengths[:, None].expand(-1, self._group_size).reshape(-1, 1)
            columns = torch.arange(self._longest + self._written, device=self._device)
            is_own = columns >= self._longest
            positions = torch.where(is_own, columns - self._longest + lengths, columns)
            unseen = ~is_own & (columns >= lengths)
            if window:
                unseen |= positions < lengths + self._written - window
            self._masks[window] = torch.where(unseen, -torch.inf, 0)[:, None]
        return self._masks[window]

    def _place_rows(self, slots: Indices) -> None:
        self._slots_on_the_host, self._slots = slots, to_device(slots, self._device)
