"""A comparison of two models by votes: people's, a judge's, or a judge's corrected by people's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from preftune.console import quote, say
from preftune.data.examples import Pair, Text
from preftune.data.labelling.tasks import key_of
from preftune.data.labelling.votes import BY_UNCERTAINTY, Vote
from preftune.data.layouts.sampled import VOTE_END_MARKS
from preftune.data.row_log import RowLog
from preftune.data.transcripts import last_completion
from preftune.errors import PreftuneError
from preftune.evaluation.agreement import agreement_among
from preftune.evaluation.intervals import corrected_share, count_of, share_interval, units_of
from preftune.evaluation.win_rates import describe_wins
from preftune.kinds import Metrics


@dataclass(frozen=True)
class VotedPair:
    """A prompt with the model's completion as `chosen` and the baseline's as `rejected`, whichever won."""

    pair: Pair
    finished: list[bool]
    result: float
    """The model's, as the mean of the votes."""

    def as_dict(self) -> Metrics:
        sides = zip(("", "baseline_"), self.texts, self.finished, (self.result, 1 - self.result), strict=True)
        return {"prompt": self.pair.prompt} | {
            side + name: value
            for side, *values in sides
            for name, value in zip(("completion", "finished", "reward"), values, strict=True)
        }

    @property
    def texts(self) -> list[str]:
        return [last_completion(self.pair.prompt, own) for own in self.pair.completions]


def usable(votes: Iterable[Vote], row_log: RowLog) -> list[Vote]:
    """Those that say something about the two models, and were not picked for being hard."""
    kept = []
    for vote in votes:
        with row_log.reading(vote.row):
            is_of_two = vote.is_on_a_pair and len(set(vote.models)) == len(vote.answers) == 2
            reasons = {
                "unrated": vote.result is None,
                "no_two_models": not is_of_two,
                "edited": vote.is_edited,
                "not_at_random": vote.row.values.get("picked_by") == BY_UNCERTAINTY,
                "identical": is_of_two and _are_the_same(*vote.answers),
            }
            if reason := next(filter(reasons.get, reasons), None):
                row_log.drop(vote.row, reason)
            else:
                kept.append(vote)
    row_log.require_rows()
    return kept


def _are_the_same(first: Text, second: Text) -> bool:
    return key_of("", [first]) == key_of("", [second])


def the_two_models(votes: Sequence[Vote], model: object, baseline: object) -> tuple[str, str]:
    """Unless they are named, the one that was listed first is the model."""
    names = list(dict.fromkeys(name for vote in votes for name in vote.models))
    unknown = [given for given in (model, baseline) if given is not None and given not in names]
    others = [name for name in names if name not in (model, baseline)]
    lacking = (model, baseline).count(None)
    if unknown or (lacking and len(others) != lacking) or (model is not None and model == baseline):
        raise PreftuneError(
            f"the votes are on {quote(names, 400)}.", "Name two of these in --model and --baseline."
        )
    return str(model or others[0]), str(baseline or others[-1])


def voted_pairs(votes: Iterable[Vote], models: tuple[str, str]) -> dict[str, VotedPair]:
    by_task = defaultdict(list)
    for vote in votes:
        by_task[vote.key].append(vote)
    pairs = {}
    for key, own in by_task.items():
        results = [vote.result if vote.models[0] == models[0] else 1 - (vote.result or 0) for vote in own]
        first, step = own[0], 1 if own[0].models[0] == models[0] else -1
        (ours, theirs), values = first.answers[::step], first.row.values
        pair = Pair(row=first.row, prompt=values["prompt"], chosen=ours, rejected=theirs)
        finished = [values.get(mark) is not False for mark in VOTE_END_MARKS][::step]
        pairs[key] = VotedPair(pair, finished, fmean(result or 0 for result in results))
    return pairs


def describe_votes(votes: Sequence[Vote], models: tuple[str, str]) -> Metrics:
    """The win rate is a judge's if there is one. `describe_correction` then adds the people's."""
    people = [vote for vote in votes if vote.is_a_persons]
    judges = [vote for vote in votes if not vote.is_a_persons]
    pairs = voted_pairs(judges or people, models)
    units = units_of([own.pair for own in pairs.values()])
    results = np.array([own.result for own in pairs.values()])
    sizes = np.array([[*map(len, own.texts)] for own in pairs.values()])
    metrics = {
        "scored_by": list(Counter(vote.rater for vote in judges or people)),
        "by_people": not judges,
        "n": len(pairs),
        "prompts": len({str(own.pair.prompt) for own in pairs.values()}),
        "clusters": count_of(units),
        **describe_wins(results, sizes, units),
        "characters": fmean(sizes[:, 0]),
        "baseline_characters": fmean(sizes[:, 1]),
        **agreement_among(people),
        "samples": [own.as_dict() for own in pairs.values()],
    }
    return metrics | (describe_correction(pairs, people) if judges and people else {})


def describe_correction(judged: dict[str, VotedPair], people: Sequence[Vote]) -> Metrics:
    """People's votes are matched to the judge's by their texts."""
    by_task = defaultdict(list)
    for vote in people:
        if vote.key in judged and vote.result is not None:
            is_first = _are_the_same(vote.answers[0], judged[vote.key].pair.chosen)
            by_task[vote.key].append(vote.result if is_first else 1 - vote.result)
    if len(by_task) < 2:
        raise PreftuneError(
            "people have voted on fewer than two of the pairs that the judge saw.",
            "Keep a comparison with --output, and give that file to `preftune label` and then to --votes.",
        )
    if unmatched := len(people) - sum(map(len, by_task.values())):
        say(
            "warning",
            f"{unmatched:,} of people's votes are on pairs without a verdict of the judge, and left out",
        )
    units = units_of([own.pair for own in judged.values()])
    predicted = np.array([own.result for own in judged.values()])
    labels = np.array([fmean(by_task[key]) if key in by_task else np.nan for key in judged])
    known, (corrected, interval) = ~np.isnan(labels), corrected_share(predicted, labels, units)
    agrees = 1 - np.abs(predicted - labels)[known]
    return agreement_among(people) | {
        "people_n": int(known.sum()),
        "people_clusters": count_of(units[known]),
        "people_win_rate": fmean(labels[known]),
        "people_interval": share_interval(labels[known], units[known]),
        "corrected_win_rate": corrected,
        "corrected_interval": interval,
        "judge_agreement": fmean(agrees),
        "judge_agreement_interval": share_interval(agrees, units[known]),
    }
