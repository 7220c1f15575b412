"""Whether a GPU's variable-length attention kernel may be used."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from preftune.console import say
from preftune.models.devices import Compute, without_cudnn_attention
from preftune.models.fast.attention import VARLEN_WIDTHS, in_groups, in_one_call
from preftune.models.fast.base import FastScorer
from preftune.models.fast.layouts import Layout, Sight
from preftune.models.fast.packing import Segment
from preftune.models.parts import attention_heads
from preftune.models.probe import TOLERANCE, disagreement
from preftune.models.scoring.scorer import Scorer

_FORKED = [Segment(range(9)), Segment(range(9, 12), range(9)), Segment(range(12, 24), range(9))]
_KERNEL_PROBES: list[tuple[list[Segment], Sight, int | None]] = [
    (_FORKED, "causal", None),
    (_FORKED, "causal", 5),
    ([Segment(range(7)), Segment(range(7, 24))], "mutual", None),
    ([Segment(range(7)), Segment(range(7, 24))], "mutual", 5),
    ([Segment(range(7), range(20)), Segment(range(7, 24), range(20, 24))], "across", None),
]


def try_varlen(scorer: Scorer) -> None:
    """Switch that kernel on, if it agrees with attention in groups: forwards, backwards and in a window."""
    compute = scorer.compute
    if not isinstance(scorer, FastScorer) or not has_varlen(compute):
        return
    heads = next((own for own in attention_heads(scorer.model.config) if own.width in VARLEN_WIDTHS), None)
    if heads is None:
        return
    shapes = [(24, count, heads.width) for count in (heads.queries, heads.keys, heads.keys, heads.queries)]
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(shape, generator=generator).to(compute.device, compute.dtype) for shape in shapes
    )

    @torch.inference_mode(False)
    @torch.enable_grad()
    @without_cudnn_attention()
    def results(attend: Callable[..., Tensor]) -> Tensor:
        found: list[Tensor] = []
        for segments, sight, window in _KERNEL_PROBES:
            query, key, value = leaves = [x.clone().requires_grad_() for x in inputs]
            layout = Layout(segments, sight, compute.device, compute.dtype)
            output = attend(query, key, value, layout, heads.width**-0.5, window)
            found += [output.detach(), *torch.autograd.grad(output, leaves, upstream.clone())]
        return torch.cat([x.flatten().float() for x in found])

    obstacle = disagreement(partial(results, in_one_call), results(in_groups), TOLERANCE[compute.dtype])
    scorer.varlen = obstacle is None
    if obstacle:
        say("note", f"attending in padded groups instead of with the variable-length kernel: {obstacle}")


def has_varlen(compute: Compute) -> bool:
    """FlashAttention 2's limits."""
    served = compute.dtype != torch.float32 and compute.device.type == "cuda"
    return served and torch.cuda.get_device_capability() >= (8, 0)
