"""Which path each family of models gets, and that it is exact there."""

import pytest
import torch
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.llama import modeling_llama

import preftune
from tests.support import kernels, oracle
from tests.support.tiny import HYBRIDS, MIXTURES, PAIRS
from tests.support.updates import check_second_update

PACKED = ["smollm3", "olmo2", "olmo3", "granite", "gemma3", "gemma4", "mistral3", *MIXTURES]
NAMED_NOWHERE = ["cohere2", "opt", "gpt_neox"]


@pytest.mark.parametrize("family", [*PACKED, *NAMED_NOWHERE])
def test_a_policy_is_exact_on_the_fast_path(train, model_of, family):
    run, _ = check_second_update(train, "dpo", model_of(family))
    assert run.summary["fast_path"]


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
def test_with_checkpointing_and_the_variable_length_kernel(train, model_of, monkeypatch, family):
    """Gemma 4's layers share keys. That kernel has no sinks."""
    calls = kernels.install_varlen(monkeypatch)
    run, _ = check_second_update(train, "dpo", model_of(family), gradient_checkpointing=True)
    assert run.summary["fast_path"]
    assert any(len(query) > 60 for query, *_ in calls) == (family == "gemma4")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("modernbert", {}),
        ("modernbert", {"classifier_pooling": "cls"}),
        *((family, {}) for family in ("granite", "gemma4", "gemma4_text", "mistral3", "lfm2", "qwen3_5")),
    ],
    ids=str,
)
def test_a_reward_model_is_exact_and_loads_again(train, model_of, family, settings):
    run, _ = check_second_update(train, "reward", model_of(family, **settings))
    assert run.summary["fast_path"] == (family not in ("lfm2", "qwen3_5"))
    expected = oracle.reward(run.model, run.tokenizer, "The kettle is hot.").item()
    assert preftune.score(model=run.output_dir, data=PAIRS[:1])[0]["chosen_score"] == pytest.approx(
        expected, abs=1e-5
    )


def test_a_judges_labels_are_scaled_too(train, model_of):
    assert check_second_update(train, "judge", model_of("granite"))[0].summary["fast_path"]


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        *((family, "tokens also mix outside its attention") for family in HYBRIDS),
        ("llama4_text", "a mask of its own"),
        ("bloom", "padding rows"),
    ],
)
def test_rows_that_cannot_be_packed_are_padded(train, model_of, capsys, family, reason):
    run, _ = check_second_update(train, "dpo", model_of(family))
    said = capsys.readouterr().err
    assert not run.summary["fast_path"]
    assert "(padded path)" in said
    assert reason in said


def test_a_hybrid_never_holds_all_its_logits(train, model_of, monkeypatch):
    monkeypatch.setattr("preftune.models.fast.head.BLOCK_LOGITS", 1000)
    folder, rows = model_of("lfm2", vocab_size=5000), [{"prompt": "Hi", "completion": " hot" * 100}] * 4

    def largest(**options):
        with kernels.Largest() as watcher:
            train("sft", folder, rows, **options)
        return watcher.size

    assert largest() < 400 * 5000 / 2 < largest(fast_path=False) / 2


def leaking(monkeypatch):
    right = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda own, x: right(own, x + 1e-7 * x.roll(1, 1))
    )


def with_a_window_in_its_mask_alone(monkeypatch):
    def mask(config, **arguments):
        config.sliding_window = 150
        return create_sliding_window_causal_mask(config, **arguments)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask)


def counting_its_own_positions(monkeypatch):
    right = modeling_llama.LlamaRotaryEmbedding.forward
    monkeypatch.setattr(
        modeling_llama.LlamaRotaryEmbedding,
        "forward",
        lambda own, x, **_: right(own, x, torch.arange(x.shape[1])[None]),
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (leaking, "also mix outside its attention"),
        (with_a_window_in_its_mask_alone, "a mask of its own"),
        (counting_its_own_positions, "does not take its positions"),
    ],
)
def test_a_fault_too_small_or_far_for_the_scores_to_show_is_found(
    model_of, monkeypatch, capsys, fault, reason
):
    fault(monkeypatch)
    preftune.score(model=model_of("llama"), data=PAIRS[:1], bf16=True)
    assert reason in capsys.readouterr().err
