"""What a policy that learns from given completions generates, before training and after."""

import math
from collections.abc import Sequence
from statistics import fmean

from preftune.config.training import EvalSampleOptions
from preftune.data.layouts.columns import Columns
from preftune.data.trees import Item
from preftune.evaluation.collapse import describe_faults, units_of_matches
from preftune.evaluation.comparison import describe_matches, describe_scorers, judged, rate_matches
from preftune.evaluation.generation_eval import GenerationEval
from preftune.generation.generator import Sample, Sampler
from preftune.kinds import Metrics
from preftune.models.loading.spec import ModelSpec
from preftune.rewards.combined import CombinedReward

_SHARE_OF_TRAINING = 0.02
"""Of the tokens that the run trains on, both times together. Generating one costs about twice as much."""
_FEWEST_PROMPTS, _MOST_PROMPTS = 12, 32
_LOWEST_BUDGET, _HIGHEST_BUDGET = 48, 512


class GenerationCheck:
    """On a few held-out prompts, to catch a collapse; with a `reward`, on all of them, for a win rate."""

    def __init__(
        self,
        items: Sequence[Item],
        spec: ModelSpec,
        columns: Columns,
        options: EvalSampleOptions,
        rows_trained: int,
        reward: CombinedReward | None,
        trained_against: Sequence[str],
    ) -> None:
        trees = [item.tree for item in items[:_MOST_PROMPTS]]
        tokens = _SHARE_OF_TRAINING / 2 * rows_trained * fmean(tree.num_tokens for tree in trees)
        prompt = fmean(len(tree.prefix) for tree in trees)
        most = min(max(int(tokens / (prompt + _LOWEST_BUDGET)), _FEWEST_PROMPTS), _MOST_PROMPTS)
        budget = min(max(int(tokens / most - prompt), _LOWEST_BUDGET), _HIGHEST_BUDGET)
        most, budget = (
            (len(items), _HIGHEST_BUDGET) if reward else (max(most, options.logged_samples), budget)
        )
        self.generation = GenerationEval(items, spec, columns, options, most=most, highest_budget=budget)
        self._spec, self._reward, self._trained_against = spec, reward, trained_against
        self.prompts = self.generation.prompts
        self.initial_ids: list[list[int]] = []
        """Of the completions before training. A checkpoint of an earlier release has none."""

    def run(self, sampler: Sampler, *, at_the_start: bool) -> tuple[list[Metrics], Metrics]:
        """Each prompt with its completion and, after the start, how they compare with those at the start."""
        predictions = self.generation.run(sampler)
        lines, samples = [own.as_dict() for own in predictions], [own.sample for own in predictions]
        if at_the_start:
            self.initial_ids = [sample.completion.ids for sample in samples]
        if at_the_start or not self.initial_ids:
            return lines, {}
        initial, references = (
            [
                Sample.of(prompt, self._spec.processor, ids)
                for prompt, ids in zip(self.prompts, own, strict=False)
            ]
            for own in (self.initial_ids, self.generation.reference_ids)
        )
        samples = samples[: len(initial)]
        if not self._reward:
            return lines, describe_faults(samples, initial, units_of_matches(samples, initial), references)
        matches = rate_matches(samples, initial, self._reward)
        rewards = [
            {} if math.isnan(own.reward) else {"reward": own.reward, "baseline_reward": own.baseline_reward}
            for own in matches
        ]
        metrics = describe_scorers(self._reward, self._trained_against)
        metrics |= describe_matches(judged(matches), references)
        return [line | own for line, own in zip(lines, rewards, strict=False)], metrics
