"""Each method learns a rule that carries over to unseen prompts."""

import random

import pytest

import preftune


def pairs(seed, number):
    """The chosen completion says yes. Lengths give nothing away."""
    draw = random.Random(seed)

    def words():
        return " ".join(draw.choices(["one", "two", "far", "old", "day", "hot"], k=draw.randint(1, 3)))

    return [
        {"prompt": words(), "chosen": f" yes {words()}", "rejected": f" not {words()}"} for _ in range(number)
    ]


TRAIN, UNSEEN = pairs(0, 96), pairs(1, 60)


@pytest.mark.parametrize(
    ("command", "family", "options"),
    [
        ("reward", "distilbert", {}),
        ("reward", "bert", {"use_peft": True}),
        ("reward", "llama", {}),
        ("dpo", "gpt2", {}),
        ("dpo", "llama", {"use_peft": True}),
        ("dpo", "llama", {"loss_type": "ipo"}),
        ("dpo", "llama", {"loss_type": "hinge"}),
        ("dpo", "llama", {"loss_type": "simpo"}),
        ("dpo", "llama", {"loss_type": "sigmoid_norm"}),
        ("dpo", "llama", {"loss_type": ["robust", "apo_zero", "sft"], "label_smoothing": 0.1}),
        ("dpo", "bart", {}),
        ("orpo", "llama", {}),
        ("orpo", "flan-t5", {"use_peft": True}),
        ("kto", "gpt2", {"use_peft": True}),
        ("kto", "mt5", {}),
    ],
    ids=str,
)
def test_preferences_are_learnt(train, model_of, command, family, options):
    run = train(
        command,
        model_of(family),
        TRAIN,
        eval_data=UNSEEN,
        learning_rate=3e-3,
        num_train_epochs=3,
        eval_strategy="no",
        **options,
    )
    before, after = run.summary["eval"]["before"], run.summary["eval"]["after"]
    assert before["accuracy"] < 0.8
    assert after["accuracy"] >= 0.95
    assert after["loss"] < before["loss"]
    reloaded = preftune.eval(model=run.output_dir, data=UNSEEN)
    assert (reloaded["accuracy"], reloaded["ranked_by"]) == (after["accuracy"], after["ranked_by"])


@pytest.mark.parametrize("family", ["llama", "flan-t5"])
def test_a_judge_learns_the_completions_and_not_their_places(train, model_of, family):
    def stop_once_sure(line):
        if line["loss"] < 0.02:
            raise preftune.StopTraining

    options = {"learning_rate": 2e-3, "num_train_epochs": 20, "judge_template": "{a} |{prompt}:{b} ="}
    options |= {"callbacks": [stop_once_sure], "logging_steps": 12, "eval_strategy": "no"}
    before, after = (
        train("judge", model_of(family), TRAIN, eval_data=UNSEEN, **options).summary["eval"].values()
    )
    assert before["consistency"] < 0.6
    assert min(after["accuracy"], after["consistency"]) >= 0.95


def test_kto_learns_when_one_label_in_five_is_good(train, model_of):
    rows = [{"prompt": row["prompt"], "completion": row["rejected"], "label": False} for row in TRAIN]
    rows += [{"prompt": row["prompt"], "completion": row["chosen"], "label": True} for row in TRAIN[::4]]
    run = train("kto", model_of("llama"), rows, eval_data=UNSEEN, learning_rate=3e-3, num_train_epochs=3)
    after = run.summary["eval"]["after"]
    assert after["accuracy"] >= 0.95
    assert after["good_reward"] > 0 > after["bad_reward"]


def test_sft_learns_from_the_good_completions_alone(train, model_of):
    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in TRAIN
        for side in ("chosen", "rejected")
    ]
    run = train("sft", model_of("gpt2"), rows, eval_data=UNSEEN, learning_rate=1e-2, num_train_epochs=3)
    assert run.summary["rows"]["dropped"] == {"bad_label": 96}
    assert run.summary["eval"]["after"]["loss"] < run.summary["eval"]["before"]["loss"] / 2
    assert preftune.eval(model=run.output_dir, data=UNSEEN)["accuracy"] >= 0.95


def test_centring_pulls_rewards_to_zero(train, model_of):
    def offset(coefficient):
        options = {"learning_rate": 3e-3, "num_train_epochs": 4, "center_rewards_coefficient": coefficient}
        after = train("reward", model_of("llama"), TRAIN, eval_data=UNSEEN, **options).summary["eval"][
            "after"
        ]
        return abs(after["chosen_reward"] + after["rejected_reward"])

    assert offset(1.0) < min(0.15, offset(0))
