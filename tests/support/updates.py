"""Compare a run's second update with the oracle's loss and gradient."""

from functools import partial
from itertools import product

import pytest
import torch

from preftune.training.engines.base import Engine
from preftune.training.trainer import Trainer
from tests.support import oracle
from tests.support.tiny import PAIRS

TWO_UPDATES = {"max_steps": 2, "max_grad_norm": 0, "learning_rate": 3e-3}
TWO_PROMPTS = [
    {"prompt": row["prompt"], "completion": row[side], "label": label}
    for row, labels in ((PAIRS[0], (True, False)), (PAIRS[4], (True, True)))
    for side, label in zip(("chosen", "rejected"), labels, strict=True)
]


def check_second_update(train, command, model, rows=None, loss=None, **options):
    """The second, since in the first the policy is its own reference and a new adapter adds nothing."""
    loss, rows = loss or {}, rows or (TWO_PROMPTS if command == "kto" else PAIRS)
    with oracle.watched_updates() as updates:
        run = train(command, model, rows, **TWO_UPDATES | loss | options)
    model, tokenizer = run.model, run.tokenizer
    model.set_attn_implementation("eager")
    log_probs = oracle.kto_log_probs if command == "kto" else oracle.pair_log_probs
    trained = {parameter: (parameter.detach().clone(), None) for parameter in updates[1]}
    oracle.rewind(updates[0])
    with torch.no_grad():
        reference = log_probs(model, tokenizer, rows) if command in ("dpo", "kto") else None
    oracle.rewind(updates[1])
    logged = oracle.metrics(run)[1]
    match command:
        case "sft":
            expected = oracle.sft_loss(model, tokenizer, rows)
        case "reward":
            expected = oracle.reward_loss(model, tokenizer, rows, loss.get("center_rewards_coefficient", 0))
        case "dpo":
            expected = oracle.dpo_loss(log_probs(model, tokenizer, rows), reference, **loss)
        case "orpo":
            expected = oracle.orpo_loss(log_probs(model, tokenizer, rows), **loss)
        case "kto":
            weights = loss or {"desirable_weight": 2 / 3, "undesirable_weight": 2}
            expected = oracle.kto_loss(log_probs(model, tokenizer, rows), reference, rows, **weights)
        case (
            "judge"
        ):  # the orders are drawn, so find the draw that has this loss; its gradient must agree too
            verdicts = [oracle.both_verdicts(model, tokenizer, row) for row in rows]
            draws = [-sum(orders) / len(rows) for orders in product(*verdicts)]
            expected = min(draws, key=lambda draw: abs(draw.item() - logged["loss"]))

    error, norm = oracle.gradient_error(model, expected, updates[1])
    oracle.rewind(trained)
    assert logged["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert logged["grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert error < 1e-4
    return run, updates


def around_passes(monkeypatch, watch):
    """All of an update but its end, where the loss and the gradient's norm are read."""
    backward, auxiliary = Engine.backward, Trainer.score_auxiliary
    monkeypatch.setattr(
        Engine,
        "backward",
        lambda self, *args, **kwargs: watch(self.scorer, partial(backward, self, *args, **kwargs)),
    )
    monkeypatch.setattr(
        Trainer, "score_auxiliary", lambda self, *args: watch(self.scorer, partial(auxiliary, self, *args))
    )
