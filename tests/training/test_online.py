import json

import pytest
import torch
from safetensors.torch import load_file

import preftune
from preftune import PreftuneError
from preftune.training import online_trainer
from preftune.training.online_trainer import OnlineTrainer
from tests.support import oracle, tiny
from tests.support.reinforcement import ROWS, vowels

BOTH = pytest.mark.parametrize("command", ["ppo", "grpo"])


@pytest.fixture
def online(train, model_of):
    def run(command, model=None, data=ROWS, **options):
        defaults = {"reward_function": vowels, "max_new_tokens": 5, "learning_rate": 3e-3}
        return train(command, model or model_of("llama"), data, **defaults | options)

    return run


def constant(completions):
    return [0.35] * len(completions)


def test_a_run_from_the_command_line_can_be_repeated_from_its_folder(cli, model_of, tmp_path, monkeypatch):
    (tmp_path / "rewards.py").write_text("def length(completions, **_): return [len(c) for c in completions]")
    data = tiny.write_rows(tmp_path / "prompts.jsonl", ROWS)
    rewards = ["--reward_model", model_of("bert", outputs=1), "--reward_function", "rewards.py:length"]
    options = ["--reward_weights", 1, -0.5, "--max_steps", 2, "--max_new_tokens", 4, "--eval_data", data]
    code, output, _ = cli(
        "ppo", "--model", model_of("gpt2"), "--data", data, *rewards, *options, "--output_dir", "a"
    )
    assert code == 0
    assert all(
        label in output for label in ("reward/length", "KL estimate", "entropy", "repeated token pairs")
    )
    lines = tiny.read_rows(tmp_path / "a/metrics.jsonl")
    shown = {"reward", "kl", "entropy", "clip_fraction", "explained_variance", "length", "reward/length"}
    assert all(shown | {"loss", "grad_norm", "learning_rate"} <= line.keys() for line in lines)
    samples = tiny.read_rows(tmp_path / "a/samples.jsonl")
    order = [(0, "eval"), (1, "train"), (1, "eval"), (2, "train"), (2, "eval")]
    assert [(row["step"], row["split"]) for row in samples[::5]] == order
    assert all(row["rewards"]["length"] == len(row["completion"]) for row in samples)
    assert sum(row["reward"] for row in samples[5:10]) / 5 == pytest.approx(lines[0]["reward"])

    monkeypatch.chdir(tmp_path / "a")
    assert cli("ppo", "--config", "config.yaml", "--output_dir", "../b")[0] == 0
    assert tiny.read_rows(tmp_path / "b/metrics.jsonl") == lines


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "flan-t5"])
def test_the_folder_is_a_plain_model_with_the_value_head_beside_it(online, model_of, family, use_peft):
    run = online("ppo", model_of(family), use_peft=use_peft, max_steps=2)
    loaded = oracle.load(run.output_dir, tiny.kind_of(family))
    trained, start = (
        oracle.log_prob(*pair, "Hi", " hot")[0].item()
        for pair in ((run.model, run.tokenizer), oracle.load(model_of(family), tiny.kind_of(family)))
    )
    assert oracle.log_prob(*loaded, "Hi", " hot")[0].item() == pytest.approx(trained, abs=1e-4) != start
    head = load_file(run.output_dir / "value_head.safetensors")
    assert head["weight"].any()
    again = online("ppo", run.output_dir, learning_rate=0)
    assert torch.equal(load_file(again.output_dir / "value_head.safetensors")["weight"], head["weight"])
    assert preftune.eval(model=run.output_dir, data=tiny.PAIRS)["ranked_by"] == "implicit_reward"


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "t5", "bart"])
def test_the_sampler_and_the_scorer_agree_and_the_first_kl_is_0(online, tmp_path, monkeypatch, family):
    tiny.save_model(tmp_path / "m", family)
    own = {"do_sample": True, "top_k": 3, "repetition_penalty": 3.0, "temperature": 0.2}
    (tmp_path / "m/generation_config.json").write_text(json.dumps(own))
    seen, score = [], OnlineTrainer.compute_rollout
    monkeypatch.setattr(
        OnlineTrainer,
        "compute_rollout",
        lambda *args, **kwargs: seen.append((args[1], score(*args, **kwargs))) or seen[-1][1],
    )
    run = online("grpo", "m", temperature=0.7, max_steps=2)
    for samples, rollout in seen:
        assert [s.sampler_outputs.log_prob for s in samples] == pytest.approx(
            rollout.log_probs.sum(1).tolist(), rel=1e-4
        )
    first, second = oracle.metrics(run)
    assert (first["kl"], first["clip_fraction"]) == (0, 0)
    assert second["kl"] != 0


