import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import preftune
from preftune.evaluation import diagnostics, verdicts
from preftune.evaluation.history import History
from preftune.evaluation.ranking import on_runs
from tests.support import scorers, tiny
from tests.support.reinforcement import ROWS, vowels
from tests.support.tiny import HELD_OUT, POLITE


def history(method, before=None, after=None, options=None, **curves):
    lines = [
        {"step": n, **dict(zip(curves, row, strict=True))}
        for n, row in enumerate(zip(*curves.values(), strict=True), 1)
    ]
    summary = {"eval": {"before": before, "after": after} if after else {}}
    return History(Path("run"), method, options or {}, summary, lines, [])


def found(run):
    return [warning.partition(":")[0] for warning in diagnostics.of_run(run)]


@pytest.mark.parametrize("command", ["dpo", "kto", "reward", "sft"])
def test_a_run_that_learns_is_better_and_one_that_does_not_is_not(train, model_of, command):
    for rate, outcome in ((1e-3 if command == "kto" else 3e-3, "better"), (0, "no difference shown")):
        run = train(
            command,
            model_of("bert" if command == "reward" else "gpt2"),
            POLITE,
            eval_data=HELD_OUT,
            learning_rate=rate,
        )
        assert run.summary["outcome"] == outcome


def test_a_run_that_learns_the_opposite_is_worse_and_over_fits(train, model_of):
    opposite = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in HELD_OUT]
    summary = train("dpo", model_of("llama"), POLITE, eval_data=opposite, learning_rate=3e-3).summary
    assert summary["verdict"].startswith(
        "Worse than the start: held-out accuracy went from 50.0% to 0.0% on 30 pairs"
    )
    assert any(warning.startswith("It is over-fitting") for warning in summary["warnings"])


def test_three_pairs_show_nothing(train, model_of):
    summary = train("dpo", model_of("llama"), POLITE, eval_data=HELD_OUT[:3], learning_rate=3e-3).summary
    assert (summary["eval"]["after"]["accuracy"], summary["outcome"]) == (1, "no difference shown")


def test_a_new_head_that_only_comes_up_to_chance_is_not_better():
    after = {
        "n": 99,
        "accuracy": 0.52,
        "interval": [0.42, 0.62],
        "gain_interval": [0.1, 0.3],
        "ranked_by": "reward",
    }
    assert verdicts.on_run(history("reward", {"accuracy": 0.3}, after)).outcome == "no difference shown"


def test_without_held_out_data_nothing_is_claimed(train, model_of):
    assert train("dpo", model_of("gpt2")).summary["outcome"] == "not measured"


@pytest.mark.parametrize(
    ("chosen", "expected"), [(-0.5, ["Both completions are getting less likely"]), (0.1, [])]
)
def test_both_completions_getting_less_likely(chosen, expected):
    assert (
        found(history("dpo", options={"beta": 0.1}, chosen_reward=[0, chosen], rejected_reward=[0, -2]))
        == expected
    )


@pytest.mark.parametrize(("chosen", "doubted"), [(-0.5, True), (0.1, False)])
def test_better_ranking_is_not_passed_off_as_better_writing_when_both_completions_sank(chosen, doubted):
    after = {"n": 99, "accuracy": 0.8, "gain_interval": [0.2, 0.4], "chosen_reward": chosen}
    run = history("dpo", {"accuracy": 0.5}, after | {"rejected_reward": -2}, options={"beta": 0.1})
    verdict = verdicts.on_run(run)
    assert verdict.outcome == "better"
    assert ("completions may be worse" in verdict.text) == doubted


@pytest.mark.parametrize(
    ("kl", "target", "runaway"), [(6, None, False), (40, None, True), (7, 6, False), (14, 6, True)]
)
def test_runaway_kl(kl, target, runaway):
    run = history("ppo", options={"adaptive_kl_target": target}, kl=[0, kl], length=[16, 16])
    assert found(run) == ["The KL has run away"] * runaway


