"""Whether a model can read many rows as one flat run, asked of the model itself.

Comparing scores is not enough: a window may be thousands of tokens long, and in half precision a leak between
rows can pass for rounding. So the model first runs on a few tokens with an attention that mixes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from preftune.errors import first_line
from preftune.models.devices import Compute
from preftune.models.fast.families import ENCODER_DECODERS, position_offset
from preftune.models.loading.spec import ModelSpec
from preftune.models.parts import body_of
from preftune.models.patches import attending_with
from preftune.models.probe import TOLERANCE, probe_trees

_INSPECTED = "preftune_inspected"
_TOKENS = 16
_MOST_POSITIONS = 2**18
_SERVED_TENSORS = ("s_aux", "position_ids", "cache_position")


class _Unfit(Exception):
    pass


def why_not_packed(model: Any, spec: ModelSpec, compute: Compute) -> str | None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        covered = config.model_type in ENCODER_DECODERS and type(model).__module__.startswith("transformers.")
        return None if covered else f"it does not cover {config.model_type} models"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if kinds & {"dynamic", "longrope"}:
        return "the model's rotary embedding depends on the longest row in the batch"
    try:
        _Inspection(spec, compute).run(model)
    except _Unfit as reason:
        return str(reason)
    except Exception as error:  # whatever a model does differently, its own forward is there
        return f"the model cannot be given another attention ({first_line(error)})"
    return None


class _Inspection:
    """The first token and the last are the same, at the same position. All between them are NaN."""

    def __init__(self, spec: ModelSpec, compute: Compute) -> None:
        self._spec, self._compute = spec, compute
        self._seen: list[nn.Module] = []

    @torch.no_grad()
    def run(self, model: Any) -> None:
        mask = torch.ones(1, _TOKENS, dtype=torch.long, device=self._compute.device)
        between = (mask.cumsum(1) - 1) % (_TOKENS - 1)
        poisoning = model.get_input_embeddings().register_forward_hook(
            lambda _, __, embedded: embedded.masked_fill(between[..., None] > 0, torch.nan)
        )
        with poisoning, attending_with(model, _INSPECTED), self._compute.autocast():
            hidden = body_of(model)(
                input_ids=mask * int(probe_trees(self._spec)[0].prefix[-1]),
                attention_mask=mask,
                position_ids=between + position_offset(model.config),
                use_cache=False,
                inspection=self,
            )[0]
        self._require_equal_ends(hidden)
        if not self._seen:
            raise _Unfit("the model does not use transformers' attention interface")

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, mask: Any, options: dict[str, Any]
    ) -> None:
        if module in self._seen:
            raise _Unfit("the model runs a layer more than once")
        self._seen.append(module)
        for name, value in options.items():
            if isinstance(value, Tensor) and name not in _SERVED_TENSORS:
                raise _Unfit(f"the model's attention takes a {name}")
        if not self._is_served(mask, options.get("sliding_window")):
            raise _Unfit("the model's attention has a mask of its own")
        self._require_equal_ends(query)
        self._require_equal_ends(key)

    def _is_served(self, mask: Any, window: int | None) -> bool:
        queries, keys = _far_apart(self._spec.info.config, self._compute.device)
        served = (queries - keys).abs() < (window or len(keys))
        if self._spec.info.family == "decoder":
            served &= keys <= queries
        return isinstance(mask, Tensor) and torch.equal(mask, served[None, None])

    def _require_equal_ends(self, states: Tensor) -> None:
        first, last = states[..., 0, :].float(), states[..., -1, :].float()
        if states.shape[-2] != _TOKENS or (first + last).isnan().any():
            raise _Unfit("the model's tokens also mix outside its attention")
        if (first - last).norm() > TOLERANCE[self._compute.dtype] * first.norm():
            raise _Unfit("the model does not take its positions from position_ids")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if "inspection" not in options:
        raise _Unfit("the model does not pass arguments on to its attention")
    options["inspection"].attend(module, query, key, attention_mask, options)
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None


def _mask(
    *_: Any, mask_function: Callable[..., Tensor], config: Any, device: torch.device, **__: Any
) -> Tensor:
    """Not for the tokens that are run: for as many queries, spread over all the model's positions."""
    queries, keys = _far_apart(config, device)
    return mask_function(keys[:1], keys[:1], queries, keys).expand(1, 1, _TOKENS, len(keys))


def _far_apart(config: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _MOST_POSITIONS
    keys = torch.arange(min(positions, _MOST_POSITIONS), device=device)
    return torch.arange(_TOKENS, device=device)[:, None] * (len(keys) - 1) // (_TOKENS - 1), keys


AttentionInterface.register(_INSPECTED, _attention)
AttentionMaskInterface.register(_INSPECTED, _mask)
