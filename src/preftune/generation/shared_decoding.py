"""Decoding for a model on the fast path: the prompts are read as one prefix tree, into a shared cache."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from preftune.data.trees import Tree
from preftune.generation.shared_cache import SharedCache
from preftune.models.devices import Compute
from preftune.models.fast.attention import tree_attention
from preftune.models.fast.families import logit_changes, position_offset
from preftune.models.fast.head import Head
from preftune.models.fast.layouts import Layout
from preftune.models.fast.packing import Indices, Packed, Segment, pack, whole
from preftune.models.parts import body_of
from preftune.models.routing import without_router_logits
from preftune.tensors import to_device

CACHED_ATTENTION = "preftune_cached"


class SharedDecoding:
    """As `Decoding`, for a model that attends with `CACHED_ATTENTION`."""

    logits: Tensor
    values: Tensor

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Tree],
        compute: Compute,
        max_new_tokens: int,
        value_head: nn.Module | None = None,
    ) -> None:
        self._model, self._compute, self._value_head = model, compute, value_head
        self._head = Head(model.get_output_embeddings(), compute.dtype, **logit_changes(model.config))
        size = math.gcd(
            *(len(list(rows)) for _, rows in groupby(prompts, lambda tree: tree.prefix.tobytes()))
        )
        packed = pack([whole(prompt.prefix) for prompt in prompts[::size]], "last_token")
        hidden, states = self._read(packed)
        self._cache = SharedCache(states, packed.paths, size, max_new_tokens, compute.device)
        self._predict(hidden)
        rows = self._tensor(np.arange(len(prompts)) // size)
        self.logits, self.values = self.logits.index_select(0, rows), self.values[rows]

    def keep(self, rows: Indices) -> None:
        self._cache.keep(rows)

    def append(self, tokens: Tensor) -> None:
        self._predict(self._run(tokens, self._cache.advance(), shared_cache=self._cache))

    def _read(self, packed: Packed) -> tuple[Tensor, dict[nn.Module, list[Tensor]]]:
        """Each prompt's last hidden state, and each layer's keys and values. A token budget at a time."""
        states: dict[nn.Module, list[Tensor]] = {}
        last, total, budget = [], len(packed.ids), self._compute.max_batch_tokens
        ends, owners = np.unique(packed.read_at, return_inverse=True)

        def with_earlier(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if layer not in states:  # a rotary embedding may have left the keys in float32
                states[layer] = [value.new_empty(total, *new.shape[1:]) for new in (key, value)]
            keys, values = states[layer]
            keys[start:stop], values[start:stop] = key, value
            return keys[:stop], values[:stop]

        for start in range(0, total, budget):
            stop = min(start + budget, total)
            layout = Layout(_within(packed.segments, start, stop), "causal", self._compute.device)
            ids, positions = (self._tensor(own[start:stop]) for own in (packed.ids, packed.positions))
            hidden = self._run(ids, positions, tree_layout=layout, held=with_earlier)
            last.append(hidden[self._tensor(ends[(start <= ends) & (ends < stop)] - start)])
        return torch.cat(last)[self._tensor(owners)], states

    def _run(self, ids: Tensor, positions: Tensor, **for_attention: Any) -> Tensor:
        config = self._model.config
        inputs = {"input_ids": ids[None], "position_ids": positions[None] + position_offset(config)}
        with self._compute.autocast():
            return body_of(self._model)(
                **inputs, **for_attention, **without_router_logits(config), use_cache=False
            )[0][0]

    def _predict(self, hidden: Tensor) -> None:
        with self._compute.autocast():
            self.logits = self._head.all_logits(hidden)
        head = self._value_head
        self.values = self.logits.new_zeros(len(hidden)) if head is None else head(hidden.float())[:, 0]

    def _tensor(self, values: Any) -> Tensor:
        return to_device(values, self._compute.device, torch.long)


def _within(segments: list[Segment], start: int, stop: int) -> list[Segment]:
    """What a segment has before `start` joins its prefix."""
    return [
        Segment(part, np.r_[prefix, own.start : part.start].astype(np.int64))
        for own, prefix in segments
        if (part := range(max(own.start, start), min(own.stop, stop)))
    ]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    if "shared_cache" not in options:
        return tree_attention(module, query, key, value, attention_mask, **options)
    return options["shared_cache"].attend(module, query[0], key[0], value[0], **options)[None], None


AttentionInterface.register(CACHED_ATTENTION, _attention)