@pytest.mark.parametrize(
    ("command", "loss", "family"),
    [
        ("ppo", {}, "gpt2"),
        ("ppo", {}, "t5"),
        ("grpo", {"num_iterations": 2}, "gpt2"),
        ("grpo", {"rloo": True}, "t5"),
    ],
)
def test_the_first_pass_stands_in_for_scoring_beforehand(
    online, model_of, monkeypatch, command, loss, family
):
    def run():
        passes, score = [], online_trainer.score_tokens
        with monkeypatch.context() as patch:
            patch.setattr(online_trainer, "score_tokens", lambda *args: passes.append(1) or score(*args))
            options = {"max_steps": 3, "max_batch_tokens": 40, "learning_rate": 1e-3, "temperature": 0.8}
            lines = oracle.metrics(online(command, model_of(family), **options | loss))
        names = ("reward", "loss", "grad_norm", "kl", "entropy", "step_kl", "clip_fraction")
        return len(passes), [line[name] for line in lines for name in names]

    few, actual = run()
    monkeypatch.setattr(OnlineTrainer, "can_use_sampler_outputs", lambda *_: False)
    many, expected = run()
    assert (few, many) == (3, 5)
    assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_the_samplers_rounding_is_not_learnt_from(online):
    run = online("ppo", reward_function=lambda completions: [0.0] * len(completions), max_steps=3)
    assert max(line["grad_norm"] for line in oracle.metrics(run)) == 0


@BOTH
def test_a_run_does_not_depend_on_the_token_budget(online, command):
    def metrics(**options):
        run = online(command, max_steps=3, batch_size=3, mini_batch_size=2, learning_rate=1e-4, **options)
        return [line[name] for line in oracle.metrics(run) for name in ("reward", "loss", "grad_norm")]

    expected = pytest.approx(metrics(), rel=1e-3, abs=1e-5)
    assert metrics(max_batch_tokens=3) == expected
    assert metrics(fast_path=False) == expected


@BOTH
@pytest.mark.parametrize("normalize_rewards", [False, True])
def test_one_prompt_one_token_and_equal_rewards_give_finite_updates(online, command, normalize_rewards):
    options = {"reward_function": constant, "max_new_tokens": 1, "normalize_rewards": normalize_rewards}
    run = online(command, data=ROWS[:1], max_steps=2, **options)
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())
    json.dumps(oracle.metrics(run), allow_nan=False)
    assert oracle.metrics(run)[0]["policy_loss" if command == "ppo" else "loss"] == pytest.approx(0, abs=1e-9)


@BOTH
def test_short_batches_are_used(online, command):
    seen = set()
    run = online(
        command, batch_size=3, reward_function=lambda prompts: seen.update(prompts) or vowels(prompts)
    )
    assert (run.summary["steps"], len(seen)) == (2, 5)
    assert online(command, batch_size=128).summary["updates"] > 0


def test_a_run_without_an_update_is_an_error(online, capsys):
    with pytest.raises(PreftuneError, match="nothing was trained on"):
        online("grpo", data=ROWS[:1], num_generations=2, mask_truncated_completions=True, max_new_tokens=2)
    assert "and are masked" in capsys.readouterr().err
    with pytest.raises(PreftuneError, match="no usable row"):
        online("ppo", data=[{"text": "short"}], prompt_tokens=2, min_text_length=200)


