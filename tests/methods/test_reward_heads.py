"""Reward models for small data: fitted heads, criteria, length control, thumbs and scores."""

import random
import re

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import spearmanr

import preftune
from preftune import PreftuneError
from preftune.evaluation.linear import Problem, cross_validate
from tests.support.runs import rewound


def text(draw, last, size=None):
    return " " + "".join(draw.choices("abcdef", k=size or draw.randint(3, 9))) + last


def pairs(size, seed=0, good="!", bad="?", **more):
    draw = random.Random(seed)
    return [
        {"prompt": f"{seed}{good}{n}:", "chosen": text(draw, good * 3), "rejected": text(draw, bad * 3)}
        | more
        for n in range(size)
    ]


def plain_logits(folder, row):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return model(**tokenizer(row["prompt"] + row["chosen"], return_tensors="pt")).logits[0], model.config


@pytest.mark.parametrize("is_regression", [False, True])
def test_the_fit_is_newtons_solution(is_regression):
    draw = np.random.default_rng(0)
    features, controls, offsets = (
        draw.normal(size=(60, 5)),
        3 * draw.normal(size=(60, 1)),
        draw.normal(size=60),
    )
    targets = (features[:, 0] + draw.normal(size=60) > 0).astype(float)
    fit = Problem(features, targets, controls, offsets, np.arange(60), is_regression).fit(2.0)
    both, penalty, values = np.hstack([features, controls]), np.diag([2.0] * 5 + [0]), np.zeros(6)
    for _ in range(20):
        linear = both @ values + offsets
        mean = linear if is_regression else 1 / (1 + np.exp(-linear))
        curvature = both.T * (1 if is_regression else mean * (1 - mean)) @ both + penalty
        values -= np.linalg.solve(curvature, both.T @ (mean - targets) + penalty @ values)
    assert np.concatenate(fit) == pytest.approx(values, abs=2e-3)


def test_cross_validation_learns_nothing_from_noise_even_where_rows_repeat():
    features = np.random.default_rng(0).normal(size=(200, 300)).repeat(3, axis=0) / 17
    found = cross_validate(
        Problem(features, np.ones(600), np.empty((600, 0)), np.zeros(600), np.arange(600) // 3)
    )
    assert (found.predictions > 0).mean() < 0.6
    assert found.penalty >= 10


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("gpt2", {"fast_path": False}), ("distilbert", {}), ("llama", {"use_peft": True})],
)
def test_a_head_alone_learns_and_leaves_the_rest_as_it_was(train, model_of, family, options, capsys):
    run = train("reward", model_of(family), pairs(60), eval_data=pairs(40, 1), fit_head="only", **options)
    assert re.search(r"training \d\d of [\d,]+ parameters", capsys.readouterr().err)
    assert (run.summary["outcome"], run.summary["eval"]["before"]["accuracy"]) == ("better", 0.5)
    assert min(run.summary["head"]["value"], run.summary["eval"]["after"]["accuracy"]) > 0.85
    (row,) = preftune.score(model=run.output_dir, data=pairs(1, 2))
    if not options.get("use_peft"):
        assert float(plain_logits(run.output_dir, row)[0]) == pytest.approx(row["chosen_score"], abs=2e-3)
        start = transformers.AutoModel.from_pretrained(model_of(family)).state_dict()
        assert all(
            torch.equal(own, start[name])
            for name, own in run.model.base_model.state_dict().items()
            if own.shape == start[name].shape
        )


def test_a_second_fit_reads_its_states_from_the_cache(train, model_of, monkeypatch):
    first = train("reward", model_of("llama"), pairs(30), fit_head="only")
    monkeypatch.setattr("preftune.models.scoring.cache.score_all", None)
    again = preftune.reward(
        config=first.output_dir / "config.yaml", data=pairs(30), output_dir="again", seed=1
    )
    assert torch.equal(again.model.score.weight, first.model.score.weight)


def test_fine_tuning_starts_from_the_fitted_head(train, model_of):
    options = {"eval_data": pairs(40, 1), "learning_rate": 1e-7, "max_steps": 2}
    run = train("reward", model_of("llama"), pairs(60), fit_head="first", **options)
    assert (run.summary["steps"], run.summary["outcome"]) == (2, "better")
    assert run.summary["eval"]["after"]["accuracy"] > 0.85


def opposed(size, seed):
    return pairs(size, seed, taste="loud") + pairs(size, seed, "?", "!", taste="curious")


