import math
from pathlib import Path
from statistics import fmean

import pytest
import sacrebleu

import preftune
from preftune import PreftuneError
from preftune.data.layouts.columns import Columns
from preftune.evaluation import generation_eval
from tests.support import oracle, scorers, tiny
from tests.support.processing import examples_of
from tests.support.tiny import LABELLED, PAIRS

MIXED = [
    {
        "prompt": f"Question {n}:",
        "chosen": " z" * (3 + n % 5),
        "rejected": " q" * (9 if n % 3 == 0 else 1 + n % 2),
    }
    | {"subset": "ab"[n % 2]}
    for n in range(36)
]


def margins(model, rows):
    return [row["chosen_score"] - row["rejected_score"] for row in preftune.score(model=model, data=rows)]


def test_calibration_and_mistakes_follow_from_the_scores(model_of):
    model = model_of("llama", outputs=1)
    metrics, gaps = preftune.eval(model=model, data=MIXED, preview=4), margins(model, MIXED)
    chances = [1 / (1 + math.exp(-gap)) for gap in gaps]
    bins = {}
    for chance in chances:
        sure = max(chance, 1 - chance)
        bins.setdefault(int(sure * 10), []).append(sure - (chance > 0.5))
    assert len(bins) > 1
    assert metrics["calibration_error"] == pytest.approx(
        sum(abs(sum(own)) for own in bins.values()) / 36, abs=1e-5
    )
    assert metrics["brier"] == pytest.approx(fmean((1 - chance) ** 2 for chance in chances), abs=1e-5)
    worst = sorted(range(36), key=gaps.__getitem__)[:4]
    assert [row["prompt"] for row in metrics["mistakes"]] == [MIXED[row]["prompt"] for row in worst]
    assert metrics["mistakes"][0]["confidence"] == pytest.approx(1 - min(chances), abs=1e-5)


def test_each_subset_has_the_metrics_of_its_rows_alone(cli, model_of, tmp_path):
    model = model_of("llama", outputs=1)
    by = preftune.eval(model=model, data=[*MIXED, PAIRS[0]], by="Subset")["by"]
    alone = preftune.eval(model=model, data=MIXED[1::2])
    assert [(name, own["n"]) for name, own in by.items()] == [("(blank)", 1), ("a", 18), ("b", 18)]
    assert (by["b"]["accuracy"], by["b"]["interval"]) == (alone["accuracy"], alone["interval"])
    code, _, err = cli(
        "eval", "--model", model, "--data", tiny.write_rows(tmp_path / "d.jsonl", MIXED), "--by", "subsets"
    )
    assert (code, 'Did you mean "subset"?' in err) == (2, True)


def test_a_model_that_only_counts_is_called_out(model_of):
    metrics = preftune.eval(model=scorers.counting_tokens(model_of("gpt2", outputs=1)), data=MIXED[1:])
    assert (metrics["shorter_accuracy"], metrics["longer_accuracy"], metrics["shorter_pairs"]) == (0, 1, 11)
    assert metrics["warnings"][0].startswith("It goes by length")
    assert "is not shown to beat always picking the longer completion" in metrics["verdict"]


def test_always_a_gets_one_half_and_is_called_out(model_of):
    metrics = preftune.eval(model=scorers.always_a(model_of("gpt2")), as_="judge", data=MIXED)
    assert (metrics["accuracy"], metrics["share_a"], metrics["outcome"]) == (0.5, 1, "no difference shown")
    assert metrics["warnings"][0].startswith("The judge follows position")


def test_repeating_the_rows_does_not_narrow_the_interval(model_of):
    once, often = (preftune.eval(model=model_of("llama", outputs=1), data=MIXED * n) for n in (1, 6))
    assert often["interval"] == pytest.approx(once["interval"], abs=0.01)


def test_a_classifier_is_measured_by_one_label(model_of):
    model = model_of("bert", outputs=3)
    with pytest.raises(PreftuneError, match="`reward_label` one of"):
        preftune.eval(model=model, data=PAIRS)
    plain, tokenizer = oracle.load(model, "SequenceClassification")
    logits = [
        plain(**tokenizer(r["prompt"] + r["completion"], return_tensors="pt")).logits[0, 2].item()
        for r in LABELLED
    ]
    metrics = preftune.eval(model=model, data=LABELLED, reward_label="label_2")
    for name, good in (("good_reward", True), ("bad_reward", False)):
        own = [logit for logit, row in zip(logits, LABELLED, strict=True) if row["label"] == good]
        assert metrics[name] == pytest.approx(fmean(own), abs=1e-4)


def test_eval_repeats_the_metrics_of_a_kto_run(train, model_of):
    run = train("kto", model_of("gpt2"), LABELLED, eval_data=LABELLED, learning_rate=1e-3, beta=0.3)
    metrics, after = preftune.eval(model=run.output_dir, data=LABELLED), run.summary["eval"]["after"]
    for name in ("good_reward", "bad_reward", "auc"):
        assert metrics[name] == pytest.approx(after[name], abs=1e-4)


