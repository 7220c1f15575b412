"""A linear model with an L2 penalty that cross-validation picks: on words, or on a model's hidden states."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

from preftune.evaluation.intervals import Units

Values = NDArray[np.float64]

FOLDS = 5
_PENALTIES = np.logspace(2, -4, 13)
_WORSE_TRIED = 2
_SHARES = (1 / 8, 1 / 4, 1 / 2)


class Fit(NamedTuple):
    weights: Values
    controls: Values


@dataclass(frozen=True)
class Problem:
    """Of a pair, the features are the chosen completion's less the rejected one's, and the target is 1."""

    features: Any
    """[rows, features], dense or sparse, with rows of a squared length around 1."""
    targets: Values
    controls: Values
    """[rows, any]: fitted without a penalty beside the features, so that those need not explain them."""
    offsets: Values
    units: Units
    is_regression: bool = False

    def take(self, rows: NDArray[Any]) -> Self:
        names = ("features", "targets", "controls", "offsets", "units")
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def losses(self, predictions: Values) -> Values:
        if self.is_regression:
            return (predictions - self.targets) ** 2 / 2
        return np.logaddexp(0, predictions) - self.targets * predictions

    def fit(self, penalty: float, start: Fit | None = None) -> Fit:
        """It minimises the summed loss, plus the squared weights times half the `penalty`."""
        size, transposed = self.features.shape[1], self.features.T
        scale = 1 / np.maximum(1, np.linalg.norm(self.controls, axis=0) / 4)  # or they slow the solver down

        def objective(values: Values) -> tuple[float, Values]:
            weights, controls = values[:size], values[size:] * scale
            predictions = self.features @ weights + self.controls @ controls + self.offsets
            errors = (predictions if self.is_regression else expit(predictions)) - self.targets
            gradient = [transposed @ errors + penalty * weights, scale * (errors @ self.controls)]
            return self.losses(predictions).sum() + penalty * weights @ weights / 2, np.concatenate(gradient)

        first = (
            np.concatenate([start.weights, start.controls / scale]) if start else np.zeros(size + len(scale))
        )
        found = minimize(objective, first, jac=True, method="L-BFGS-B", options={"ftol": 1e-8, "maxcor": 5}).x
        return Fit(found[:size], found[size:] * scale)

    def draws(self, purpose: int) -> Values:
        """From 0 to 1, evenly spread, and the same for the rows of a cluster."""
        distinct, owners = np.unique(self.units, return_inverse=True)
        return np.random.default_rng(purpose).permutation(len(distinct))[owners] / len(distinct)


class CrossValidated(NamedTuple):
    penalty: float
    predictions: Values
    """Each row's by the features alone, from a fit that did not see its cluster."""
    full_predictions: Values
    """With the controls and the offset."""


def cross_validate(problem: Problem, penalty: float | None = None, share: float = 1.0) -> CrossValidated:
    """Lowers the penalty while the loss falls, unless one is given. Each fit sees a `share` of its rows."""
    folds, used = (problem.draws(0) * FOLDS).astype(int), problem.draws(1) < share
    parts = [(problem.take(used & (folds != fold)), folds == fold) for fold in np.unique(folds)]
    fits: list[Fit | None] = [None] * len(parts)
    tried: list[tuple[float, CrossValidated]] = []
    for own in _PENALTIES.tolist() if penalty is None else [penalty]:
        predictions, controlled = np.zeros(len(folds)), np.zeros(len(folds))
        for number, (part, rows) in enumerate(parts):
            fits[number] = fit = part.fit(own, fits[number])
            predictions[rows] = problem.features[rows] @ fit.weights
            controlled[rows] = problem.controls[rows] @ fit.controls
        found = CrossValidated(own, predictions, predictions + controlled + problem.offsets)
        tried.append((problem.losses(found.full_predictions).sum(), found))
        if np.argmin([loss for loss, _ in tried]) < len(tried) - _WORSE_TRIED:
            break
    return min(tried, key=lambda entry: entry[0])[1]


def on_fewer_rows(problem: Problem, penalty: float) -> dict[float, Values]:
    """For a learning curve: the predictions after each of several shares of the rows."""
    return {share: cross_validate(problem, penalty, share).predictions for share in _SHARES}