def test_each_criterion_has_a_head_that_the_user_weighs(train, model_of):
    options = {"fit_head": "only", "criterion_column": "taste", "num_hidden_layers": 1}
    run = train("reward", model_of("llama"), opposed(40, 0), eval_data=opposed(20, 1), **options)
    model, rows = run.output_dir, opposed(20, 1)
    assert (
        preftune.eval(model=model, data=rows)["accuracy"] == run.summary["eval"]["after"]["accuracy"] > 0.85
    )
    by_taste = preftune.eval(model=model, data=rows, criterion_weights={"loud": 1}, by="taste")["by"]
    assert by_taste["curious"]["accuracy"] < 0.2 < 0.8 < by_taste["loud"]["accuracy"]

    (curious, loud), config = plain_logits(model, rows[0])
    assert (config.id2label, config.num_hidden_layers) == ({0: "curious", 1: "loud"}, 1)
    assert preftune.score(model=model, data=rows)[0]["chosen_score"] == pytest.approx(float(loud), abs=2e-3)
    weights = {"criterion_weights": {"loud": 2, "curious": -0.5}}
    loaded = preftune.load(model, **weights)
    assert loaded.score(rows[0]["prompt"], [rows[0]["chosen"]]) == pytest.approx(
        [float(2 * loud - curious / 2)], abs=5e-3
    )
    (made,) = preftune.generate(
        model=model_of("gpt2"), prompt="Hi", reward_model=model, max_new_tokens=4, **weights
    )
    assert made["reward"] == pytest.approx(loaded.score("Hi", [made["completion"]])[0], abs=5e-3)
    with pytest.raises(PreftuneError, match="criterion_weights"):
        preftune.load(model)
    with pytest.raises(PreftuneError, match='row 1: taste is "odd", for which there is no head'):
        preftune.eval(model=model, data=pairs(1, taste="odd"))


@pytest.mark.parametrize("options", [{"fit_head": "only"}, {"learning_rate": 3e-3, "num_train_epochs": 2}])
def test_length_control_takes_length_out_of_the_reward(train, model_of, options):
    """The longer completion wins nine times in ten, and nothing else tells them apart."""
    draw, rows = random.Random(0), []
    for number in range(150):
        texts = [text(draw, "", draw.randint(*sizes)) for sizes in ((20, 30), (3, 8))]
        rows.append(
            {"prompt": f"{number}:"}
            | dict(zip(("chosen", "rejected"), texts[:: 1 if number % 10 else -1], strict=True))
        )
    gaps = []
    for control in (False, True):
        run = train("reward", model_of("gpt2"), rows, length_control=control, **options)
        scored = preftune.score(
            model=run.output_dir, data=[row for number, row in enumerate(rows) if number % 10]
        )
        gaps.append(np.mean([row["chosen_score"] - row["rejected_score"] for row in scored]))
    assert gaps[0] > 1 > 3 * abs(gaps[1])


@pytest.mark.parametrize("options", [{"fit_head": "only"}, {"learning_rate": 3e-3, "num_train_epochs": 6}])
def test_thumbs_and_scores_teach_without_any_pair(train, model_of, options):
    draw = random.Random(0)
    scores = [
        {"prompt": f"{n}:", "completion": text(draw, "!#?"[n % 3] * 4), "score": 5 - 2 * (n % 3)}
        for n in range(120)
    ]
    thumbs = [
        {"prompt": row["prompt"], "completion": row["completion"], "label": row["score"] > 4}
        for row in scores
    ]
    run = train("reward", model_of("llama"), thumbs, pointwise=True, eval_fraction=0.25, **options)
    assert run.summary["eval"]["after"]["auc"] > 0.9
    run = train("reward", model_of("llama"), scores, pointwise=True, threshold=4, **options)
    rewards = [row["score"] for row in preftune.score(model=run.output_dir, data=thumbs)]
    assert (
        spearmanr(rewards, [row["score"] for row in scores]).statistic > 0.85
    )  # a thumb alone could give 0.82


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion_column": "taste"}, "frozen states"),
        ({"fit_head": "only", "learning_rate": 1e-3}, "takes no steps"),
        ({"fit_head": "only", "criterion_column": "tone"}, "tone names no criterion"),
        ({"fit_head": "only", "criterion_column": "taste"}, '4 training rows for "curious"'),
        ({"num_hidden_layers": 9}, "has 2 layers"),
        ({"num_hidden_layers": 1, "use_peft": True}, "changes the model's shape"),
    ],
)
def test_what_cannot_work_is_refused(train, model_of, options, message):
    with pytest.raises(PreftuneError, match=message):
        train("reward", model_of("llama"), pairs(20, taste="loud") + pairs(4, 1, taste="curious"), **options)


def test_a_sweep_picks_the_number_of_layers(model_of):
    options = {"model": model_of("llama"), "data": pairs(120), "eval_data": pairs(20, 1), "fit_head": "only"}
    swept = preftune.sweep("reward", over={"num_hidden_layers": [1, 2]}, output_dir="swept", **options)
    assert (len(swept["trials"]), swept["outcome"]) == (2, "better")


def test_a_resumed_run_keeps_what_was_found_of_its_head(train, model_of):
    run = train("reward", model_of("llama"), pairs(30), fit_head="first", max_steps=2, save_steps=1)
    again = preftune.reward(output_dir=rewound(run.output_dir, 1), data=pairs(30), resume=True)
    assert again.summary["head"] == run.summary["head"]
