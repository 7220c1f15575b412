"""What is loaded, and what plain transformers makes of what is saved."""

import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import preftune
from preftune import PreftuneError
from tests.support import oracle, tiny
from tests.support.tiny import PAIRS, turns

CHATS = [{"prompt": turns("Hi"), "chosen": turns("", "Hello.")[1:], "rejected": turns("", "Go away.")[1:]}]
TEXTS = [row["prompt"] + row["chosen"] for row in PAIRS]


def batched_rewards(folder):
    model, tokenizer = oracle.load(folder, "SequenceClassification")
    return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits[:, 0].tolist()


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize(("family", "pad"), [("gpt2", None), ("llama", "</s>")])
def test_plain_transformers_gives_the_training_score(train, tmp_path, family, pad, use_peft):
    tokenizer = tiny.byte_tokenizer(start=family == "llama", pad=False)
    tokenizer.pad_token, tokenizer.padding_side = pad, "left"
    base = tiny.save_model(tmp_path / "base", family, tokenizer)
    run = train("reward", base, eval_data=PAIRS, use_peft=use_peft, learning_rate=1e-2)

    saved = transformers.AutoTokenizer.from_pretrained(run.output_dir)
    assert saved.pad_token_id != saved.eos_token_id
    assert saved("Hi")["input_ids"] == [*tokenizer("Hi")["input_ids"], tokenizer.eos_token_id]
    plain = batched_rewards(run.output_dir)
    assert sum(plain) / len(plain) == pytest.approx(run.summary["eval"]["after"]["chosen_reward"], abs=1e-4)
    ours = [row["chosen_score"] for row in preftune.score(model=run.output_dir, data=PAIRS)]
    assert ours == pytest.approx(plain, abs=1e-4)


