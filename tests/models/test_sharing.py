"""Rows that begin alike are read once, and have the numbers that they have alone."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from preftune.data.trees import Tokens, Tree, shared_tokens
from preftune.distributed import Distributed
from preftune.methods.dpo import DPO
from preftune.models.devices import Compute
from preftune.models.fast.held import HeldPrefix
from preftune.models.fast.stack import FastStackScorer
from preftune.models.scoring.micro_batches import run_in_micro_batches
from preftune.training.plan import Mixture, Plan
from tests.support import kernels, oracle, tiny
from tests.support.forests import check_forest, check_on_two_ranks, random_forest
from tests.support.processes import on_two_ranks
from tests.support.updates import check_second_update

RULES = "Be kind and brief, and answer in the language of the question. "
RULED = [row | {"prompt": RULES + row["prompt"]} for row in tiny.PAIRS]


@pytest.fixture
def tokens_read(monkeypatch):
    """The length of each run that a fast scorer is given."""
    inputs, lengths = FastStackScorer._inputs, []
    monkeypatch.setattr(
        FastStackScorer,
        "_inputs",
        lambda self, packed: lengths.append(len(packed.ids)) or inputs(self, packed),
    )
    return lengths


@pytest.mark.parametrize(
    ("family", "varlen", "seeds"),
    [("llama", False, range(25)), ("mistral", True, range(25, 40)), ("gemma4_text", False, range(40, 45))],
)
def test_a_random_forest_has_the_oracles_loss_and_gradient_at_any_budget(
    model_of, monkeypatch, family, varlen, seeds
):
    if varlen:
        kernels.install_varlen(monkeypatch)
    model, holding, held = oracle.load(model_of(family))[0], FastStackScorer.holding, []
    monkeypatch.setattr(FastStackScorer, "holding", lambda self, ids: held.append(ids) or holding(self, ids))
    for seed in seeds:
        check_forest(model, seed, Distributed(), varlen=varlen)
    assert held


@pytest.mark.xdist_group("processes")
def test_on_two_processes_too(model_of):
    assert on_two_ranks(check_on_two_ranks, model_of("mistral"), range(15)) == [0, 0]


def test_the_count_of_shared_tokens_is_that_of_a_set_of_beginnings():
    for seed in range(30):
        trees = random_forest(seed)
        paths = [tuple(path.ids) for tree in trees for path in tree.paths()]
        beginnings = {path[:stop] for path in paths for stop in range(1, len(path) + 1)}
        assert sum(tree.num_tokens for tree in trees) - shared_tokens(trees) == len(beginnings)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("dpo", {"use_peft": True, "gradient_checkpointing": True}),
        *((command, {}) for command in ("sft", "orpo", "reward", "judge")),
    ],
    ids=str,
)
def test_a_prefix_that_outlives_a_micro_batch_is_exact(train, model_of, tokens_read, command, options):
    model = model_of("llama", max_position_embeddings=400)
    check_second_update(train, command, model, RULED, max_batch_tokens=70, **options)
    rules = len(oracle.load(model)[1](RULES)["input_ids"])
    assert any(rules - 3 <= length <= rules + 8 for length in tokens_read)


@pytest.mark.parametrize("budget", [60, 1000])
def test_a_step_reads_a_system_prompt_once_and_says_so(train, model_of, tokens_read, cli, budget):
    model = model_of("llama")
    summary = train("sft", model, RULED, max_steps=1, max_batch_tokens=budget).summary
    rules = len(oracle.load(model)[1](RULES)["input_ids"])
    assert summary["shared_tokens"] == pytest.approx(4 * rules, abs=4)
    in_the_step = sum(tokens_read[1:])  # the first is the probe
    assert in_the_step == pytest.approx(summary["train_tokens"] - summary["shared_tokens"], abs=10)
    code, said, _ = cli("check", "--model", model, "--data", tiny.write_rows(Path("rows.jsonl"), RULED))
    assert code == 0
    assert re.search(r"[3-5]\d% of a step's tokens repeat", said)


def conversations(number, turns):
    rows = []
    for which in range(number):
        said = [f"{which} {'hot ' * turn}{which * turn}" for turn in range(2 * turns)]
        for turn in range(turns):
            *prompt, reply = tiny.turns(*said[: 2 * turn + 2])
            rows.append({"prompt": prompt, "completion": [reply], "label": (which + turn) % 2 == 0})
    return rows


def test_shuffling_by_conversation_reads_each_turn_once(train, tmp_path, tokens_read):
    model = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer(), max_position_embeddings=400)
    rows = conversations(6, turns=4)
    options = {"batch_size": 4, "eval_fraction": 0}
    by_row = train("kto", model, rows, **options).summary
    whole = train("kto", model, rows, shuffle_by="conversation", **options).summary
    longest = train("sft", model, [row | {"label": True} for row in rows[3::4]], eval_fraction=0).summary
    assert whole["train_tokens"] == by_row["train_tokens"]
    assert whole["train_tokens"] - whole["shared_tokens"] == longest["train_tokens"]
    assert by_row["shared_tokens"] < whole["shared_tokens"] / 2


def test_each_epoch_draws_the_conversations_anew():
    clusters = np.repeat(np.arange(10), 3)
    steps = list(
        Plan(DPO(model="m", data="d", batch_size=3, num_train_epochs=2), 30, None, clusters).batches()
    )
    assert all(len(set(clusters[rows])) == 1 for rows in steps)
    first, second = ([row for rows in epoch for row in sorted(rows)] for epoch in (steps[:10], steps[10:]))
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second


def test_a_common_system_prompt_leaves_no_process_idle(model_of):
    model, rules = oracle.load(model_of("llama"))[0], np.arange(100, dtype=np.int32)
    trees = [
        Tree(np.r_[rules, row], (Tokens.of([row] * 20, scored=True),))
        for row in np.arange(16, dtype=np.int32)
    ]
    shares = []
    for rank in range(4):
        compute = Compute(torch.device("cpu"), torch.float32, 16384, Distributed(rank, 4))
        own = []
        run_in_micro_batches(trees, FastStackScorer(model, "policy", compute, "decoder"), own.append)
        shares.append(own[0].indices)
        assert len(own) == 1
    assert sorted(row for share in shares for row in share) == list(range(16))
    assert max(map(len, shares)) <= 5


def planned(model_of, trees, budget):
    compute, micro_batches = Compute(torch.device("cpu"), torch.float32, budget), []
    scorer = FastStackScorer(oracle.load(model_of("llama"))[0], "policy", compute, "decoder")
    run_in_micro_batches(trees, scorer, micro_batches.append)
    return [micro_batch.trees for micro_batch in micro_batches]


def completing(prompt, completions):
    return [Tree(np.int32(prompt), (Tokens.of(own, scored=True),)) for own in completions]


def test_repeated_rows_still_fill_the_budget(model_of):
    for trees in planned(model_of, completing([1], [[2] * 40] * 500), budget=100):
        assert sum(sum(tree.completion_lengths) for tree in trees) <= 16 * 100


def test_rows_after_a_prompt_as_long_as_the_budget_do_not_go_alone(model_of):
    assert len(planned(model_of, completing([1] * 100, [[n] * 3 for n in range(50)]), budget=100)) <= 10


def test_rows_with_one_prompt_are_ordered_by_their_completions(model_of):
    trees = completing([1] * 8, [[2 + n % 2] * 60 + [n] for n in range(20)])
    assert len(planned(model_of, trees, budget=200)) == 2


def test_a_held_prefix_sums_its_gradient_in_float32():
    prefix, states = HeldPrefix(np.int32([1])), torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    prefix.keep("layer", states, states.detach())
    for _ in range(512):
        prefix.prepend("layer", states.detach(), states.detach())[0].sum().backward()
    prefix.backward()
    assert states.grad.item() == 512


def test_a_row_that_mixing_repeats_is_not_put_beside_itself():
    mixture = Mixture([np.arange(2), np.arange(2, 64)], [32, 32])
    steps = Plan(DPO(model="m", data="d", batch_size=8), 64, mixture, np.arange(64)).batches()
    assert min(len(set(rows)) for rows in steps) >= 3
