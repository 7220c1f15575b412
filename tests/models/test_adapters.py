"""Starting from an adapter, and choosing the reference."""

import gc
import json
import math
import shutil
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers

import preftune
from preftune import PreftuneError
from tests.support import oracle, tiny
from tests.support.reinforcement import vowels
from tests.support.tiny import PAIRS, kind_of, turns

STRONG = {"learning_rate": 1e-2, "max_steps": 3}


def scores(model, **options):
    return [row["chosen_score"] for row in preftune.score(model=model, data=PAIRS, **options)]


@torch.no_grad()
def plain_scores(model, tokenizer):
    values = [oracle.log_prob(model, tokenizer, row["prompt"], row["chosen"])[0].item() for row in PAIRS]
    return pytest.approx(values, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_runs_chain_and_each_is_measured_against_the_one_before(train, model_of, family):
    folder = train("sft", model_of(family), use_peft=True, **STRONG).output_dir
    for command, first_loss in (("orpo", None), ("dpo", math.log(2)), ("kto", 0.5)):
        run = train(command, folder, eval_data=PAIRS, batch_size=10, **STRONG)
        if first_loss:
            assert oracle.metrics(run)[0]["loss"] == pytest.approx(first_loss, abs=1e-5)
            assert json.loads((run.output_dir / "preftune.json").read_text())["reference"] == str(folder)
        assert (
            preftune.eval(model=run.output_dir, data=PAIRS)["accuracy"]
            == run.summary["eval"]["after"]["accuracy"]
        )
        folder = run.output_dir
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == model_of(
        family
    )


@pytest.mark.parametrize("family", ["gpt2", "t5", "flan-t5", "bart"])
@pytest.mark.parametrize("targets", [None, ["lm_head"]])
def test_merging_keeps_the_numbers_and_the_folder_stands_alone(train, model_of, tmp_path, family, targets):
    """An adapter on a head that is tied to the embedding must not be merged into both."""
    first = train("sft", model_of(family), use_peft=True, lora_target_modules=targets, **STRONG)
    before = scores(first.output_dir)
    run = train("dpo", first.output_dir, merge_adapter=True, lora_r=3, save_steps=3, **STRONG)
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert before == plain_scores(*oracle.load(run.output_dir / "base", kind_of(family)))
    after = scores(run.output_dir)
    assert after == plain_scores(*oracle.load(run.output_dir, kind_of(family)))
    assert after == plain_scores(run.model, run.tokenizer)
    assert run.model.active_peft_config.r == 3

    moved = run.output_dir.rename(tmp_path / "moved")
    shutil.rmtree(first.output_dir)
    assert scores(moved) == scores(moved / "checkpoints/step-3") == after


def test_merging_keeps_added_tokens_and_lets_an_adapter_learn_new_ones(train, model_of):
    chats = [{"messages": turns("Hi", "Yes")}]
    first = train("sft", model_of("gpt2"), use_peft=True, **STRONG)
    second = train("sft", first.output_dir, chats, merge_adapter=True, **STRONG)
    third = train("sft", second.output_dir, chats, merge_adapter=True, learning_rate=0)
    expected = oracle.chat_log_prob(second.model, second.tokenizer, chats[0]["messages"]).item()
    for run in (second, third):
        assert preftune.score(model=run.output_dir, data=chats)[0]["score"] == pytest.approx(
            expected, abs=1e-4
        )


def test_a_policys_adapter_becomes_a_reward_model_by_merging(train, model_of):
    policy = train("sft", model_of("llama"), use_peft=True, **STRONG)
    with pytest.raises(PreftuneError, match="Add `merge_adapter=True`"):
        train("reward", policy.output_dir)
    run = train("reward", policy.output_dir, merge_adapter=True, **STRONG)
    base, _ = oracle.load(run.output_dir / "base", "SequenceClassification")
    torch.testing.assert_close(base.model.state_dict(), policy.model.merge_and_unload().model.state_dict())
    expected = oracle.reward(run.model, run.tokenizer, "The kettle is hot.").item()
    assert scores(run.output_dir)[0] == pytest.approx(expected, abs=1e-4)


def test_base_model_finds_a_base_that_has_moved(train, tmp_path, capsys):
    first = train("sft", tiny.save_model("old", "t5"), use_peft=True, **STRONG)
    from_base = train("dpo", "old", use_peft=True, **STRONG)
    before = scores(first.output_dir)
    Path("old").rename("new")
    with pytest.raises(PreftuneError, match="Say where the base is, with `base_model`"):
        scores(first.output_dir)
    assert scores(first.output_dir, base_model="new") == before
    assert (
        preftune.eval(model=from_base.output_dir, data=PAIRS, base_model="new")["ranked_by"]
        == "implicit_reward"
    )
    train("dpo", first.output_dir, base_model="new", ref_model=from_base.output_dir)
    second = train("dpo", first.output_dir, base_model="new", **STRONG)
    assert preftune.eval(model=second.output_dir, data=PAIRS)["ranked_by"] == "implicit_reward"
    assert scores(second.output_dir) == plain_scores(*oracle.load(second.output_dir, "Seq2SeqLM"))


@pytest.mark.parametrize("change", [-3, 5])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_adapter_that_holds_a_resized_embedding_keeps_it(train, family, change):
    """As PEFT saves it after resize_token_embeddings, here with the base's configuration beside it."""
    model, tokenizer = oracle.load(tiny.save_model("base", family, vocab_size=400))
    model.config.save_pretrained("adapter")
    model.resize_token_embeddings(400 + change)
    model.get_input_embeddings().weight.data *= 1.5
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained("adapter", save_embedding_layers=True)
    assert scores("adapter") == plain_scores(model, tokenizer)
    run = train("dpo", "adapter", **STRONG)
    assert scores(run.output_dir) == plain_scores(run.model, run.tokenizer)


@pytest.mark.parametrize("settings", [{"num_hidden_layers": 1}, {"hidden_size": 16}])
def test_an_adapter_on_the_wrong_base_is_refused(train, model_of, settings):
    run = train("sft", model_of("llama"), use_peft=True)
    with pytest.raises(PreftuneError, match="must be put on the base that it was trained on"):
        scores(run.output_dir, base_model=model_of("llama", **settings))


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_ref_model_names_another_reference(train, model_of, family):
    start = train("sft", model_of(family), use_peft=True, **STRONG).output_dir
    run = train("dpo", start, ref_model=model_of(family), eval_data=PAIRS, learning_rate=0)
    policy, reference = (
        oracle.pair_log_probs(*oracle.load(folder, kind_of(family)), PAIRS)
        for folder in (start, model_of(family))
    )
    expected = pytest.approx(oracle.dpo_loss(policy, reference).item(), rel=1e-4)
    assert oracle.metrics(run)[0]["loss"] == expected
    assert run.summary["eval"]["before"]["loss"] == expected
    assert preftune.eval(model=run.output_dir, data=PAIRS)["ties"] == 0


@pytest.fixture
def loaded(monkeypatch):
    """For each model that transformers loads: which earlier ones were still in memory."""
    weights, alive, load = [], [], transformers.PreTrainedModel.from_pretrained.__func__

    def watched(cls, *args, **kwargs):
        alive.append([weight() is not None for weight in weights])
        model, report = load(cls, *args, **kwargs)
        weights.append(weakref.ref(next(model.parameters())))
        return model, report

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(watched))
    gc.disable()
    yield alive
    gc.enable()


