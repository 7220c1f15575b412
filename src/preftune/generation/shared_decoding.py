"""Decoding for a model on the fast path: the prompts are read as one prefix tree, into a shared cache."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from preftune.data.trees import Ids, Tree, common_length
from preftune.generation.shared_cache import SharedCache, States
from preftune.models.devices import Compute
from preftune.models.fast.attention import tree_attention
from preftune.models.fast.families import logit_changes, position_offset
from preftune.models.fast.head import Head
from preftune.models.fast.layouts import Layout
from preftune.models.fast.packing import Indices, Segment, pack, whole
from preftune.models.parts import body_of
from preftune.models.routing import without_router_logits
from preftune.tensors import to_device

CACHED_ATTENTION = "preftune_cached"
_IDLE_BEFORE_A_REFILL = 1 / 4
"""Of the groups. Reading new prompts takes a forward pass, however few they are."""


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
        at_once: int,
        value_head: nn.Module | None = None,
    ) -> None:
        """It begins with `at_once` rows. The others wait for `refill`, and must be no longer than those."""
        self._model, self._compute, self._value_head = model, compute, value_head
        self._head = Head(model.get_output_embeddings(), compute.dtype, **logit_changes(model.config))
        alike = (len(list(rows)) for _, rows in groupby(prompts, lambda tree: tree.prefix.tobytes()))
        self._group_size = size = math.gcd(at_once, *alike)
        self._groups, distinct = at_once // size, [prompt.prefix for prompt in prompts[::size]]
        self._waiting = distinct[self._groups :]
        hidden, states, paths = self._read(distinct[: self._groups], distinct[0][:0], {})
        # A prompt that waits keeps its last token to itself, since that gives its first logits.
        common = min(
            [common_length(paths[0], path) for path in paths]
            + [common_length(distinct[0], ids[:-1]) for ids in self._waiting]
        )
        self._common, device = distinct[0][:common], compute.device
        self._cache = SharedCache(
            states, paths, common, size, max_new_tokens, device, fixed_shapes=device.type != "cpu"
        )
        self.logits, self.values = self._for_each_row(hidden)

    def keep(self, rows: Indices) -> None:
        self._cache.keep(rows)
        if not len(rows):
            self.logits, self.values = self.logits[:0], self.values[:0]
        elif not self._waiting:
            self._cache.shrink()

    def append(self, tokens: Tensor) -> None:
        hidden = self._run(*self._cache.advance(tokens), shared_cache=self._cache)
        self.logits, self.values = self._predict(self._cache.of_rows(hidden))

    def refill(self) -> int:
        """Let waiting rows take the place of those that have ended, after the others. Returns how many."""
        idle = len(self._cache.idle_groups)
        if not self._waiting or idle < min(len(self._waiting), _IDLE_BEFORE_A_REFILL * self._groups):
            return 0
        new, self._waiting = self._waiting[:idle], self._waiting[idle:]
        hidden, states, paths = self._read(new, self._common, self._cache.common)
        self._cache.admit(states, paths)
        logits, values = self._for_each_row(hidden)
        self.logits, self.values = torch.cat([self.logits, logits]), torch.cat([self.values, values])
        return len(logits)

    def _read(
        self, prompts: Sequence[Ids], held: Ids, of_the_held: States
    ) -> tuple[Tensor, States, list[Indices]]:
        """Each prompt's last hidden state, all keys and values, and each prompt's places among those.

        The prompts begin with the `held` tokens, which are not read again. A token budget at a time.
        """
        packed, states = pack(list(map(whole, prompts)), "last_token", held=held), States()
        last, total, budget = [], len(packed.ids), self._compute.max_batch_tokens
        ends, owners = np.unique(packed.read_at, return_inverse=True)

        def with_earlier(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if layer not in states:  # a rotary embedding may have left the keys in float32
                states[layer] = [value.new_empty(len(held) + total, *new.shape[1:]) for new in (key, value)]
                for own, earlier in zip(states[layer], of_the_held.get(layer, ()), strict=False):
                    own[: len(held)] = earlier
            keys, values = (own[: len(held) + stop] for own in states[layer])
            keys[len(held) + start :], values[len(held) + start :] = key, value
            return keys, values

        for start in range(0, total, budget):
            stop = min(start + budget, total)
            layout = Layout(_within(packed.segments, start, stop), "causal", self._compute.device)
            ids, positions = (self._tensor(own[start:stop]) for own in (packed.ids, packed.positions))
            hidden = self._run(ids, positions, tree_layout=layout, held=with_earlier)
            last.append(hidden[self._tensor(ends[(start <= ends) & (ends < stop)] - start)])
        return torch.cat(last)[self._tensor(owners)], states, [path + len(held) for path in packed.paths]

    def _run(self, ids: Tensor, positions: Tensor, **for_attention: Any) -> Tensor:
        config = self._model.config
        inputs = {"input_ids": ids[None], "position_ids": positions[None] + position_offset(config)}
        with self._compute.autocast():
            return body_of(self._model)(
                **inputs, **for_attention, **without_router_logits(config), use_cache=False
            )[0][0]

    def _predict(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        with self._compute.autocast():
            logits = self._head.all_logits(hidden)
        head = self._value_head
        return logits, logits.new_zeros(len(hidden)) if head is None else head(hidden.float())[:, 0]

    def _for_each_row(self, of_each_group: Tensor) -> tuple[Tensor, Tensor]:
        logits, values = self._predict(of_each_group)
        rows = self._tensor(np.arange(len(logits)).repeat(self._group_size))
        return logits.index_select(0, rows), values[rows]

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
