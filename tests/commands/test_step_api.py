import copy
import math
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import preftune
from examples import ppo_sentiment
from preftune import PreftuneError, naming
from tests.support import oracle, tiny
from tests.support.reinforcement import PROMPTS, completion_terms, lead_of, vowels


@pytest.fixture
def trainer(model_of):
    return preftune.PPOTrainer(model_of("llama"), max_new_tokens=12, learning_rate=0, output_dir="run")


@pytest.mark.parametrize("make", [preftune.PPOTrainer, preftune.GRPOTrainer])
@pytest.mark.parametrize("family", ["gpt2", "flan-t5"])
def test_a_loop_of_ones_own_learns_and_saves(model_of, make, family):
    with make(model_of(family), max_new_tokens=5, learning_rate=1e-2, save_steps=10) as trainer:
        prompts, lines = PROMPTS * (8 if make is preftune.PPOTrainer else 1), []
        for step in range(15):
            completions = trainer.generate(prompts)
            lines.append(trainer.step(prompts, completions, vowels(completions)))
            if step in (3, 14):
                run = trainer.save()
    assert lines[-1]["reward"] > lines[0]["reward"] + 1
    assert oracle.metrics(run) == lines
    assert (run.summary["steps"], run.summary["rows"]["used"]) == (15, 15 * len(prompts))
    assert [path.name for path in (run.output_dir / "checkpoints").iterdir()] == ["step-10"]
    saved = oracle.load(run.output_dir, tiny.kind_of(family))[0]
    assert torch.equal(saved.lm_head.weight, trainer.model.lm_head.weight)


def test_two_trainers_made_in_the_same_second_get_a_folder_each(model_of, monkeypatch):
    monkeypatch.setattr(naming, "time", SimpleNamespace(**vars(time) | {"time": lambda: 1e9}))
    with preftune.PPOTrainer(model_of("llama")) as first, preftune.PPOTrainer(model_of("llama")) as second:
        assert first.save().output_dir < second.save().output_dir


def test_completions_are_strings_that_know_their_tokens(trainer):
    first, second = trainer.generate(["Hi", "Hi"], max_new_tokens=[2, 7])
    assert (len(first.ids), len(second.ids), first.finished) == (2, 7, False)
    assert first == trainer.tokenizer.decode(first.ids)
    assert copy.deepcopy(first).ids == first.ids
    assert trainer.generate(["Hi"], 2) != [first]


@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
def test_completions_made_elsewhere(model_of, family):
    trainer = preftune.PPOTrainer(model_of(family), learning_rate=0)
    model, tokenizer = trainer.model, trainer.tokenizer
    total, length = oracle.log_prob(model, tokenizer, "The kettle is", " hot.")
    metrics = trainer.step(["The kettle is"], [" hot."], [1])
    assert (metrics["length"], metrics["entropy"]) == pytest.approx(
        (length, -total.item() / length), rel=1e-4
    )

    ids = [40, 41, tokenizer.eos_token_id]
    lead = lead_of(model, tokenizer) if family != "llama" else []
    metrics = trainer.step(["Hi"], torch.tensor([lead + ids + [tokenizer.pad_token_id] * 2]), torch.ones(1))
    assert metrics["entropy"] == pytest.approx(
        -completion_terms(model, tokenizer, "Hi", ids)[0].mean().item(), rel=1e-4
    )


def test_an_empty_completion_is_its_end_token_and_a_cut_one_gets_none(trainer):
    assert trainer.step(["Hi"], [""], [1.0])["length"] == 1
    metrics = trainer.step(["Hi"], trainer.generate(["Hi"], 3), [1.0])
    assert (metrics["length"], metrics["cut_share"], math.isfinite(metrics["loss"])) == (3, 1, True)


def test_another_models_completions_are_read_as_text(trainer, model_of):
    completions = preftune.PPOTrainer(model_of("t5"), output_dir="other").generate(["Hi"], 3)
    as_text = trainer.step(["Hi"], [str(completions[0])], [1])
    assert trainer.step(["Hi"], completions, [1])["entropy"] == as_text["entropy"]


