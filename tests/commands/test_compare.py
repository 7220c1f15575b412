import json
import shutil
from statistics import fmean

import pytest
from scipy import stats

import preftune
from preftune import PreftuneError
from preftune.evaluation import diagnostics
from tests.support import oracle, scorers, tiny
from tests.support.reinforcement import completion_terms, vowels

PROMPTS = [{"prompt": f"Number {n} is", "parity": n % 2} for n in range(40)]


@pytest.fixture
def compare(model_of):
    def run(**options):
        defaults = {
            "model": model_of("llama"),
            "baseline": model_of("mistral"),
            "data": PROMPTS,
            "max_new_tokens": 8,
        }
        return preftune.compare(**defaults | options)

    return run


@pytest.mark.parametrize("scorer", ["reward_function", "reward_model", "judge"])
def test_a_model_compared_with_itself_shows_no_difference(compare, model_of, scorer):
    given = {
        "reward_function": vowels,
        "reward_model": model_of("bert", outputs=1),
        "judge": model_of("qwen2"),
    }
    metrics = compare(
        baseline=model_of("llama"),
        **{scorer: given[scorer]},
    )
    assert (metrics["win_rate"], metrics["ties"], metrics["reward_difference"], metrics["kl"]) == (
        0.5,
        40,
        0,
        0,
    )
    assert metrics["verdict"].startswith("No difference from the baseline shown at this sample size")


def test_a_constant_scorer_gets_one_half(compare):
    metrics = compare(reward_function=lambda completions: [0.35] * len(completions))
    assert (metrics["win_rate"], metrics["outcome"]) == (0.5, "no difference shown")
    assert any(row["completion"] != row["baseline_completion"] for row in metrics["samples"])


def test_always_a_gets_one_half_and_is_called_out(compare, model_of):
    metrics = compare(judge=scorers.always_a(model_of("gpt2")))
    assert (metrics["win_rate"], metrics["ties"], metrics["share_a"]) == (0.5, 40, 1)
    assert metrics["warnings"][0].startswith("The judge follows position")


def test_a_scorer_that_only_counts_characters_is_called_out(compare):
    assert compare(reward_function=scorers.characters)["warnings"][0].startswith("The scorer goes by length")
    fair = compare(reward_function=lambda completions: [ord(f"{text} "[0]) % 7 for text in completions])
    (warning,) = fair["warnings"]
    assert warning.startswith("The budget truncated 98% of the baseline's completions")


def test_the_metrics_follow_from_what_generate_writes(compare, model_of):
    metrics = compare(reward_function=vowels, by="parity")
    own, theirs = (
        [
            row["reward"]
            for row in preftune.generate(
                model=model_of(name), data=PROMPTS, max_new_tokens=8, reward_function=vowels
            )
        ]
        for name in ("llama", "mistral")
    )
    outcomes = [(a > b) + (a == b) / 2 for a, b in zip(own, theirs, strict=True)]
    assert (metrics["win_rate"], metrics["by"]["1"]["win_rate"]) == (fmean(outcomes), fmean(outcomes[1::2]))
    assert metrics["reward_difference_interval"] == pytest.approx(
        stats.ttest_rel(own, theirs).confidence_interval()
    )
    swapped = compare(model=model_of("mistral"), baseline=model_of("llama"), reward_function=vowels)
    assert swapped["win_rate"] == pytest.approx(1 - metrics["win_rate"])


def test_the_kl_is_the_log_ratio_on_the_models_own_completions(compare, model_of):
    seen = []

    def watching(prompts, completion_ids):
        seen.extend(zip(prompts, completion_ids, strict=True))
        return [0] * len(prompts)

    metrics = compare(data=PROMPTS[:5], reward_function=watching, temperature=0.7, max_new_tokens=4, seed=1)
    end = [oracle.load(model_of("llama"))[1].eos_token_id]
    seen = [
        (prompt, ids + end * row["finished"])
        for (prompt, ids), row in zip(seen, metrics["samples"], strict=False)
    ]
    assert fmean(len(ids) for _, ids in seen) == metrics["length"]  # no pad token was drawn and left out
    own, theirs = (
        fmean(
            completion_terms(*oracle.load(model_of(name)), *completion, 0.7)[0].sum().item()
            for completion in seen
        )
        for name in ("llama", "mistral")
    )
    assert metrics["kl"] == pytest.approx(own - theirs, abs=1e-4)


