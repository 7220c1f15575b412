"""The trials of a sweep: in what order they run, when one is given up, and which one wins."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, fields, replace
from itertools import product
from operator import eq, ge, le
from pathlib import Path
from typing import Any, Literal

import torch

from preftune.config.training import WinRateOptions
from preftune.data.splits.split import Split
from preftune.errors import NotFinite
from preftune.evaluation.diagnostics import collapse_in, has_hardly_moved
from preftune.evaluation.history import History
from preftune.evaluation.text import headline_of, score_of
from preftune.kinds import Metrics
from preftune.methods.base import BaseMethod
from preftune.run_format import CHECKPOINTS
from preftune.training.folder import RunFolder
from preftune.training.run import make_trainer, resume_point_of
from preftune.training.signals import deferred_signals, exit_for

Status = Literal["waiting", "finished", "stopped early", "collapsed", "hardly moved", "diverged", "skipped"]

_EVALUATE_EVERY = 0.2
_FEWEST_STEPS_TO_JUDGE = 8
_LOSS_ALLOWED = 0.75
"""Nats a token, where a verdict allows 1: the winner is trained again on more rows, and so for longer."""


@dataclass
class Trial:
    options: dict[str, Any]
    status: Status = "waiting"
    reason: str = ""
    metric: str | None = None
    value: float | None = None
    scores: list[float] = field(default_factory=list)
    """That value at each evaluation, with its sign turned if lower is better."""
    steps: int = 0
    seconds: float = 0.0


def grid_of(axes: dict[str, list[Any]]) -> list[Trial]:
    """From the middle outwards, since the sooner a good trial ends, the sooner the others can stop."""
    values = list(axes.values())
    places = sorted(
        product(*(range(len(own)) for own in values)),
        key=lambda place: sum(abs(at - (len(own) - 1) // 2) for at, own in zip(place, values, strict=True)),
    )
    return [
        Trial({name: own[at] for (name, own), at in zip(axes.items(), place, strict=True)})
        for place in places
    ]


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """Those that may win, the best first. Of equals, the earlier."""
    return sorted((own for own in trials if own.status == "finished"), key=lambda own: -own.scores[-1])


def why_hopeless(trial: Trial, others: Iterable[Trial], method: BaseMethod) -> str | None:
    """A higher learning rate does not mend a collapse, nor a lower beta where that ties it to a reference."""
    bolder = {"learning_rate": ge} | ({"beta": le} if method.needs_reference else {})
    for number, other in enumerate(others, 1):
        no_safer = all(
            bolder.get(name, eq)(value, other.options[name]) for name, value in trial.options.items()
        )
        if no_safer and other.status in ("collapsed", "diverged"):
            return f"trial {number} {other.status} with gentler settings"
    return None


class _GivenUp(Exception):
    pass


@torch.inference_mode(False)
@torch.enable_grad()
def run_trial(
    trial: Trial, method: BaseMethod, train: Split, chosen_on: Split, folder: Path, leader: Trial | None
) -> None:
    """Fill in the trial. Its folder keeps the logs, and a checkpoint only if it is interrupted."""
    method = _as_a_trial(method, folder)
    trainer = make_trainer(method, train.copy(), chosen_on.copy(), RunFolder.of(method, None))

    def judge(step: int, evaluation: Metrics) -> None:
        trial.metric = name = headline_of(evaluation)
        assert name
        earlier = [value for at, value in History.read(folder).curve(f"eval_{name}") if 0 < at < step]
        trial.value = evaluation[name]
        trial.scores = [score_of(evaluation | {name: value}) for value in (*earlier, trial.value)]
        if collapse := collapse_in(evaluation, _LOSS_ALLOWED):
            raise _GivenUp("collapsed", collapse)
        if step == trainer.plan.steps and (evidence := has_hardly_moved(evaluation)):
            raise _GivenUp("hardly moved", evidence)
        if (
            leader
            and _FEWEST_STEPS_TO_JUDGE <= step < trainer.plan.steps
            and _trails(trial.scores, leader.scores)
        ):
            raise _GivenUp("stopped early", "it was not ahead of the best so far")

    trainer.after_evaluating = judge
    with resume_point_of(trainer) as resume, closing(trainer.setup(resume)), deferred_signals() as signals:
        try:
            trainer.train(signals)
            trial.status = "finished"
        except _GivenUp as stop:
            trial.status, trial.reason = stop.args
        except NotFinite as error:
            trial.status, trial.reason = "diverged", error.problem.removesuffix(".")
    trial.steps, trial.seconds = trainer.state.step, trainer.state.seconds
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
    if signals.caught:  # it came in the last step
        exit_for(signals.caught)


def _trails(scores: Sequence[float], leading: Sequence[float]) -> bool:
    """One that is behind may be slower and end better, but only if the leader fell back to below it."""
    then = leading[min(len(scores), len(leading)) - 1]
    return scores[-1] == then or scores[-1] <= min(then, leading[-1])


def _as_a_trial(method: BaseMethod, folder: Path) -> BaseMethod:
    """Trackers, callbacks, uploads and the choice of a checkpoint are for the winner alone."""
    defaults = (
        *("report_to", "callbacks", "push_to_hub", "hub_model_id", "eval_strategy", "overwrite_output_dir"),
        *("save_strategy", "save_steps", "load_best_model_at_end", "metric_for_best_model"),
        *("greater_is_better", "early_stopping_patience", "early_stopping_threshold"),
    )
    changes: dict[str, Any] = {name: getattr(BaseMethod, name) for name in defaults}
    if method.verdict_rewards:
        changes |= {own.name: own.default for own in fields(WinRateOptions)}
    return replace(method, output_dir=str(folder), resume=True, eval_steps=_EVALUATE_EVERY, **changes)
