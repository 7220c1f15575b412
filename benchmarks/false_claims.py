"""How often a verdict claims a difference where there is none: python -m benchmarks.false_claims

The rows are clustered from their texts, as in a run. The scores are drawn so that rows are alike for what
they have in common, and no model is better than another.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, count, islice
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from benchmarks.sides import table
from preftune.data.examples import Demonstration, Pair, Row
from preftune.evaluation import verdicts
from preftune.evaluation.history import History
from preftune.evaluation.intervals import (
    Estimate,
    auc_interval,
    count_of,
    gain_interval,
    share_interval,
    units_of,
)

SIZES = (10, 30, 100, 1000)
VERDICTS = ("accuracy", "its change", "AUC", "loss", "win rate")


class Drawn(NamedTuple):
    prompt: object
    topic: int | None
    """Rows with the same one are alike. None is for an instruction."""
    answers: tuple[int, int]


def independent() -> Iterator[Drawn]:
    return (Drawn(f"question {n}", n, (2 * n, 2 * n + 1)) for n in count())


def one_prompt() -> Iterator[Drawn]:
    """Each answer is in two pairs."""
    pairs = ((0, 1), (1, 2), (2, 3), (3, 0))
    return (Drawn("Write a line.", None, (4 * n + a, 4 * n + b)) for n in count() for a, b in pairs)


def a_dominant_prompt() -> Iterator[Drawn]:
    return (row._replace(prompt="the usual", topic=0) if row.topic % 5 < 2 else row for row in independent())


def duplicates() -> Iterator[Drawn]:
    """Up to five of each row, in other letter case or with a word added."""
    for row in independent():
        text = " ".join(f"w{row.topic}x{place}" for place in range(40))
        copies = (text, text.upper(), f"{text} please", f"{text}?!", text)
        yield from (row._replace(prompt=own) for own in copies[: 1 + row.topic % 5])


def conversations() -> Iterator[Drawn]:
    """Up to four rated turns of each."""
    for n in count():
        turns = [{"role": "user", "content": f"question {n}"}]
        for turn in range(1 + n % 4):
            answer = 8 * n + 2 * turn
            yield Drawn(list(turns), n, (answer, answer + 1))
            turns += [
                {"role": "assistant", "content": f"answer {answer}"},
                {"role": "user", "content": "go on"},
            ]


def all_pairs() -> Iterator[Drawn]:
    return (
        Drawn(f"question {n}", n, pair) for n in count() for pair in combinations(range(4 * n, 4 * n + 4), 2)
    )


def all_pairs_of_one_prompt() -> Iterator[Drawn]:
    return (Drawn("Write a line.", None, (earlier, n)) for n in count() for earlier in range(n))


DESIGNS: dict[str, Callable[[], Iterator[Drawn]]] = {
    "independent rows": independent,
    "one prompt": one_prompt,
    "a dominant prompt": a_dominant_prompt,
    "duplicates": duplicates,
    "conversations": conversations,
    "all pairs": all_pairs,
    "all pairs of one prompt": all_pairs_of_one_prompt,
    "ties": independent,
}


def outcomes(design: str, size: int, trials: int, lead: float = 0.0) -> dict[str, list[str]]:
    """Of each verdict, in each trial. `lead` is a true gain, in deviations of a row's margin."""
    rows, random = list(islice(DESIGNS[design](), size)), np.random.default_rng(size)
    shared = [{"row": Row({}, ""), "prompt": row.prompt} for row in rows]
    texts = [[f"answer {answer}" for answer in row.answers] for row in rows]
    of_pairs = units_of(
        [Pair(**own, chosen=a, rejected=b) for own, (a, b) in zip(shared, texts, strict=True)]
    )
    of_singles = units_of(
        [Demonstration(**own, completion=a) for own, (a, _) in zip(shared, texts, strict=True)]
    )
    first, second = np.array([row.answers for row in rows]).T
    topics, has_topics = np.array([row.topic or 0 for row in rows]), rows[0].topic is not None

    def of_answers() -> np.ndarray:
        return random.normal(size=max(first.max(), second.max()) + 1)

    def of_topics() -> np.ndarray:
        return has_topics * random.normal(size=topics.max() + 1)[topics]

    def won(better: np.ndarray, lead: float) -> np.ndarray:
        scores = of_answers()
        margins = better * (scores[first] - scores[second]) / 2 + of_topics() / np.sqrt(2) + lead
        return np.where((design == "ties") & (random.random(size) < 0.7), 0.5, margins > 0)

    found: dict[str, list[str]] = {name: [] for name in VERDICTS}
    for _ in range(trials):
        quality = of_answers()
        better, good = np.sign(quality[first] - quality[second]), quality[first] > 0
        after, before = won(better, lead), won(better, 0)
        values = of_answers()[first] + np.where(good, 1, -1) * of_topics()
        values = np.round(values / 3) if design == "ties" else values
        own = (_accuracy(after, of_pairs), _change(after, before, of_pairs), _auc(values, good, of_singles))
        own += (_loss(values, of_singles), _win_rate(after, of_pairs))
        for name, outcome in zip(VERDICTS, own, strict=True):
            found[name].append(outcome)
    return found


def _shares(won: np.ndarray, units: np.ndarray) -> dict:
    interval = share_interval(won, units)
    return {"n": len(won), "prompts": count_of(units), "accuracy": won.mean(), "interval": interval}


def _of_a_run(method: str, before: dict, after: dict) -> str:
    summary = {"eval": {"before": before, "after": after}}
    return verdicts.on_run(History(Path("run"), method, {}, summary, [], [])).outcome


def _accuracy(won: np.ndarray, units: np.ndarray) -> str:
    return verdicts.on_evaluation(_shares(won, units)).outcome


def _change(after: np.ndarray, before: np.ndarray, units: np.ndarray) -> str:
    change = {"gain_interval": gain_interval(after, before, units)}
    return _of_a_run("orpo", {"accuracy": before.mean()}, _shares(after, units) | change)


def _auc(values: np.ndarray, good: np.ndarray, units: np.ndarray) -> str:
    if good.all() or not good.any():
        return "not measured"
    auc = Estimate.auc(values, good)
    metrics = {"auc": auc.value, "auc_interval": auc_interval(auc, units, good)}
    return verdicts.on_evaluation(metrics | {"n": len(good), "clusters": count_of(units)}).outcome


def _loss(changes: np.ndarray, units: np.ndarray) -> str:
    after = {"n": len(changes), "clusters": count_of(units), "loss": 2 + changes.mean(), "perplexity": 1}
    return _of_a_run("sft", {"loss": 2}, after | {"gain_interval": Estimate.mean(changes).interval(units)})


def _win_rate(won: np.ndarray, units: np.ndarray) -> str:
    return verdicts.on_comparison(
        _shares(won, units) | {"win_rate": won.mean(), "clusters": count_of(units)}
    ).outcome


def share_of_claims(found: list[str]) -> float:
    return sum(outcome in ("better", "worse") for outcome in found) / len(found)


if __name__ == "__main__":
    lines = []
    for name in DESIGNS:
        by_size = [outcomes(name, size, 4000) for size in SIZES]
        lines.append([name, *(f"{max(share_of_claims(own[v]) for own in by_size):.1%}" for v in VERDICTS)])
    print(table(["the worst of 10, 30, 100 and 1,000 rows", *VERDICTS], lines))
    found = outcomes("independent rows", 400, 4000, lead=NormalDist().inv_cdf(0.6))
    print("10 points on 400 pairs:", *(f"{v} {share_of_claims(found[v]):.0%};" for v in VERDICTS[:2]))