@pytest.mark.parametrize(("held_out", "overfits"), [([0.6, 0.5, 0.7], True), ([0.6, 0.5, 0.51], False)])
def test_over_fitting(held_out, overfits):
    assert (
        found(history("reward", loss=[0.7, 0.4, 0.1], eval_loss=held_out))
        == ["It is over-fitting"] * overfits
    )


@pytest.mark.parametrize(("reward", "called_out"), [(scorers.characters, True), (vowels, False)])
def test_reward_rising_with_length_alone(train, model_of, reward, called_out):
    run = train(
        "grpo",
        model_of("llama"),
        ROWS,
        reward_function=reward,
        max_new_tokens=6,
        learning_rate=5e-3,
        max_steps=6,
    )
    assert ("The reward rises with length alone" in run.report.read_text()) == called_out


POLICIES = [("sft", {}), ("dpo", {}), ("dpo", {"loss_type": "simpo"}), ("orpo", {}), ("kto", {})]


@pytest.mark.parametrize(("command", "options"), POLICIES)
def test_a_negligible_or_a_ruinous_learning_rate_is_never_better(train, model_of, command, options):
    still, ruined = (
        train(command, model_of("llama"), POLITE, eval_data=HELD_OUT, learning_rate=rate, **options).summary
        for rate in (1e-7, 3)
    )
    assert (still["outcome"], "has hardly moved" in still["verdict"]) == ("no difference shown", True)
    assert (ruined["outcome"], "it has collapsed" in ruined["verdict"]) == ("worse", True)
    assert ruined["warnings"][0].startswith("It has collapsed")


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_nor_is_it_online_where_the_reward_loves_the_ruin(train, model_of, command):
    settings = {
        "eval_data": HELD_OUT,
        "reward_function": vowels,
        "max_new_tokens": 8,
        "max_steps": 8,
        "batch_size": 8,
    }
    still, healthy, ruined = (
        train(command, model_of("llama"), POLITE, learning_rate=rate, **settings).summary
        for rate in (1e-9, 3e-3, 0.1)
    )
    assert (still["outcome"], "has hardly moved" in still["verdict"]) == ("no difference shown", True)
    assert ("it wins" in healthy["verdict"], "collapsed" in healthy["verdict"]) == (True, False)
    assert (ruined["outcome"], "it has collapsed" in ruined["verdict"]) == ("worse", True)
    assert ruined["eval"]["after"]["generated"]["win_rate"] > 0.8


def test_eval_does_not_praise_the_ranking_of_such_a_run_either(train, model_of):
    for rate, finding in ((1e-7, "has hardly moved"), (3, "it has collapsed")):
        run = train("dpo", model_of("llama"), POLITE, learning_rate=rate)
        metrics = preftune.eval(model=run.output_dir, data=HELD_OUT)
        assert (metrics["outcome"] != "better", finding in metrics["verdict"]) == (True, True)


def test_completions_that_degenerate_veto_a_perfect_ranking(train, model_of):
    summary = train("kto", model_of("gpt2"), POLITE, eval_data=HELD_OUT, learning_rate=3e-3).summary
    after = summary["eval"]["after"]
    assert (after["accuracy"], after["good_loss"] < after["good_loss_before"]) == (1, True)
    assert (summary["outcome"], "repeat themselves" in summary["verdict"]) == ("worse", True)


def test_without_a_scorer_the_verdict_gives_the_command_and_the_card_no_path(train, model_of):
    run = train("dpo", model_of("gpt2"), POLITE, eval_data=HELD_OUT, learning_rate=1e-3)
    assert run.summary["verdict"].endswith(f"`preftune compare --model {run.output_dir} --judge JUDGE`")
    assert str(run.output_dir) not in (run.output_dir / "README.md").read_text()


