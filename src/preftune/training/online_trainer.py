"""The trainer of the online methods: a step samples completions, rewards them, and then updates on them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from preftune.console import say
from preftune.data.processors.prompts import completion_budgets
from preftune.data.trees import Item
from preftune.errors import PreftuneError
from preftune.evaluation.comparison import Match, describe_matches
from preftune.evaluation.diagnostics import OnlineMonitor
from preftune.evaluation.intervals import Estimate, units_of
from preftune.generation.generator import (
    Episode,
    Generator,
    Sample,
    SamplerFactory,
    SamplingParams,
    groups_of,
    text_metrics,
)
from preftune.kinds import Metrics
from preftune.methods.base import Losses, MetricSums
from preftune.methods.online import OnlineMethod, Rollout, all_equal, overlong_penalty
from preftune.models.devices import Compute
from preftune.models.scoring.scorer import Scorer, Scores, require_finite, score_tokens
from preftune.models.scoring.value_head import load_value_head
from preftune.rewards.api.reward import api_judge_in
from preftune.rewards.combined import CombinedReward, RewardContext, RewardNormalizer, Rewards, judged_places
from preftune.run_format import MONITOR, NORMALIZER, ONLINE_STATE, from_stored, to_stored
from preftune.tensors import to_device
from preftune.training.checkpoints import State
from preftune.training.engines.runtime import shards_weights
from preftune.training.initial_weights import InitialWeights
from preftune.training.result import Run
from preftune.training.rollouts import Rollouts
from preftune.training.setup import RunSetup
from preftune.training.trainer import StepOutput, Trainer

_SHUFFLE = 4  # keeps these random numbers apart from the plan's and the generator's
_TARGET_KL_LEEWAY = 1.5


class OnlineTrainer(Trainer):
    method: OnlineMethod
    reward: CombinedReward

    def __init__(
        self,
        method: OnlineMethod,
        run: RunSetup,
        prompts: Sequence[Item],
        eval_prompts: Sequence[Item],
        make_sampler: SamplerFactory,
        reward: CombinedReward,
    ) -> None:
        super().__init__(
            method, replace(run, scorers=reward.scorers), prompts, eval_prompts, make_sampler, reward
        )

    # Setting up

    def _before_loading(self, stored: State) -> None:
        method, state = self.method, from_stored(ONLINE_STATE, stored)
        self._ref_model = self.resume.check_reference(self.run.load_ref_model(method))
        self._kl_coef = state.get("kl_coef", method.initial_kl_coef)
        statistics = from_stored(NORMALIZER, state.get("normalizer", {}))
        self._normalizer = RewardNormalizer(method.normalize_rewards, method.reward_clip, **statistics)
        self._monitor = OnlineMonitor(**from_stored(MONITOR, state.get("monitor", {})))
        initial = zip(self.eval_dataset, state.get("initial_completions", []), strict=False)
        self._initial_samples = [Sample.of(prompt, self.spec.processor, ids) for prompt, ids in initial]
        for place, episode in enumerate(state.get("initial_episodes", [])):
            self._initial_samples[place] = self._initial_samples[place].in_episode(Episode(*episode))
        self._initial_rewards: list[float] = state.get("initial_rewards", [])
        self._earlier_reward_notes: dict[str, dict[str, int]] = state.get("reward_notes", {})
        if state.get("scorers", self.reward.scorers) != self.reward.scorers:
            say("warning", "a reward function's code has changed since the checkpoint")

    def _make_scorer(self, compute: Compute) -> Scorer:
        is_own_reference = self.method.needs_reference and not self._ref_model
        sharded = shards_weights(self.method, self.distributed)
        self._initial_weights = InitialWeights(self.model, sharded=sharded) if is_own_reference else None
        scorer = super()._make_scorer(compute)
        scorer.temperature = self.method.temperature
        if self.method.has_value_head:
            scorer.value_head = load_value_head(scorer.model, self.spec.info)
        return scorer

    def _after_loading(self) -> None:
        method = self.method
        if self._ref_model:
            self._ref_model.temperature = method.temperature
            own = self._ref_model.compute  # its budget was fitted before the policy took its memory
            own.max_batch_tokens = min(own.max_batch_tokens, self.scorer.compute.max_batch_tokens)
        self.engine.gather_weights()
        budgets = completion_budgets(method, self.spec.processor)
        params = SamplingParams(method.temperature, method.top_k, method.top_p)
        generator = Generator(self.sampler, self.spec, params, method.seed, budgets)
        self.rollouts = Rollouts(generator, self.run.conversation, self.engine)
        self.generator = self.rollouts.generator
        if self.rollouts.server:
            self._on_close.callback(self.rollouts.server.close)

    # A step

    def training_step(self, rows: list[int]) -> StepOutput:
        method, step = self.method, self.state.step + 1
        each = method.completions_per_prompt
        samples, stale = self.rollouts.of_step(self._prompts(rows), rows, step, each, self.updates)
        if (
            method.overlap_rollouts
            and self.rollouts.server
            and (later := next(islice(self.plan.batches(), step, None), None))
        ):
            self.rollouts.start(self._prompts(later), later, step + 1, each, self.updates)
        drawn = self._rewarded(samples)
        if method.sampling_rounds == 1:
            return self.train_on(*drawn, stale=stale)
        return self.train_on(*self._with_varied_groups(*drawn, rows), stale=stale, drawn=drawn)

    def _rewarded(self, samples: list[Sample]) -> tuple[list[Sample], Rewards]:
        return self.reward(samples, self._reward_context()).of_judged_prompts(samples)

    def _prompts(self, rows: list[int]) -> list[Item]:
        return [self.dataset[row] for row in rows]

    def _with_varied_groups(
        self, samples: list[Sample], rewards: Rewards, rows: list[int]
    ) -> tuple[list[Sample], Rewards]:
        """Dynamic sampling (Yu et al. 2025, eq. 11). If no group's rewards differ, the first batch stays."""
        method, step, first = self.method, self.state.step + 1, (samples, rewards)
        wanted, unused = len(groups_of(samples)), self.plan.spare_rows(step, rows)
        kept, shares = list[Sample](), list[tuple[list[int], Rewards]]()
        for rounds in range(1, method.sampling_rounds + 1):
            totals = torch.tensor(rewards.totals, dtype=torch.float64)
            varied = [group for group in groups_of(samples) if not all_equal(totals[group])][:wanted]
            places, wanted = [place for group in varied for place in group], wanted - len(varied)
            shares.append(([*range(len(kept), len(kept) + len(places))], rewards.take(places)))
            kept += [samples[place] for place in places]
            if not wanted or not unused or rounds == method.sampling_rounds:
                break
            more, unused = unused[: len(rows)], unused[len(rows) :]
            samples, _ = self.rollouts.of_step(
                self._prompts(more), more, step, method.completions_per_prompt, self.updates
            )
            samples, rewards = self._rewarded(samples)
        return (kept, Rewards.joined(shares)) if kept else first

    def train_on(
        self,
        samples: Sequence[Sample],
        rewards: Rewards,
        *,
        stale: bool = False,
        drawn: tuple[Sequence[Sample], Rewards] | None = None,
    ) -> StepOutput:
        """The rest of a step, once its completions have their rewards.

        They are `stale` if earlier weights sampled them. If they were picked, `drawn` is what to log.
        """
        method, groups, normalizer = self.method, groups_of(samples), replace(self._normalizer)
        total_rewards, metrics = torch.tensor(rewards.totals, dtype=torch.float64), dict[str, Any]()
        if method.overlong_buffer:
            branches, budget = (
                [sample.item.tree.branches[0] for sample in samples],
                self.generator.budgets[-1],
            )
            lengths = [len(branch) - branch.completion_start for branch in branches]
            penalties = [overlong_penalty(length, budget, method.overlong_buffer) for length in lengths]
            total_rewards, metrics["overlong_penalty"] = (
                total_rewards - torch.tensor(penalties),
                fmean(penalties),
            )
        from_sampler = self.can_use_sampler_outputs(samples, total_rewards)
        rollout = self.compute_rollout(samples, from_sampler=from_sampler)
        if self.rollouts.server and all(sample.sampler_outputs for sample in samples):
            rollout, metrics["sampler_logp_gap"] = self._corrected_for_the_server(
                rollout, samples, stale=stale
            )
        rollout, of_advantages = method.compute_advantages(
            rollout, normalizer(total_rewards), groups, self._kl_coef
        )
        with self._apply_patches():
            losses, grad_norms = self._optimize(samples, groups, rollout, replace_old=from_sampler)
        self._normalizer = normalizer  # only now, so that a step that fails leaves no trace

        metrics = self._rollout_metrics(*drawn or (samples, rewards), rollout) | of_advantages | metrics
        metrics |= {"updates": len(grad_norms)} | _equal_groups(*drawn or (samples, rewards))
        metrics |= {"trained_groups": len(groups)} if drawn else {}
        self._monitor.observe(metrics, (drawn[1] if drawn else rewards).constants())
        self._kl_coef = method.next_kl_coef(self._kl_coef, metrics.get("kl", 0), len(samples))
        losses.add(MetricSums.of_means(metrics))
        trees = [sample.item.tree for sample in samples]
        logged = self._sample_lines(samples[: method.logged_samples], rewards, rollout)
        return StepOutput(losses, trees, grad_norms[-1] if grad_norms else None, logged)

    def _corrected_for_the_server(
        self, rollout: Rollout, samples: Sequence[Sample], *, stale: bool
    ) -> tuple[Rollout, float]:
        """With truncated importance weights (Yao et al. 2025), and the mean gap per token."""
        gaps = rollout.log_probs - _sampler_outputs(samples)[0]
        gap = float(gaps[rollout.mask].abs().mean())
        if self.rollouts.server and self._samples_whole_distribution and not stale:
            self.rollouts.server.require_close(gap)
        return replace(rollout, weights=gaps.exp().clamp(max=self.method.vllm_importance_sampling_cap)), gap

    @property
    def _samples_whole_distribution(self) -> bool:
        return not self.method.top_k and self.method.top_p == 1

    def can_use_sampler_outputs(self, samples: Sequence[Sample], rewards: Tensor) -> bool:
        """Whether the sampler's log-probabilities and values can be the old ones, saving a forward pass.

        The first mini-batch must be the whole batch, without dropout. Not if all rewards are equal, since
        whitening would then amplify the sampler's rounding noise.
        """
        method = self.method
        if self.rollouts.server or not (self._samples_whole_distribution and method.takes_sampler_log_probs):
            return False
        one_update = (method.mini_batch_size or len(samples)) >= len(
            samples
        ) and self.distributed.world_size == 1
        all_trained = all(
            s.sampler_outputs and method.keeps_completion(finished=s.completion.finished) for s in samples
        )
        # Before any update the policy is its reference, so one forward pass gives both anyway.
        return one_update and all_trained and self._no_dropout and self.updates > 0 and not all_equal(rewards)

    @property
    def _no_dropout(self) -> bool:
        return self.method.disable_dropout and not self.method.has_adapter_dropout

    def compute_rollout(self, samples: Sequence[Sample], *, from_sampler: bool = False) -> Rollout:
        """Log-probabilities and values before any update, and the reference's log-probabilities."""
        items = [sample.item for sample in samples]
        trees = [item.tree for item in items]
        self.engine.gather_weights()
        with self.scorer.patched():
            log_probs, values = (
                _sampler_outputs(samples) if from_sampler else score_tokens(self.scorer, trees)[1:3]
            )
            require_finite(log_probs, items)
            ref_log_probs = log_probs
            if self._initial_weights and self.updates:
                with self._initial_weights.swapped_in():
                    ref_log_probs = score_tokens(self.scorer, trees).per_token
        if self._ref_model:
            with self._ref_model.patched():
                ref_log_probs = score_tokens(self._ref_model, trees).per_token
            require_finite(ref_log_probs, items, "the reference's")
        lengths = torch.tensor([tree.completion_lengths for tree in trees])
        mask, zeros = torch.arange(log_probs.shape[1]) < lengths, torch.zeros_like(log_probs)
        return Rollout(
            mask, log_probs, ref_log_probs, zeros.clone() if values is None else values, zeros, zeros
        )

    def _optimize(
        self, samples: Sequence[Sample], groups: list[list[int]], rollout: Rollout, *, replace_old: bool
    ) -> tuple[MetricSums, list[float | None]]:
        """An update for each mini-batch, with its gradient norm.

        With `replace_old`, the first update's log-probabilities and values replace the sampler's as the old
        ones, so that ratios start at exactly 1.
        """
        losses, target_kl = MetricSums(), self.method.target_kl
        grad_norms: list[float | None] = []
        for mini_batch in self._mini_batches(samples, groups):
            rows, idle = self._split_off_idle(mini_batch, rollout)
            items, skipped = ([samples[row].item for row in own] for own in (rows, idle))
            recomputed: list[tuple[list[int], Rollout]] | None = (
                [] if replace_old and not grad_norms else None
            )
            update = self._idle_metrics(skipped, idle, rollout, updated=bool(grad_norms))
            compute_loss = partial(self._token_losses, rollout, rows, recomputed)
            update.add(self.forward_backward(items, compute_loss, skipped))
            for indices, old in recomputed or []:
                rollout.replace_old(indices, old)
            losses.add(update)
            if target_kl and grad_norms and update.means()["step_kl"] > _TARGET_KL_LEEWAY * target_kl:
                break
            grad_norms.append(self.optimizer_step(items))
        return losses, grad_norms

    def _split_off_idle(self, rows: list[int], rollout: Rollout) -> tuple[list[int], list[int]]:
        """The completions that need a backward pass, and the others. One stays, so that Adam still steps."""
        if not (self.method.learns_from_advantages_alone and self._no_dropout):
            return rows, []
        needed = [row for row in rows if rollout.advantages[row].any()] or rows[:1]
        return needed, sorted(set(rows).difference(needed))

    def _idle_metrics(
        self, items: Sequence[Item], rows: list[int], rollout: Rollout, *, updated: bool
    ) -> MetricSums:
        """They still count in the means. Until the step's first update, that takes no forward pass either."""
        if not rows:
            return MetricSums()
        old = rollout.flat_tokens(rows, rollout.mask.device)
        log_probs = old.log_probs
        if updated:
            padded = score_tokens(self.engine.scorer, [item.tree for item in items]).per_token
            log_probs = padded[rollout.mask[rows, : padded.shape[1]]]
        return MetricSums.of([self.method.token_losses(log_probs, None, old)], self.method.num_items(items))

    def _mini_batches(self, samples: Sequence[Sample], groups: list[list[int]]) -> Iterator[list[int]]:
        """Of even sizes. A group's completions stay side by side, to share their prompt."""
        method = self.method
        for epoch in range(method.epochs_per_step):
            random = np.random.default_rng((method.seed, self.state.step + 1, _SHUFFLE, epoch))
            rows = [row for group in random.permutation(len(groups)) for row in groups[group]]
            if rows := [
                row for row in rows if method.keeps_completion(finished=samples[row].completion.finished)
            ]:
                parts = np.array_split(rows, math.ceil(len(rows) / (method.mini_batch_size or len(rows))))
                yield from (part.tolist() for part in parts)

    def _token_losses(
        self,
        rollout: Rollout,
        mini_batch: list[int],
        recomputed: list[tuple[list[int], Rollout]] | None,
        indices: list[int],
        scores: Scores,
    ) -> Losses:
        rows, device = [mini_batch[index] for index in indices], scores.per_token.device
        real_tokens = to_device(np.flatnonzero(rollout.mask[rows, : scores.per_token.shape[1]]), device)
        log_probs = scores.per_token.flatten().index_select(0, real_tokens)
        values = None if scores.values is None else scores.values.flatten().index_select(0, real_tokens)
        old = rollout.flat_tokens(rows, device)
        if recomputed is not None:
            old = replace(
                old, log_probs=log_probs.detach(), values=old.values if values is None else values.detach()
            )
            recomputed.append((rows, old))
        return self.method.token_losses(log_probs, values, old)

    def _reward_context(self) -> RewardContext:
        return RewardContext(
            self.state.step + 1, self.plan.steps, self.state.step / self.plan.steps_per_epoch
        )

    # Evaluating and logging

    def evaluate(self, *, final: bool) -> Metrics:
        """One completion of each prompt, from the same random numbers every time: only the model differs."""
        generate = partial(
            self.generator.generate_all, rows=range(len(self.eval_dataset)), num_samples=1, label="evaluating"
        )
        samples = self.rollouts.sample(self.eval_dataset, self.updates, generate)
        self._initial_samples = self._initial_samples or samples
        rewards = self.reward(samples, replace(self._reward_context(), opponents=self._initial_samples))
        self._initial_rewards = self._initial_rewards or rewards.totals
        judged = judged_places(rewards.totals, self._initial_rewards)
        initial = [self._initial_samples[place] for place in judged]
        earlier = [self._initial_rewards[place] for place in judged]
        rollout = self.compute_rollout(samples)
        self.log_samples("eval", self._sample_lines(samples, rewards, rollout))

        if len(judged) < len(samples):
            samples, rewards = [samples[place] for place in judged], rewards.take(judged)
            rollout = self.compute_rollout(samples)
        mean = Estimate.mean(rewards.totals)
        gain = mean - Estimate.mean(earlier)
        units = units_of([s.example for s in samples], [s.plain for s in samples])
        metrics = {"n": len(samples), **self._rollout_metrics(samples, rewards, rollout)}
        metrics |= {"reward_interval": mean.interval(units)}
        if not self.state.step:
            return metrics
        matches = list(map(Match.of, samples, initial, rewards.totals, earlier))
        change = {"gain": gain.value, "gain_interval": gain.interval(units)}
        return metrics | change | {"generated": describe_matches(matches)}

    def _rollout_metrics(self, samples: Sequence[Sample], rewards: Rewards, rollout: Rollout) -> Metrics:
        return {
            "reward": fmean(rewards.totals),
            "reward_std": pstdev(rewards.totals),
            **rewards.means(),
            **({"kl": float(rollout.ref_log_ratio.sum(1).mean())} if self.method.needs_reference else {}),
            "entropy": float(-rollout.log_probs[rollout.mask].mean()),
            **text_metrics(samples),
        }

    def _sample_lines(
        self, samples: Sequence[Sample], rewards: Rewards, rollout: Rollout
    ) -> list[dict[str, Any]]:
        lines, kl = [], rollout.ref_log_ratio.sum(1).tolist()
        for index, sample in enumerate(samples):
            custom = {name: own[index] for name, own in rewards.context.columns.items() if index < len(own)}
            line = sample.as_dict() | rewards.of_completion(index)
            line |= {"kl": kl[index]} if self.method.needs_reference else {}
            if line["reward"] is None:
                del line["reward"]
            lines.append(line | ({"custom": custom} if custom else {}))
        return lines

    # Saving

    def _method_state(self) -> State:
        statistics = {name: getattr(self._normalizer, name) for name in NORMALIZER.values()}
        state = {
            "kl_coef": self._kl_coef,
            "normalizer": to_stored(NORMALIZER, statistics),
            "monitor": to_stored(MONITOR, vars(self._monitor)),
        }
        return to_stored(ONLINE_STATE, state | self._data_state())

    def _data_state(self) -> State:
        return {
            "initial_completions": [sample.completion.ids for sample in self._initial_samples],
            "initial_episodes": [list(sample.episode) for sample in self._initial_samples if sample.episode],
            "initial_rewards": self._initial_rewards,
            "reward_notes": self._reward_notes(),
            "scorers": self.reward.scorers,
        }

    def save(self, facts: dict[str, Any]) -> Run:
        if self.dataset and not self.updates:
            raise PreftuneError(
                "nothing was trained on: every completion was truncated by its budget, and masked.",
                "Raise --max_new_tokens, or remove --mask_truncated_completions.",
            )
        facts = facts | {"updates": self.updates, "warnings": list(self._monitor.warnings.values())}
        facts |= {"judge": own.judge.conclude()} if (own := api_judge_in(self.reward)) else {}
        return super().save(facts | ({"reward_inputs": self._reward_notes()} if self.dataset else {}))

    def _reward_notes(self) -> dict[str, dict[str, int]]:
        """How many inputs each reward model has truncated or changed, over the whole run."""
        total_rewards: dict[str, Counter[str]] = defaultdict(Counter)
        for part in (self._earlier_reward_notes, *self.distributed.gather(self.reward.noted)):
            for name, counts in part.items():
                total_rewards[name].update(counts)
        return {name: dict(counts) for name, counts in total_rewards.items()}


def _equal_groups(samples: Sequence[Sample], rewards: Rewards) -> Metrics:
    """Where each prompt has one completion, the step is one group."""
    groups, totals = groups_of(samples), torch.tensor(rewards.totals, dtype=torch.float64)
    compared = groups if len(groups) < len(samples) else [list(range(len(samples)))]
    return {"equal_groups": fmean(all_equal(totals[group]) for group in compared)} if len(samples) > 1 else {}


def _sampler_outputs(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """The sampler's own log-probabilities and values, as [completions, tokens]."""
    rows = [torch.tensor(sample.sampler_outputs).T for sample in samples]
    log_probs, values = pad_sequence(rows, batch_first=True).unbind(2)
    return log_probs, values
