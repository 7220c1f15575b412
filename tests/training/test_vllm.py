"""Rollouts on a server. Those with `setting` run on real vLLM too, in make test-servers."""

import json
import os
import re
import shlex
import shutil
import signal
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import preftune
from preftune import PreftuneError
from preftune.generation import vllm_client
from preftune.generation.vllm_client import VllmClient
from preftune.training.online_trainer import OnlineTrainer
from tests.support import oracle, reinforcement, tiny
from tests.support.reinforcement import PROMPTS, ROWS, completion_terms, vowels
from tests.support.servers import VLLM_ON_A_CPU, StandIn, free_port, python_with, started

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
SHORT = {"data": ROWS, "reward_function": vowels, "max_new_tokens": 6, "batch_size": 4, "max_steps": 4}


class RealVllm:
    """Started with the very command that preftune prints, and the variables of both kinds of weights."""

    def __init__(self, stack):
        with pytest.raises(PreftuneError) as refusal:
            preftune.grpo(model=INSTRUCT, use_vllm=True, use_peft=True, use_cpu=True, **SHORT)
        _, variable, _, _, model, *flags = shlex.split(refusal.value.remedy.splitlines()[1])
        flags[flags.index("--port") + 1] = str(port := free_port())
        command = [python_with("VLLM_PYTHON"), "-m", "vllm.entrypoints.openai.api_server", "--model", model]
        variables = VLLM_ON_A_CPU | dict([variable.split("=")]) | {"VLLM_SERVER_DEV_MODE": "1"}
        self.url = f"http://127.0.0.1:{port}"
        self.process = stack.enter_context(
            started([*command, *flags, "--enforce-eager"], variables, f"{self.url}/health")
        )

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def real_vllm():
    """One for all tests, since it takes a minute to start."""
    with ExitStack() as stack:
        servers = []

        def current():
            if not servers or servers[-1].process.poll() is not None:
                servers.append(RealVllm(stack))
            return servers[-1]

        yield current


@pytest.fixture
def serve(model_of):
    with ExitStack() as stack:
        yield lambda model=None, **settings: stack.enter_context(
            StandIn(model or model_of("llama"), **settings)
        )


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.servers)])
def setting(request, model_of, serve, monkeypatch):
    monkeypatch.setattr(vllm_client, "_PAUSES", (0.01,) * 3)
    if request.param == "real":
        start, rates = request.getfixturevalue("real_vllm"), {True: 5e-4, False: 2e-5}
        return SimpleNamespace(model=INSTRUCT, other=BASE, start=start, rates=rates)
    other, rates = model_of("llama", initializer_range=0.3), {True: 1e-2, False: 3e-3}
    return SimpleNamespace(
        model=model_of("llama"), other=other, start=lambda: serve(development=True), rates=rates
    )


def on(server, setting, command="grpo", use_peft=True, **options):
    own = {
        "model": setting.model,
        "vllm_server_base_url": server.url,
        "output_dir": "run",
        "use_peft": use_peft,
    }
    own |= {"learning_rate": setting.rates[use_peft], "temperature": 0.8}
    own |= {"num_generations": 4} if command == "grpo" else {}
    return getattr(preftune, command)(**SHORT | own | options)


@pytest.fixture
def tiny_setting(model_of, monkeypatch):
    monkeypatch.setattr(vllm_client, "_PAUSES", (0.01,) * 3)
    return SimpleNamespace(model=model_of("llama"), rates={True: 1e-2, False: 3e-3})


@pytest.mark.parametrize(("command", "use_peft"), [("grpo", True), ("ppo", True), ("grpo", False)])
def test_the_server_follows_the_policy_as_it_leaves_its_reference(setting, command, use_peft, tmp_path):
    run = on(setting.start(), setting, command, use_peft, vllm_sync_dir="weights", eval_data=ROWS)
    lines = oracle.metrics(run)
    print(command, use_peft, [(line["sampler_logp_gap"], line["kl"]) for line in lines])
    assert max(line["sampler_logp_gap"] for line in lines) < 0.01
    assert lines[0]["kl"] == 0
    assert max(abs(line["kl"]) for line in lines) > 0.1  # on so few tokens, its estimate can be negative
    assert not any((tmp_path / "weights").iterdir())


def test_a_wrong_model_is_caught_before_any_rollout(setting):
    with pytest.raises(
        PreftuneError, match=r"(?s)does not sample from this policy.*before step 1.*vllm serve"
    ):
        on(setting.start(), setting, model=setting.other)


def test_a_stale_adapter_is_caught_even_where_the_gap_is_allowed(setting, monkeypatch, tmp_path):
    load, first = VllmClient.load_adapter, tmp_path / "first"

    def the_first_again(client, name, folder):
        load(client, name, first if first.exists() else shutil.copytree(folder, first))

    monkeypatch.setattr(VllmClient, "load_adapter", the_first_again)
    with pytest.raises(PreftuneError, match="but not the server's"):
        on(setting.start(), setting, max_sampler_logp_gap=100)


