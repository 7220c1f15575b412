"""Two policies' completions to the same prompts, side by side."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor

from preftune.config.decoding import DecodingOptions
from preftune.config.recipes import absolute
from preftune.config.sampling import listed
from preftune.console import say
from preftune.data.layouts.columns import Columns
from preftune.data.references import likely_column, reference_of
from preftune.errors import BadRow
from preftune.evaluation.collapse import describe_faults, units_of_matches
from preftune.evaluation.history import History
from preftune.evaluation.intervals import Estimate
from preftune.evaluation.policy import PolicyGenerator
from preftune.evaluation.win_rates import describe_wins
from preftune.generation.generator import Sample, in_parts, text_metrics
from preftune.kinds import Metrics
from preftune.models.scoring.choice import load_checked_reference, why_not_a_reference
from preftune.models.scoring.scorer import Scorer, score_all
from preftune.naming import short_name
from preftune.progress import progress
from preftune.rewards.api.reward import ApiJudgeReward, api_judge_in
from preftune.rewards.combined import CombinedReward, RewardContext, judged_places
from preftune.rewards.judges import JudgeReward
from preftune.tensors import wins


class Match(NamedTuple):
    own: Sample
    baseline: Sample
    reward: float
    baseline_reward: float
    kl: float | None = None

    @classmethod
    def of(cls, own: Sample, baseline: Sample, reward: float, baseline_reward: float) -> "Match":
        """A model's score of one text can differ by rounding with its place in the batch."""
        same = own.completion.ids == baseline.completion.ids and own.completion == baseline.completion
        return cls(own, baseline, reward, reward if same else baseline_reward)

    def as_dict(self) -> dict[str, Any]:
        return self.own.as_dict() | {
            "reward": self.reward,
            "baseline_completion": str(self.baseline.completion),
            "baseline_finished": self.baseline.completion.finished,
            "baseline_reward": self.baseline_reward,
            **({"baseline_turns": self.baseline.episode.turns} if self.baseline.episode else {}),
        }


def describe_matches(matches: Sequence[Match], references: Sequence[Sample] = ()) -> Metrics:
    own, baselines = [match.own for match in matches], [match.baseline for match in matches]
    units = units_of_matches(own, baselines)
    rewards = np.array([[match.reward, match.baseline_reward] for match in matches])
    outcomes, difference = wins(torch.tensor(rewards)).numpy(), Estimate.mean(rewards[:, 0] - rewards[:, 1])
    sizes = np.array([[len(side.plain.strip()) for side in (match.own, match.baseline)] for match in matches])
    metrics = describe_faults(own, baselines, units, references) | {
        "prompts": len({str(match.own.example.prompt) for match in matches}),
        **describe_wins(outcomes, sizes, units),
        "reward": fmean(rewards[:, 0]),
        "baseline_reward": fmean(rewards[:, 1]),
        "reward_difference": difference.value,
        "reward_difference_interval": difference.interval(units),
    }
    gaps = [side[:, 0] - side[:, 1] for side in (rewards, sizes)]
    if all(np.ptp(gap) for gap in gaps):
        metrics["length_correlation"] = float(spearmanr(*gaps).statistic)

    if matches[0].kl is not None:
        kl = Estimate.mean([match.kl or 0.0 for match in matches])
        metrics |= {"kl": kl.value, "kl_interval": kl.interval(units)}
    return metrics | text_metrics(own) | {f"baseline_{k}": v for k, v in text_metrics(baselines).items()}


def describe_scorers(reward: CombinedReward, trained_against: Sequence[str]) -> Metrics:
    """`trained_against` are the scorers that the model learnt from, as `name@fingerprint`."""
    known = {scorer.rpartition("@")[2] for scorer in trained_against}
    names_and_marks = [scorer.rpartition("@")[::2] for scorer in reward.scorers]
    judges = [own for own in reward.sources.values() if isinstance(own, JudgeReward | ApiJudgeReward)]
    return {
        "scored_by": [name for name, _ in names_and_marks],
        "trained_against": [name for name, mark in names_and_marks if mark in known],
        **({"share_a": judges[0].share_a} if judges else {}),
        **({"judge": own.judge.conclude()} if (own := api_judge_in(reward)) else {}),
    }


