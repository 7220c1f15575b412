"""From rewarded replies to updates. The commands and the step API share it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from preftune.data.prompts import reply_budgets
from preftune.data.replies import Sample, groups_of
from preftune.errors import PreftuneError
from preftune.evaluation.replies import describe_replies, sample_rows
from preftune.evaluation.text import Figures
from preftune.methods.base import Losses
from preftune.methods.online import OnlineMethod, Rollout, all_equal
from preftune.models.passes import require_finite, score_tokens
from preftune.models.sampling import Distribution
from preftune.models.scorer import Scorer, Scores
from preftune.models.writer import Writer, choose_search
from preftune.rewards.panel import Rewards
from preftune.rewards.shaping import Shaper
from preftune.training.loop import Step
from preftune.training.rig import Rig
from preftune.training.tally import Tally
from preftune.training.watch import Watch

_MINI_BATCHES = 4  # keeps their random numbers apart from the plan's and the writer's
_KL_LEEWAY = 1.5


class Reinforcer:
    def __init__(self, rig: Rig, method: OnlineMethod, named_reference: Scorer | None) -> None:
        self.rig, self.method = rig, method
        self._named_reference, blueprint, resumed = named_reference, rig.blueprint, rig.resumed
        if named_reference:
            named_reference.temperature = method.temperature
        rig.engine.gather()
        search = choose_search(
            rig.model, blueprint, rig.scorer.compute, Distribution(method.temperature), beams=1
        )
        self._writer = Writer(search, blueprint, method.seed, reply_budgets(method, blueprint.feeder))
        self._shaper = Shaper(method.normalize_rewards, method.reward_clip, **resumed.get("rewards_seen", {}))
        self._watch = Watch(**resumed.get("watch", {}))
        self._kl_weight = resumed.get("kl_weight", method.kl_weight)

    def writer(self) -> Writer:
        self.rig.engine.gather()
        return self._writer

    def state(self) -> dict[str, Any]:
        seen = {name: getattr(self._shaper, name) for name in ("count", "mean", "squares")}
        return {"kl_weight": self._kl_weight, "rewards_seen": seen, "watch": vars(self._watch)}

    def step(self, number: int, samples: Sequence[Sample], rewards: Rewards) -> Step:
        method, groups = self.method, groups_of(samples)
        totals = torch.tensor(rewards.totals, dtype=torch.float64)
        rollout, shaper = self._score(samples), replace(self._shaper)
        rollout, figures = method.assess(rollout, shaper.shaped(totals), groups, self._kl_weight)
        with self.rig.engaged():
            tally, norms = self._learn(number, samples, groups, rollout)
        self._shaper = shaper  # only now, so that a step that fails leaves no trace

        compared = groups if len(groups) < len(samples) else [list(range(len(samples)))]
        equal = sum(all_equal(totals[group]) for group in compared) / len(compared)
        figures = self._describe(samples, rewards, rollout) | figures | {"updates": len(norms)}
        figures |= {"equal_groups": equal} if len(samples) > 1 else {}
        self._watch.see(figures)
        self._kl_weight = method.next_kl_weight(self._kl_weight, figures.get("kl", 0), len(samples))
        logged = sample_rows(samples[: method.logged_samples], rewards, self._kl(rollout))
        tally.add(Tally.of_means(figures))
        return Step(
            tally, sum(sample.item.tree.size for sample in samples), norms[-1] if norms else None, logged
        )

    def measure(self, number: int, samples: Sequence[Sample], rewards: Rewards) -> Figures:
        rollout = self._score(samples)
        self.rig.log_samples(number, "eval", sample_rows(samples, rewards, self._kl(rollout)))
        return self._describe(samples, rewards, rollout)

    def require_an_update(self) -> None:
        if not self.rig.learner.updates:
            raise PreftuneError(
                "nothing was trained on: every reply was cut off by its budget, and masked.",
                "Raise --max_new_tokens, or remove --mask_truncated_completions.",
            )

    def account(self) -> dict[str, Any]:
        return {"updates": self.rig.learner.updates, "warnings": list(self._watch.warnings.values())}

    def _score(self, samples: Sequence[Sample]) -> Rollout:
        """By the scorer that will train, not the sampler, so that ratios start at 1 up to rounding."""
        items = [sample.item for sample in samples]
        trees = [item.tree for item in items]
        rig = self.rig
        rig.engine.gather()
        with rig.scorer.engaged():
            _, log_probs, values = score_tokens(rig.scorer, trees)
            require_finite(log_probs, items)
            reference = log_probs
            if rig.starting_weights:
                with rig.starting_weights.in_place() as scorer:
                    reference = score_tokens(scorer, trees).per_token
        if self._named_reference:
            with self._named_reference.engaged():
                reference = score_tokens(self._named_reference, trees).per_token
            require_finite(reference, items, "the reference's")
        lengths = torch.tensor([tree.answer_lengths for tree in trees])
        mask, zeros = torch.arange(log_probs.shape[1]) < lengths, torch.zeros_like(log_probs)
        return Rollout(mask, log_probs, reference, zeros if values is None else values, zeros, zeros)

    def _learn(
        self, number: int, samples: Sequence[Sample], groups: list[list[int]], rollout: Rollout
    ) -> tuple[Tally, list[float | None]]:
        """With the gradient's norm in each update."""
        learner, limit = self.rig.learner, self.method.target_kl
        tally = Tally()
        norms: list[float | None] = []
        for rows in self._mini_batches(number, samples, groups):
            items = [samples[row].item for row in rows]
            own = learner.backward(items, partial(self._losses, rollout, rows))
            tally.add(own)
            if limit and norms and own.means()["step_kl"] > _KL_LEEWAY * limit:
                break
            norms.append(learner.apply(items))
        return tally, norms

    def _losses(self, rollout: Rollout, rows: list[int], places: list[int], scores: Scores) -> Losses:
        own, device = [rows[place] for place in places], scores.per_token.device
        mask = rollout.mask[own, : scores.per_token.shape[1]].to(device)
        values = None if scores.values is None else scores.values[mask]
        return self.method.token_losses(scores.per_token[mask], values, rollout.tokens_of(own, device))

    def _mini_batches(
        self, number: int, samples: Sequence[Sample], groups: list[list[int]]
    ) -> Iterator[list[int]]:
        """Of even sizes. A group's replies stay side by side, to share their prompt."""
        method = self.method
        for repeat in range(method.passes):
            order = np.random.default_rng((method.seed, number, _MINI_BATCHES, repeat)).permutation(
                len(groups)
            )
            rows = [row for group in order for row in groups[group]]
            rows = [row for row in rows if method.learns_from(finished=samples[row].reply.finished)]
            if rows:
                parts = np.array_split(rows, math.ceil(len(rows) / (method.mini_batch_size or len(rows))))
                yield from (part.tolist() for part in parts)

    def _kl(self, rollout: Rollout) -> Tensor | None:
        return rollout.log_ratio.sum(1) if self.method.needs_reference else None

    def _describe(self, samples: Sequence[Sample], rewards: Rewards, rollout: Rollout) -> Figures:
        return describe_replies(samples, rewards, rollout.log_probs[rollout.mask], self._kl(rollout))