def test_generate_and_compare_give_the_local_samplers_greedy_text(setting, train):
    settings = {"use_peft": True, "learning_rate": 4 * setting.rates[True], "max_steps": 3}
    run, url = train("sft", setting.model, **settings).output_dir, setting.start().url
    greedy = {"model": run, "data": ROWS, "max_new_tokens": 12, "temperature": 0}
    assert preftune.generate(**greedy, vllm_server_base_url=url) == preftune.generate(**greedy)
    theirs, ours = (
        preftune.compare(**greedy, reward_function=vowels, vllm_server_base_url=own)["samples"]
        for own in (url, None)
    )
    assert theirs == ours
    assert any(row["completion"] != row["baseline_completion"] for row in ours)
    pairs = preftune.pairs(
        model=run, data=ROWS, max_new_tokens=8, reward_function=vowels, vllm_server_base_url=url
    )
    assert pairs


def test_a_server_that_is_killed_leaves_a_checkpoint_and_resuming_syncs_again(setting):
    server = setting.start()
    with pytest.raises(PreftuneError, match=r"(?s)no server answers.*before step 3.*step-2.*--resume"):
        on(server, setting, callbacks=[lambda line: line["step"] == 2 and server.kill()])
    lines = oracle.metrics(on(setting.start(), setting, resume=True))
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert max(line["sampler_logp_gap"] for line in lines) < 0.01
    assert on(server, setting, resume=True).summary["steps"] == 4  # a finished run needs no server


def test_an_adapter_meets_its_own_base_after_a_run_that_replaced_it(serve, tiny_setting):
    server = serve(development=True)
    on(server, tiny_setting, use_peft=False, output_dir="whole")
    run = on(server, tiny_setting, max_steps=1)
    assert oracle.metrics(run)[0]["sampler_logp_gap"] < 1e-4
    with pytest.raises(PreftuneError, match="preftune export"):
        on(server, tiny_setting, model=run.output_dir, merge_adapter=True, output_dir="merged")
    with pytest.raises(
        PreftuneError, match=r"DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 .* --enable-lora"
    ):
        preftune.compare(model="whole", baseline="run", data=ROWS, reward_function=vowels, use_vllm=True)


@pytest.mark.parametrize("use_peft", [True, False])
def test_without_a_server_it_prints_the_command_that_starts_one(model_of, use_peft):
    lora = {"use_peft": True, "lora_r": 12} if use_peft else {}
    with pytest.raises(PreftuneError) as refusal:
        preftune.grpo(model=model_of("llama"), use_vllm=True, **SHORT | lora)
    variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if use_peft else "VLLM_SERVER_DEV_MODE"
    assert f"{variable}=1 vllm serve {model_of('llama')} --host 127.0.0.1" in refusal.value.remedy
    assert ("--max-lora-rank 16" in refusal.value.remedy) == use_peft


def test_what_a_server_cannot_do_is_said_plainly(serve, tiny_setting, monkeypatch, model_of):
    for server, options, message in [
        (SimpleNamespace(url=f"http://127.0.0.1:{free_port()}"), {}, "no server answers"),
        (SimpleNamespace(url="127.0.0.1:1"), {}, "Begin it with http"),
        (SimpleNamespace(url="http://me:secret@127.0.0.1:1"), {}, "has a password"),
        (serve(key="secret"), {}, "Set VLLM_API_KEY"),
        (serve(), {"use_peft": False}, "(?s)cannot be given the policy's weights.*VLLM_SERVER_DEV_MODE=1"),
        (serve(), {"model": model_of("t5")}, "only decoders"),
        (serve(), {"system_prompt": "Be brief."}, "trains the chat template's tokens"),
        (
            serve(),
            {"model": model_of("llama", max_position_embeddings=900), "max_new_tokens": 600},
            "takes 600",
        ),
    ]:
        with pytest.raises(PreftuneError, match=message):
            on(server, tiny_setting, **options)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    run = on(serve(key="secret"), tiny_setting, max_steps=1)
    assert not any(b"secret" in path.read_bytes() for path in run.output_dir.iterdir() if path.is_file())


def test_another_whole_model_is_refused_or_loaded(serve, model_of):
    asked = {
        "model": model_of("llama", initializer_range=0.16),
        "data": ROWS,
        "temperature": 0,
        "max_new_tokens": 4,
    }
    with pytest.raises(PreftuneError, match="cannot be given"):
        preftune.generate(**asked, vllm_server_base_url=serve().url)
    assert preftune.generate(**asked, vllm_server_base_url=serve(development=True).url) == preftune.generate(
        **asked
    )


def test_log_probabilities_without_the_temperature_are_caught(serve, tiny_setting):
    (server := serve()).raw_log_probs = True
    with pytest.raises(PreftuneError, match=r"(?s)a token from ours.*processed_logprobs"):
        on(server, tiny_setting, temperature=0.5)


