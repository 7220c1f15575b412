from statistics import fmean

import pytest

import preftune
from tests.support import oracle, tiny
from tests.support.combinations import pairwise
from tests.support.reinforcement import ROWS, vowels

SETTINGS = {"max_new_tokens": 6, "max_steps": 15, "eval_data": ROWS * 25, "eval_strategy": "no"}
METHODS = {
    "ppo": ("ppo", {"kl_coef": 0.02, "ppo_epochs": 1, "batch_size": 200, "mini_batch_size": 100}),
    "grpo": ("grpo", {"num_generations": 4, "batch_size": 40, "mini_batch_size": 80}),
    "rloo": ("grpo", {"num_generations": 4, "batch_size": 40, "mini_batch_size": 80, "rloo": True}),
}


@pytest.mark.parametrize(
    ("method", "family", "use_peft"), pairwise(METHODS, ["llama", "flan-t5"], [False, True])
)
def test_a_toy_reward_is_learnt(train, model_of, method, family, use_peft):
    command, options = METHODS[method]
    settings = SETTINGS | options | {"learning_rate": 1e-2, "use_peft": use_peft, "reward_function": vowels}
    rewards = []

    def stop_at_twice_the_reward(line):
        rewards.append(line["reward"])
        if rewards[-1] > 2 * rewards[0]:
            raise preftune.StopTraining

    run = train(command, model_of(family), ROWS * 40, callbacks=[stop_at_twice_the_reward], **settings)
    before, after = (run.summary["eval"][when] for when in ("before", "after"))
    assert after["reward_interval"][0] > before["reward_interval"][1]
    assert (before["kl"], oracle.metrics(run)[0]["kl"]) == (0, 0)
    assert after["kl"] > 0.1
    saved = preftune.generate(model=run.output_dir, data=ROWS * 25, reward_function=vowels, max_new_tokens=6)
    assert fmean(row["reward"] for row in saved) == pytest.approx(after["reward"], abs=0.1)


def test_online_dpo_learns_a_toy_reward(train, model_of):
    settings = {"batch_size": 60, "learning_rate": 1e-2, "reward_function": vowels}
    run = train("online_dpo", model_of("llama"), ROWS * 40, **SETTINGS | settings)
    before, after = (run.summary["eval"][when] for when in ("before", "after"))
    assert after["reward_interval"][0] > before["reward_interval"][1]


def test_a_reward_model_with_another_tokenizer_drives_ppo(train, model_of):
    # On fewer pairs the reward model has flaws, and whether PPO finds them turns on rounding.
    texts = preftune.generate(model=model_of("llama"), data=ROWS, num_samples=400, max_new_tokens=6)
    pairs = []
    for first, second in zip(texts[::2], texts[1::2], strict=True):
        worse, better = sorted((first["completion"], second["completion"]), key=lambda text: vowels([text]))
        if vowels([better]) > vowels([worse]):
            pairs.append({"prompt": first["prompt"], "chosen": better, "rejected": worse})
    pieces = model_of("gpt2", tokenizer=tiny.byte_tokenizer(extra=("<one>", "<two>", "<three>")))
    rater = train("reward", pieces, pairs, learning_rate=3e-3, num_train_epochs=4, eval_fraction=0)
    assert rater.tokenizer("Hi").input_ids != oracle.load(model_of("llama"))[1]("Hi").input_ids

    rewards = {"reward_model": rater.output_dir, "reward_function": vowels, "reward_weights": [1, 0]}
    run = train("ppo", model_of("llama"), ROWS * 13, learning_rate=1e-2, ppo_epochs=2, **SETTINGS | rewards)
    before, after = (run.summary["eval"][when] for when in ("before", "after"))
    assert after["reward_interval"][0] > before["reward_interval"][1]
    assert after["reward/vowels"] > before["reward/vowels"] + 0.5