def test_another_family_is_compared_without_a_kl(compare, model_of, capsys):
    metrics = compare(baseline=model_of("t5"), reward_function=vowels, prompt_tokens=3, num_samples=2)
    assert ("kl" in metrics, metrics["n"]) == (False, 80)
    assert "there is no KL" in capsys.readouterr().err


def test_better_worse_and_the_scorer_that_it_was_trained_against(compare, train, model_of):
    settings = {"max_new_tokens": 8, "learning_rate": 5e-3, "max_steps": 12}
    run = train("grpo", model_of("llama"), PROMPTS, reward_function=vowels, **settings)
    better = compare(model=run.output_dir, baseline=model_of("llama"), reward_function=vowels)
    worse = compare(baseline=run.output_dir, reward_function=vowels)
    assert (better["outcome"], better["trained_against"]) == ("better", ["vowels"])
    assert "40 rows whose prompt it was trained on" in better["warnings"][0]
    assert better["verdict"].endswith("It was trained on some of these prompts.")
    assert better["warnings"][1].startswith("The model was trained against vowels")
    assert (worse["outcome"], worse["trained_against"]) == ("worse", [])


def test_a_scorer_is_known_through_the_pairs_that_it_ranked_under_any_name(
    compare, train, model_of, tmp_path
):
    scorer = model_of("bert", outputs=1)
    preftune.pairs(
        model=model_of("llama"), data=PROMPTS[:6], reward_model=scorer, max_new_tokens=6, output="p.jsonl"
    )
    run = train("sft", train("dpo", model_of("llama"), "p.jsonl").output_dir)
    shutil.copytree(scorer, "moved")
    both = ["moved", model_of("roberta", outputs=1)]
    assert compare(model=run.output_dir, data=PROMPTS[:3], reward_model=both)["trained_against"] == ["moved"]


def test_a_run_without_fingerprints_is_known_by_its_recipe(compare, train, model_of):
    scorer = model_of("bert", outputs=1)
    folder = train("ppo", model_of("llama"), PROMPTS[:2], reward_model=scorer, max_new_tokens=3).output_dir
    record = json.loads((folder / "preftune.json").read_text())
    del record["scorers"]
    (folder / "preftune.json").write_text(json.dumps(record))
    assert len(compare(model=folder, data=PROMPTS[:3], reward_model=scorer)["trained_against"]) == 1


def test_each_is_asked_as_it_was_trained(compare, train, model_of):
    rows = [row | {"lang": "en"} for row in tiny.PAIRS]
    own, theirs = (
        train("sft", model_of("llama"), rows, prefixes={"en": prefix}).output_dir
        for prefix in ("Go: ", "Say it: ")
    )
    samples = compare(model=own, baseline=theirs, data=rows, reward_function=vowels)["samples"]
    for side, model in (("completion", own), ("baseline_completion", theirs)):
        written = preftune.generate(model=model, data=rows, max_new_tokens=8, column_prefix="_")
        assert [row[side] for row in samples] == [row["_completion"] for row in written]


def test_it_ends_in_one_sentence_and_overwrites_nothing(cli, model_of, tmp_path):
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "Hi \x1b[2J"}])
    command = ["compare", "--model", model_of("llama"), "--baseline", model_of("mistral"), "--data", data]
    assert "compare needs a reward" in cli(*command)[2]
    command += ["--reward_model", model_of("gpt2", outputs=1), "--max_new_tokens", 5, "--output", "c.json"]
    code, out, _ = cli(*command)
    assert (code, "\x1b" in out) == (0, False)
    assert " ".join(out.split()).endswith(json.loads((tmp_path / "c.json").read_text())["verdict"])
    assert "already exists" in cli(*command)[2]


def test_one_prompt_answered_alike_is_one_observation(compare):
    metrics = compare(data=PROMPTS[:1] * 30, do_sample=False, reward_function=scorers.characters)
    assert (metrics["ties"], metrics["outcome"]) == (0, "no difference shown")


def test_a_sample_has_as_many_prompts_as_it_can(compare):
    assert compare(data=PROMPTS * 5, max_eval_rows=20, reward_function=vowels)["prompts"] == 20


def test_a_base_model_translates_into_the_languages_of_the_one_that_was_trained(compare, train, model_of):
    rows = [row | {"lang": tiny.LANGUAGES[n % 3]} for n, row in enumerate(tiny.PAIRS)]
    run = train("sft", model_of("m2m_100"), rows, src_lang="{lang}", learning_rate=0)
    samples = compare(
        model=run.output_dir, baseline=model_of("m2m_100"), data=rows * 4, reward_function=vowels
    )["samples"]
    assert all(row["completion"] == row["baseline_completion"] for row in samples)


