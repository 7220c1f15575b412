"""Reward functions on the completions that the data has, for `eval` and `score` without a model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from preftune.data.examples import Example, Pair
from preftune.data.transcripts import last_completion
from preftune.data.trees import Item, Tokens, Tree
from preftune.distributed import Distributed
from preftune.generation.generator import Completion, Sample, in_parts
from preftune.methods.base import Batch
from preftune.progress import progress
from preftune.rewards.combined import CombinedReward, RewardContext
from preftune.rewards.loading import function_rewards

_NO_TOKENS = Tree(Tokens.of([], scored=False).ids, ())


class GivenRewards:
    def __init__(self, functions: list[Any], examples: Sequence[Example]) -> None:
        self._examples, self._each = examples, 2 if isinstance(examples[0], Pair) else 1
        sources = function_rewards(functions, has_tokens=False)
        for source in sources:
            source.check(examples, self._each)
        self._reward = CombinedReward(sources, None, 0, Distributed())

    def by_example(self) -> Iterator[list[float]]:
        """The sum over the functions, for each of its completions."""
        each = self._each
        with progress("scoring", len(self._examples)) as advance:
            for part in in_parts(self._examples, each):
                samples = [sample for example in part for sample in _samples(example)]
                totals = self._reward(samples, RewardContext()).totals
                yield from (totals[start : start + each] for start in range(0, len(totals), each))
                advance(len(part), "")

    def batch(self) -> Batch:
        scores = torch.tensor(list(self.by_example()), dtype=torch.float64)
        return Batch(self._examples, scores, torch.ones_like(scores))


def _samples(example: Example) -> Iterator[Sample]:
    for given in example.completions:
        completion = Completion(given if isinstance(given, str) else last_completion(example.prompt, given))
        completion.prompt, completion.ids = example.prompt, []
        completion.finished = given not in example.unfinished
        yield Sample(Item(example, _NO_TOKENS), completion, [], str(completion), continues=False)
