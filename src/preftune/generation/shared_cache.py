"""A key-value cache in which rows share their prompt (Juravsky et al. 2024, arXiv:2402.05099).

It has three parts: what all prompts begin with, the rest of each prompt, and each row's own tokens. Rows that
share a part attend to it in one matrix product. It is allocated once, and a new prompt can take over the
slots of one whose rows have all ended.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from preftune.models.fast.packing import Indices
from preftune.tensors import to_device

States = dict[nn.Module, list[Tensor]]
"""Each layer's keys and values, [tokens, heads, width]."""

_COLUMNS_AT_A_TIME = 64


class _Parts(NamedTuple):
    """Of one layer's keys, or of its values."""

    common: Tensor
    """[heads, 1, tokens, width]"""
    rest: Tensor
    """[heads, groups, tokens, width], padded."""
    own: Tensor
    """[heads, slots, tokens, width]"""


class SharedCache:
    """A group is `group_size` slots that have one prompt.

    With `fixed_shapes`, idle slots run too, and attention widens by many columns at a time. So token after
    token launches the same kernels on the same buffers, as a CUDA graph needs.
    """

    def __init__(
        self,
        prompts: States,
        paths: Sequence[Indices],
        common: int,
        group_size: int,
        max_new_tokens: int,
        device: torch.device,
        *,
        fixed_shapes: bool,
    ) -> None:
        """Takes over the `prompts`. Each group has a path through them, which begins with `common` places."""
        self._group_size, self._device, self._fixed_shapes = group_size, device, fixed_shapes
        self._common, self._longest, self._most = common, max(map(len, paths)), max_new_tokens
        self._masks: dict[int | None, Tensor] = {}
        first, rest, slots = (
            to_device(paths[0][None, :common], device),
            self._rest_of(paths),
            len(paths) * group_size,
        )

        def parts(states: Tensor) -> _Parts:
            by_head = states.transpose(0, 1)
            own = states.new_zeros(len(by_head), slots, max_new_tokens, states.shape[2])
            return _Parts(by_head[:, first].contiguous(), by_head[:, rest].contiguous(), own)

        self._layers = {layer: [parts(states) for states in prompts.pop(layer)] for layer in list(prompts)}
        self._lengths = self._lengths_of(paths)
        self._written, self._written_on_the_host = torch.zeros_like(self._lengths), np.zeros(slots, np.int64)
        self._place_rows(np.arange(slots))

    @property
    def common(self) -> States:
        return {
            layer: [parts.common[:, 0].transpose(0, 1) for parts in both]
            for layer, both in self._layers.items()
        }

    @property
    def idle_groups(self) -> Indices:
        return np.setdiff1d(np.arange(len(self._lengths) // self._group_size), self._rows // self._group_size)

    def keep(self, rows: Indices) -> None:
        """Go on with these rows."""
        self._place_rows(self._rows[rows])

    def shrink(self) -> None:
        """Once half of the groups have ended, give their memory back."""
        size = self._group_size
        groups, owners = np.unique(self._rows // size, return_inverse=True)
        if 2 * size * len(groups) > len(self._lengths):
            return
        slots = self._slots_of(groups)
        kept, kept_slots = to_device(groups, self._device), to_device(slots, self._device)
        for both in self._layers.values():
            both[:] = [
                _Parts(common, rest.index_select(1, kept), own.index_select(1, kept_slots))
                for common, rest, own in both
            ]
        self._lengths, self._written = self._lengths[kept_slots], self._written[kept_slots]
        self._written_on_the_host = self._written_on_the_host[slots]
        self._place_rows(owners * size + self._rows % size)

    def admit(self, prompts: States, paths: Sequence[Indices]) -> None:
        """Into idle groups, as the last rows. None may be longer than the longest of the first prompts."""
        groups, places = self.idle_groups[: len(paths)], self._rest_of(paths)
        slots = self._slots_of(groups)
        taken, taken_slots = to_device(groups, self._device), to_device(slots, self._device)
        for layer, both in self._layers.items():
            for parts, states in zip(both, prompts.pop(layer), strict=True):
                parts.rest.index_copy_(1, taken, states.transpose(0, 1)[:, places])
                parts.own.index_fill_(1, taken_slots, 0)  # a mask would not hide a NaN
        self._lengths.index_copy_(0, taken_slots, self._lengths_of(paths))
        self._written.index_fill_(0, taken_slots, 0)
        self._written_on_the_host[slots] = 0
        self._place_rows(np.r_[self._rows, slots])

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Begin the rows' next token. Returns the ids and the positions that the model is to run."""
        self._written.index_add_(0, self._row_slots, torch.ones_like(tokens))
        self._written_on_the_host[self._rows] += 1
        step = _COLUMNS_AT_A_TIME if self._fixed_shapes else 1
        self._width = min(self._most, step * math.ceil(self._written_on_the_host[self._rows].max() / step))
        self._columns = (self._written[self._running] - 1).clamp(min=0)
        self._masks.clear()
        positions = (self._lengths + self._written - 1)[self._running]
        if self._fixed_shapes:
            tokens = torch.zeros_like(positions).index_copy_(0, self._row_slots, tokens)
        return tokens, positions

    def of_rows(self, outputs: Tensor) -> Tensor:
        """From the model's outputs for what `advance` returned."""
        return outputs.index_select(0, self._row_slots) if self._fixed_shapes else outputs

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
        queries = (
            rows.contiguous()
            if self._runs_all
            else rows.new_zeros(heads, slots, *rows.shape[2:]).index_copy_(1, self._running, rows)
        )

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
        mixed = sum(others, first).transpose(0, 1)
        return (mixed if self._runs_all else mixed.index_select(0, self._running)).flatten(1, 2)

    def _with(self, new: Tensor, parts: _Parts) -> list[Tensor]:
        """Write the rows' new token, and return the parts that are not empty."""
        parts.own[:, self._running, self._columns] = new.to(parts.own.dtype)
        return [part for part in (parts.common, parts.rest, parts.own[:, :, : self._width]) if part.numel()]

    def _mask(self, window: int | None) -> Tensor:
        """[slots, 1, keys]: −∞ for padding and for what is beyond the window. All layers share it."""
        if window not in self._masks:
            lengths, ends = self._lengths[:, None], (self._lengths + self._written)[:, None]
            columns = torch.arange(self._longest + self._width, device=self._device)
            is_own = columns >= self._longest
            positions = torch.where(is_own, columns - self._longest + lengths, columns)
            unseen = positions >= torch.where(is_own, ends, lengths)
            if window:
                unseen |= positions < ends - window
            self._masks[window] = torch.where(unseen, -torch.inf, 0)[:, None]
        return self._masks[window]

    def _place_rows(self, slots: Indices) -> None:
        everything = np.arange(len(self._lengths))
        self._rows, self._row_slots = slots, to_device(slots, self._device)
        self._runs_all = self._fixed_shapes or np.array_equal(slots, everything)
        self._running = to_device(everything, self._device) if self._fixed_shapes else self._row_slots

    def _slots_of(self, groups: Indices) -> Indices:
        return (groups[:, None] * self._group_size + np.arange(self._group_size)).ravel()

    def _lengths_of(self, paths: Sequence[Indices]) -> Tensor:
        return to_device(np.repeat([len(path) for path in paths], self._group_size), self._device)

    def _rest_of(self, paths: Sequence[Indices]) -> Tensor:
        padded = np.stack([np.pad(path, (0, self._longest - len(path)), "edge") for path in paths])
        return to_device(padded[:, self._common :], self._device)
