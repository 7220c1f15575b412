"""What a source of reward is, and the weighted sum of several."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from preftune.data.examples import Example
from preftune.distributed import Distributed
from preftune.errors import JudgeFailed, RewardFailed
from preftune.generation.generator import Sample, groups_of

Values = Sequence[float | None]
"""One for each completion: None where the reward does not apply, and NaN where a judge gave no verdict."""


@dataclass
class RewardContext:
    """One batch to be rewarded: where the run stands, and what a function wishes to log."""

    step: int = 0
    steps: int = 0
    epoch: float = 0.0
    opponents: Sequence[Sample] | None = None
    """For a judge without reference completions: a completion to compare each with, instead of its group."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


class RewardSource:
    name: str
    fingerprint: str
    """Of its weights or its code."""

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        """Refuse, before anything is sampled, prompts whose completions could not be rewarded."""

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        """Begin what can go on in the background. All sources are started before any is waited for."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        return self.fingerprint

    @property
    def noted(self) -> dict[str, int]:
        """How many of its inputs were truncated or changed, by the row log's reasons."""
        return {}


@dataclass(frozen=True)
class Rewards:
    """Each list has an entry for every completion."""

    totals: list[float]
    parts: dict[str, Sequence[float | None]] = field(default_factory=dict)
    """Before their weights."""
    context: RewardContext = field(default_factory=RewardContext)

    @classmethod
    def joined(cls, shares: Sequence[tuple[list[int], Any]]) -> Self:
        """From the rewards of several processes, each with the places of its completions."""
        size = sum(len(places) for places, _ in shares)
        totals: list[Any] = [None] * size
        parts: dict[str, Any] = defaultdict(lambda: [None] * size)
        context = RewardContext(metrics=defaultdict(list), columns=defaultdict(lambda: [None] * size))
        for places, own in shares:
            lists = [(totals, own.totals), *((parts[name], values) for name, values in own.parts.items())]
            lists += [(context.columns[name], values) for name, values in own.context.columns.items()]
            for whole, values in lists:
                for place, value in zip(places, values, strict=False):
                    whole[place] = value
            for name, values in own.context.metrics.items():
                context.metrics[name] += values
        return cls(totals, dict(parts), context)

    def take(self, places: Sequence[int]) -> Self:
        def taken(lists: dict[str, Any]) -> dict[str, Any]:
            return {name: [own[place] for place in places if place < len(own)] for name, own in lists.items()}

        context = replace(self.context, columns=taken(self.context.columns))
        return type(self)([self.totals[place] for place in places], taken(self.parts), context)

    def of_judged_prompts(self, samples: Sequence[Sample]) -> tuple[list[Sample], Self]:
        """Without the prompts of which a completion has no reward, since a judge gave no verdict."""
        groups = [own for own in groups_of(samples) if not any(math.isnan(self.totals[p]) for p in own)]
        if not (places := sorted(place for group in groups for place in group)):
            raise JudgeFailed(
                "the judge left every prompt of this step without a verdict.",
                "Raise --batch_size, or use a judge that fails less often.",
            )
        return [samples[place] for place in places], self if len(places) == len(samples) else self.take(
            places
        )

    def constants(self) -> dict[str, float]:
        """The parts that gave several completions a number, and all the same one."""
        given = {name: [own for own in values if own is not None] for name, values in self.parts.items()}
        return {name: values[0] for name, values in given.items() if len(values) > 1 == len(set(values))}

    def with_eos_penalty(self, samples: Sequence[Sample], penalty: float) -> Self:
        cut = (not sample.completion.finished for sample in samples)
        return replace(
            self, totals=[total - penalty * off for total, off in zip(self.totals, cut, strict=True)]
        )

    def means(self) -> dict[str, float]:
        """Of each part, over the completions that it applies to, and of what the functions logged."""
        given = {
            f"reward/{name}": [v for v in values if v is not None] for name, values in self.parts.items()
        }
        logged = {f"custom/{name}": values for name, values in self.context.metrics.items()}
        return {name: fmean(values) for name, values in (given | logged).items() if values}

    def of_completion(self, place: int) -> dict[str, Any]:
        parts = {name: _or_none(values[place]) for name, values in self.parts.items()}
        return {"reward": _or_none(self.totals[place]), **({"rewards": parts} if parts else {})}


