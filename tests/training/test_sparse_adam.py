import pytest
import torch

from preftune.training.engines.sparse_adam import step_sparse_tables


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("last", ["many rows", "a dense gradient"])
def test_sparse_moments_give_dense_adamws_weights_and_turn_dense_when_they_must(weight_decay, last):
    torch.manual_seed(0)
    start = torch.randn(40, 16)
    ours, theirs = tables = [torch.nn.Parameter(start.clone()) for _ in range(2)]
    sparse, dense = (torch.optim.AdamW([t], 0.1, weight_decay=weight_decay, fused=True) for t in tables)
    sparse.register_step_pre_hook(step_sparse_tables)
    steps = [[3, 3, 7], [7, 20], [1], list(range(12)) if last == "many rows" else [2], [30]]
    for step, rows in enumerate(steps):
        values = torch.randn(len(rows), 16)
        grad = torch.sparse_coo_tensor([rows], values, start.shape, check_invariants=True)
        theirs.grad = grad.to_dense()
        ours.grad = grad.to_dense() if step == 3 and last == "a dense gradient" else grad
        sparse.step()
        dense.step()
        assert sparse.state[ours]["exp_avg"].is_sparse == (step < 3)
        torch.testing.assert_close(ours, theirs)
        for name, value in dense.state[theirs].items():
            torch.testing.assert_close(sparse.state[ours][name].to_dense(), value)
