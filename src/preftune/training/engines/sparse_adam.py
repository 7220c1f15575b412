"""AdamW for an embedding table of which few rows have ever had a gradient.

The moments of the other rows are zero, so they are not stored, and those rows only decay. Unlike with torch's
SparseAdam, a row keeps moving after its last gradient: the result is that of the dense optimizer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOST_SPARSE = 1 / 4
"""Of a table's rows. Beyond it, a step's copies of them take more memory than is saved."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.no_grad()
def step_sparse_tables(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A hook before AdamW's step. It steps such tables itself, and leaves AdamW only dense tensors."""
    for group in optimizer.param_groups:
        for table in (weight for weight in group["params"] if weight.grad is not None):
            state = optimizer.state[table]
            tensors = [table.grad, *(state[name] for name in _MOMENTS if state)]
            if not any(tensor.is_sparse for tensor in tensors):
                continue
            if all(tensor.is_sparse for tensor in tensors):
                rows = torch.cat([tensor._indices()[0] for tensor in tensors]).unique()
                if len(rows) <= MOST_SPARSE * len(table):
                    _step_rows(table, rows, state, group)
                    continue
            table.grad = table.grad.to_dense()
            state.update({name: value.to_dense() for name, value in state.items()})


def _step_rows(table: Tensor, rows: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    weights, step = table[rows], state.setdefault("step", torch.zeros(()))

    def at_rows(sparse: Tensor | None) -> Tensor:
        dense = torch.zeros_like(weights)
        if sparse is not None:
            dense.index_add_(0, torch.searchsorted(rows, sparse._indices()[0]), sparse._values())
        return dense

    first, second = (at_rows(state.get(name)) for name in _MOMENTS)
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
    settings["beta1"], settings["beta2"] = group["betas"]
    adamw([weights], [at_rows(table.grad)], [first], [second], [], [step], **settings)
    if group["weight_decay"]:
        table.mul_(1 - group["lr"] * group["weight_decay"])
    table[rows], table.grad = weights, None
    for name, values in zip(_MOMENTS, (first, second), strict=True):
        state[name] = torch.sparse_coo_tensor(rows[None], values, table.shape, check_invariants=False)
