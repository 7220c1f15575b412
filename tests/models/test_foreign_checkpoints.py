"""Checkpoints that come quantised, or with a value head."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import preftune
from preftune.errors import PreftuneError
from tests.support import oracle, tiny
from tests.support.reinforcement import ROWS, vowels
from tests.support.tiny import PAIRS


def chosen_scores(model):
    return [row["chosen_score"] for row in preftune.score(model=model, data=PAIRS)]


@pytest.fixture
def in_4_bits(model_of):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_of("llama"), quantization_config=settings)
    model.save_pretrained("nf4")
    transformers.AutoTokenizer.from_pretrained(model_of("llama")).save_pretrained("nf4")
    return "nf4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "cannot be trained themselves"),
        ({"use_peft": True, "load_in_8bit": True}, "cannot be quantised again"),
        ({"use_peft": True, "deepspeed": {"zero_optimization": {"stage": 3}}}, "cannot be sharded"),
    ],
)
def test_what_4_bits_rule_out_is_refused_before_training(train, in_4_bits, options, message):
    with pytest.raises(PreftuneError, match=message):
        train("sft", in_4_bits, output_dir="run", **options)
    assert not Path("run").exists()


@pytest.mark.parametrize("options", [{}, {"load_in_4bit": True}], ids=str)
def test_an_adapter_on_4_bits_is_exported(train, in_4_bits, options):
    run = train("sft", in_4_bits, use_peft=True, learning_rate=1e-2, **options)
    assert json.loads((run.output_dir / "preftune.json").read_text()).get("quantization") is None
    with pytest.raises(PreftuneError, match="no original weights"):
        preftune.export(run.output_dir, output_dir="merged", merge_into="original")
    preftune.export(run.output_dir, output_dir="merged")
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    assert chosen_scores("merged") == pytest.approx(chosen_scores(run.output_dir), rel=1e-3)
    assert chosen_scores("merged") != pytest.approx(chosen_scores(in_4_bits), rel=1e-3)


def test_fp8_is_dequantised_and_trained(train, model_of, capsys):
    stored, exact = tiny.save_in_fp8(model_of("llama"), Path("fp8")), Path("exact")
    weights = load_file(Path(stored, "model.safetensors"))
    for key in [key for key in weights if key.endswith("_scale_inv")]:
        name = key.removesuffix("_scale_inv")
        weights[name] = weights[name].float() * weights.pop(key)[0, 0]
    save_file(weights, shutil.copytree(model_of("llama"), exact) / "model.safetensors")
    runs = [train("sft", model, learning_rate=1e-2) for model in (stored, exact)]
    assert "stored in fp8, and is loaded in float32" in capsys.readouterr().err
    assert oracle.metrics(runs[0])[0]["loss"] == pytest.approx(oracle.metrics(runs[1])[0]["loss"], rel=1e-5)
    assert chosen_scores(runs[0].output_dir) == pytest.approx(chosen_scores(runs[1].output_dir), rel=1e-3)


HEAD = {"v_head.summary.weight": torch.full((1, 32), 0.1), "v_head.summary.bias": torch.ones(1)}


@pytest.mark.parametrize("file", ["value_head.safetensors", "model.safetensors"])
def test_a_value_head_that_is_not_used_is_named(train, model_of, capsys, file):
    path = shutil.copytree(model_of("llama"), Path("start")) / file
    save_file((load_file(path) if path.exists() else {}) | HEAD, path)
    for use in (chosen_scores, lambda model: train("dpo", model)):
        use("start")
        assert capsys.readouterr().err.count("has a value head") == 1


def test_ppo_continues_a_value_head_from_elsewhere(train, model_of):
    save_file(HEAD, shutil.copytree(model_of("llama"), Path("start")) / "value_head.safetensors")
    run = train("ppo", "start", ROWS, reward_function=vowels, max_new_tokens=2, max_steps=1, learning_rate=0)
    assert torch.equal(
        load_file(run.output_dir / "value_head.safetensors")["weight"], HEAD["v_head.summary.weight"]
    )


def test_a_value_head_that_ppo_cannot_continue_or_export_leaves_out_is_named(train, model_of, capsys):
    torch.save(HEAD, shutil.copytree(model_of("llama"), Path("start")) / "value_head.bin")
    run = train("ppo", "start", ROWS, reward_function=vowels, max_new_tokens=2, max_steps=1)
    assert capsys.readouterr().err.count("has a value head") == 1
    preftune.export(run.output_dir, output_dir="merged")
    assert capsys.readouterr().err.count("is not used; only ppo") == 1
