"""A judge as a reward: the probability that a completion wins, as the mean over both orders."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from torch import Tensor

from preftune.config.sampling import RewardOptions
from preftune.console import say
from preftune.data.examples import Example, Pair, recast
from preftune.data.layouts.columns import Columns
from preftune.data.references import likely_column, reference_of
from preftune.errors import BadRow, PreftuneError
from preftune.generation.generator import Sample, groups_of
from preftune.models.loading.info import require_role
from preftune.models.loading.locating import locate
from preftune.rewards.combined import RewardContext, Values
from preftune.rewards.models import ModelReward
from preftune.tensors import wins


class JudgeReward(ModelReward):
    def __init__(self, options: RewardOptions, columns: Columns) -> None:
        info = locate(options.judge, None, options.trust_remote_code)
        if info.role in ("reward", None):
            raise PreftuneError(
                f"{info.name} cannot give a verdict.",
                "Name a reward model in --reward_model, not in --judge.",
            )
        require_role(info, "judge")
        super().__init__(info, "judge", options, columns)
        self._reference_column = options.reference_column
        self._columns = columns
        self._questions, self._said_first = 0, 0.0

    @property
    def share_a(self) -> float | None:
        """How often it has named the first completion so far. Having seen both orders, a fair judge has ½."""
        return self._said_first / self._questions if self._questions else None

    def check(self, examples: Sequence[Example], completions_each: int) -> None:
        if not self._reference_column and completions_each == 1:
            self._reference_column = likely_column(examples, self._columns)
            if not self._reference_column:
                raise PreftuneError(
                    "the judge has nothing to compare a prompt's one completion with.",
                    "Name a column of completions in --reference_column, or sample several completions each.",
                )
            say("note", f"the judge compares each completion with the column {self._reference_column}")
        completions = [self._reference(example) if self._reference_column else "" for example in examples]
        self.try_on(
            [
                _pair(example, completion, "")
                for example, completion in zip(examples, completions, strict=True)
            ]
        )

    def score(self, samples: Sequence[Sample], context: RewardContext) -> Values:
        if self._reference_column:
            return self._chances([self._against_reference(sample) for sample in samples])
        if context.opponents:
            opponents = zip(samples, context.opponents, strict=True)
            return self._chances([_pair(own.example, own.plain, other.plain) for own, other in opponents])
        matches = [match for group in groups_of(samples) for match in combinations(group, 2)]
        pairs = [_pair(samples[a].example, samples[a].plain, samples[b].plain) for a, b in matches]
        results: list[list[float]] = [[] for _ in samples]
        for (first, second), chance in zip(matches, self._chances(pairs), strict=True):
            results[first].append(chance)
            results[second].append(1 - chance)
        return [fmean(chances or [0.5]) for chances in results]

    def _chances(self, pairs: list[Pair]) -> list[float]:
        """Two completions are put to it once, whichever is listed first, and equal completions not at all."""
        keys = [(pair.row, pair.chosen, pair.rejected) for pair in pairs]
        asked: dict[tuple[Any, ...], Pair] = {}
        for (row, first, second), pair in zip(keys, pairs, strict=True):
            if first != second and (row, second, first) not in asked:
                asked[row, first, second] = pair
        chances = {}
        if asked:
            verdicts = self.rate(list(asked.values()))
            self._questions += len(asked)
            self._said_first += len(asked) * order_metrics(verdicts[:, :2], verdicts[:, 2:])["share_a"]
            for (row, first, second), chance in zip(
                asked, verdicts[:, ::2].exp().mean(1).tolist(), strict=True
            ):
                chances[row, first, second], chances[row, second, first] = chance, 1 - chance
        return [chances.get(key, 0.5) for key in keys]

    def _against_reference(self, sample: Sample) -> Pair:
        """Both begin with the same white space, so that it cannot tell the judge which is which."""
        reference = self._reference(sample.example)
        space = reference.removesuffix(reference.lstrip())
        return _pair(sample.example, space + sample.plain.lstrip(), reference)

    def _reference(self, example: Example) -> str:
        assert self._reference_column
        return reference_in(example, self._reference_column)


def reference_in(example: Example, column: str) -> str:
    try:
        return reference_of(example, column)
    except BadRow as error:
        raise PreftuneError(f"{example.row.where}: {error.problem}", f"{error.remedy}.") from None


def _pair(example: Example, first: str, second: str) -> Pair:
    return recast(Pair, example, chosen=first, rejected=second)


def order_metrics(chosen_first: Tensor, chosen_second: Tensor) -> dict[str, float]:
    """From a judge's two verdicts on each pair, as [pairs, 2] with the chosen completion's label in front."""
    first, second = wins(chosen_first).double(), wins(chosen_second).double()
    return {
        "single_order_accuracy": float((first + second).mean() / 2),
        "consistency": float(((first == second) & (first != 0.5)).double().mean()),
        "share_a": float((first + 1 - second).mean() / 2),
    }
