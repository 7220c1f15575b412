"""Who attends to whom in a flat run of token trees, as indices that a kernel can take."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from preftune.models.fast.packing import Indices, Segment
from preftune.tensors import to_device

Sight = Literal["causal", "mutual", "across"]
"""What a token sees besides its prefix: its segment up to itself, all of it, or none of it."""

_WORTH_A_CALL = 64
"""On a CPU, a segment of this many tokens loses more by padding than it gains by company."""


class Spans(NamedTuple):
    """For a kernel that takes segments of any lengths. The queries are the run as it is."""

    keys: Tensor | None
    """Each segment's prefix and then its own tokens, as places in the run; None if that is the run itself."""
    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int


class Group:
    """Segments padded to one shape. Padding repeats a segment's last token, and is masked or unread."""

    def __init__(self, sizes: Indices, keys: Indices, causal: bool, device: torch.device) -> None:
        self._causal, self._device = causal, device
        own_start, own, key_start, self._before, self._seen = sizes.T[..., None]
        self.queries: Indices = own_start + np.minimum(np.arange(own.max()), own - 1)
        self.keys: Indices = keys[key_start + np.minimum(np.arange(self._seen.max()), self._seen - 1)]
        self.real = np.arange(own.max()) < own
        self.regular = not self._before.any() if causal else (self._seen == self._seen.max()).all()
        """Whether the kernel needs no mask, as long as there is no window."""
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[segments, 1, queries, keys]: 0 where a key is visible, else −∞. All layers share it."""
        if (window, dtype) not in self._masks:
            before, seen = (to_device(x, self._device)[:, None, None] for x in (self._before, self._seen))
            key = torch.arange(self.keys.shape[1], device=self._device)
            query = torch.arange(self.queries.shape[1], device=self._device)[:, None]
            place = torch.minimum(before + query, seen - 1)
            unseen = (key > (place if self._causal else seen - 1)) | (
                (key - place).abs() >= (window or len(key))
            )
            self._masks[window, dtype] = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -math.inf)
        return self._masks[window, dtype]

    def biased(self, bias: Tensor) -> Tensor:
        """Its corner of a position bias, with its mask."""
        bias = bias[..., : self.queries.shape[1], : self.keys.shape[1]]
        return bias.contiguous() if self.regular and not self._causal else bias + self.mask(None, bias.dtype)


class Grouping(NamedTuple):
    """For a kernel that takes a rectangle. An index that would change nothing is None."""

    groups: list[Group]
    queries: Tensor | None
    keys: Tensor | None
    outputs: Tensor | None


class Layout:
    """`segments` cover the queries, in order. With `varlen_in`, they go to the variable-length kernel."""

    def __init__(
        self,
        segments: Sequence[Segment],
        sight: Sight,
        device: torch.device,
        varlen_in: torch.dtype | None = None,
    ) -> None:
        self.segments, self.causal, self.varlen_in = segments, sight == "causal", varlen_in
        self._device = device
        own, before = np.array([[len(s.own), len(s.prefix)] for s in segments]).T
        seen = before + (0 if sight == "across" else own)
        self._sizes = np.c_[own.cumsum() - own, own, seen.cumsum() - seen, before, seen]
        self.longest = int(own.max())
        parts = [part for s in segments for part in ((s.prefix,) if sight == "across" else (s.prefix, s.own))]
        keys = np.concatenate([np.arange(p.start, p.stop) if isinstance(p, range) else p for p in parts])
        self._keys = keys - min(0, keys.min())  # the keys of a held prefix are put before those of the run

    @cached_property
    def spans(self) -> Spans:
        _, own, _, _, seen = self._sizes.T
        query_edges, key_edges = (np.r_[0, lengths.cumsum()] for lengths in (own, seen))
        return Spans(
            self._index(self._keys),
            to_device(query_edges, self._device, torch.int32),
            to_device(key_edges, self._device, torch.int32),
            self.longest,
            int(seen.max()),
        )

    @cached_property
    def grouping(self) -> Grouping:
        """A CPU pays for padding, a GPU for every call."""
        on_a_cpu = self._device.type == "cpu"
        step = math.log(1.1 if on_a_cpu else 2)
        similar = defaultdict(list)
        for place, (_, own, _, before, seen) in enumerate(self._sizes.tolist()):
            shape = bool(before), *(math.log(max(size, _WORTH_A_CALL)) // step for size in (own, seen))
            similar[place if on_a_cpu and own >= _WORTH_A_CALL else shape].append(place)
        groups = [
            Group(self._sizes[places], self._keys, self.causal, self._device) for places in similar.values()
        ]
        queries = np.concatenate([group.queries.ravel() for group in groups])
        keys = np.concatenate([group.keys.ravel() for group in groups])
        real = np.flatnonzero(np.concatenate([group.real.ravel() for group in groups]))
        ordered = self._index(queries)
        outputs = None if ordered is None else to_device(real[queries[real].argsort()], self._device)
        return Grouping(groups, ordered, self._index(keys), outputs)

    def _index(self, places: Indices) -> Tensor | None:
        return None if np.array_equal(places, np.arange(len(places))) else to_device(places, self._device)
