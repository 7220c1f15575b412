import json
import signal
from pathlib import Path

import pytest
import yaml

import preftune
from preftune import PreftuneError
from preftune.data.cache import cache_folder
from preftune.training.trainer import Trainer
from tests.support import oracle, tiny
from tests.support.reinforcement import vowels

ROWS = [{"prompt": f"Item {n}:", "chosen": " hot.", "rejected": " stop!"} for n in range(80)]


@pytest.fixture
def sweep(model_of):
    def run(method="dpo", **options):
        defaults = {"model": model_of("gpt2"), "data": ROWS, "output_dir": "out", "max_steps": 10}
        return preftune.sweep(method, **defaults | options)

    return run


def statuses(result, name="learning_rate"):
    return {trial["options"][name]: trial["status"] for trial in result["trials"]}


def test_a_collapsed_trial_never_wins_and_the_winner_is_an_ordinary_run(sweep):
    result = sweep(over={"learning_rate": [1e-8, 3e-4, 3, 4e-4, 9]})
    assert statuses(result) == {
        3: "collapsed",
        3e-4: "finished",
        4e-4: "stopped early",
        1e-8: "stopped early",
        9: "skipped",
    }
    assert [trial["steps"] for trial in result["trials"]] == [2, 10, 8, 8, 0]
    assert (result["best"], result["outcome"]) == ({"learning_rate": 3e-4}, "better")
    assert "The settings that were tried" in Path(result["report"]).read_text()
    assert not list(Path("out/trials").rglob("*.safetensors"))

    again = preftune.dpo(config="out/config.yaml", data=ROWS, output_dir="again")
    assert Path("again/model.safetensors").read_bytes() == Path("out/model.safetensors").read_bytes()
    assert again.summary["eval"] == json.loads(Path("out/summary.json").read_text())["eval"]


def test_it_chooses_on_other_rows_than_it_reports_on_and_scores_the_reference_once(sweep, monkeypatch):
    seen, setup = [], Trainer.setup

    def watched(trainer, resume):
        seen.append(
            [{item.example.prompt for item in own} for own in (trainer.dataset, trainer.eval_dataset)]
        )
        return setup(trainer, resume)

    monkeypatch.setattr(Trainer, "setup", watched)
    sweep(over="beta=0.1,0.5", learning_rate=3e-4)
    first, (tried_on, chosen_on), (trained_on, reported_on) = seen
    assert first == [tried_on, chosen_on]
    assert (tried_on | chosen_on, tried_on & chosen_on, trained_on & reported_on) == (
        trained_on,
        set(),
        set(),
    )
    # For the trials together and for the winner: of the training rows, and of the others.
    assert len(list(cache_folder("reference").iterdir())) == 4


def test_by_default_it_searches_the_rate_and_beta_from_the_command_line(cli, model_of):
    data = tiny.write_rows(Path("rows.jsonl"), ROWS)
    flags = ["--model", model_of("gpt2"), "--data", data, "--max_steps", 1, "--learning_rate", 1e-3, "--json"]
    code, out, _ = cli("sweep", "dpo", *flags, "--output_dir", "out", "--logged_samples", 0)
    result = json.loads(out)
    assert (code, result["trials"][0]["options"]) == (0, {"learning_rate": 1e-3, "beta": 0.1})
    assert [sorted(statuses(result, name)) for name in result["best"]] == [
        [5e-4, 1e-3, 2e-3, 4e-3],
        [0.05, 0.1, 0.3],
    ]
    assert result["best"].items() <= yaml.safe_load(Path("out/config.yaml").read_text()).items()


def test_over_may_be_repeated_and_a_default_follows_the_value_that_it_depends_on(cli, model_of):
    data = tiny.write_rows(Path("rows.jsonl"), ROWS)
    flags = ["--model", model_of("gpt2"), "--data", data, "--max_steps", 1, "--output_dir", "out"]
    code, out, _ = cli(
        "sweep", "dpo", *flags, "--over", "loss_type=simpo,ipo", "--over", "learning_rate=1e-3"
    )
    recipes = [yaml.safe_load(Path(f"out/trials/{n}/config.yaml").read_text()) for n in (1, 2)]
    assert (code, [recipe["beta"] for recipe in recipes]) == (0, [2, 0.1])
    assert "The best is --loss_type" in out