def references_of(policy: PolicyGenerator, columns: Columns) -> list[Sample]:
    """The rows' own completions, if they have any, as if the policy had given them."""
    column, processor, samples = likely_column(policy.examples, columns), policy.spec.processor, []
    for prompt in policy.prompts.values() if column else ():
        with suppress(BadRow):
            ids = processor.vocabulary.encode(reference_of(prompt.example, str(column))).ids.tolist()
            samples.append(Sample.of(prompt, processor, [*ids, policy.spec.end_ids[0]][: policy.budgets[-1]]))
    return samples


def compare_policies(
    policy: PolicyGenerator, baseline: PolicyGenerator, reward: CombinedReward
) -> list[Match]:
    """Both complete the same prompts, one in memory at a time, and the reward scores both."""
    options, spec, info = policy.options, policy.spec, baseline.spec.info
    obstacle = why_not_a_reference(info, spec)
    if obstacle:
        say("note", f"there is no KL, since {info.name} {obstacle}")
    # On copies, so that each one's weights are let go afterwards.
    samples, log_probs = _completions(
        replace(policy), list(baseline.prompts), "generating with the model", scored=not obstacle
    )
    baselines, _ = _completions(
        replace(baseline), list(baseline.prompts), "generating with the baseline", scored=False
    )
    if log_probs is None:
        return rate_matches(samples, baselines, reward)
    ratios = log_probs - _log_probs(load_checked_reference(info, spec, options), samples, options)
    matches = rate_matches(samples, baselines, reward)
    return [match._replace(kl=ratio) for match, ratio in zip(matches, ratios.tolist(), strict=True)]


def rate_matches(
    samples: Sequence[Sample], baselines: Sequence[Sample], reward: CombinedReward
) -> list[Match]:
    matches: list[Match] = []
    with progress("rating", len(samples)) as advance:
        for own, theirs in zip(in_parts(samples, 2), in_parts(baselines, 2), strict=True):
            totals = reward([*own, *theirs], RewardContext(opponents=[*theirs, *own])).totals
            matches += map(Match.of, own, theirs, totals, totals[len(own) :])
            advance(len(own), "")
    return matches


def judged(matches: list[Match]) -> list[Match]:
    """Without those on which a judge gave no verdict."""
    rewards = [match.reward for match in matches], [match.baseline_reward for match in matches]
    return [matches[place] for place in judged_places(*rewards)]


def _completions(
    policy: PolicyGenerator, numbers: list[int], label: str, *, scored: bool
) -> tuple[list[Sample], Tensor | None]:
    options, prompts = policy.options, [policy.prompts[number] for number in numbers]
    samples = policy.generator.generate_all(prompts, numbers, options.num_samples, label)
    return samples, _log_probs(policy.scorer, samples, options) if scored else None


def _log_probs(scorer: Scorer, samples: list[Sample], options: DecodingOptions) -> Tensor:
    scorer.temperature = options.temperature or 1.0
    with scorer.patched():
        return score_all(scorer, [sample.item for sample in samples], "scoring").totals[:, 0]


def named_in_its_recipe(run: History | None, options: DecodingOptions) -> list[str]:
    """Those of the scorers that the policy learnt from, for a run that recorded no fingerprints."""
    recipe = run.options if run and run.is_online else {}
    earlier = [
        *listed(recipe.get("reward_model")),
        *listed(recipe.get("reward_function")),
        recipe.get("judge"),
    ]
    now = [*listed(options.reward_model), *listed(options.reward_function), options.judge]
    return [
        short_name(name.rpartition(":")[2], name)
        for name in now
        if isinstance(name, str) and absolute(name) in earlier
    ]
