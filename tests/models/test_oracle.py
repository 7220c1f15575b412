"""Scores, losses and gradients against plain transformers, on every architecture."""

import math

import pytest

import preftune
from preftune.models.fast import families, head
from tests.support import oracle
from tests.support.combinations import pairwise
from tests.support.tiny import DECODERS, ENCODER_DECODERS, ENCODERS, MIXTURES, PAIRS, kind_of
from tests.support.updates import TWO_UPDATES, check_second_update

SIDES = ("chosen", "rejected")
WITH_MARGINS = [row | {"margin": 0.3 * index} for index, row in enumerate(PAIRS)]


def test_every_encoder_decoder_of_the_fast_path_is_tested():
    assert set(families.ENCODER_DECODERS) == set(ENCODER_DECODERS) - {"flan-t5"}


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("family", [*DECODERS, *ENCODER_DECODERS, "opt", "pegasus"])
def test_log_probabilities(model_of, family, fast_path):
    """The rows share a pass, and are longer than the sliding windows."""
    rows = preftune.score(model=model_of(family), data=PAIRS, fast_path=fast_path)
    expected = oracle.pair_log_probs(*oracle.load(model_of(family), kind_of(family)), PAIRS)
    for row, pair in zip(rows, expected, strict=True):
        assert [row[f"{side}_score"] for side in SIDES] == pytest.approx(
            [p.item() for p, _ in pair], abs=1e-4
        )


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_rewards(model_of, family, fast_path):
    folder = model_of(family, outputs=1)
    model, tokenizer = oracle.load(folder, "SequenceClassification")
    for row in preftune.score(model=folder, data=PAIRS, fast_path=fast_path):
        for side in SIDES:
            expected = oracle.reward(model, tokenizer, row["prompt"] + row[side]).item()
            assert row[f"{side}_score"] == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("command", ["sft", "dpo"])
@pytest.mark.parametrize("family", [name for name in DECODERS if name not in ("gpt2", "llama", "gemma2")])
def test_policy_loss_and_gradient(train, model_of, family, command, use_peft):
    """test_every_method.py does this for the other three."""
    run, _ = check_second_update(train, command, model_of(family), use_peft=use_peft)
    assert run.summary["fast_path"]
    if command == "dpo":  # GPT-2 has dropout by default
        assert oracle.metrics(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("use_peft", [False, True])
@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_reward_loss_and_gradient(train, model_of, family, use_peft):
    loss = {"center_rewards_coefficient": 0.05}
    run, _ = check_second_update(train, "reward", model_of(family), WITH_MARGINS, loss, use_peft=use_peft)
    assert run.summary["fast_path"] == (family != "deberta-v2")


@pytest.mark.parametrize(
    "loss",
    [
        {"beta": 0.3, "label_smoothing": 0.2},
        {"loss_type": "ipo", "beta": 0.2},
        {"loss_type": "hinge", "beta": 0.1},
        {"loss_type": "sigmoid_norm", "beta": 5.0},
        {"loss_type": "robust", "beta": 0.3, "label_smoothing": 0.2},
        {"loss_type": "apo_zero", "beta": 0.3},
        {"loss_type": "apo_down", "beta": 0.3},
        {"loss_type": ["sft", "sigmoid", "sigmoid_norm"], "loss_weights": [0.2, 0.8, 3.0], "beta": 0.3},
        {"loss_type": "simpo", "beta": 2.5, "simpo_gamma": 1.2, "label_smoothing": 0.1},
        {"sft_weight": 0.7},
    ],
    ids=str,
)
def test_dpo_variants(train, model_of, loss):
    check_second_update(train, "dpo", model_of("llama"), loss=loss)


@pytest.mark.parametrize(
    ("job", "options", "use_peft"),
    pairwise(
        [
            "dpo gpt2",
            "dpo mistral",
            "reward distilbert",
            "kto flan-t5",
            "orpo bart",
            "judge t5",
            "judge llama",
        ],
        [{"fast_path": False}, {"gradient_checkpointing": True, "max_batch_tokens": 60}],
        [False, True],
    ),
    ids=str,
)
def test_other_ways_of_running(train, model_of, job, options, use_peft):
    command, family = job.split()
    run, _ = check_second_update(train, command, model_of(family), use_peft=use_peft, **options)
    assert run.summary["fast_path"] == options.get("fast_path", True)


@pytest.mark.parametrize("kept", [0, 3000, 10**9])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bart"])
def test_head_in_many_chunks(train, model_of, monkeypatch, family, kept):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1500)
    monkeypatch.setattr(head, "BLOCK_LOGITS", 1500)
    monkeypatch.setattr(head, "NARROWEST_BLOCK", 7)
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    check_second_update(train, "dpo", model_of(family), max_batch_tokens=60)


def test_lora_on_the_head_gets_its_gradient(train, model_of):
    run, updates = check_second_update(
        train, "dpo", model_of("llama"), use_peft=True, lora_target_modules=["lm_head"]
    )
    assert run.summary["fast_path"]
    assert [bool(gradient.any()) for _, gradient in updates[1].values()] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("command", "family"),
    [
        *(("dpo", f) for f in (*DECODERS, *MIXTURES, "smollm3", "olmo3", "granite", "gemma4", "mistral3")),
        *(("reward", f) for f in (*ENCODERS, "modernbert")),
        *((command, f) for command in ("kto", "orpo", "judge") for f in ("llama", *ENCODER_DECODERS)),
    ],
)
def test_on_a_gpu(train, model_of, command, family):
    exact, _ = check_second_update(train, command, model_of(family), dtype="float32")
    half = train(command, model_of(family), **TWO_UPDATES)
    assert exact.summary["device"] == half.summary["device"] == "cuda"
    assert exact.summary["fast_path"] == half.summary["fast_path"] == (family != "deberta-v2")
    assert oracle.metrics(half)[0]["loss"] == pytest.approx(oracle.metrics(exact)[0]["loss"], abs=0.05)
