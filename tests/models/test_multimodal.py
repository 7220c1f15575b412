"""A checkpoint with a vision tower is trained on text, and comes out whole."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import preftune
from preftune.errors import PreftuneError
from preftune.models.loading import adapters, weights
from preftune.training import setup
from tests.support import oracle
from tests.support.runs import assert_identical, rewound, settings_of
from tests.support.tiny import MULTIMODAL, PAIRS, byte_tokenizer

Whole = transformers.AutoModelForImageTextToText
IDS = torch.arange(5, 25)[None]


def assert_same_logits(model, other):
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(IDS).logits, other.eval()(IDS).logits, atol=1e-4, rtol=0)


def tower_in(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return {key: tensor for key, tensor in tensors.items() if "visual" in key or "vision" in key}


def random_lora(model, **settings):
    targets = ["q_proj", "down_proj"]
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **settings)
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"use_peft": True}) for family in MULTIMODAL),
        ("gemma3", {"use_peft": True, "lora_target_modules": ["q_proj"]}),
        ("mistral3", {"weight_decay": 0.1}),
    ],
    ids=str,
)
def test_the_round_trip(train, model_of, family, options):
    start = Path(shutil.copytree(model_of(family), "start"))
    (start / "preprocessor_config.json").write_text('{"size": 8}')
    (start / "chat_template.json").write_text('{"chat_template": "x"}')
    run = train("sft", start, learning_rate=1e-2, **options)
    assert not [name for name, p in run.model.named_parameters() if p.requires_grad and "vis" in name]
    if options.get("use_peft"):
        assert not [key for key in load_file(run.output_dir / "adapter_model.safetensors") if "vis" in key]
        assert_same_logits(
            peft.PeftModel.from_pretrained(Whole.from_pretrained(start), run.output_dir), run.model
        )

    preftune.export(run.output_dir, output_dir="merged")
    assert_same_logits(Whole.from_pretrained("merged"), run.model)
    assert tower_in(start)
    torch.testing.assert_close(tower_in("merged"), tower_in(start), atol=0, rtol=0)
    before, after = (json.loads(Path(own, "config.json").read_text()) for own in (start, "merged"))
    assert after["architectures"] == before["architectures"]
    assert Path("merged/preprocessor_config.json").read_text() == '{"size": 8}'
    assert Path("merged/chat_template.json").exists()


@pytest.mark.parametrize("family", MULTIMODAL)
def test_quantising_spares_the_tower(train, model_of, family):
    run = train("sft", model_of(family), use_peft=True, load_in_4bit=True)
    preftune.export(run.output_dir, output_dir="merged")
    torch.testing.assert_close(tower_in("merged"), tower_in(model_of(family)), atol=0, rtol=0)


@pytest.mark.parametrize("command", ["sft", "reward"])
def test_gemma_4s_tables_for_each_layer_get_added_tokens_too(train, model_of, command):
    model = model_of("gemma4", vocab_size_per_layer_input=len(byte_tokenizer(start=True)))
    run = train(command, model, use_peft=True, chat_template="chatml", learning_rate=1e-2)
    assert any(
        "per_layer.token_adapter" in key for key in load_file(run.output_dir / "adapter_model.safetensors")
    )
    assert preftune.export(run.output_dir, output_dir="merged")["largest_change"] < 1e-3


def test_what_training_on_text_leaves_out_is_named(train, model_of, capsys):
    train("sft", model_of("gemma3"), use_peft=True, lora_target_modules=["q_proj", "fc1"])
    train("sft", model_of("qwen3_5", mtp_num_hidden_layers=1))
    said = capsys.readouterr().err
    assert (said.count("only in a tower"), said.count("multi-token prediction")) == (1, 1)


def test_the_adapter_also_fits_the_language_model_alone(train, model_of):
    run = train("sft", model_of("qwen3_5"), use_peft=True, learning_rate=1e-2)
    alone, renaming = oracle.load(model_of("qwen3_5"))[0], {"language_model.": ""}
    assert_same_logits(peft.PeftModel.from_pretrained(alone, run.output_dir, key_mapping=renaming), run.model)


@pytest.mark.parametrize("kind", ["ImageTextToText", "CausalLM"])
def test_an_adapter_from_elsewhere_is_put_on_the_class_that_it_was_trained_on(model_of, capsys, kind):
    model, tokenizer = oracle.load(model_of("qwen3_5"), kind)
    model = random_lora(model, task_type="CAUSAL_LM")
    model.save_pretrained("adapter")
    expected = oracle.log_prob(model, tokenizer, "The kettle is", " hot.")[0].item()
    assert preftune.score(model="adapter", data=PAIRS)[0]["chosen_score"] == pytest.approx(expected, abs=1e-4)
    assert ("without the vision tower" in capsys.readouterr().err) == (kind == "CausalLM")
    if kind == "CausalLM":
        with pytest.raises(PreftuneError, match="export` first"):
            preftune.reward(model="adapter", data=PAIRS, merge_adapter=True, output_dir="reward")


def test_an_adapter_that_was_wrapped_twice_is_refused(model_of):
    model = random_lora(random_lora(oracle.load(model_of("llama"))[0]))
    model.peft_config["default"].base_model_name_or_path = model_of("llama")
    model.save_pretrained("adapter")
    with pytest.raises(PreftuneError, match="its layers are not those of"):
        preftune.score(model="adapter", data=PAIRS)


@pytest.mark.parametrize(("family", "use_peft"), [("qwen3_5", False), ("qwen3_5", True), ("gemma3", False)])
def test_a_run_of_format_1_resumes(model_of, monkeypatch, family, use_peft):
    """Those loaded Qwen3.5 without its tower, and counted Gemma 3's among the trained weights."""
    options = settings_of("sft", model=model_of(family), use_peft=use_peft, save_steps=2)
    with monkeypatch.context() as patch:
        locate = setup.locate_model
        patch.setattr(setup, "locate_model", lambda own: replace(locate(own), leave_out_towers=True))
        for module in (weights, adapters):
            patch.setattr(module, "towers", lambda model: [])
        whole = preftune.sft(**options, output_dir="whole").output_dir
    resumed = preftune.sft(**options, output_dir=rewound(shutil.copytree(whole, "cut"), step=2), resume=True)
    assert_identical(resumed.output_dir, whole)
