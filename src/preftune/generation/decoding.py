"""A model's own forward, a token at a time, with its key-value cache."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from preftune.data.trees import Tree
from preftune.generation.generator import Generated, SamplingParams, up_to_the_end
from preftune.models.devices import Compute
from preftune.models.fast.packing import Indices
from preftune.models.patches import generation_settings, head_inputs
from preftune.models.routing import without_router_logits
from preftune.models.scoring.plain import padded
from preftune.tensors import to_device

Caching = Literal["shared", "in pieces", "whole", "none"]
"""Our own cache, or how the prompts are read into the model's. Without one, every token is read anew."""

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # it differs between releases and models


def prompt_inputs(model: Any, prompts: Sequence[Tree], device: torch.device) -> dict[str, Tensor]:
    """As transformers takes them. A prompt's one branch is what an encoder-decoder's decoder starts from."""
    apart = model.config.is_encoder_decoder
    ids, mask = padded([prompt.prefix for prompt in prompts], device, left=not apart)
    is_main = {"decoder_input_ids": padded([p.branches[0].ids for p in prompts], device)[0]} if apart else {}
    return {"input_ids": ids, "attention_mask": mask, **is_main}


class Decoding:
    """Rows being generated. `logits` is for the next token of each; `values` is a value head's, or 0."""

    logits: Tensor
    values: Tensor

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Tree],
        compute: Compute,
        caching: Caching,
        value_head: nn.Module | None = None,
    ) -> None:
        """`prompts` has one for each row. Those that are the same are read once."""
        distinct = {_identity(prompt): prompt for prompt in prompts}
        places = {identity: place for place, identity in enumerate(distinct)}
        owners, prompts = [places[_identity(prompt)] for prompt in prompts], list(distinct.values())
        cached = caching != "none"
        self._model, self._compute, self._value_head = model, compute, value_head
        self._accepted = signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if cached and name in self._accepted), "")
        self._cache: Any = None
        self._encoded: Tensor | None = None
        self._read = 0
        inputs = prompt_inputs(model, prompts, compute.device)
        self._ids, self._mask = inputs["input_ids"], inputs["attention_mask"]
        if model.config.is_encoder_decoder:
            self._encoded, self._ids = self._encode(), inputs["decoder_input_ids"]
            # The cache that T5 makes for itself has as many layers as its encoder.
            self._cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cached else None
        columns = self._ids.shape[1]
        width = max(1, compute.max_batch_tokens // len(prompts)) if caching == "in pieces" else columns
        for stop in range(width, columns + width, width):
            self._read_up_to(min(stop, columns))
        rows = to_device(owners, compute.device)
        self._select(rows)
        self.logits, self.values = self.logits.index_select(0, rows), self.values[rows]

    def keep(self, rows: Indices) -> None:
        """Go on with these rows."""
        self._select(to_device(rows, self._compute.device))

    def _select(self, rows: Tensor) -> None:
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        if self._encoded is not None:
            self._encoded = self._encoded[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        if self._encoded is None:
            self._mask = torch.cat([self._mask, self._mask[:, -1:]], dim=1)
        self._read_up_to(self._ids.shape[1])

    def refill(self) -> int:
        """A model's own cache takes no new rows."""
        return 0

    def _encode(self) -> Tensor:
        encoder = self._model.get_encoder()
        rows = max(1, self._compute.max_batch_tokens // self._ids.shape[1])
        parts = zip(self._ids.split(rows), self._mask.split(rows), strict=True)
        with self._compute.autocast():
            return torch.cat([encoder(ids, attention_mask=mask).last_hidden_state for ids, mask in parts])

    def _read_up_to(self, stop: int) -> None:
        new = slice(self._read, stop)
        inputs: dict[str, Any]
        if self._encoded is None:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            optional = {"position_ids": positions[:, new], "logits_to_keep": 1}
            inputs = {name: value for name, value in optional.items() if name in self._accepted}
            inputs |= {"input_ids": self._ids[:, new], "attention_mask": self._mask[:, :stop]}
            inputs |= without_router_logits(self._model.config)
        else:
            inputs = {
                "encoder_outputs": BaseModelOutput(last_hidden_state=self._encoded),
                "attention_mask": self._mask,
                "decoder_input_ids": self._ids[:, new],
            }
        if self._cache_name:
            inputs |= {self._cache_name: self._cache, "use_cache": True}
        elif "use_cache" in self._accepted:
            inputs["use_cache"] = False
        with self._compute.autocast(), head_inputs(self._model, self._value_head is not None) as states:
            output = self._model(**inputs)
        self.logits = output.logits[:, -1].float()
        self.values = self.logits.new_zeros(len(self.logits))
        if self._value_head is not None:
            self.values = self._value_head(states[0][:, -1].float())[:, 0]
        if self._cache_name:
            self._cache = next(value for value in output.values() if isinstance(value, Cache))
            self._read = stop


def _identity(prompt: Tree) -> tuple[bytes, bytes]:
    return prompt.prefix.tobytes(), prompt.branches[0].ids.tobytes()


def beam_search(
    model: Any,
    prompts: Sequence[Tree],
    max_new_tokens: int,
    params: SamplingParams,
    end_ids: list[int],
    compute: Compute,
) -> list[list[Generated]]:
    """transformers' own."""
    inputs = prompt_inputs(model, prompts, compute.device)
    given = inputs.get("decoder_input_ids", inputs["input_ids"])
    settings = GenerationConfig(
        num_beams=params.num_beams,
        num_return_sequences=params.num_beams,
        length_penalty=params.length_penalty,
        max_new_tokens=max_new_tokens,
        eos_token_id=end_ids,
        pad_token_id=end_ids[0],
        decoder_start_token_id=int(given[0, 0]) if "decoder_input_ids" in inputs else None,
    )
    with generation_settings(model, settings), compute.autocast():
        output = model.generate(**inputs, **without_router_logits(model.config), generation_config=settings)
    completions = output[:, given.shape[1] :].unflatten(0, (-1, params.num_beams)).tolist()
    return [[Generated(up_to_the_end(ids, end_ids)) for ids in beams] for beams in completions]
