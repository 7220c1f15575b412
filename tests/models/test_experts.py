"""Mixtures of experts: their adapters, their routers' loss, and sampling from them."""

import pytest
import torch

import preftune
from preftune.errors import PreftuneError
from tests.support import oracle
from tests.support.tiny import MIXTURES, PAIRS
from tests.support.updates import check_second_update

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize("family", MIXTURES)
def test_lora_reaches_the_experts(train, model_of, family):
    run, updates = check_second_update(
        train, "dpo", model_of(family), use_peft=True, lora_target_parameters=EXPERTS
    )
    adapted = [p for name, p in run.model.named_parameters() if "experts" in name and "lora_" in name]
    assert [bool(updates[1][parameter][1].any()) for parameter in adapted] == [True] * 8
    expected = oracle.log_prob(run.model, run.tokenizer, "The kettle is", " hot.")[0].item()
    preftune.export(run.output_dir, output_dir="merged")
    assert preftune.score(model="merged", data=PAIRS)[0]["chosen_score"] == pytest.approx(expected, abs=1e-4)


def test_the_experts_are_named_where_they_are_left_out_or_misspelt(train, model_of, capsys):
    train("sft", model_of("mixtral"), use_peft=True, load_in_4bit=True)
    said = capsys.readouterr().err
    assert "add `lora_target_parameters` experts.down_proj experts.gate_up_proj" in said
    assert "not the experts: 55% of the weights" in said
    with pytest.raises(PreftuneError, match=r"Its experts are experts\.down_proj"):
        train("sft", model_of("mixtral"), use_peft=True, lora_target_parameters=["w1"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in MIXTURES),
        ("mixtral", {"fast_path": False}),
        ("qwen3_moe", {"max_batch_tokens": 40, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_the_routers_loss_is_transformers_own_for_each_sequence(train, model_of, family, options):
    """So padding, shared prompts and micro-batches play no part."""
    with oracle.watched_updates() as updates:
        run = train("orpo", model_of(family), router_aux_loss_coef=3, max_grad_norm=0, **options)
    model, tokenizer = run.model, run.tokenizer
    oracle.rewind(updates[0])
    texts = [row["prompt"] + row[side] for row in PAIRS for side in ("chosen", "rejected")]
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in texts]
    balance = torch.stack([model(ids, output_router_logits=True).aux_loss for ids in rows]).mean()
    loss = oracle.orpo_loss(oracle.pair_log_probs(model, tokenizer, PAIRS))
    assert oracle.gradient_error(model, loss + 3 * balance, updates[0])[0] < 1e-4
    logged = oracle.metrics(run)[0]
    assert (logged["loss"], logged["aux_loss"]) == pytest.approx((loss.item(), balance.item()), rel=1e-4)


@pytest.mark.parametrize("command", ["reward", "judge"])
def test_both_paths_give_other_roles_the_same_routers_loss(train, model_of, command):
    runs = [train(command, model_of("mixtral"), router_aux_loss_coef=1, fast_path=on) for on in (True, False)]
    fast, plain = ([line["aux_loss"], line["grad_norm"]] for (line,) in map(oracle.metrics, runs))
    assert fast == pytest.approx(plain, rel=1e-4)


def test_a_model_without_routers_has_no_such_loss(train, model_of):
    with pytest.raises(PreftuneError, match="routers"):
        train("sft", model_of("llama"), router_aux_loss_coef=0.01)


def test_router_logits_in_the_configuration_do_not_cost_the_cache(model_of, capsys):
    def completions(**settings):
        rows = preftune.generate(model=model_of("qwen3_moe", **settings), data=PAIRS, max_new_tokens=4)
        return [row["completion"] for row in rows]

    assert completions(output_router_logits=True) == completions()
    assert "generating slowly" not in capsys.readouterr().err


def test_a_router_that_is_a_linear_layer_is_not_adapted(train, model_of):
    run = train("sft", model_of("llama4_text"), use_peft=True, router_aux_loss_coef=0.1)
    assert not [name for name, _ in run.model.named_parameters() if "router.lora" in name]
    assert oracle.metrics(run)[0]["aux_loss"] >= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_target_parameters": ["experts.down_proj"], "lora_dropout": 0.1}, "neither dropout nor DoRA"),
        ({"lora_target_modules": ["q_proj", "up_proj"]}, "If you mean its experts"),
    ],
)
def test_lora_settings_that_experts_rule_out(train, model_of, options, message):
    with pytest.raises(PreftuneError, match=message):
        train("sft", model_of("qwen3_moe"), use_peft=True, **options)
