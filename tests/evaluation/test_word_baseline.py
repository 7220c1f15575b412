"""What `check` and the report say that the labels can teach."""

import random
from pathlib import Path

import pytest

import preftune
from tests.support import tiny

FILLER = [f"word{number}" for number in range(300)]


def rows(size, flips=lambda number: False, telling=3):
    """Each completion has one of so many `telling` words. A flipped pair has them the wrong way round."""
    draw, made = random.Random(0), []
    for number in range(size):
        texts = [
            " " + " ".join([*draw.choices(FILLER, k=draw.randint(2, 6)), f"{kind}{draw.randrange(telling)}"])
            for kind in ("kind", "rude")
        ]
        pair = dict(zip(("chosen", "rejected"), texts[::-1] if flips(number) else texts, strict=True))
        made.append({"prompt": f"{number}:", **pair, "rater": "abc"[number % 3], "day": number // 3 % 2})
    return made


def baselines(data):
    return preftune.check(data=data)["baselines"]


def test_flipped_pairs_are_listed_as_likely_mislabelled():
    found = baselines(rows(600, lambda number: number % 5 == 0))
    listed = [int(place.split()[-1]) - 1 for place in found["likely_mislabelled"]["where"]]
    assert len(listed) > 60  # of 120
    assert sum(number % 5 == 0 for number in listed) > 0.95 * len(listed)
    assert (found["value"], found["disagreeing"]) == (pytest.approx(0.8, abs=0.02), [])


def test_labels_of_pure_noise_promise_nothing():
    draw = random.Random(1)
    found = baselines(rows(600, lambda _: draw.random() < 0.5))
    assert found["interval"][0] < 0.5 < found["interval"][1]
    assert (found["likely_mislabelled"]["count"], found["disagreeing"]) == (0, [])
    assert found["doubling_gain_interval"][0] < 0


def test_a_rater_who_disagrees_is_named_in_check_and_in_the_report(cli, train, model_of):
    data = tiny.write_rows(Path("rows.jsonl"), rows(450, lambda number: number % 3 == 2))
    (found,) = baselines(data)["disagreeing"]
    assert (found["column"], found["apart"] > 0.95, found["groups"]["c"]["as_one"] < 0.2) == (
        "rater",
        True,
        True,
    )
    report = train("reward", model_of("gpt2"), data, max_steps=1).report.read_text()
    assert all("The groups of rater disagree" in text for text in (cli("check", "--data", data)[1], report))
    assert "Learning curve" in report
    with_heads = train("reward", model_of("gpt2"), data, fit_head="only", criterion_column="rater")
    advised = ["Train on one group" in text for text in (report, with_heads.report.read_text())]
    assert advised == [True, False]


def test_the_learning_curve_says_whether_more_labels_would_help():
    few, many = (baselines(rows(400, telling=telling)) for telling in (2, 200))
    assert few["doubling_gain_interval"][0] <= 0 < many["doubling_gain_interval"][0]
    assert [size for size, _ in many["curve"]] == [40, 80, 160, 320]


def test_thumbs_are_measured_by_auc_and_a_stricter_group_does_not_disagree():
    thumbs = [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if good else "rejected"],
            "label": good,
            "rater": row["rater"],
        }
        for number, row in enumerate(rows(600))
        for good in [number % (7 if row["rater"] == "a" else 2) == 0]
    ]
    found = baselines(thumbs)
    assert (found["metric"], found["value"] > 0.99, found["disagreeing"]) == ("auc", True, [])


def test_length_alone_is_at_chance_once_balanced():
    def length(completions, **_):
        return [len(text) for text in completions]

    pairs = [{"prompt": f"{n}:", "chosen": " abc" if n % 4 else " a", "rejected": " ab"} for n in range(40)]
    metrics = preftune.eval(reward_function=length, data=pairs)
    assert (metrics["accuracy"], metrics["balanced_accuracy"]) == (0.75, 0.5)