def test_with_a_chat_template(train, model_of):
    run = train("reward", model_of("llama"), CHATS, eval_data=CHATS, learning_rate=1e-2)
    model, tokenizer = oracle.load(run.output_dir, "SequenceClassification")
    conversations = [turns("Hi", "Hello."), turns("A longer question", "A longer completion")]
    plain = model(**tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")).logits[0]
    assert plain.item() == pytest.approx(run.summary["eval"]["after"]["chosen_reward"], abs=1e-4)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_foreign_reward_model_is_pooled_as_it_pools_itself(tmp_path, fast_path):
    tokenizer = tiny.byte_tokenizer(
        pad=False, template="{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    tokenizer.pad_token = "</s>"
    folder = tiny.save_model(tmp_path / "foreign", "llama", tokenizer, outputs=1)
    (row,) = preftune.score(model=folder, data=CHATS, fast_path=fast_path)
    expected = oracle.reward(*oracle.load(folder, "SequenceClassification"), "Hi</s>Hello.</s>")
    assert row["chosen_score"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_lora_trains_and_saves_every_new_layer(train, model_of, family):
    run = train("reward", model_of(family), eval_data=PAIRS, use_peft=True, learning_rate=1e-2, max_steps=2)
    torch.manual_seed(1)  # a layer that was not saved would now come back different
    plain = batched_rewards(run.output_dir)
    assert sum(plain) / len(plain) == pytest.approx(run.summary["eval"]["after"]["chosen_reward"], abs=1e-4)
    ours = [row["chosen_score"] for row in preftune.score(model=run.output_dir, data=PAIRS)]
    assert ours == pytest.approx(plain, abs=1e-4)


def test_lora_options_reach_the_adapter(train, model_of):
    options = {
        "lora_r": 3,
        "lora_alpha": 5,
        "lora_target_modules": "q_proj,v_proj",
        "lora_modules_to_save": ["norm"],
    }
    run = train("sft", model_of("llama"), use_peft=True, **options)
    config = json.loads((run.output_dir / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], sorted(config["target_modules"])) == (
        3,
        5,
        ["q_proj", "v_proj"],
    )
    assert "base_model.model.model.norm.weight" in load_file(run.output_dir / "adapter_model.safetensors")
    with pytest.raises(PreftuneError, match=r"names qproj(.|\n)*q_proj"):
        train("sft", model_of("llama"), use_peft=True, lora_target_modules=["v_proj", "qproj"])


def test_an_untrained_head_is_refused(train, model_of, tmp_path):
    live = transformers.AutoModelForSequenceClassification.from_pretrained(model_of("gpt2"), num_labels=1)
    headless = tiny.save_model(tmp_path / "headless", "distilbert", outputs=1)
    weights = load_file(Path(headless, "model.safetensors"))
    save_file(
        {k: v for k, v in weights.items() if "classifier" not in k}, Path(headless, "model.safetensors")
    )
    for model in (model_of("bert"), headless, live):
        for command in (preftune.score, preftune.eval):
            with pytest.raises(PreftuneError, match="no trained scoring head"):
                command(model=model, data=PAIRS)


def test_a_classifier_gets_a_new_head_but_is_no_reward_model(train, model_of, capsys):
    assert train("reward", model_of("bert", outputs=3)).model.config.num_labels == 1
    assert "has 3 outputs" in capsys.readouterr().err
    with pytest.raises(PreftuneError, match="has several labels"):
        preftune.score(model=model_of("bert", outputs=3), data=PAIRS)


def test_dropout_is_off_unless_asked_for(train, model_of):
    def first_loss(**options):
        return oracle.metrics(train("dpo", model_of("llama", attention_dropout=0.5), **options))[0]["loss"]

    assert first_loss() == pytest.approx(math.log(2), abs=1e-5)
    assert first_loss(gradient_checkpointing=True) == pytest.approx(math.log(2), abs=1e-5)
    assert first_loss(disable_dropout=False) != pytest.approx(math.log(2), abs=1e-3)


def test_lora_dropout_works_while_the_models_is_off(train, model_of):
    runs = [train("sft", model_of("gpt2"), use_peft=True, lora_dropout=share) for share in (0, 0.5)]
    without, dropped = (oracle.metrics(run)[0] for run in runs)
    assert without["loss"] == pytest.approx(dropped["loss"])
    assert without["grad_norm"] != pytest.approx(dropped["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize(
    ("dtype", "computed_in"), [("auto", "float32"), ("bfloat16", "bfloat16"), ("float16", "float16")]
)
def test_trained_weights_stay_in_float32(train, model_of, dtype, computed_in, use_peft):
    base = model_of("llama", dtype=torch.bfloat16)
    with oracle.watched_updates() as updates:
        run = train("sft", base, dtype=dtype, use_peft=use_peft, learning_rate=1e-6, max_steps=8)
    assert (run.summary["dtype"], run.summary["fast_path"]) == (computed_in, True)
    assert {parameter.dtype for parameter in updates[0]} == {torch.float32}
    frozen = {parameter.dtype for parameter in run.model.parameters() if not parameter.requires_grad}
    assert frozen == ({getattr(torch, computed_in)} if use_peft else set())
    moved = [(parameter != before).float().mean() for parameter, (before, _) in updates[0].items()]
    assert max(moved) > 0.9  # steps this small would round away in half precision
    exact = oracle.sft_loss(*oracle.load(base), PAIRS).item()
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(exact, rel=1e-5 if dtype == "auto" else 2e-2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reward_model_computes_in_the_type_asked_for(train, model_of, dtype):
    seen = set()

    def watch(module, _, output):
        if isinstance(module, torch.nn.Linear) and output.requires_grad and module.out_features > 1:
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        train("reward", model_of("distilbert"), dtype=dtype)
    assert seen == {getattr(torch, dtype)}


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])  # tied and separate output heads
def test_added_chat_tokens_are_trained_and_saved(train, model_of, family, use_peft):
    options = {"max_steps": 60, "learning_rate": 2e-2, "use_peft": use_peft}
    run = train("sft", model_of(family), CHATS, eval_data=CHATS, **options)
    model, tokenizer = oracle.load(run.output_dir)
    prompt = tokenizer.apply_chat_template(turns("Hi"), add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.eos_token == "<|im_end|>"
    if use_peft:  # PEFT itself reads only the base's settings
        model.generation_config.eos_token_id = transformers.GenerationConfig.from_pretrained(
            run.output_dir
        ).eos_token_id
    completion = model.generate(**prompt, max_new_tokens=20, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    assert tokenizer.decode(completion) == "Hello.<|im_end|>"
    plain = oracle.chat_log_prob(model, tokenizer, turns("Hi", "Hello.")).item()
    assert -plain / len(completion) == pytest.approx(run.summary["eval"]["after"]["loss"], abs=1e-4)


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_reference_has_the_added_tokens(train, model_of, use_peft):
    run = train("dpo", model_of("llama"), CHATS, use_peft=use_peft, learning_rate=0)
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    metrics = preftune.eval(model=run.output_dir, data=CHATS)
    assert metrics["ranked_by"] == "implicit_reward"
    assert metrics["confidence"] == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("state", ["trained", "zero", "duplicate", "not an end token"])
def test_tokens_that_the_base_never_trained(train, tmp_path, state):
    tokenizer = tiny.chat_tokenizer()
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    declared = {} if state == "not an end token" else {"eos_token_id": [1, end]}
    base = tiny.save_model(tmp_path / "base", "llama", tokenizer, **declared)
    if state in ("zero", "duplicate"):
        model, _ = oracle.load(base)
        embedding = model.get_input_embeddings().weight.data
        embedding[end] = 0 if state == "zero" else embedding[-1]
        model.save_pretrained(base)
    run = train("sft", base, CHATS, use_peft=True)
    rows = json.loads((run.output_dir / "adapter_config.json").read_text())["trainable_token_indices"]
    assert (
        rows is None if state == "trained" else end in rows["model.embed_tokens"] and end in rows["lm_head"]
    )


def test_an_adapter_is_continued_and_is_its_own_reference(train, model_of):
    first = train("sft", model_of("llama"), use_peft=True, learning_rate=1e-2, max_steps=3)
    second = train("dpo", first.output_dir, eval_data=PAIRS, learning_rate=1e-3, max_steps=3)
    before = [row["chosen_score"] for row in preftune.score(model=first.output_dir, data=PAIRS)]
    assert oracle.metrics(second)[0]["chosen_logp"] == pytest.approx(sum(before) / len(before), rel=1e-5)
    assert oracle.metrics(second)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert preftune.eval(model=second.output_dir, data=PAIRS)["accuracy"] == 1
    with pytest.raises(PreftuneError, match="cannot learn the chat template's new tokens"):
        train("sft", first.output_dir, CHATS)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_model_gets_the_attention_that_was_asked_for(train, model_of, attention):
    run = train("kto", model_of("llama"), attn_implementation=attention, fast_path=False)
    assert run.model.config._attn_implementation == attention


def test_remote_code_runs_only_when_asked_for(train, tmp_path):
    folder = Path(tiny.save_model(tmp_path / "custom", "llama"))
    (folder / "custom.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "custom", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(PreftuneError, match="`trust_remote_code"):
        train("sft", folder)
    assert not (tmp_path / "ran").exists()
    assert train("sft", folder, trust_remote_code=True).summary["fast_path"]
    assert (tmp_path / "ran").exists()


def test_a_tokenizer_of_another_model_is_refused(train, model_of):
    with pytest.raises(PreftuneError, match="no embedding for the token"):
        train("reward", model_of("bert"), tokenizer=model_of("gpt2"))


@pytest.mark.parametrize("use_peft", [False, True])
def test_generation_settings_that_transformers_will_not_save_survive(train, tmp_path, use_peft):
    base = tiny.save_model(tmp_path / "base", "llama")
    Path(base, "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')
    run = train("sft", base, use_peft=use_peft)
    assert transformers.GenerationConfig.from_pretrained(run.output_dir).top_p == 0.6


@pytest.mark.parametrize("saved_whole", ["wte", "lm_head"])
def test_with_one_end_of_a_tied_embedding_saved_whole(train, model_of, saved_whole):
    options = {"use_peft": True, "lora_modules_to_save": saved_whole, "max_steps": 40, "learning_rate": 2e-2}
    run = train("sft", model_of("gpt2"), CHATS, **options)
    assert oracle.chat_log_prob(*oracle.load(run.output_dir), turns("Hi", "Hello.")).item() > -0.5


@pytest.mark.parametrize(("command", "rows"), [("sft", CHATS), ("reward", PAIRS)])
def test_runs_chain_through_the_model_in_memory(train, model_of, command, rows):
    def scores(model):
        return [row["chosen_score"] for row in preftune.score(model=model, data=rows)]

    first = train(command, model_of("gpt2"), rows, learning_rate=1e-2)
    assert scores(first.model) == pytest.approx(scores(first.output_dir), abs=1e-4)
    second = train(command, first.model, rows, learning_rate=1e-2, use_peft=True)
    assert scores(second.model) == pytest.approx(scores(second.output_dir), abs=1e-4)
    with pytest.raises(PreftuneError, match="not a PeftModel"):
        train(command, first.model, rows)


def test_an_adapter_loaded_for_inference_can_be_continued(train, model_of):
    model, tokenizer = oracle.load(train("sft", model_of("llama"), use_peft=True).output_dir)
    assert oracle.metrics(train("sft", model, tokenizer=tokenizer))[0]["grad_norm"] > 0


def test_an_encoder_in_memory_under_lora(train, model_of):
    def fresh():
        return transformers.AutoModelForSequenceClassification.from_pretrained(model_of("bert"), num_labels=1)

    with pytest.raises(PreftuneError, match="no trained scoring head"):
        preftune.score(model=peft.get_peft_model(fresh(), peft.LoraConfig(task_type="SEQ_CLS")), data=PAIRS)
    run = train("reward", fresh(), use_peft=True)
    live = [row["chosen_score"] for row in preftune.score(model=run.model, data=PAIRS)]
    assert batched_rewards(run.output_dir) == pytest.approx(live, abs=1e-4)


def test_half_of_an_encoder_decoder(train, model_of):
    decoder = transformers.AutoModelForCausalLM.from_pretrained(model_of("bart"))
    assert not train("dpo", decoder).summary["fast_path"]
    with pytest.raises(PreftuneError, match="Load it with AutoModelForSeq2SeqLM"):
        train("dpo", transformers.AutoModel.from_pretrained(model_of("t5")))
    with pytest.raises(PreftuneError, match="Name embed_tokens instead"):
        train("dpo", model_of("t5"), use_peft=True, lora_modules_to_save=["shared"])
