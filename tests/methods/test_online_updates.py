"""Whole updates against the oracle: the last of a second step, when ratio, KL and value all matter."""

import pytest
import torch

import preftune
from preftune.methods.grpo import GRPO
from preftune.training.engines.base import Engine
from preftune.training.online_trainer import OnlineTrainer
from tests.support import oracle, reinforcement, tiny
from tests.support.combinations import pairwise
from tests.support.reinforcement import PROMPTS, ROWS, completion_terms, vowels

OPTIONS = {"learning_rate": 4e-3, "max_grad_norm": 0, "max_new_tokens": 6}


def two_steps(trainer, equal=0):
    """The first `equal` completions get the same reward."""
    torch.manual_seed(0)
    with oracle.watched_updates() as updates:
        for _ in range(2):
            completions = [completion.ids for completion in trainer.generate(PROMPTS, [6, 1, 4, 3, 5])]
            completions[::2] = [[*ids[:-1], trainer.tokenizer.eos_token_id] for ids in completions[::2]]
            pad = trainer.tokenizer.pad_token_id  # M2M100 gives it no position
            completions = [[token + 5 * (token == pad) for token in ids] for ids in completions]
            rewards = [0.5] * equal + torch.randn(len(completions)).tolist()[equal:]
            metrics = trainer.step(PROMPTS, completions, rewards)
    trainer.model.set_attn_implementation("eager")
    return updates, completions, rewards, metrics


