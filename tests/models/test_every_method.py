"""Each method on each family, and each kind of weights: against the oracle, and through plain loading."""

import math
from functools import cache

import peft
import pytest
import torch

import preftune
from tests.support import oracle
from tests.support.combinations import pairwise
from tests.support.tiny import ENCODER_DECODERS, PAIRS, kind_of
from tests.support.updates import check_second_update

FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}


@pytest.fixture(scope="session")
def adapter_of(model_of, tmp_path_factory):
    """By plain PEFT: with dropout, without a tokenizer, and far from its base."""

    @cache
    def save(family):
        task = "SEQ_2_SEQ_LM" if family in ENCODER_DECODERS else "CAUSAL_LM"
        config = peft.LoraConfig(
            task_type=task, r=2, target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False
        )
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp("adapter")
        peft.get_peft_model(oracle.load(model_of(family), kind_of(family))[0], config).save_pretrained(folder)
        return str(folder)

    return save


@pytest.mark.parametrize(
    ("command", "family", "weights"),
    pairwise(
        ["sft", "dpo", "orpo", "kto", "judge"],
        ["gpt2", "llama", "gemma2", *ENCODER_DECODERS],
        ["full", "new LoRA", "continued LoRA"],
    ),
)
def test_against_the_oracle(train, model_of, adapter_of, command, family, weights):
    """The models and the adapters have dropout, and the heads are of every kind."""
    start = adapter_of(family) if weights == "continued LoRA" else model_of(family)
    run, _ = check_second_update(train, command, start, use_peft=weights == "new LoRA")
    assert run.summary["fast_path"]
    assert (run.output_dir / "adapter_config.json").exists() == (weights != "full")
    if command in FIRST_LOSS:
        assert oracle.metrics(run)[0]["loss"] == pytest.approx(FIRST_LOSS[command], abs=1e-5)

    loaded = oracle.load(run.output_dir, kind_of(family))
    for row in preftune.score(model=run.output_dir, data=PAIRS[:2]):
        for model, tokenizer in (loaded, (run.model, run.tokenizer)):
            if command == "judge":
                expected = oracle.both_verdicts(model, tokenizer, row).exp().mean()
            else:
                expected, _ = oracle.log_prob(model, tokenizer, row["prompt"], row["chosen"])
            score = row["p_chosen" if command == "judge" else "chosen_score"]
            assert score == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_reward_models_adapter_is_continued(train, model_of, family):
    first = train("reward", model_of(family), use_peft=True, learning_rate=1e-2)
    run, _ = check_second_update(train, "reward", first.output_dir)
    before = oracle.reward_loss(*oracle.load(first.output_dir, "SequenceClassification"), PAIRS)
    assert oracle.metrics(run)[0]["loss"] == pytest.approx(before.item(), rel=1e-4)
    expected = oracle.reward(*oracle.load(run.output_dir, "SequenceClassification"), "The kettle is hot.")
    score = preftune.score(model=run.output_dir, data=PAIRS)[0]["chosen_score"]
    assert score == pytest.approx(expected.item(), abs=1e-4)
