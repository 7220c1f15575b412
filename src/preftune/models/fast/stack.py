"""The fast path for decoders and encoders, which have one stack of layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from preftune.data.trees import Ids, Tree, shared_tokens
from preftune.kinds import Family, Role
from preftune.models.devices import Compute
from preftune.models.fast.base import FastScorer
from preftune.models.fast.families import LayerNames, logit_changes, names_in, position_offset
from preftune.models.fast.folding import Readers, folding
from preftune.models.fast.head import Head
from preftune.models.fast.held import HeldPrefix
from preftune.models.fast.packing import Indices, Packed, Reading, Segment, is_worth_sharing, pack, whole
from preftune.models.parts import body_of, expert_weights, find_layers
from preftune.models.patches import replaced_forward, replaced_method

_SHARED_TO_A_TOKEN = 16
"""A branch still copies the keys that it shares, and scores its tokens. So many count as one token."""


class FastStackScorer(FastScorer):
    def __init__(self, model: Any, role: Role, compute: Compute, family: Family) -> None:
        super().__init__(model, role, compute)
        self._causal = family == "decoder"
        self._pools_by_mean = getattr(model.config, "classifier_pooling", None) == "mean"
        self._held: HeldPrefix | None = None
        last = next(reversed(find_layers(model)), None)
        # A router's loss needs every token, and a mean does too.
        self._names = None if last is None or self._pools_by_mean or expert_weights(last) else names_in(last)

    def rewards(self, trees: Sequence[Tree]) -> Tensor:
        if self._causal:
            packed, pad = self._pack(trees, "last_token"), self.model.config.get_text_config().pad_token_id
            # A model trained elsewhere may end its texts in its pad token, and pool just before it.
            ends = np.array([path[-2 if packed.ids[path[-1]] == pad else -1] for path in packed.paths])
            return self._reward_in(self.model.score(self._hidden_states(replace(packed, read_at=ends))))
        packed = pack(trees, "first_token", share=False)  # its first tokens see its last
        with self._pooled(packed):
            return self._reward_in(self.model(**self._inputs(packed)).logits)

    def token_places(self, trees: Sequence[Tree]) -> list[Indices]:
        return pack(trees, "last_token" if self.role == "reward" else "next_tokens").paths

    def overlap(self, tree: Tree, other: Tree) -> int:
        common = tree.overlap(other) if self._causal else 0
        return common if is_worth_sharing(common, tree.max_seq_len) else 0

    def shared_tokens(self, trees: Sequence[Tree]) -> int:
        return shared_tokens(trees) if self._causal else 0

    def cost(self, tree: Tree, depth: int, overlap: int = 0) -> int:
        if not self._causal:
            return tree.num_tokens + len(tree.prefix) * (len(tree.branches) - 1)
        new = tree.num_tokens - overlap
        copied = len(tree.branches) * overlap if new else sum(tree.completion_lengths)
        return new + math.ceil(copied / _SHARED_TO_A_TOKEN)

    @property
    def can_hold(self) -> bool:
        """A held prefix's backward pass comes too late for DDP's hooks, and has no routers' loss."""
        trains = torch.is_grad_enabled()
        return (
            self._causal
            and not self.sharded
            and (not trains or (self.owns_gradients and not self.balances_experts))
        )

    @contextmanager
    def holding(self, ids: Ids) -> Iterator[None]:
        prefix = HeldPrefix(ids)
        with self.compute.autocast():
            inputs = self._inputs(pack([whole(ids)], "last_token"))
            body_of(self.model)(**inputs, held=prefix.keep, use_cache=False)
        self._held = prefix
        try:
            yield
        finally:
            self._held = None
        prefix.backward()

    def _pack(self, trees: Sequence[Tree], reading: Reading) -> Packed:
        return pack(trees, reading, held=self._held.ids) if self._held else pack(trees, reading)

    def _changes(self) -> Iterator[AbstractContextManager[Any]]:
        # A packed run has no padding, and GPT-2's search for some would wait for the GPU.
        yield replaced_method(body_of(self.model), "warn_if_padding_and_no_attention_mask", lambda *_: None)
        if (names := self._names) is None:
            return
        last = find_layers(self.model)[-1]
        yield _only_where_read(last, names)
        if names.keys_and_values and self._may_fold and not self._causal:
            yield folding(last.get_submodule(names.attention), *names.keys_and_values)

    def _head(self) -> Head:
        return self._head_with(**logit_changes(self.model.config))

    def _predictors(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        packed = self._pack(trees, "next_tokens")
        return self._hidden_states(packed), self.tensor(packed.targets)

    def _pooled(self, packed: Packed) -> AbstractContextManager[Any]:
        """The model's own head pools each row, so hand it rows of one position."""
        lengths, read_at = [len(segment.own) for segment in packed.segments], self.tensor(packed.read_at)

        def means(module: nn.Module, args: Any, output: Any) -> BaseModelOutput:
            return BaseModelOutput(
                torch.cat([row.mean(1, keepdim=True) for row in output[0].split(lengths, 1)])
            )

        if self._pools_by_mean:
            return self.model.base_model.register_forward_hook(means)
        return find_layers(self.model)[-1].register_forward_hook(
            lambda _, __, hidden: hidden[0, read_at, None]
        )

    def _inputs(self, packed: Packed) -> dict[str, Any]:
        inputs: dict[str, Any] = {
            "input_ids": self.tensor(packed.ids)[None],
            "position_ids": self.tensor(packed.positions + position_offset(self.model.config))[None],
            "tree_layout": self._layout(packed.segments, "causal" if self._causal else "mutual"),
            "read_at": self.tensor(np.unique(packed.read_at)),
        }
        if self._held:
            inputs["held"] = self._held.prepend
        if not self._causal:
            first_tokens = [Segment(own[:1], own) for own, _ in packed.segments]
            inputs["readers"] = Readers(first_tokens, self.compute.device)
        return inputs

    def _hidden_states(self, packed: Packed) -> Tensor:
        hidden = body_of(self.model)(**self._inputs(packed), use_cache=False).last_hidden_state
        return hidden.squeeze(0).index_select(0, self.tensor(packed.read_at))


@contextmanager
def _only_where_read(last_layer: nn.Module, names: LayerNames) -> Iterator[None]:
    """Nothing attends to the last layer's output, so compute it only where the head reads it."""
    read: Tensor

    # Taken from the attention's arguments, which a checkpointed layer replays.
    def remember(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal read
        read = kwargs["read_at"]

    def where_read(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        output = forward(states.index_select(1, read))
        return output.new_zeros(1, states.shape[1], output.shape[2]).index_copy(1, read, output)

    with ExitStack() as stack:
        attention = last_layer.get_submodule(names.attention)
        stack.enter_context(attention.register_forward_pre_hook(remember, with_kwargs=True))
        for module in map(last_layer.get_submodule, names.row_wise):
            stack.enter_context(replaced_forward(module, partial(where_read, module.forward)))
        yield