def terms_at(update, trainer, completions, temperature):
    oracle.rewind(update)
    each = len(completions) // len(PROMPTS)
    return [
        completion_terms(trainer.model, trainer.tokenizer, PROMPTS[index // each], ids, temperature)
        for index, ids in enumerate(completions)
    ]


def check_gradient(loss, update, metrics):
    expected = torch.autograd.grad(loss, list(update), allow_unused=True, materialize_grads=True)
    expected, actual = (
        torch.cat([g.flatten() for g in gs]) for gs in (expected, [g for _, g in update.values()])
    )
    assert (actual - expected).norm() < 2e-4 * expected.norm()
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=2e-4)
    assert metrics["clip_fraction"] > 0


def check_ppo(model, temperature=1.0, loss=None, **options):
    loss = loss or {}
    trainer = preftune.PPOTrainer(model, ppo_epochs=2, temperature=temperature, **OPTIONS | loss | options)
    updates, completions, rewards, metrics = two_steps(trainer)
    weight, bias = (next(p for p in updates[0] if p.shape == shape) for shape in ((1, 32), (1,)))

    def terms(update):
        scored = terms_at(update, trainer, completions, temperature)
        return [(log_probs, (states @ weight[0] + bias).double()) for log_probs, states in scored]

    with torch.no_grad():
        reference, old = [log_probs for log_probs, _ in terms(updates[0])], terms(updates[2])
    first, last = (
        reinforcement.ppo_loss(new, old, reference, rewards, **loss) for new in (old, terms(updates[3]))
    )
    check_gradient(last, updates[3], metrics)
    assert metrics["loss"] == pytest.approx((first + last).item() / 2, rel=1e-3, abs=1e-5)
    kl = sum((p - q).sum() for (p, _), q in zip(old, reference, strict=True)) / len(old)
    assert metrics["kl"] == pytest.approx(kl.item(), rel=1e-3, abs=1e-5)
    tokens = torch.cat([log_probs for log_probs, _ in old])
    assert (metrics["entropy"], metrics["length"]) == pytest.approx(
        (-tokens.mean().item(), len(tokens) / 5), rel=1e-4
    )


def check_grpo(model, temperature=1.0, loss=None, equal=0, **options):
    loss = {"beta": 0.3} | (loss or {})
    settings = OPTIONS | {"num_generations": 3, "num_iterations": 2, "temperature": temperature}
    trainer = preftune.GRPOTrainer(model, **settings | loss | options)
    updates, completions, rewards, metrics = two_steps(trainer, equal)

    def terms(update):
        return [log_probs for log_probs, _ in terms_at(update, trainer, completions, temperature)]

    with torch.no_grad():
        reference, old = terms(updates[0]), terms(updates[2])
    masked = loss.get("mask_truncated_completions")
    trained = [ids[-1] == trainer.tokenizer.eos_token_id or not masked for ids in completions]
    expected = reinforcement.grpo_loss(terms(updates[3]), old, reference, rewards, 3, trained, **loss)
    check_gradient(expected, updates[3], metrics)
    return metrics


CHECKS = pytest.mark.parametrize("check", [check_ppo, check_grpo], ids=["ppo", "grpo"])


@pytest.mark.parametrize(
    ("family", "check", "use_peft"),
    pairwise(
        ["gpt2", "llama", "gemma2", "opt", *tiny.ENCODER_DECODERS], [check_ppo, check_grpo], [False, True]
    ),
)
def test_every_family(check, model_of, family, use_peft):
    check(model_of(family), temperature=0.8, use_peft=use_peft, learning_rate=1e-2 if use_peft else 4e-3)


CUTS = [
    {"max_batch_tokens": 1},
    {"max_batch_tokens": 30},
    {"fast_path": False, "max_batch_tokens": 60},
    {"gradient_checkpointing": True},
]


@pytest.mark.parametrize(
    ("options", "check", "family"), pairwise(CUTS, [check_ppo, check_grpo], ["llama", "t5"])
)
def test_the_cut_into_passes_changes_nothing(check, model_of, family, options):
    check(model_of(family), **options)


@CHECKS
def test_a_continued_adapter_is_its_own_reference(check, train, model_of):
    check(train("sft", model_of("llama"), use_peft=True, learning_rate=1e-2, max_steps=3).output_dir)


@CHECKS
@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_on_a_gpu(check, model_of, family):
    check(model_of(family), dtype="float32")


def test_ppo_settings(model_of):
    check_ppo(model_of("llama"), loss={"kl_coef": 0.7, "gamma": 0.9, "lam": 0.6, "vf_coef": 2.0})


@pytest.mark.parametrize(
    "loss",
    [
        {"rloo": True},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none", "epsilon_high": 0.05},
        {"mask_truncated_completions": True},
        {"loss_type": "grpo"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "max_new_tokens": 7},
        {"loss_type": "cispo", "epsilon_high": 1.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_high": 0.05},
        {"loss_type": "cispo", "importance_sampling_level": "sequence", "epsilon_high": 1.05},
    ],
    ids=str,
)
def test_grpo_variants(model_of, loss):
    check_grpo(model_of("llama"), loss=loss, max_batch_tokens=60)


@pytest.mark.parametrize(("beta", "backward_rows"), [(0, 9), (0.3, 15)])
def test_groups_with_no_advantage_get_no_backward_pass_unless_the_kl_needs_it(
    model_of, monkeypatch, tmp_path, beta, backward_rows
):
    rows, backward = [], Engine.backward
    monkeypatch.setattr(
        Engine,
        "backward",
        lambda own, trees, *a, **k: (
            rows.extend(b for tree in trees for b in tree.branches) or backward(own, trees, *a, **k)
        ),
    )
    metrics = check_grpo(model_of("llama"), loss={"beta": beta}, equal=6, output_dir=tmp_path)
    assert len(rows) == 4 * backward_rows
    monkeypatch.setattr(GRPO, "learns_from_advantages_alone", False)
    assert check_grpo(model_of("llama"), loss={"beta": beta}, equal=6) == pytest.approx(
        metrics, rel=1e-3, abs=1e-5
    )


def test_a_step_with_no_advantage_at_all_still_follows_adams_momentum(model_of):
    trainer = preftune.GRPOTrainer(model_of("llama"), num_generations=2, beta=0, **OPTIONS)
    weights = []
    for rewards in ([0, 1], [1, 1]):
        metrics = trainer.step(["Hi"], trainer.generate(["Hi"]), rewards)
        weights.append(trainer.model.lm_head.weight.detach().clone())
    assert metrics["grad_norm"] == 0
    assert not torch.equal(*weights)


@pytest.fixture
def trained_on(monkeypatch):
    """Each step's samples and their rewards."""
    steps, train_on = [], OnlineTrainer.train_on

    def watched(trainer, samples, rewards, **options):
        steps.append((samples, rewards.totals))
        return train_on(trainer, samples, rewards, **options)

    monkeypatch.setattr(OnlineTrainer, "train_on", watched)
    return steps


@pytest.mark.parametrize("budget", [1, 1024])
def test_online_dpo_has_dpos_loss_and_gradient_and_a_tie_has_none(train, model_of, trained_on, budget):
    def first_tied(completions):
        return [0, 0, *map(len, completions[2:])]

    with oracle.watched_updates() as updates:
        settings = {"reward_function": first_tied, "max_steps": 2, "beta": 0.5, "max_batch_tokens": budget}
        run = train("online_dpo", model_of("llama"), ROWS, **OPTIONS | settings)
    samples, rewards = trained_on[1]

    def totals(update):
        oracle.rewind(update)
        terms = (
            completion_terms(run.model, run.tokenizer, s.example.prompt, s.completion.ids) for s in samples
        )
        return torch.stack([log_probs.sum() for log_probs, _ in terms])

    reference = totals(updates[0]).detach()
    ratios, loss = totals(updates[1]) - reference, 0
    for first in range(0, len(samples), 2):
        rejected, chosen = sorted((first, first + 1), key=rewards.__getitem__)
        if rewards[chosen] != rewards[rejected]:
            loss -= torch.log(torch.sigmoid(0.5 * (ratios[chosen] - ratios[rejected]))) / 5
    assert oracle.metrics(run)[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert oracle.gradient_error(run.model, loss, updates[1])[0] < 2e-4


def test_online_dpo_takes_a_row_that_is_drawn_twice_as_two_pairs(train, model_of):
    rows = [row | {"lang": "de" if place else "en"} for place, row in enumerate(ROWS)]
    assert train(
        "online_dpo", model_of("llama"), rows, weight_by="lang", reward_function=vowels, **OPTIONS
    ).summary["steps"]


def test_dynamic_sampling_trains_on_varied_groups_and_logs_a_fair_reward(train, model_of, trained_on):
    def only_odd_rows_vary(completions, number):
        return [place % 2 * (own % 2) for place, own in enumerate(number)]

    rows = [{"prompt": f"Row {number}", "number": number} for number in range(40)]
    settings = {"reward_function": only_odd_rows_vary, "num_generations": 2, "batch_size": 6, "max_steps": 2}
    plain = train("grpo", model_of("llama"), rows, **OPTIONS | settings)
    trained_on.clear()
    run = train(
        "grpo", model_of("llama"), rows, dynamic_sampling=True, max_sampling_rounds=6, **OPTIONS | settings
    )
    for samples, rewards in trained_on:
        numbers = {sample.example.row.values["number"] for sample in samples}
        assert (len(numbers), {number % 2 for number in numbers}, rewards) == (6, {1}, [0, 1] * 6)
    for ours, theirs in zip(oracle.metrics(run), oracle.metrics(plain), strict=True):
        assert (ours["reward"], ours["equal_groups"]) == (theirs["reward"], theirs["equal_groups"])
        assert ours["equal_groups"] > 0


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_overlong_penalty_grows_to_1_at_the_budget(model_of, tmp_path, family):
    completions, found = [[9] * length for length in (2, 4, 5, 6)], []
    for buffer, rewards in ((2, [0, 0, 0, 0]), (None, [0, 0, -0.5, -1])):
        settings = {"overlong_buffer": buffer, "scale_rewards": "none", "output_dir": tmp_path / str(buffer)}
        found.append(
            preftune.GRPOTrainer(model_of(family), **OPTIONS | settings).step(["Hi"], completions, rewards)
        )
    assert found[0]["overlong_penalty"] == 1.5 / 4
    assert found[0]["grad_norm"] == pytest.approx(found[1]["grad_norm"])


def test_with_top_k_the_old_probabilities_are_still_the_whole_distributions(train, model_of, trained_on):
    run = train(
        "grpo",
        model_of("llama"),
        ROWS,
        top_k=1,
        reward_function=lambda completions: [*range(len(completions))],
        max_steps=2,
        **OPTIONS,
    )
    assert len({tuple(sample.completion.ids) for sample in trained_on[1][0][:8]}) == 1
    assert oracle.metrics(run)[1]["entropy"] > 1


def test_the_value_head_has_a_learning_rate_of_its_own(model_of):
    trainer = preftune.PPOTrainer(model_of("llama"), ppo_epochs=1, value_learning_rate=0.1, **OPTIONS)
    with oracle.watched_updates() as updates:
        trainer.step(PROMPTS, trainer.generate(PROMPTS), [0, 1, 2, 3, 4])
    moves = {weight.shape: (weight - before).abs().max().item() for weight, (before, _) in updates[0].items()}
    assert (moves[1, 32], moves[(1,)], moves[32, 32]) == pytest.approx((0.1, 0.1, 4e-3), rel=1e-3)
