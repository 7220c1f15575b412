"""A judge as a reward: the probability that a reply wins, as the mean over both orders."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from preftune.console import say
from preftune.data import transcripts
from preftune.data.cells import column_value
from preftune.data.columns import Columns
from preftune.data.examples import Example, Pair, recast
from preftune.data.fields import read_text
from preftune.data.replies import Sample, groups_of
from preftune.errors import BadRow, PreftuneError
from preftune.models.locating import locate
from preftune.models.origin import require_role
from preftune.options.sampling import RewardOptions
from preftune.rewards.base import Occasion, Values
from preftune.rewards.rater import Rater


class JudgeReward(Rater):
    def __init__(self, options: RewardOptions, columns: Columns) -> None:
        origin = locate(options.judge, None, options.trust_remote_code)
        if origin.role in ("reward", None):
            raise PreftuneError(
                f"{origin.name} cannot write a verdict.",
                "Name a reward model in --reward_model, not in --judge.",
            )
        require_role(origin, "judge")
        super().__init__(origin, "judge", options, columns)
        self._reference_column = options.reference_column
        self._likely_columns = [*map(columns.column_of, ("completion", "chosen")), "reference"]

    def check(self, examples: Sequence[Example], replies_each: int) -> None:
        if not self._reference_column and replies_each == 1:
            present = (
                name for name in self._likely_columns if column_value(examples[0].row, name) is not None
            )
            self._reference_column = next(present, None)
            if not self._reference_column:
                raise PreftuneError(
                    "the judge has nothing to compare a prompt's one reply with.",
                    "Name a column of answers in --reference_column, or sample several replies each.",
                )
            say("note", f"the judge compares each reply with the column {self._reference_column}")
        answers = [self._reference(example) if self._reference_column else "" for example in examples]
        self.try_on([_pair(example, answer, "") for example, answer in zip(examples, answers, strict=True)])

    def score(self, samples: Sequence[Sample], occasion: Occasion) -> Values:
        if self._reference_column:
            return self._chances([self._against_reference(sample) for sample in samples])
        if occasion.rivals:
            rivals = zip(samples, occasion.rivals, strict=True)
            return self._chances([_pair(own.example, own.plain, rival.plain) for own, rival in rivals])
        matches = [match for group in groups_of(samples) for match in combinations(group, 2)]
        pairs = [_pair(samples[a].example, samples[a].plain, samples[b].plain) for a, b in matches]
        results: list[list[float]] = [[] for _ in samples]
        for (first, second), chance in zip(matches, self._chances(pairs) if pairs else [], strict=True):
            results[first].append(chance)
            results[second].append(1 - chance)
        return [fmean(chances or [0.5]) for chances in results]

    def _chances(self, pairs: list[Pair]) -> list[float]:
        return self.rate(pairs)[:, ::2].exp().mean(1).tolist()

    def _against_reference(self, sample: Sample) -> Pair:
        """Both begin with the same white space, so that it cannot tell the judge which is which."""
        reference = self._reference(sample.example)
        space = reference.removesuffix(reference.lstrip())
        return _pair(sample.example, space + sample.plain.lstrip(), reference)

    def _reference(self, example: Example) -> str:
        assert self._reference_column
        try:
            answer = read_text(self._reference_column, column_value(example.row, self._reference_column))
        except BadRow as error:
            raise PreftuneError(
                f"{example.row.where}: {error.problem}", f"{error.remedy}, or correct --reference_column."
            ) from None
        if isinstance(answer, str) and not transcripts.find_turns(answer):
            return answer
        return transcripts.last_reply("", answer) if answer else ""


def _pair(example: Example, first: str, second: str) -> Pair:
    return recast(Pair, example, chosen=first, rejected=second)
