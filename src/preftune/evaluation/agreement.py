"""How far people agree with each other."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from preftune.data.labelling.votes import Vote
from preftune.kinds import Metrics


def agreement_among(votes: Iterable[Vote]) -> Metrics:
    """On the tasks that several voted on: how often two agree, and Krippendorff's nominal alpha.

    "Both bad" counts as a tie. A vote on an edited text is about another text, and does not count.
    """
    by_task = defaultdict(list)
    for vote in votes:
        if vote.result is not None and not vote.is_edited:
            by_task[vote.key].append(vote.result)
    shared = [Counter(results) for results in by_task.values() if len(results) > 1]
    if not shared:
        return {}
    overall = sum(shared, Counter[float]())
    observed = sum(own.total() * _chance_of_two_alike(own) for own in shared) / overall.total()
    expected = _chance_of_two_alike(overall)
    alpha = (observed - expected) / (1 - expected) if expected < 1 else None
    return {"shared": len(shared), "rater_agreement": observed, "alpha": alpha}


def _chance_of_two_alike(counts: Counter[float]) -> float:
    return sum(number * (number - 1) for number in counts.values()) / (counts.total() * (counts.total() - 1))
