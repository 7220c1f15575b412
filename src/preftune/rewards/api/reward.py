"""A judge behind an API as a reward from 0 to 1. Where it gave no verdict, the reward is NaN."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from preftune.config.sampling import RewardOptions
from preftune.data.examples import Example, Text
from preftune.generation.generator import Sample, groups_of
from preftune.kinds import Metrics
from preftune.rewards.api.judge import ApiJudge, Ranking
from preftune.rewards.api.questions import HIGHEST, LOWEST
from preftune.rewards.combined import CombinedReward, RewardContext, RewardSource, Values
from preftune.rewards.judges import reference_in

_PROMPTS_TO_FORECAST = 1000


class ApiJudgeReward(RewardSource):
    def __init__(self, options: RewardOptions, processes: int, *, dry_run: bool) -> None:
        self.judge = ApiJudge(str(options.judge), options, processes)
        self.name, self.fingerprint = self.judge.name, self.judge.fingerprint
        self._reference_column, self._dry_run, self._each = options.reference_column, dry_run, 1
        if not dry_run:
            self.judge.client.try_out()

    @property
    def share_a(self) -> float | None:
        return self.judge.share_a

    @property
    def noted(self) -> dict[str, int]:
        return {f"judge_{problem}": number for problem, number in self.judge.failures.items()}

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        self._each = completions_each
        for example in examples if self._reference_column else ():
            reference_in(example, str(self._reference_column))

    def start(self, samples: Sequence[Sample], context: RewardContext) -> Callable[[], Values]:
        if self._dry_run:  # they differ, so that the trial's steps have a backward pass
            return lambda: [float(place % 2) for place in range(len(samples))]
        return lambda: [math.nan if own is None else own for own in self._results(samples, context)]

    def forecast(self, prompts: Sequence[Example], each: int, budget: int, times: float = 1) -> Metrics:
        """For `each` completions that use all of their `budget` of tokens."""
        sample = prompts[:: len(prompts) // _PROMPTS_TO_FORECAST + 1]
        stand_ins = [f"{number:4}" + "word" * (budget - 1) for number in range(max(each, 2))]
        shown, rounds = (stand_ins[:2], each) if self._reference_column else (stand_ins[:each], 1)
        groups = ((example, shown) for example in sample)
        return self.judge.forecast(groups, times * rounds * len(prompts) / max(1, len(sample)))

    def _results(self, samples: Sequence[Sample], context: RewardContext) -> Values:
        judge = self.judge
        if column := self._reference_column:
            return self._against([(own, reference_in(own.example, column)) for own in samples])
        if context.opponents:
            return self._against([*zip(samples, map(_shown, context.opponents), strict=True)])
        if self._each == 1:
            scores = judge.map(lambda own: judge.score(own.example, _shown(own)), samples)
            return [own.value and (own.value - LOWEST) / (HIGHEST - LOWEST) for own in scores]
        groups, results = groups_of(samples), dict[int, float | None]()
        for group, ranking in zip(groups, [*judge.map(partial(self._rank, samples), groups)], strict=True):
            results |= {place: ranking.share_beaten(number) for number, place in enumerate(group)}
        return [results[place] for place in range(len(samples))]

    def _rank(self, samples: Sequence[Sample], group: list[int]) -> Ranking:
        return self.judge.rank(samples[group[0]].example, [_shown(samples[place]) for place in group])

    def _against(self, matches: list[tuple[Sample, Text]]) -> Values:
        """Two completions are put to it once, whichever is listed first."""
        keys = [(own.example.row, str(_shown(own)), str(other)) for own, other in matches]
        asked = {}
        for (row, first, second), match in zip(keys, matches, strict=True):
            if (row, second, first) not in asked:
                asked[row, first, second] = match
        verdicts = self.judge.map(
            lambda match: self.judge.compare(match[0].example, _shown(match[0]), match[1]), [*asked.values()]
        )
        results = {}
        for (row, first, second), verdict in zip(asked, [*verdicts], strict=True):
            results[row, second, first] = None if verdict.result is None else 1 - verdict.result
            results[row, first, second] = verdict.result
        return [results[key] for key in keys]


def _shown(sample: Sample) -> Text:
    return sample.episode.turns if sample.episode else sample.plain


def api_judge_in(reward: CombinedReward | None) -> ApiJudgeReward | None:
    sources = reward.sources.values() if reward else ()
    return next((own for own in sources if isinstance(own, ApiJudgeReward)), None)
