import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import preftune
from preftune.evaluation.metrics import area_under_curve, length_baseline, wilson_interval, wins
from tests.support import oracle
from tests.support.feeding import examples_of
from tests.support.tiny import PAIRS, turns


def test_l5_a_tie_is_half():
    assert wins(torch.tensor([[2.0, 1.0], [1.0, 2.0], [1.0, 1.0]])).tolist() == [1, 0, 0.5]


def test_l5_a_constant_model_scores_one_half(model_of):
    model, tokenizer = oracle.load(model_of("bert", outputs=1), "SequenceClassification")
    model.classifier.weight.data.zero_()
    figures = preftune.eval(model=model, tokenizer=tokenizer, data=PAIRS)
    assert (figures["n"], figures["accuracy"], figures["ties"]) == (5, 0.5, 5)


@pytest.mark.parametrize(("share", "n"), [(0.3, 10), (0.5, 400), (0.93, 57)])
def test_each_end_of_the_interval_is_196_of_its_own_deviations_away(share, n):
    distances = [(end - share) / (end * (1 - end) / n) ** 0.5 for end in wilson_interval(share, n)]
    assert distances == pytest.approx([-1.96, 1.96], abs=1e-3)


def test_a_perfect_score_still_has_an_interval():
    assert wilson_interval(1.0, 20) == pytest.approx([20 / (20 + 1.96**2), 1], abs=1e-4)


def test_the_length_baseline_looks_at_the_last_reply_without_its_spaces():
    dialogue = "\n\nHuman: a\n\nAssistant: {}\n\nHuman: b\n\nAssistant: {}"
    rows = [
        {"chosen": dialogue.format("x", "longer"), "rejected": dialogue.format("x" * 50, "short")},
        {"chosen": turns("a", "longer"), "rejected": turns("a", "short")},
        {"chosen": "  same  ", "rejected": "four"},
        {"chosen": "a", "rejected": "bc"},
    ]
    assert length_baseline(examples_of(rows)) == 0.5


@given(*[st.lists(st.integers(0, 4), min_size=1, max_size=8)] * 2)
def test_the_auc_counts_every_combination_and_a_tie_as_half(good, bad):
    expected = sum((g > b) + (g == b) / 2 for g in good for b in bad) / (len(good) * len(bad))
    assert area_under_curve(torch.tensor(good), torch.tensor(bad)) == pytest.approx(expected)