def test_a_longer_and_better_model_is_not_blamed_on_its_scorer(compare):
    metrics = compare(reward_function=scorers.characters)
    confounded = metrics | {"model_is_longer": 1, "length_correlation": 0.1}
    assert next(diagnostics.of_comparison(confounded)).startswith("This cannot tell quality from length")


def test_a_reward_model_is_no_baseline(compare, model_of):
    with pytest.raises(PreftuneError, match="cannot generate"):
        compare(baseline=model_of("gpt2", outputs=1), reward_function=vowels)


@pytest.mark.parametrize("shape", ["strings", "template", "no prompt", "conversations", "openings"])
def test_a_run_needs_only_a_scorer(train, model_of, shape):
    rows = [{"topic": f"thing {n}", "chosen": f" hot {n}", "rejected": f" stop {n}"} for n in range(20)]
    command, options = "dpo", {"use_peft": True}
    if shape == "strings":
        rows = [row | {"prompt": f"Of {row['topic']}:"} for row in rows] * 2
    elif shape == "template":
        options = {"prompt_template": "Of {topic}:"}
    elif shape == "conversations":
        turns = [[("user", f"Of {row['topic']}:"), ("assistant", "hot")] for row in rows]
        rows = [{"messages": [{"role": r, "content": c} for r, c in own]} for own in turns]
        command, options = "sft", {}
    elif shape == "openings":
        rows = [{"text": f"Of {row['topic']}: hot and cold"} for row in rows]
        command, options = "grpo", {"prompt_tokens": 8, "reward_function": vowels, "max_new_tokens": 3}
    run = train(command, model_of("llama"), rows, eval_fraction=0.25, max_steps=1, **options)
    budget = {} if shape == "openings" else {"max_new_tokens": 3}
    metrics = preftune.compare(model=run.output_dir, reward_function=vowels, **budget)

    logged = map(json.loads, (run.output_dir / "samples.jsonl").read_text().splitlines())
    asked = [sample["prompt"] for sample in metrics["samples"]]
    assert [line["prompt"] for line in logged if line["split"] == "eval"][:4] == asked[:4]
    assert (metrics["n"], metrics["baseline"], "overlap" in metrics) == (5, str(model_of("llama")), False)
    assert metrics["length"] <= 3
    assert json.loads((run.output_dir / "comparison.json").read_text()) == metrics


def test_a_second_comparison_is_kept_beside_the_first_and_a_named_baseline_writes_nothing(train, model_of):
    folder = train("sft", model_of("llama"), eval_data=tiny.HELD_OUT[:2], max_steps=1).output_dir
    for options in ({}, {}, {"baseline": model_of("llama")}):
        preftune.compare(model=folder, reward_function=vowels, max_new_tokens=2, **options)
    assert sorted(path.name for path in folder.glob("comparison*")) == [
        "comparison-2.json",
        "comparison.json",
    ]


def test_what_a_run_cannot_supply_is_asked_for(train, model_of):
    unevaluated = train("sft", model_of("llama"), max_steps=1).output_dir
    from_memory = train(
        "sft", oracle.load(model_of("llama"))[0], eval_data=tiny.HELD_OUT[:2], max_steps=1
    ).output_dir
    for model, words in (
        (model_of("llama"), "`baseline` is missing"),
        (unevaluated, "has kept no held-out rows"),
        (from_memory, "began from a model in memory"),
    ):
        with pytest.raises(PreftuneError, match=words):
            preftune.compare(model=model, reward_function=vowels)


def test_the_start_is_asked_as_the_run_asked_it(train, tmp_path):
    model = tiny.save_model(tmp_path / "chat", "llama", tiny.chat_tokenizer())
    folder = train(
        "sft", model, eval_data=tiny.HELD_OUT[:9], chat_template="none", learning_rate=0
    ).output_dir
    assert preftune.compare(model=folder, reward_function=vowels, max_new_tokens=4)["unchanged"] == 1


def test_held_out_rows_that_were_trained_on_measure_nothing_here_either(train, model_of):
    folder = train("sft", model_of("gpt2"), tiny.POLITE, eval_data=tiny.POLITE, max_steps=1).output_dir
    assert (
        preftune.compare(model=folder, reward_function=vowels, max_new_tokens=4)["outcome"] == "not measured"
    )
