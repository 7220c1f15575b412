"""Training on prompts: sample, reward, update."""

from collections.abc import Sequence
from dataclasses import dataclass

from preftune.data.replies import Sample
from preftune.data.trees import Item
from preftune.evaluation.intervals import Estimate, units_of
from preftune.rewards.base import Occasion
from preftune.rewards.panel import Panel
from preftune.training.loop import Figures, Step
from preftune.training.reinforcer import Reinforcer


@dataclass
class OnlineCourse:
    reinforcer: Reinforcer
    panel: Panel
    prompts: Sequence[Item]
    held_out: Sequence[Item]
    _first_replies: Sequence[Sample] = ()
    _first_rewards: Sequence[float] = ()

    def step(self, number: int, rows: list[int]) -> Step:
        each = self.reinforcer.method.replies_per_prompt
        samples = self.reinforcer.writer.write([self.prompts[row] for row in rows], rows, number, each)
        return self.reinforcer.step(number, samples, self.panel.reward(samples, self._occasion(number)))

    def evaluate(self, number: int) -> Figures:
        """One reply to each prompt, from the same random numbers every time: only the model differs."""
        samples = self.reinforcer.writer.write_all(self.held_out, range(len(self.held_out)), 1, "evaluating")
        occasion = self._occasion(number + 1)
        occasion.rivals = self._first_replies = self._first_replies or samples
        rewards = self.panel.reward(samples, occasion)
        self._first_rewards = self._first_rewards or rewards.totals
        mean, units = Estimate.mean(rewards.totals), units_of([sample.example for sample in samples])
        figures = {"n": len(samples), **self.reinforcer.measure(number, samples, rewards)}
        gain = mean - Estimate.mean(self._first_rewards)
        change = {"gain": gain.value, "gain_interval": gain.interval(units)} if number else {}
        return figures | {"reward_interval": mean.interval(units)} | change

    def _occasion(self, step: int) -> Occasion:
        plan = self.reinforcer.rig.plan
        return Occasion(step, plan.steps, (step - 1) / plan.steps_per_epoch)
