"""What some labels can teach, as far as a linear model of the completions' words can tell in seconds."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from preftune.console import excerpt
from preftune.data.cells import column_value, is_blank, words_in
from preftune.data.examples import Example, Labelled, Pair
from preftune.data.splits.findings import listing
from preftune.data.transcripts import last_completion
from preftune.evaluation.intervals import Estimate, count_of
from preftune.evaluation.linear import FOLDS, CrossValidated, Problem, Values, cross_validate, on_fewer_rows
from preftune.evaluation.predictions import Predictions, problem_of
from preftune.kinds import Metrics

FEWEST_ROWS, MOST_ROWS = 200, 5000
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s]")
_MOST_WORDS, _MOST_FEATURES = 400, 20_000
_MOST_GROUPS, _FEWEST_IN_A_GROUP, _MOST_COLUMNS = 20, 30, 6
_OF_A_SIDE = {
    "chosen",
    "rejected",
    "winner",
    "loser",
    "preferred",
    "better",
    "worse",
    "label",
    "score",
    "rating",
}
"""A column that is named so, such as chosen_model, gives the verdict away."""
_DOUBTFUL = 1 / 3
"""A label is listed if the words give it less of a chance than this."""
_SHOWN, _CHARACTERS_SHOWN = 5, 700


def describe_labels(examples: Sequence[Example], columns: Collection[str]) -> Metrics:
    """Of pairs, or of good and bad completions. `columns` are those that might hold a rater or a source."""
    if len(examples) < FEWEST_ROWS or not isinstance(examples[0], Pair | Labelled):
        return {}
    problem = problem_of(examples, _tf_idf(examples), by_score=False)
    if count_of(problem.units) < 4 * FOLDS or not problem.features.nnz:
        return {}
    if (
        isinstance(examples[0], Labelled)
        and min(problem.targets.sum(), (1 - problem.targets).sum()) < 2 * FOLDS
    ):
        return {}
    found = cross_validate(problem)
    predictions = Predictions(examples, problem.units, found.predictions)
    metrics = predictions.metrics() | predictions.curve(on_fewer_rows(problem, found.penalty))
    groups = [*_disagreements(examples, columns, problem, found)]
    best = min(groups, key=lambda own: problem.losses(own[1].full_predictions).sum())[1] if groups else found
    learnt = groups or metrics["interval"][0] > 0.5
    return metrics | {
        "disagreeing": [own for own, _ in groups],
        **_likely_mislabelled(examples, problem.targets, best.full_predictions if learnt else None),
    }


def _tf_idf(examples: Iterable[Example]) -> Any:
    """[completions, terms]: of the words and the pairs of words that at least two completions have."""
    texts = []
    for example in examples:
        for completion in example.completions:
            words = _WORD.findall(last_completion(example.prompt, completion).casefold())[:_MOST_WORDS]
            texts.append(Counter([*words, *pairwise(words)]))
    seen = Counter(term for text in texts for term in text)
    kept = [(term, number) for term, number in seen.most_common(_MOST_FEATURES) if number > 1]
    places = {term: place for place, (term, _) in enumerate(kept)}
    cells = [
        (row, places[term], own[term]) for row, own in enumerate(texts) for term in own if term in places
    ]
    rows, terms, counts = np.array(cells, dtype=int).reshape(-1, 3).T
    rarity = 1 + np.log(len(texts) / np.array([number for _, number in kept], dtype=float))
    values = (1 + np.log(counts)) * rarity[terms]
    values /= np.sqrt(np.bincount(rows, values**2))[rows]
    return sparse.csr_array((values, (rows, terms)), shape=(len(texts), len(kept)))


def _disagreements(
    examples: Sequence[Example], columns: Collection[str], problem: Problem, pooled: CrossValidated
) -> Iterator[tuple[Metrics, CrossValidated]]:
    """The columns with which a model for each group predicts clearly better than one for all."""
    columns = [column for column in columns if not _OF_A_SIDE & set(words_in(column))]
    candidates = [(column, groups) for column in columns if len(groups := _groups(examples, column)) > 1]
    for column, groups in candidates[:_MOST_COLUMNS]:
        together = pooled
        if isinstance(examples[0], Labelled):  # a group that is only stricter does not disagree
            if any(np.ptp(problem.targets[rows]) == 0 for rows in groups.values()):
                continue
            controls = np.column_stack([problem.controls, *groups.values()])
            together = cross_validate(replace(problem, controls=controls), pooled.penalty)
        predictions, full = together.predictions.copy(), together.full_predictions.copy()
        for rows in groups.values():
            own = cross_validate(problem.take(rows))
            predictions[rows], full[rows] = own.predictions, own.full_predictions
        gain = Estimate.mean(problem.losses(together.full_predictions) - problem.losses(full))
        as_one, apart = (
            Predictions(examples, problem.units, own) for own in (pooled.predictions, predictions)
        )
        if (gain.interval(problem.units) or [0])[0] > 0 and apart.value > as_one.value:
            by_group = {
                name: {
                    "n": int(rows.sum()),
                    "as_one": as_one.take(rows).value,
                    "apart": apart.take(rows).value,
                }
                for name, rows in groups.items()
            }
            found = {"column": column, "as_one": as_one.value, "apart": apart.value, "groups": by_group}
            yield found, CrossValidated(pooled.penalty, predictions, full)


def _groups(examples: Sequence[Example], column: str) -> dict[str, Any]:
    """The rows with each of its frequent values, if those are most of the rows."""
    values = [column_value(example.row, column) for example in examples]
    names = np.array(
        ["" if is_blank(own) or isinstance(own, list | dict) else str(own)[:64] for own in values]
    )
    frequent = [
        name for name, size in Counter(names.tolist()).most_common(_MOST_GROUPS) if size >= _FEWEST_IN_A_GROUP
    ]
    groups = {name: names == name for name in sorted(frequent) if name}
    return groups if 2 * sum(rows.sum() for rows in groups.values()) > len(examples) else {}


def _likely_mislabelled(examples: Sequence[Example], targets: Values, predictions: Values | None) -> Metrics:
    """The least believable first. Words that predict nothing list nothing."""
    chances = np.ones(len(targets)) if predictions is None else expit(predictions * (2 * targets - 1))
    if np.ptp(targets):  # or every row of a rare label would be doubtful
        shares = np.where(targets, targets.mean(), 1 - targets.mean())
        chances = chances / shares / (chances / shares + (1 - chances) / (1 - shares))
    places = [place for place in np.argsort(chances, kind="stable") if chances[place] < _DOUBTFUL]
    shown = [_shown(examples[place]) | {"chance": float(chances[place])} for place in places[:_SHOWN]]
    return {"likely_mislabelled": listing([examples[place].row.where for place in places]) | {"rows": shown}}


def _shown(example: Example) -> Metrics:
    names = ["good" if example.good else "bad"] if isinstance(example, Labelled) else ["chosen", "rejected"]
    texts = {
        name: excerpt(own, _CHARACTERS_SHOWN) for name, own in zip(names, example.completions, strict=True)
    }
    return {
        "where": example.row.where,
        "prompt": excerpt(example.prompt, _CHARACTERS_SHOWN),
        "completions": texts,
    }
