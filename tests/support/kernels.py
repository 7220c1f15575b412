"""Stand-ins and watchers that let a CPU test what is meant for a GPU."""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from preftune.models.fast import attention, varlen

aten = torch.ops.aten


def varlen_attn(q, k, v, q_edges, k_edges, most_q, most_k, *, scale, window_size, enable_gqa=False):
    """FlashAttention 2 as documented: a window is counted from the diagonal that ends at the lower right."""
    assert q_edges.dtype == k_edges.dtype == torch.int32
    assert q.dtype == k.dtype == v.dtype
    assert (q_edges[-1], k_edges[-1]) == (len(q), len(k))
    assert (q_edges.diff().max(), k_edges.diff().max()) == (most_q, most_k)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    left, right = (most_k if side < 0 else side for side in window_size)
    outputs = []
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        ahead = torch.arange(d - c) - torch.arange(b - a)[:, None] - (d - c) + (b - a)
        hidden = ((ahead < -left) & (window_size[0] >= 0)) | ((ahead > right) & (window_size[1] >= 0))
        logits = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        outputs.append(torch.einsum("hqk,khd->qhd", logits.masked_fill(hidden, -1e4).softmax(-1), v[c:d]))
    return torch.cat(outputs).to(q.dtype)


def install_varlen(monkeypatch, kernel=varlen_attn):
    """Returns the list of its calls."""
    calls = []
    monkeypatch.setattr(varlen, "has_varlen", lambda *_: True)
    monkeypatch.setattr(
        attention, "varlen_attn", lambda *args, **options: calls.append(args) or kernel(*args, **options)
    )
    return calls


class Casts(TorchDispatchMode):
    """The shape of each tensor that is cast to another floating-point type, with that type."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if (
            operation is aten._to_copy.default
            and args[0].is_floating_point()
            and result.dtype != args[0].dtype
        ):
            self.seen.append((tuple(result.shape), result.dtype))
        return result


class Largest(TorchDispatchMode):
    """The most values in any tensor that is made."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for output in tree_leaves(result):
            if isinstance(output, torch.Tensor) and not output.is_sparse:
                self.size = max(self.size, output.untyped_storage().nbytes() // output.element_size())
        return result