def test_grpo_groups_by_place_or_by_equal_prompts(model_of):
    trainer = preftune.GRPOTrainer(model_of("llama"), learning_rate=0)
    by_place = trainer.step(["Hi", "Is it"], [" a", " b", " c", " d"], [1, 2, 5, 5])
    by_prompt = trainer.step(["Hi", "Is it"] * 2, [" a", " c", " b", " d"], [1, 5, 2, 5])
    assert by_place["equal_groups"] == by_prompt["equal_groups"] == 0.5
    assert by_place["grad_norm"] == pytest.approx(by_prompt["grad_norm"])
    with pytest.raises(PreftuneError, match=r"replies\[2\] is the only one"):
        trainer.step(["Hi", "Hi", "Is it"], [" a", " b", " c"], [1, 2, 3])


@pytest.mark.parametrize(
    ("prompts", "completions", "rewards", "message"),
    [
        ("Hi", [" a"], [1], "Pass a list"),
        ([], [], [], "at least one"),
        (["Hi", "Ho"], [" a"] * 3, [1] * 3, "3 completions to 2 prompts"),
        (["Hi"], [" a"], [1, 2], "one for each completion: 1"),
        (["Hi", "Ho"], [" a", " b"], [1, math.nan], r"rewards\[1\] is NaN"),
        (["Hi", 3], [" a", " b"], [1, 2], r"prompts\[1\]: prompt is 3"),
        ([tiny.turns("Hi")], [" a"], [1], "chat_template='chatml'"),
        (["Hi"], [[5, 10**6]], [1], r"replies\[0\]: .* neither text nor"),
        (["Hi"], [[5, 1, 6]], [1], "after the end token"),
        (["Hi"], [[5] * 13], [1], "larger max_new_tokens"),
    ],
)
def test_a_wrong_step_is_refused_and_changes_nothing(trainer, prompts, completions, rewards, message):
    with pytest.raises(PreftuneError, match=message):
        trainer.step(prompts, completions, rewards)
    assert trainer.step(["Hi"], [" a"], [1])["step"] == 1


def test_what_a_trainer_cannot_use_is_said(model_of, capsys):
    trainer = preftune.PPOTrainer(config="ppo-sentiment-small", model=model_of("gpt2"), max_steps=1)
    assert "no effect: max_eval_rows, batch_size, prompt_tokens" in capsys.readouterr().err
    trainer.step(["Hi"], ["Hi there"], [1])
    assert "every completion begins with its prompt" in capsys.readouterr().err
    with pytest.raises(PreftuneError, match="all 1 steps"):
        trainer.step(["Hi"], [" a"], [1])
    with pytest.raises(PreftuneError, match="Pass max_steps"):
        preftune.PPOTrainer(model_of("gpt2"), lr_scheduler_type="cosine")


@pytest.mark.real
def test_the_example_runs(capsys):
    reviews = [f"{opening} and then some more words. " * 9 for opening in ("I saw this film", "What a night")]
    run = ppo_sentiment.train(reviews, steps=2, batch_size=2)
    assert [line["kl"] == 0 for line in oracle.metrics(run)] == [True, False]
    assert "step 2: reward" in capsys.readouterr().out
    assert (run.output_dir / "value_head.safetensors").exists()


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_the_callers_modes_change_nothing(model_of, family):
    def two_steps(name, disturb):
        trainer = preftune.PPOTrainer(model_of(family), bf16=True, learning_rate=1e-2, output_dir=name)
        with disturb(trainer.model):
            return [trainer.step(PROMPTS, trainer.generate(PROMPTS, 4), range(5)) for _ in range(2)]

    expected = two_steps("calm", lambda _: nullcontext())
    assert two_steps("dropout", lambda model: nullcontext(model.train())) == expected
    assert two_steps("autocast", lambda _: torch.autocast("cpu", torch.bfloat16)) == expected
    assert two_steps("inference", lambda _: torch.inference_mode()) == expected


def test_slips_in_handing_completions_back_are_noticed(trainer, capsys):
    completions = trainer.generate(["Hi", "Is it"], 3)
    trainer.step(["Hi", "Is it"], completions, [1, 2])
    assert "warning" not in capsys.readouterr().err
    trainer.step(["Hi", "Is it"], [completion.strip() for completion in completions], [1, 2])
    assert "trained on as finished" in capsys.readouterr().err
    trainer.step(["Is it", "Hi"], completions, [1, 2])
    assert "another prompt" in capsys.readouterr().err
    assert trainer.step(["Hi"], [[30, 31, *[trainer.tokenizer.pad_token_id] * 3]], [1])["length"] == 2
