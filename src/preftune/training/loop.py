"""The training loop of every method."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from preftune.console import say
from preftune.errors import NotFinite, RewardFailed
from preftune.progress import progress
from preftune.training.rig import Rig
from preftune.training.tally import Tally

Figures = dict[str, Any]

_HEADLINES = ("loss", "accuracy", "auc", "reward", "kl", "chrf")


class Step(NamedTuple):
    tally: Tally
    tokens: int
    grad_norm: float | None


class Course(Protocol):
    """What the loop trains on: rows with answers, or prompts for the model to answer."""

    def step(self, number: int, rows: list[int]) -> Step: ...

    def evaluate(self, number: int) -> Figures:
        """On the held-out data, after so many steps."""


@dataclass
class Outcome:
    steps: int = 0
    seconds: float = 0.0
    """The reference pass, the rollouts and the updates, without evaluating and saving."""
    tokens: int = 0
    evaluations: dict[str, Figures] = field(default_factory=dict)

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - started

    def as_dict(self) -> Figures:
        return {
            "steps": self.steps,
            "train_seconds": self.seconds,
            "train_tokens": self.tokens,
            "eval": self.evaluations,
        }


def train(course: Course, rig: Rig, outcome: Outcome, *, evaluating: bool) -> None:
    plan, seconds_before = rig.plan, outcome.seconds
    since_logged = Tally()
    with _keeping_the_weights(rig, outcome), progress("training", plan.steps) as advance:
        if evaluating:
            outcome.evaluations["before"] = course.evaluate(0)
        for number, rows in enumerate(plan.updates(), 1):
            with outcome.timed():
                step = course.step(number, rows)
                optimizer = {"grad_norm": step.grad_norm, "learning_rate": rig.learner.end_step()}
            since_logged.add(step.tally)
            outcome.steps, outcome.tokens = number, outcome.tokens + step.tokens
            speed = outcome.tokens / (outcome.seconds - seconds_before)
            advance(1, f"{_headline(step.tally.means())}  {speed:,.0f} tokens/s")

            if plan.saves_at(number):
                rig.checkpoint(number)
            evaluated = {}
            if evaluating and plan.evaluates_at(number):
                latest = outcome.evaluations["after"] = course.evaluate(number)
                evaluated = {
                    f"eval_{name}": value for name, value in latest.items() if isinstance(value, float)
                }
                say("held out", f"update {number}  {_headline(latest)}")
            if evaluated or plan.logs_at(number):
                place = {"step": number, "epoch": number / plan.steps_per_epoch}
                rig.log(place | since_logged.means() | optimizer | evaluated)
                since_logged = Tally()


def _headline(figures: Figures) -> str:
    names = [name for name in _HEADLINES if name in figures and (name != "loss" or "reward" not in figures)]
    return "  ".join(f"{name} {figures[name]:.4f}" for name in names)


@contextmanager
def _keeping_the_weights(rig: Rig, outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (NotFinite, RewardFailed) as error:
        done = outcome.steps
        when = "after the last update" if done == rig.plan.steps else f"before update {done + 1}"
        kept = f" The weights so far are in {rig.checkpoint(done)}." if done else ""
        if not done:
            rig.folder.release()
        raise type(error)(error.problem, f"Stopped {when}.{kept}\n{error.remedy}") from error.__cause__
