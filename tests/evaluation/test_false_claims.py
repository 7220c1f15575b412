import numpy as np
import pytest
from scipy import stats

from benchmarks.false_claims import DESIGNS, SIZES, VERDICTS, outcomes, share_of_claims
from preftune.evaluation import verdicts
from preftune.evaluation.intervals import share_interval


@pytest.mark.parametrize("design", DESIGNS)
def test_at_most_7_in_100_claims_are_false(design):
    by_size = [outcomes(design, size, trials=250) for size in SIZES]
    for name in VERDICTS:
        assert share_of_claims([outcome for own in by_size for outcome in own[name]]) <= 0.07, name


def test_the_simulation_would_show_it_if_clusters_were_ignored(monkeypatch):
    monkeypatch.setattr("benchmarks.false_claims.units_of", lambda examples: np.arange(len(examples)))
    for design in set(DESIGNS) - {"independent rows", "one prompt", "ties"}:
        assert share_of_claims(outcomes(design, 100, trials=100)["accuracy"]) > 0.12, design


def test_on_independent_rows_it_holds_exactly_at_every_size():
    for n in range(verdicts.FEWEST_CLUSTERS, 80):
        intervals = (share_interval(np.arange(n) < won, np.arange(n)) for won in range(n // 2 + 1))
        most_claimed = sum(high < 0.5 for _, high in intervals) - 1
        assert 2 * stats.binom.cdf(most_claimed, n, 0.5) <= 0.07, n


def test_ten_points_on_400_pairs_are_found():
    found = outcomes("independent rows", 400, trials=400, lead=stats.norm.ppf(0.6))
    for name in ("accuracy", "its change", "win rate"):
        assert found[name].count("better") >= 0.75 * 400, name