@pytest.mark.parametrize(("sign", "outcome"), [(1, "better"), (-1, "worse")])
def test_with_a_scorer_the_win_rate_is_the_verdict(train, model_of, sign, outcome):
    def heat(completions, prompts, chosen):
        assert len(chosen) == len(prompts)
        return [sign * text.startswith(" hot") for text in completions]

    summary = train(
        "sft",
        model_of("gpt2"),
        POLITE,
        eval_data=HELD_OUT,
        learning_rate=3e-3,
        num_train_epochs=5,
        reward_function=heat,
    ).summary
    generated = summary["eval"]["after"]["generated"]
    assert (summary["outcome"], generated["n"], generated["win_rate"]) == (outcome, 30, (1 + sign) / 2)
    assert "by heat, it wins" in summary["verdict"]


def test_before_training_it_says_what_the_held_out_rows_can_show(train, model_of, capsys):
    for held_out, words in (
        (None, "nothing is held out, so there will be no verdict"),
        (HELD_OUT[:3] * 9, "27 rows in 3 independent clusters, too few for a verdict"),
        (HELD_OUT[:25], "25 rows in 25 independent clusters, enough to show a gain of about 28 points"),
    ):
        train("reward", model_of("bert"), eval_data=held_out, max_steps=1)
        assert words in capsys.readouterr().err.partition("model: training")[0]


def test_one_held_out_prompt_is_not_taken_for_an_instruction(train, model_of):
    rows = [{"prompt": f"Item {n % 3}:", "chosen": f" hot {n}", "rejected": f" stop {n}"} for n in range(60)]
    summary = train("dpo", model_of("gpt2"), rows, eval_fraction=0.2, learning_rate=1e-3).summary
    assert (summary["eval"]["after"]["n"], summary["outcome"]) == (20, "no difference shown")
    assert "only 1 independent cluster" in summary["verdict"]


def test_a_later_evaluation_names_what_this_run_or_its_start_was_trained_on(train, model_of):
    first = train("reward", model_of("bert"), POLITE[:20], learning_rate=3e-3).output_dir
    second = train("reward", first, POLITE[20:], save_steps=1).output_dir
    shouted = [row | {"prompt": row["prompt"].upper()} for row in POLITE]
    for model in (second, second / "checkpoints/step-1"):
        metrics = preftune.eval(model=model, data=shouted)
        assert (metrics["outcome"], metrics["overlap"]) == ("not measured", {"rows": 30, "prompts": 30})
        assert "30 rows that it was trained on" in metrics["warnings"][0]
    assert "overlap" not in preftune.eval(model=second, data=HELD_OUT)


def measured(accuracy, digest="same", **more):
    after = {"n": 400, "accuracy": accuracy, "interval": [accuracy - 0.04, accuracy + 0.04], **more}
    run = history("dpo", {"accuracy": 0.5}, after | {"gain_interval": [accuracy - 0.54, accuracy - 0.46]})
    return replace(run, summary=run.summary | {"held_out_digest": digest})


@pytest.mark.parametrize(
    ("other", "opening"),
    [
        (measured(0.7), "The best is a"),
        (measured(0.9), "The best is b"),
        (measured(0.76), "These runs cannot be told apart"),
        (measured(0.95, good_loss=9, good_loss_before=2), "The best is a"),
        (measured(0.95, movement=1e-6), "The best is a"),
        (measured(0.6, "other rows"), "These runs cannot be ranked"),
    ],
)
def test_of_several_runs_the_best_is_named_only_if_it_is_clear(other, opening):
    assert on_runs({"a": measured(0.8), "b": other}).text.startswith(opening + ":")


def test_a_run_that_begins_at_the_ceiling_is_judged_by_its_margin(train, model_of):
    rows, held_out = (
        [row | {"chosen": " hot hot", "rejected": " STOP!"} for row in own] for own in (POLITE, HELD_OUT)
    )
    start = train("orpo", model_of("llama"), rows, learning_rate=3e-3).output_dir
    summary = train("orpo", start, rows, eval_data=held_out, learning_rate=3e-3).summary
    assert (summary["eval"]["before"]["accuracy"], summary["outcome"]) == (1, "better")
    assert "lead grew" in summary["verdict"]


