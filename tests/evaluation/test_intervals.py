"""Coverage is over 2,000 seeded trials, so its own deviation is half a point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from preftune.data.examples import Row
from preftune.data.labelling.votes import Vote
from preftune.evaluation.agreement import agreement_among
from preftune.evaluation.intervals import (
    Estimate,
    auc_interval,
    corrected_share,
    gain_interval,
    share_interval,
    units_of,
)
from tests.support.processing import examples_of

TRIALS = 2000


def coverage(truth, interval_of):
    random = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (interval_of(random) for _ in range(TRIALS))])


def prompts(random, number, most_rows):
    return np.repeat(np.arange(number), random.integers(1, most_rows + 1, number))


@pytest.mark.parametrize(("share", "n"), [(0.3, 40), (0.5, 400), (0.93, 100), (1, 50), (0, 45)])
def test_on_independent_rows_it_is_wilsons(share, n):
    won = round(share * n)
    expected = stats.binomtest(won, n).proportion_ci(method="wilson")
    assert share_interval([1] * won + [0] * (n - won), np.arange(n)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("n", "win", "tie"), [(30, 0.5, 0), (200, 0.7, 0), (100, 0.95, 0), (100, 0.4, 0.4), (300, 0.08, 0.9)]
)
def test_a_share_is_covered(n, win, tie):
    def interval(random):
        return share_interval(random.choice([1, 0.5, 0], n, p=[win, tie, 1 - win - tie]), np.arange(n))

    assert 0.935 <= coverage(win + tie / 2, interval) <= 0.975


@pytest.mark.parametrize(("number", "most_rows"), [(20, 10), (100, 6), (50, 30)])
def test_a_share_is_covered_where_prompts_repeat_and_would_not_be_if_they_were_ignored(number, most_rows):
    def trial(random):
        units = prompts(random, number, most_rows)
        return random.random(len(units)) < random.beta(0.7, 0.3, number)[units], units

    def ignoring(random):
        outcomes, _ = trial(random)
        return share_interval(outcomes, np.arange(len(outcomes)))

    assert 0.935 <= coverage(0.7, lambda random: share_interval(*trial(random))) <= 0.97
    assert coverage(0.7, ignoring) < 0.85


def test_it_is_what_resampling_prompts_gives():
    random = np.random.default_rng(1)
    units = prompts(random, 400, 8)
    outcomes = random.random(len(units)) < random.beta(1.2, 0.8, 400)[units]
    sums = np.bincount(units, outcomes), np.bincount(units)
    resampled = stats.bootstrap(
        sums,
        lambda won, rows, axis: won.sum(axis) / rows.sum(axis),
        paired=True,
        method="percentile",
        random_state=0,
    )
    assert share_interval(outcomes, units) == pytest.approx(resampled.confidence_interval, abs=0.002)


@pytest.mark.parametrize(("number", "most_rows"), [(8, 1), (200, 1), (40, 8)])
def test_a_mean_is_covered(number, most_rows):
    def interval(random):
        units = prompts(random, number, most_rows)
        return Estimate.mean(3 + random.normal(size=number)[units] + random.normal(size=len(units))).interval(
            units
        )

    assert 0.93 <= coverage(3, interval) <= 0.965


def test_a_loss_per_token_is_covered():
    def interval(random):
        lengths = random.integers(1, 40, 80)
        return Estimate.ratio(lengths * random.gamma(4, 0.5, 80), lengths).interval(np.arange(80))

    assert 0.93 <= coverage(2, interval) <= 0.965


@pytest.mark.parametrize(("before", "after"), [(0.6, 0.6), (0.55, 0.75)])
def test_a_paired_gain_is_covered(before, after):
    def interval(random):
        ease = random.random(150)
        own = np.where(random.random(150) < 0.7, ease, random.random(150))
        return gain_interval(own < after, ease < before, np.arange(150))

    assert 0.935 <= coverage(after - before, interval) <= 0.975


def test_an_auc_is_covered():
    good, units = np.arange(120) % 3 == 0, np.arange(120) // 3

    def interval(random):
        values = good + random.normal(size=120) + random.normal(size=40)[units]
        return auc_interval(Estimate.auc(values, good), units, good)

    assert 0.935 <= coverage(stats.norm.cdf(1 / 2), interval) <= 0.975


@given(*[st.lists(st.integers(0, 4), min_size=1, max_size=8)] * 2)
def test_the_auc_counts_every_combination_and_a_tie_as_half(good, bad):
    expected = sum((g > b) + (g == b) / 2 for g in good for b in bad) / (len(good) * len(bad))
    assert Estimate.auc(good + bad, [True] * len(good) + [False] * len(bad)).value == pytest.approx(expected)


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), st.integers(0, 5)), min_size=1, max_size=30))
def test_an_interval_holds_its_share_and_is_never_closed(rows):
    outcomes, units = map(np.array, zip(*rows, strict=True))
    low, high = share_interval(outcomes, units)
    assert 0 <= low <= outcomes.mean() <= high <= 1
    assert low < high


def test_copies_of_a_row_are_no_new_evidence():
    once = share_interval([1] * 30, np.arange(30))
    assert share_interval([1] * 300, np.arange(300) // 10)[0] <= once[0]


def test_rows_without_a_prompt_stand_alone():
    rows = [
        {"prompt": p, "chosen": f"a{n}", "rejected": f"b{n}"} for n, p in enumerate(("x", "", "x", "", "y"))
    ]
    assert units_of([examples_of([row])[0] for row in rows]).tolist() == [0, 1, 0, 2, 3]


def test_pairs_that_share_a_completion_to_the_only_prompt_are_one_unit():
    sides = [("a", "b"), ("c", "d"), ("e", "b"), ("d", "f"), ("g", "h")]
    rows = [{"prompt": "Write a slogan", "chosen": one, "rejected": other} for one, other in sides]
    assert units_of(examples_of(rows)).tolist() == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    ("people", "share", "errors"), [(30, 0.6, 0.05), (100, 0.55, 0.15), (200, 0.85, 0.1), (60, 0.4, 0.3)]
)
def test_a_biased_judge_corrected_by_people_covers_the_truth_and_is_narrower(people, share, errors):
    """The judge calls a share of the losses wins, and a tenth of all pairs ties."""
    random, units, covered, widths = np.random.default_rng(0), np.arange(1000), [], []
    for _ in range(600):
        truth = (random.random(1000) < share).astype(float)
        judged = np.where(random.random(1000) < 0.1, 0.5, np.maximum(truth, random.random(1000) < 2 * errors))
        _, (low, high) = corrected_share(judged, np.where(units < people, truth, np.nan), units)
        covered.append(low <= share <= high)
        widths.append([high - low, np.ptp(share_interval(truth[:people], units[:people]))])
    corrected, alone = np.mean(widths, axis=0)
    assert np.mean(covered) >= 0.93
    assert corrected < alone


def test_agreement_is_krippendorffs_alpha():
    """The nominal example with missing values in Krippendorff 2011."""
    raters = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
    row = Row({}, "")
    votes = [
        Vote(str(unit), "", float(own), row) for line in raters for unit, own in enumerate(line) if own != "."
    ]
    assert agreement_among(votes)["alpha"] == pytest.approx(0.743, abs=5e-4)