def test_a_collapse_is_named_and_a_healthy_run_is_not(online, capsys):
    settings = {"max_steps": 25, "beta": 0, "num_generations": 16}
    assert online("grpo", **settings, learning_rate=1e-6).summary["warnings"] == []
    warning, *_ = online("grpo", **settings, learning_rate=3e-2).summary["warnings"]
    assert "collapsing: reward has gone from" in warning
    assert capsys.readouterr().err.count("collapsing") == 1


@BOTH
def test_completions_that_are_all_cut_and_equal_name_the_budget(online, command):
    run = online(command, reward_function=constant, max_new_tokens=2)
    assert oracle.metrics(run)[0]["equal_groups"] == 1
    assert oracle.metrics(run)[0]["cut_share"] > 0.9
    assert "Raise --max_new_tokens" in run.summary["warnings"][0]


def test_mini_batches_passes_and_the_stop_on_kl(online):
    def first_step(**options):
        with oracle.watched_updates() as updates:
            line = oracle.metrics(online("ppo", ppo_epochs=3, mini_batch_size=2, **options))[0]
        assert line["updates"] == len(updates)
        return line

    assert first_step()["updates"] == first_step(target_kl=100)["updates"] == 9
    assert first_step(target_kl=1e-7)["updates"] == 1


def test_the_schedule_and_the_kl_coef_move_once_a_step(online):
    run = online("ppo", max_steps=4, lr_scheduler_type="linear", init_kl_coef=0.2, target=600, horizon=50)
    lines = oracle.metrics(run)
    assert [line["learning_rate"] for line in lines] == pytest.approx([3e-3, 2.25e-3, 1.5e-3, 0.75e-3])
    assert [line["kl_coef"] for line in lines] == pytest.approx([0.2 * 0.98**step for step in range(4)])


def test_rewards_are_clipped_for_learning_but_logged_whole(online):
    def run(reward, **options):
        return oracle.metrics(online("ppo", reward_function=lambda prompts: [reward] * 5, **options))[0]

    clipped = run(50, reward_clip=2)
    assert (clipped["reward"], clipped["value_loss"]) == (50, run(2)["value_loss"])


@BOTH
def test_another_reference_or_none(online, model_of, command):
    run = online(command, ref_model=model_of("mistral", sliding_window=2))
    assert abs(oracle.metrics(run)[0]["kl"]) > 0.1
    with pytest.raises(PreftuneError, match="needs a reference"):
        online(command, ref_model="none")
    run = online(command, ref_model="none", **{"kl_coef" if command == "ppo" else "beta": 0})
    assert "kl" not in oracle.metrics(run)[0]


@pytest.mark.parametrize(
    "options", [{"use_peft": True}, {"dtype": "bfloat16", "use_peft": True}, {"bf16": True}], ids=str
)
def test_chatml_on_a_base_model_starts_at_its_reference(online, model_of, options):
    run = online(
        "ppo",
        model_of("gpt2"),
        [{"prompt": tiny.turns("Hi")}],
        reward_function=constant,
        max_steps=2,
        **options,
    )
    assert [line["kl"] == 0 for line in oracle.metrics(run)] == [True, False]


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_on_a_gpu(online, model_of, command, dtype):
    run = online(command, dtype=dtype, reward_model=model_of("bert", outputs=1), max_steps=3)
    assert (run.summary["device"], oracle.metrics(run)[0]["kl"]) == ("cuda", 0)


def test_a_reward_is_required(train, model_of):
    with pytest.raises(PreftuneError, match="ppo needs a reward"):
        train("ppo", model_of("llama"))


def test_a_budget_under_trls_name_does_not_cut_later_completions(train, model_of):
    run = train("grpo", model_of("llama"), reward_function=vowels, max_completion_length=3)
    assert oracle.metrics(run)[0]["length"] <= 3
    assert preftune.eval(model=run.output_dir, data=tiny.PAIRS)["rows"]["noted"] == {"empty_answer": 1}


def test_a_model_in_memory_cannot_judge_itself(online, model_of):
    model = oracle.load(model_of("llama"))[0]
    with pytest.raises(PreftuneError, match="Pass a copy"):
        online("grpo", model, judge=model)
