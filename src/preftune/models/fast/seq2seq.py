"""The fast path for encoder-decoders: one flat run of sources, each encoded once, and one of targets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from preftune.data.trees import Tree
from preftune.kinds import Role
from preftune.models.devices import Compute
from preftune.models.fast.base import FastScorer
from preftune.models.fast.families import CROSS_ATTENTION
from preftune.models.fast.folding import Readers, folding
from preftune.models.fast.head import Head
from preftune.models.fast.packing import Packed, pack_apart
from preftune.models.patches import replaced_forward


class FastSeq2SeqScorer(FastScorer):
    def __init__(self, model: Any, role: Role, compute: Compute) -> None:
        super().__init__(model, role, compute)
        bias = getattr(model, "final_logits_bias", None)  # BART's, a constant and mostly zero
        self._has_bias = bias is not None and bool(bias.any())

    def cost(self, tree: Tree, depth: int, overlap: int = 0) -> int:
        return tree.num_tokens - overlap

    def _changes(self) -> Iterator[AbstractContextManager[Any]]:
        for name, module in self.model.named_modules():
            if hasattr(module, "has_relative_attention_bias"):
                yield module.register_forward_pre_hook(_bias_by_group, with_kwargs=True)
            projections = CROSS_ATTENTION.get(name.rpartition(".")[2])
            if projections and self.role == "judge" and self._may_fold:
                yield folding(module, *projections)

    def _head(self) -> Head:
        return self._head_with(bias=self.model.final_logits_bias[0] if self._has_bias else None)

    def _predictors(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        sources, targets, crossings = pack_apart(trees)
        encoded = self._run(
            self.model.get_encoder(), sources, tree_layout=self._layout(sources.segments, "mutual")
        )
        hidden = self._run(
            self.model.get_decoder(),
            targets,
            encoder_hidden_states=encoded,
            tree_layout=self._layout(targets.segments, "causal"),
            cross_layout=self._layout(crossings, "across"),
            readers=Readers(crossings, self.compute.device),
            use_cache=False,
        )
        hidden = hidden.squeeze(0).index_select(0, self.tensor(targets.read_at))
        if (
            getattr(self.model.config, "scale_decoder_outputs", False)
            and self.model.config.model_type == "t5"
        ):
            hidden = hidden * self.model.config.d_model**-0.5
        return hidden, self.tensor(targets.targets)

    def _run(self, stack: Any, packed: Packed, **inputs: Any) -> Tensor:
        with self._positions_of(stack, packed):
            return stack(input_ids=self.tensor(packed.ids)[None], **inputs).last_hidden_state

    def _positions_of(self, stack: Any, packed: Packed) -> AbstractContextManager[None]:
        """These stacks take no position ids. So embed the positions of one long row, and pick from those."""
        if not hasattr(stack, "embed_positions"):
            return nullcontext()
        embed: Callable[[Tensor], Tensor] = stack.embed_positions.forward
        not_padding = self.model.config.pad_token_id + 1
        row = torch.full((1, int(packed.positions.max()) + 1), not_padding, device=self.compute.device)
        embedded = embed(row).index_select(1, self.tensor(packed.positions))
        return replaced_forward(stack.embed_positions, lambda *_, **__: embedded)


def _bias_by_group(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """T5's first layer makes the position bias that the others are handed. It would span the run squared."""
    if kwargs.get("position_bias") is not None:
        return args, kwargs
    if not module.has_relative_attention_bias:
        return args, kwargs | {"position_bias": 0}
    layout = kwargs["tree_layout"]
    # It depends on the distance alone, so look up each distance once, and lay those along the diagonals.
    behind = module.compute_bias(layout.longest, 1)[..., 0]
    ahead = module.compute_bias(1, layout.longest)[:, :, 0]
    bias = torch.cat([behind.flip(-1), ahead[..., 1:]], dim=-1).unfold(-1, layout.longest, 1).flip(-2)
    return args, kwargs | {"position_bias": [group.biased(bias) for group in layout.grouping.groups]}
