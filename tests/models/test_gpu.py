"""The whole product on a GPU. `make test` runs this file on the simulated one."""

import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import preftune
from preftune.config.common import ModelOptions
from preftune.generation.shared_decoding import SharedDecoding
from preftune.models.devices import choose_compute
from tests.support import oracle, tiny
from tests.support.kernels import Casts
from tests.support.reinforcement import vowels
from tests.support.runs import METHODS, ONLINE, rewound
from tests.support.updates import around_passes

pytestmark = pytest.mark.gpu

WAITS_IN_AN_UPDATE = 2  # for the loss, and for the gradient's norm
WAITS_AROUND_A_ROLLOUT = 20
NEW_TOKENS = 3


@contextmanager
def waits():
    """A list that grows by one whenever the host waits for the device."""
    seen = []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, *_: seen.extend([text] * ("synchronizing CUDA" in str(text)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")


def briefly(method, **options):
    online = {"reward_function": vowels, "max_new_tokens": NEW_TOKENS} if method in ONLINE else {}
    return {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-3} | online | options


def test_the_device_refuses_to_mix_with_the_cpu_and_its_waits_are_counted():
    there = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with waits() as seen:
        total = (2 * there).sum()
        assert not seen
        assert (total.item(), there[there > 0].shape, torch.ones(2).to("cuda").shape) == (6, (3,), (2,))
    assert len(seen) == 3


def test_a_process_names_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert choose_compute(ModelOptions(model="m", bf16=True)).device == torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("method", "family"),
    [
        *((method, "llama") for method in METHODS),
        *(("dpo", family) for family in ("gpt2", "gemma2", "gemma4", "gpt_oss", "flan-t5", "bart")),
        *(("reward", family) for family in ("distilbert", "modernbert")),
    ],
)
def test_no_pass_waits_and_an_update_seldom_does(train, model_of, monkeypatch, capsys, method, family):
    in_passes, by_update = [], []

    def watch(scorer, work):
        with waits() as within:
            result = work()
        torch.cuda.set_sync_debug_mode("warn")
        in_passes.append(len(within))
        return result

    around_passes(monkeypatch, watch)
    with waits() as seen:
        options = briefly(method, max_batch_tokens=60, callbacks=[lambda _: by_update.append(len(seen))])
        summary = train(method, model_of(family), **options).summary
    assert (summary["device"], summary["dtype"], summary["fast_path"]) == ("cuda", "bfloat16", True)
    assert "padded groups instead" not in capsys.readouterr().err
    assert set(in_passes) == {0}
    rollout = WAITS_AROUND_A_ROLLOUT if method in ONLINE else 0
    assert 0 < by_update[1] - by_update[0] <= WAITS_IN_AN_UPDATE + rollout


@pytest.mark.parametrize(("family", "most"), [("llama", 1), ("flan-t5", 9)])
def test_eight_sampled_tokens_wait_once(model_of, family, most):
    """With the model's own cache, transformers also asks for each token whether any row is padded."""

    def with_a_budget_of(tokens):
        with waits() as seen:
            preftune.generate(
                model=model_of(family), data=tiny.PAIRS[:2], max_new_tokens=tokens, temperature=0
            )
        return len(seen)

    assert 0 < with_a_budget_of(9) - with_a_budget_of(1) <= most


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_rollout_casts_no_weight_for_each_token_and_keeps_its_cache_in_half_precision(
    train, model_of, monkeypatch, use_peft
):
    append, casts, caches = SharedDecoding.append, Casts(), set()

    def watched(decoding, tokens):
        with casts:
            append(decoding, tokens)
        caches.update(
            part.dtype for keys, values in decoding._cache._layers.values() for part in keys + values
        )

    monkeypatch.setattr(SharedDecoding, "append", watched)
    run = train("grpo", model_of("llama"), **briefly("grpo", max_steps=1, use_peft=use_peft))
    weights = {tuple(weight.shape) for weight in run.model.parameters() if weight.ndim == 2}
    assert casts.seen
    assert not weights & {shape for shape, _ in casts.seen}
    assert caches == {torch.bfloat16}


def test_an_adapters_inputs_are_not_cast_up(train, model_of, monkeypatch):
    casts = Casts()

    def watch(scorer, work):
        with casts:
            return work()

    around_passes(monkeypatch, watch)
    folder = model_of("llama", intermediate_size=56)
    train("sft", folder, **briefly("sft", use_peft=True))
    widths = {(shape[-1], dtype) for shape, dtype in casts.seen if len(shape) == 3}
    assert widths
    assert (56, torch.float32) not in widths


@pytest.mark.parametrize(
    ("method", "options"), [("dpo", {"use_peft": True}), ("ppo", {"fp16": True})], ids=str
)
def test_a_run_resumes_and_is_exported(train, model_of, method, options):
    options = briefly(method, save_steps=1, **options)
    whole = train(method, model_of("llama"), output_dir="whole", **options)
    broken = rewound(shutil.copytree("whole", Path("broken")), step=1)
    resumed = train(method, model_of("llama"), output_dir=broken, resume=True, **options)
    assert oracle.metrics(resumed)[1]["loss"] == pytest.approx(oracle.metrics(whole)[1]["loss"], abs=1e-3)
    exported = preftune.export(model=broken)
    assert exported["largest_change"] < 0.02 * exported["mean_size"]


def test_a_checkpoint_in_fp8_is_on_the_device(train, model_of, tmp_path):
    run = train("sft", tiny.save_in_fp8(model_of("llama"), tmp_path / "fp8"), **briefly("sft", use_peft=True))
    assert {weight.device.type for weight in run.model.parameters()} == {"cuda"}


def test_a_hybrid_has_the_loss_that_it_has_on_the_cpu(train, model_of):
    runs = [train("sft", model_of("lfm2"), **briefly("sft", use_cpu=use_cpu)) for use_cpu in (True, False)]
    assert oracle.metrics(runs[1])[1]["loss"] == pytest.approx(oracle.metrics(runs[0])[1]["loss"], abs=0.05)
