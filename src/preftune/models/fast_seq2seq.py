"""The fast path for encoder-decoders: one flat run of sources, each encoded once, and one of targets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from preftune.data.trees import Tree
from preftune.kinds import Role
from preftune.models.attention import Layout
from preftune.models.devices import Compute
from preftune.models.fast import FastScorer, tree_attention_in
from preftune.models.head import Head
from preftune.models.packing import Packed, pack_apart
from preftune.models.patches import replaced_forward


class FastSeq2SeqScorer(FastScorer):
    def __init__(self, model: Any, role: Role, compute: Compute) -> None:
        super().__init__(model, role, compute)
        bias = getattr(model, "final_logits_bias", None)  # BART's, a constant and mostly zero
        self._has_bias = bias is not None and bool(bias.any())

    @contextmanager
    def engaged(self) -> Iterator[None]:
        with ExitStack() as stack:
            # T5's two stacks each have a configuration of their own.
            stack.enter_context(
                tree_attention_in(self.model, self.model.get_encoder(), self.model.get_decoder())
            )
            for module in self.model.modules():
                if hasattr(module, "has_relative_attention_bias"):
                    stack.enter_context(module.register_forward_pre_hook(_bias_of_one_row, with_kwargs=True))
            yield

    def _head(self) -> Head:
        bias = self.model.final_logits_bias[0] if self._has_bias else None
        return Head(self.model.get_output_embeddings(), self.compute.dtype, bias=bias)

    def _predictors(self, trees: Sequence[Tree]) -> tuple[Tensor, Tensor]:
        sources, targets, crossings = pack_apart(trees)
        device = self.compute.device
        encoded = self._run(
            self.model.get_encoder(), sources, tree_layout=Layout(sources.segments, "mutual", device)
        )
        hidden = self._run(
            self.model.get_decoder(),
            targets,
            encoder_hidden_states=encoded,
            tree_layout=Layout(targets.segments, "causal", device),
            cross_layout=Layout(crossings, "across", device),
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


def _bias_of_one_row(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """T5's first layer makes the position bias that the others are handed. It would span the run squared."""
    if kwargs.get("position_bias") is None:
        longest = kwargs["tree_layout"].longest
        bias = module.compute_bias(longest, longest).contiguous() if module.has_relative_attention_bias else 0
        kwargs = kwargs | {"position_bias": bias}
    return args, kwargs