@pytest.mark.parametrize(
    ("method", "metric", "options"),
    [
        ("sft", "loss", {}),
        ("kto", "accuracy", {}),
        ("grpo", "reward", {"reward_function": vowels, "max_new_tokens": 4, "max_steps": 4}),
    ],
)
def test_each_kind_of_method_prefers_learning_to_standing_still(sweep, model_of, method, metric, options):
    rows = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if n % 7 == 0 else row
        for n, row in enumerate(ROWS)
    ]
    result = sweep(
        method,
        model=model_of("llama"),
        data=rows,
        over={"learning_rate": [0, 1e-3]},
        **{"max_steps": 5} | options,
    )
    assert (result["best"], result["trials"][0]["metric"]) == ({"learning_rate": 1e-3}, metric)


def test_a_model_in_memory_is_left_as_it_was(sweep, model_of):
    model, _ = oracle.load(model_of("gpt2"))
    before = model.lm_head.weight.clone()
    sweep(model=model, data=iter(ROWS), over="learning_rate=3e-4", max_steps=2)
    assert model.lm_head.weight.equal(before)


def test_it_resumes_within_a_trial_and_refuses_another_search(sweep, monkeypatch):
    over, steps, step = {"learning_rate": [3e-4, 4e-4]}, [], Trainer.training_step
    whole = sweep(over=over, output_dir="whole")

    def counted(trainer, rows):
        steps.append(trainer.state.step)
        if len(steps) == 13:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, rows)

    monkeypatch.setattr(Trainer, "training_step", counted)
    with pytest.raises(KeyboardInterrupt):
        sweep(over=over)
    with pytest.raises(PreftuneError, match="already holds a sweep"):
        sweep(over=over)
    with pytest.raises(PreftuneError, match=r"cannot be resumed.*beta"):
        sweep(over=over, beta=0.3, resume=True)
    resumed = sweep(over=over, resume=True)
    assert steps == [*range(10), *range(8), *range(10)]
    assert [own["scores"] for own in resumed["trials"]] == [own["scores"] for own in whole["trials"]]
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert sweep(over=over, resume=True) == resumed
    assert len(steps) == 28
    assert sweep(over="learning_rate=2e-4", max_steps=2, overwrite_output_dir=True)["best"] == {
        "learning_rate": 2e-4
    }


def test_without_a_sound_trial_there_is_no_winner(sweep):
    with pytest.raises(PreftuneError, match="no trial has won"):
        sweep(over="learning_rate=1e-9,3", max_steps=2)
    assert not Path("out/summary.json").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "dop"}, "there is no method dop"),
        ({"over": "beta"}, "NAME=A,B,C"),
        ({"over": "beta="}, "with no value"),
        ({"over": "beta=0.1,0.10"}, "a value twice"),
        ({"over": "beta=0.1,-1"}, "above 0"),
        ({"over": "learning_rat=1"}, "Did you mean"),
        ({"method": "sft", "over": "max_length=32,64"}, "different tokens"),
        ({"over": "seed=1,2"}, "on the same rows"),
        ({"over": "loss_type=ipo,sigmoid", "label_smoothing": 0.1}, "no label smoothing"),
        ({"over": {"beta": list(range(1, 300))}}, "more than 200 trials"),
        ({"dry_run": True}, "no dry run"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(sweep, options, words):
    with pytest.raises(PreftuneError, match=words):
        sweep(**options)
    assert not Path("out").exists()


def test_a_folder_of_the_users_own_is_never_cleared(sweep):
    Path("out/trials/1").mkdir(parents=True)
    with pytest.raises(PreftuneError, match="not from a sweep"):
        sweep(overwrite_output_dir=True)


def test_replacing_a_sweep_checks_first_and_survives_an_interruption_before_the_winners_first_step(
    sweep, monkeypatch
):
    sweep(over="learning_rate=3e-4", max_steps=2)
    record = Path("out/sweep.json").read_bytes()
    again = {"over": "learning_rate=2e-4", "max_steps": 2}
    with pytest.raises(PreftuneError):
        sweep(**again, model="./nowhere", overwrite_output_dir=True)
    assert Path("out/sweep.json").read_bytes() == record
    with monkeypatch.context() as patch:
        patch.setattr(
            "preftune.training.run.run_training", lambda *_, **__: signal.raise_signal(signal.SIGINT)
        )
        with pytest.raises(KeyboardInterrupt):
            sweep(**again, overwrite_output_dir=True)
    sweep(**again, resume=True, max_batch_tokens=64)
    assert yaml.safe_load(Path("out/config.yaml").read_text())["learning_rate"] == 2e-4
