"""Training on prompts: sample, reward, update."""

from collections.abc import Sequence
from dataclasses import dataclass

from preftune.data.replies import Sample
from preftune.data.trees import Item
from preftune.evaluation.metrics import mean_interval
from preftune.progress import progress
from preftune.rewards.base import Occasion
from preftune.rewards.panel import Panel
from preftune.training.loop import Figures, Step
from preftune.training.reinforcer import Reinforcer

_HELD_OUT_AT_A_TIME = 128


@dataclass
class OnlineCourse:
    reinforcer: Reinforcer
    panel: Panel
    prompts: Sequence[Item]
    held_out: Sequence[Item]
    _first_replies: Sequence[Sample] = ()

    def step(self, number: int, rows: list[int]) -> Step:
        each = self.reinforcer.method.replies_per_prompt
        samples = self.reinforcer.writer.write([self.prompts[row] for row in rows], rows, number, each)
        return self.reinforcer.step(number, samples, self.panel.reward(samples, self._occasion(number)))

    def evaluate(self, number: int) -> Figures:
        """One reply to each prompt, from the same random numbers every time: only the model differs."""
        samples: list[Sample] = []
        with progress("evaluating", len(self.held_out)) as advance:
            for start in range(0, len(self.held_out), _HELD_OUT_AT_A_TIME):
                prompts = self.held_out[start : start + _HELD_OUT_AT_A_TIME]
                samples += self.reinforcer.writer.write(prompts, range(start, start + len(prompts)), 0, 1)
                advance(len(prompts), "")
        occasion = self._occasion(number + 1)
        occasion.rivals = self._first_replies = self._first_replies or samples
        rewards = self.panel.reward(samples, occasion)
        figures = self.reinforcer.measure(number, samples, rewards)
        return {"n": len(samples), **figures, "reward_interval": mean_interval(rewards.totals)}

    def _occasion(self, step: int) -> Occasion:
        plan = self.reinforcer.rig.plan
        return Occasion(step, plan.steps, (step - 1) / plan.steps_per_epoch)