def judged_places(rewards: Sequence[float], others: Sequence[float]) -> list[int]:
    """Of two policies' completions, the places where a judge left neither without a reward."""
    places = [
        place for place, both in enumerate(zip(rewards, others, strict=True)) if not math.isnan(sum(both))
    ]
    if not places:
        raise JudgeFailed("the judge gave no verdict on any prompt.", "See the warnings above for why.")
    return places


def _or_none(reward: float | None) -> float | None:
    return None if reward is None or math.isnan(reward) else reward


class CombinedReward:
    """All the rewards of a command, weighted and added up."""

    def __init__(
        self,
        sources: Sequence[RewardSource],
        weights: Sequence[float] | None,
        eos_penalty: float,
        distributed: Distributed,
    ) -> None:
        self.sources = _by_name(sources)
        self._weights = weights or [1.0] * len(sources)
        self._penalty, self._distributed = eos_penalty, distributed

    @property
    def noted(self) -> dict[str, dict[str, int]]:
        return {name: source.noted for name, source in self.sources.items() if source.noted}

    @property
    def scorers(self) -> list[str]:
        """As `name@fingerprint`, by which a model remembers what it was trained against."""
        return [f"{source.name}@{source.fingerprint}" for source in self.sources.values()]

    @property
    def identities(self) -> list[str]:
        """What must stay the same when a job is resumed."""
        return [source.identity for source in self.sources.values()]

    def __call__(self, samples: Sequence[Sample], context: RewardContext) -> Rewards:
        """Each process rewards its share of the prompts, with all their completions."""
        distributed, groups = self._distributed, groups_of(samples)
        if distributed.world_size == 1:
            return self._reward(samples, context)
        shares = [
            [place for group in own for place in groups[group]]
            for own in distributed.partition([*map(len, groups)])
        ]
        own = shares[distributed.rank]
        opponents = [context.opponents[place] for place in own] if context.opponents else None

        def of_the_share() -> Rewards | None:
            rewards = (
                self._reward([samples[p] for p in own], replace(context, opponents=opponents))
                if own
                else None
            )
            return rewards and replace(rewards, context=replace(rewards.context, opponents=None))

        return Rewards.joined(
            [pair for pair in zip(shares, distributed.on_each(of_the_share), strict=True) if pair[1]]
        )

    def _reward(self, samples: Sequence[Sample], context: RewardContext) -> Rewards:
        started = {name: source.start(samples, context) for name, source in self.sources.items()}
        parts = {name: finish() for name, finish in started.items()}
        totals = []
        for sample, values in zip(samples, zip(*parts.values(), strict=True), strict=True):
            terms = [w * value for w, value in zip(self._weights, values, strict=True) if value is not None]
            if not terms:
                raise RewardFailed(
                    f"{' and '.join(parts)} returned None for {sample.where}, so it has no reward.",
                    "Have at least one reward give every completion a number.",
                )
            totals.append(sum(terms))
        return Rewards(totals, parts, context).with_eos_penalty(samples, self._penalty)


def _by_name(sources: Sequence[RewardSource]) -> dict[str, RewardSource]:
    seen: Counter[str] = Counter()
    named = {}
    for source in sources:
        seen[source.name] += 1
        named[source.name + (f"#{seen[source.name]}" if seen[source.name] > 1 else "")] = source
    return named


@dataclass
class RewardNormalizer:
    """Normalises and clips rewards before they are trained on."""

    normalise: bool
    clip: float | None
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean, over all rewards so far."""

    def __call__(self, rewards: Tensor) -> Tensor:
        if self.normalise:
            for reward in rewards.tolist():  # Welford's update, which is exact for equal rewards
                self.count += 1
                distance = reward - self.mean
                self.mean += distance / self.count
                self.squares += distance * (reward - self.mean)
            deviation = (self.squares / self.count) ** 0.5
            varies = deviation > 1e-6 * abs(self.mean)
            rewards = (rewards - self.mean) / deviation if varies else torch.zeros_like(rewards)
        return rewards if self.clip is None else rewards.clamp(-self.clip, self.clip)
