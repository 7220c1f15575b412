"""Attention over a flat run of token trees (Wang and Hegde 2024, arXiv:2410.20305).

Each segment is given its prefix's keys and values by index, and attends causally, aligned at the
lower right. A GPU takes all segments in one call, with no mask. Elsewhere segments of similar size
form a group that is one call. Either way, nothing is ever as large as the run squared.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from preftune.models.fast.layouts import Group, Layout

TREE_ATTENTION = "preftune_tree"
VARLEN_WIDTHS = range(8, 257, 8)
"""The heads that FlashAttention 2 takes."""

_SHARES_HEADS = "enable_gqa" in signature(varlen_attn).parameters


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: Layout,
    cross_layout: Layout | None = None,
    position_bias: list[Tensor] | int | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    folded: Callable[[Tensor, float], Tensor] | None = None,
    held: Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, width] in, [1, tokens, heads, width] out, as transformers expects."""
    layout = cross_layout if cross_layout is not None and not module.is_causal else tree_layout
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if held:
        key, value = held(module, key, value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    biases = position_bias if isinstance(position_bias, list) else None
    # The variable-length kernel has no bias, soft cap, dropout or sinks.
    simple = not (biases or softcap or dropout) and s_aux is None
    if folded:
        output = folded(query, scale)
    elif layout.varlen_in and simple and query.shape[-1] == value.shape[-1] in VARLEN_WIDTHS:
        output = in_one_call(query, key, value, layout, scale, sliding_window)
    else:
        output = in_groups(query, key, value, layout, scale, sliding_window, softcap, biases, dropout, s_aux)
    return output.unsqueeze(0), None


def in_one_call(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None
) -> Tensor:
    """All are [tokens, heads, width]."""
    spans, heads = layout.spans, key.shape[1] if _SHARES_HEADS else query.shape[1]
    key, value = (_gathered(x.to(layout.varlen_in), spans.keys, heads).contiguous() for x in (key, value))
    options: dict[str, Any] = {"enable_gqa": True} if heads != query.shape[1] else {}
    reach = window - 1 if window else -1
    output = varlen_attn(
        query.to(layout.varlen_in).contiguous(),
        key,
        value,
        *spans[1:],
        scale=scale,
        window_size=(reach, 0 if layout.causal else reach),
        **options,
    )
    assert isinstance(output, Tensor)
    return output


def in_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    biases: Sequence[Tensor] | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """All are [tokens, heads, width]. `biases` has one for each group, with its mask in it."""
    groups, query_places, key_places, output_places = layout.grouping

    def by_group(states: Tensor, places: Tensor | None, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        parts = _gathered(states, places, query.shape[1]).split([rows * size for rows, size in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def attend(group: Group, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        narrow = window if window and window < k.shape[2] else None
        fused = partial(F.scaled_dot_product_attention, q, k, v, scale=scale, dropout_p=dropout)
        if sinks is not None:
            return _with_sinks(q, k, v, sinks, group.mask(narrow, q.dtype), scale, dropout)
        if softcap:  # Gemma 2 bounds its logits, which no fused kernel does
            logits = softcap * torch.tanh(q @ k.mT * (scale / softcap)) + group.mask(narrow, q.dtype)
        elif bias is None and narrow is None and group.regular:
            return fused(is_causal=layout.causal)
        elif bias is None:
            return fused(group.mask(narrow, q.dtype))
        elif bias.requires_grad and bias.is_cpu:  # there, torch's fallback for its gradient is slower
            logits = ((q if scale == 1 else q * scale) @ k.mT).add_(bias)
        else:
            return fused(bias.to(q.dtype))
        return F.dropout(logits.softmax(-1, dtype=torch.float32), dropout).to(v.dtype) @ v

    queries = by_group(query, query_places, [group.queries.shape for group in groups])
    keys = by_group(key, key_places, [group.keys.shape for group in groups])
    values = keys if value is key else by_group(value, key_places, [group.keys.shape for group in groups])
    outputs = map(attend, groups, queries, keys, values, biases or repeat(None))
    joined = torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])
    return _gathered(joined, output_places, query.shape[1])


def _with_sinks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor, scale: float, dropout: float
) -> Tensor:
    """A sink is a logit of each head that joins the softmax and has no value (gpt-oss).

    It becomes one more key, in a feature that no other key has, so that a fused kernel serves.
    """
    width, more = q.shape[-1], 8  # fused kernels want a multiple of eight
    logits = (sinks / scale).to(q.dtype)[:, None, None].expand(*q.shape[:-1], more)
    k, v = (F.pad(x, (0, more, 0, 1)) for x in (k, v))
    k[..., -1, -1] = 1
    output = F.scaled_dot_product_attention(
        torch.cat([q, logits], -1), k, v, F.pad(mask, (0, 1)), dropout, scale=scale
    )
    return output[..., :width]


def _gathered(states: Tensor, places: Tensor | None, heads: int) -> Tensor:
    states = states if places is None else states.index_select(0, places)
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], dim=1)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