@pytest.mark.parametrize("prompted", [True, False])
def test_rows_that_were_trained_on_measure_nothing(train, model_of, prompted):
    rows = POLITE if prompted else [{"chosen": f"hot {n}", "rejected": f"stop {n}"} for n in range(30)]
    summary = train("reward", model_of("bert"), rows, eval_data=rows, learning_rate=3e-3).summary
    assert (summary["outcome"], summary["held_out_overlap"]["rows"]) == ("not measured", 30)
    assert "trained on 30 of the held-out rows" in summary["verdict"]
    assert any("30 rows that it was trained on" in warning for warning in summary["warnings"])


def test_a_small_overlap_is_named_in_the_verdict(train, model_of):
    summary = train(
        "dpo", model_of("gpt2"), POLITE, eval_data=HELD_OUT + POLITE[:1], learning_rate=3e-3
    ).summary
    assert summary["outcome"] == "better"
    assert "Some of the held-out data was trained on." in summary["verdict"]


@pytest.mark.parametrize(("use_peft", "named"), [(True, "the base of"), (False, "the reference")])
def test_a_replaced_base_or_reference_is_noticed(train, model_of, use_peft, named):
    shutil.copytree(model_of("llama"), "start")
    run = train("dpo", "start", POLITE, use_peft=use_peft, max_steps=1).output_dir

    def about_weights(**options):
        warnings = preftune.eval(model=run, data=HELD_OUT, **options)["warnings"]
        return [warning for warning in warnings if "other weights than in training" in warning]

    assert about_weights() == about_weights(dtype="bfloat16") == about_weights(dtype="float16") == []
    retrained = train("sft", model_of("llama"), POLITE, learning_rate=1e-2).output_dir
    shutil.copy(retrained / "model.safetensors", "start")
    assert any(named in warning for warning in about_weights())


def test_rows_that_picked_the_checkpoint_are_named(train, model_of):
    options = {"learning_rate": 1e-3, "eval_steps": 2, "load_best_model_at_end": True}
    summary = train("reward", model_of("bert"), POLITE, eval_data=HELD_OUT, **options).summary
    assert summary["verdict"].endswith("These rows also picked the checkpoint.")
    assert summary["warnings"][0].startswith("The held-out rows picked the checkpoint")


def test_a_scorer_cannot_be_added_on_resuming_and_is_not_said_to_be_trained_against(train, model_of):
    settings = {"eval_data": HELD_OUT[:2], "max_steps": 1}
    plain = train("sft", model_of("gpt2"), POLITE, **settings).output_dir
    with pytest.raises(preftune.PreftuneError, match="the rewards"):
        train(
            "sft",
            model_of("gpt2"),
            POLITE,
            **settings,
            output_dir=plain,
            resume=True,
            judge=model_of("qwen2"),
        )
    judged = train("sft", model_of("gpt2"), POLITE, **settings, judge=model_of("qwen2")).output_dir
    assert preftune.compare(model=judged, judge=model_of("qwen2"), max_new_tokens=2)["trained_against"] == []


def test_the_completions_that_are_checked_can_be_sampled(train, model_of):
    def written(**options):
        run = train("dpo", model_of("llama"), eval_data=tiny.PAIRS, learning_rate=1e-12, **options)
        rows = [row for row in tiny.read_rows(run.output_dir / "samples.jsonl") if row["split"] == "eval"]
        return [[row["completion"] for row in rows if bool(row["step"]) == late] for late in (False, True)]

    (greedy, _), (before, after) = written(), written(generation_temperature=1)
    assert greedy != before == after


@pytest.mark.parametrize("call", ["dpo", "eval"])
def test_sampling_with_beams_is_refused_before_anything_is_read(call):
    with pytest.raises(preftune.PreftuneError, match="this is beam search"):
        getattr(preftune, call)(model="absent", data="absent.jsonl", generation_temperature=1, num_beams=2)