@pytest.mark.parametrize("family", ["flan-t5", "llama"])
def test_chrf_is_sacrebleus_of_what_transformers_writes(model_of, family):
    model, tokenizer = oracle.load(model_of(family), tiny.kind_of(family))
    rows = [
        {"prompt": row["prompt"], "completion": row[side]} for side in ("chosen", "rejected") for row in PAIRS
    ]
    completions = []
    for row in PAIRS:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
        completions.append(
            tokenizer.decode(
                ids[0 if family == "flan-t5" else inputs.input_ids.shape[1] :], skip_special_tokens=True
            )
        )
    expected = sacrebleu.corpus_chrf(
        completions, [[row[side] for row in PAIRS] for side in ("chosen", "rejected")]
    )
    metrics = preftune.eval(model=model_of(family), data=rows, max_new_tokens=12)
    assert expected.score > 0
    assert (metrics["written"], metrics["chrf"]) == (5, pytest.approx(expected.score))
    assert "chrf" not in preftune.eval(model=model_of(family), data=rows, predict_with_generate=False)


def test_each_target_language_is_written_and_cuts_are_counted(model_of, capsys):
    rows = [{"prompt": "Hi there", "completion": "Go", "lang": lang} for lang in tiny.LANGUAGES]
    metrics = preftune.eval(
        model=model_of("m2m_100"), data=rows, src_lang="eng_Latn", tgt_lang="{lang}", by="lang"
    )
    assert [own["written"] for own in metrics["by"].values()] == [1, 1, 1]
    preftune.eval(model=model_of("gpt2"), data=[{"prompt": "~" * 100, "completion": " a"}], max_new_tokens=70)
    assert "1 prompt had to be truncated" in capsys.readouterr().err


def test_chrf_and_copying_are_tracked_in_training(train, model_of):
    rows = [
        {"lang": "en", "prompt": text, "completion": text} for text in ("The kettle is", "Go away", "Blue no")
    ]
    settings = {"prefixes": {"en": "Say: "}, "learning_rate": 2e-2, "max_steps": 60, "eval_steps": 30}
    run = train("sft", model_of("t5"), rows, eval_data=rows, predict_with_generate=True, **settings)
    before, after = run.summary["eval"].values()
    assert (before["copy_rate"], after["copy_rate"], after["chrf"], after["copy_chrf"]) == (0, 1, 100, 100)
    assert [
        line["step"] for line in tiny.read_rows(run.output_dir / "metrics.jsonl") if "eval_chrf" in line
    ] == [30, 60]
    assert preftune.eval(model=run.output_dir, data=rows)["copy_rate"] == 1


@pytest.mark.parametrize(
    ("prompts", "columns", "sources"),
    [
        (["Fix: you fool", "Fix: your hat"], Columns(), ["you fool", "your hat"]),
        (["Q: one\nA:", "Q: done\nA:"], Columns(), ["one", "done"]),
        (["Q: one\nA:"], Columns(prompt_template="Q: {x}\nA:"), ["one"]),
        (["排毒：你好", "Fix: hi"], Columns(prefixes={"zh": "排毒：", "en": "Fix: "}), ["你好", "hi"]),  # noqa: RUF001
        ([tiny.turns("a", "b", "last"), tiny.turns("only")], Columns(), ["last", "only"]),
    ],
)
def test_the_input_is_the_prompt_without_its_instruction(prompts, columns, sources):
    rows = [{"prompt": prompt, "chosen": "x", "rejected": "y"} for prompt in prompts]
    assert list(generation_eval.source_texts(examples_of(rows), columns)) == sources


def test_a_mistake_cannot_steer_the_terminal(cli, model_of, tmp_path):
    completions = " a\x1b[2J", " b\u202e\x07"
    rows = [
        dict(zip(("chosen", "rejected"), order, strict=True)) | {"lang": "\x1b[1m"}
        for order in (completions, completions[::-1])
    ]
    data = tiny.write_rows(tmp_path / "d.jsonl", rows)
    _, out, _ = cli("eval", "--model", model_of("gpt2", outputs=1), "--data", data, "--by", "lang")
    assert "a\\x1b[2J" in out
    assert not set(out) & set("\x1b\u202e\x07")


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (1, {"predict_with_generate": True}, "nothing is generated here"),
        (1, {"reward_label": "good"}, "not a classifier"),
        (None, {"beta": 0.1}, "ranked by likelihood"),
        (None, {"max_new_tokens": 500}, "leaves room for"),
    ],
)
def test_options_that_do_not_apply_are_refused(model_of, outputs, options, message):
    with pytest.raises(PreftuneError, match=message):
        preftune.eval(
            model=model_of("gpt2", **({"outputs": outputs} if outputs else {})), data=PAIRS, **options
        )


def test_a_function_is_measured_and_scores_without_a_model():
    Path("rewards.py").write_text(
        "def size(completions, bonus):\n"
        "    return [len(text) + own for text, own in zip(completions, bonus)]\n"
        "def by_ids(completion_ids):\n    return list(map(len, completion_ids))\n"
    )
    rows = [row | {"bonus": n} for n, row in enumerate(MIXED)]
    metrics = preftune.eval(reward_function="rewards.py:size", data=rows)
    assert (metrics["accuracy"], "calibration" in metrics) == (pytest.approx(2 / 3), False)
    scored = preftune.score(reward_function="rewards.py:size", data=rows)
    assert [(row["chosen_score"], row["rejected_score"]) for row in scored] == [
        (len(row["chosen"]) + row["bonus"], len(row["rejected"]) + row["bonus"]) for row in rows
    ]
    for options, words in (
        ({}, "`model` is missing"),
        ({"reward_function": "rewards.py:size", "model": "gpt2"}, "`model` is given, but"),
        ({"reward_function": "rewards.py:by_ids"}, "needs completion_ids"),
    ):
        with pytest.raises(PreftuneError, match=words):
            preftune.eval(data=rows, **options)