def test_a_busy_server_is_asked_again_but_not_for_ever(serve, tiny_setting):
    server, statuses, release = serve(), [503, 429], threading.Event()
    server.before = lambda route, _: statuses.pop() if statuses and "completions" in route else None
    assert on(server, tiny_setting, max_steps=1).summary["steps"] == 1
    assert list(server.models) == ["base"]
    server.before = lambda route, _: 503 if "completions" in route else None
    with pytest.raises(PreftuneError, match="status 503"):
        on(server, tiny_setting, output_dir="busy")
    server.before = lambda route, _: "completions" in route and release.wait(60) and 503
    with pytest.raises(PreftuneError, match=r"took over 0\.5 s"):
        on(server, tiny_setting, output_dir="stuck", vllm_server_timeout=0.5)
    release.set()


def test_an_overlapped_rollout_is_in_flight_during_the_update_and_one_step_stale(
    serve, tiny_setting, monkeypatch
):
    server, adapters, train_on = serve(), [], OnlineTrainer.train_on
    updating, asked_ahead = threading.Event(), threading.Event()

    def before(route, asked):
        if asked.get("n") == 4:
            adapters.append(int(asked["model"].rpartition("-")[2]))
            if len(adapters) == 2:
                asked_ahead.set()
                assert updating.wait(60)

    def watched(*arguments, **options):
        assert asked_ahead.wait(60)
        updating.set()
        return train_on(*arguments, **options)

    server.before = before
    monkeypatch.setattr(OnlineTrainer, "train_on", watched)
    lines = oracle.metrics(
        on(server, tiny_setting, overlap_rollouts=True, batch_size=1, eval_data=ROWS, eval_steps=2)
    )
    assert adapters == [1, 1, 2, 3]
    assert lines[0]["sampler_logp_gap"] < 1e-4 < min(line["sampler_logp_gap"] for line in lines[1:])


def test_stale_completions_are_weighted_by_their_capped_ratio(serve, model_of):
    options = {
        "num_generations": 3,
        "max_new_tokens": 5,
        "learning_rate": 1e-2,
        "max_grad_norm": 0,
        "beta": 0.3,
    }
    options |= {"vllm_server_base_url": serve(development=True).url, "vllm_importance_sampling_cap": 1.2}
    with preftune.GRPOTrainer(model_of("llama"), **options) as trainer, oracle.watched_updates() as updates:
        completions, rewards = trainer.generate(PROMPTS), torch.randn(15).tolist()
        for _ in range(2):
            metrics = trainer.step(PROMPTS, completions, rewards)

    def terms(update):
        oracle.rewind(update)
        return [
            completion_terms(trainer.model, trainer.tokenizer, PROMPTS[place // 3], own.ids)[0]
            for place, own in enumerate(completions)
        ]

    with torch.no_grad():
        sampled, old = terms(updates[0]), terms(updates[1])
    weights = [(now - then).exp().clamp(max=1.2) for now, then in zip(old, sampled, strict=True)]
    loss = reinforcement.grpo_loss(
        terms(updates[1]), old, sampled, rewards, 3, [True] * 15, 0.3, weights=weights
    )
    assert torch.cat(weights).max() == 1.2
    assert oracle.gradient_error(trainer.model, loss, updates[1])[0] < 2e-4
    assert metrics["sampler_logp_gap"] == pytest.approx(
        (torch.cat(old) - torch.cat(sampled)).abs().mean().item(), rel=1e-3
    )


def test_a_recipe_for_trl_runs(serve, model_of, cli, tmp_path):
    model = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer())
    tiny.write_rows(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "solution": n + 1} for n in range(3)])
    recipe = {"model_name_or_path": model, "dataset_name": "sums.jsonl", "dataset_prompt_column": "question"}
    recipe |= {"system_prompt": "Add.", "use_vllm": True, "vllm_mode": "colocate", "loss_type": "dr_grpo"}
    recipe |= {"top_p": 0.9, "top_k": 20, "max_completion_length": 4, "importance_sampling_level": "sequence"}
    recipe |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.5}}
    recipe |= {
        "reward_funcs": ["accuracy_reward", "think_format_reward"],
        "max_steps": 3,
        "output_dir": "run",
    }
    server = serve(model, development=True)
    (tmp_path / "grpo.yaml").write_text(json.dumps(recipe | {"vllm_server_port": server.server_port}))
    code, _, said = cli("grpo", "--config", "grpo.yaml")
    assert code == 0, said
    assert re.search(r"warning: the reward think_format_reward gave 0 to every", said)
    assert tiny.read_rows(tmp_path / "run/samples.jsonl")[0]["prompt"][0] == {
        "role": "system",
        "content": "Add.",
    }
    rates = [line["learning_rate"] for line in tiny.read_rows(tmp_path / "run/metrics.jsonl")]
    assert rates == pytest.approx([1e-5, 0.875e-5, 0.625e-5])
    assert {(own["top_k"], own["top_p"]) for _, own in server.requests if own.get("n") == 8} == {(20, 0.9)}