@pytest.mark.parametrize(("command", "family"), [("kto", "llama"), ("orpo", "mt5"), ("dpo", "mt5")])
def test_a_run_with_an_adapter_loads_one_model_once(train, model_of, loaded, command, family):
    first = train(command, model_of(family), use_peft=True, eval_data=PAIRS)
    assert len(loaded) == 1
    train(command, first.output_dir, eval_data=PAIRS)
    assert len(loaded) == 2


def test_the_reference_has_left_memory_when_the_policy_comes(train, model_of, loaded):
    train("kto", model_of("llama"), ref_model=model_of("mistral"))
    assert loaded == [[], [False]]


@pytest.mark.parametrize(
    ("command", "options"), [("dpo", {}), ("grpo", {"reward_function": vowels, "max_new_tokens": 2})]
)
def test_a_run_that_is_dropped_frees_its_memory_at_once(train, model_of, loaded, command, options):
    for _ in range(2):
        train(command, model_of("llama"), eval_data=PAIRS, **options)
    assert loaded == [[], [False]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"merge_adapter": True}, "is not an adapter"),
        ({"base_model": "gpt2"}, "is not a saved adapter"),
        ({"ref_model": "t5"}, "of another family"),
        ({"ref_model": "chat"}, "another vocabulary"),
        ({"ref_model": "none"}, "needs a reference"),
        ({"ref_model": "chat", "loss_type": "simpo"}, "this loss has no reference"),
    ],
)
def test_mistakes_leave_nothing(train, model_of, options, message):
    tiny.save_model("t5", "t5")
    tiny.save_model("chat", "llama", tiny.chat_tokenizer())
    with pytest.raises(PreftuneError, match=message):
        train("dpo", model_of("llama"), output_dir="run", **options)
    assert not Path("run").exists()


def test_a_reference_in_memory_is_checked_too(train, model_of):
    reference, _ = oracle.load(tiny.save_model("chat", "llama", tiny.chat_tokenizer()))
    with pytest.raises(PreftuneError, match="another vocabulary"):
        train("dpo", model_of("llama"), ref_model=reference)


def test_of_several_named_adapters_the_active_one_is_saved(train, model_of):
    folder = train("sft", model_of("llama"), use_peft=True, **STRONG).output_dir
    model = peft.PeftModel.from_pretrained(oracle.load(model_of("llama"))[0], folder, adapter_name="policy")
    model.load_adapter(folder, adapter_name="reference")
    run = train("dpo", model, **STRONG)
    assert scores(run.output_dir) == plain_scores(model, run.tokenizer)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", peft.LoHaConfig(target_modules=["lm_head"])),
        ("llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
        ("llama", peft.LoraConfig(use_dora=True)),
        ("bart", peft.LoraConfig(modules_to_save=["shared"])),
        ("t5", peft.LoraConfig(modules_to_save=["embed_tokens"])),
    ],
    ids=["LoHa", "IA3", "DoRA", "shared", "embed_tokens"],
)
def test_other_kinds_of_adapter_are_continued_and_merged(train, model_of, family, config):
    base, tokenizer = oracle.load(model_of(family), kind_of(family))
    model = peft.get_peft_model(base, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("adapter", save_embedding_layers=False)
    for merge in (False, True):
        run = train("dpo", "adapter", merge_adapter=merge, learning_rate=0)
        assert scores(run.output_dir) == plain_scores(model, tokenizer)


def test_a_policys_base_is_not_suspected_when_it_gets_a_reward_head(train, model_of, capsys):
    train("reward", train("sft", model_of("llama"), use_peft=True).output_dir, merge_adapter=True)
    assert "other weights" not in capsys.readouterr().err
