"""`--dry_run`: whether a run fits, and how long it would take. It leaves nothing behind."""

import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from operator import attrgetter
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import torch

from preftune.console import console_settings, say
from preftune.data.lazy import mapped
from preftune.methods.base import BaseMethod
from preftune.methods.online import OnlineMethod
from preftune.rewards.api.reward import api_judge_in
from preftune.training.folder import RunFolder
from preftune.training.held_out_sampling import generation_check
from preftune.training.online_trainer import OnlineTrainer
from preftune.training.plan import Plan
from preftune.training.result import Run
from preftune.training.resuming import ResumePoint
from preftune.training.state import TrainerState
from preftune.training.trainer import Trainer

M = TypeVar("M", bound=BaseMethod)

_VERDICT_BUDGET = 512
_TYPICAL_UPDATES = 2
_HELD_OUT_ROWS = 16


def with_a_copy_of_the_model(method: M) -> M:
    if isinstance(method.model, str):
        return method
    say("note", "the dry run trains a copy of the model, so its peak memory includes both")
    return replace(method, model=deepcopy(method.model))


def dry_run(trainer: Trainer) -> Run:
    """The longest rows make the second update, when the optimizer has its state, for the memory.

    The run's own first updates come before and after it, and those after it give the time.
    """
    method, plan, distributed, items = trainer.method, trainer.plan, trainer.distributed, trainer.dataset
    sizes = np.array([sum(tree.num_tokens for tree in item.trees) for item in items])
    first, *typical = islice(cycle(islice(plan.batches(), 1 + _TYPICAL_UPDATES)), 1 + _TYPICAL_UPDATES)
    updates = [first, np.argsort(-sizes)[: method.global_batch_size].tolist(), *typical]
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    # A step on prompts costs what its completions do, which is much the same for every prompt.
    costs = np.ones(len(items)) if isinstance(method, OnlineMethod) else sizes
    spread = max(1, len(trainer.eval_dataset) // _HELD_OUT_ROWS)

    wanted = trainer.folder.path.absolute()
    beside = next(path for path in (wanted, *wanted.parents) if path.exists())
    with TemporaryDirectory(dir=beside, prefix=".preftune-dry-run-") as scratch:
        folder = RunFolder(distributed.on_main(lambda: scratch), None, None, with_base=method.merge_adapter)
        trial = copy(trainer)
        trial.method = replace(method, report_to=["none"], load_best_model_at_end=False)
        if isinstance(trial.method, OnlineMethod):  # the trial's rows follow no plan
            trial.method = replace(trial.method, overlap_rollouts=False)
        trial.folder = folder
        trial.dataset = [items[row] for rows in updates for row in rows]
        trial.eval_dataset = trainer.eval_dataset[::spread]
        trial.plan = Plan(replace(method, max_steps=len(trial.dataset)), len(trial.dataset))
        places = iter(range(len(trial.dataset)))
        with closing(trial.setup(ResumePoint(dict))):
            reference_seconds = trial.state.seconds

            def step(size: int) -> None:
                trial.end_step(trial.training_step(list(islice(places, size))))

            trial.state.step = 1  # or the reference's scores would stand in for the evaluation
            evaluation = _seconds(lambda: trial.eval_dataset and trial.evaluate(final=False))
            trial.state.step = 0
            times = [_seconds(partial(step, len(rows))) for rows in updates]
            checking = _seconds_of_a_check(trainer, trial)
            saving = _seconds(trial.save_checkpoint)
            on_disk = distributed.on_main(
                lambda: sum(p.stat().st_size for p in trial.checkpoints.folder.rglob("*"))
            )
        folder.unlock()

    steps, tried = range(1, plan.steps + 1), [row for rows in updates for row in rows]
    evaluations = 1 + sum(map(plan.evaluates_at, steps))
    seconds = {
        "reference": reference_seconds * costs[plan.rows_seen()].sum() / costs[tried].sum(),
        "training": sum(times[2:]) * _cost_of(plan.batches(), costs) / _cost_of(typical, costs),
        "evaluating": evaluation * evaluations * len(trainer.eval_dataset) / max(1, len(trial.eval_dataset)),
        "generating": checking * (evaluations if method.tracks_the_best else 2),
        "saving": saving * (1 + sum(map(plan.saves_at, steps))),
    }
    forecast = {
        "steps": plan.steps,
        "peak_memory_bytes": max(distributed.gather(_peak_memory(trial.scorer.compute.device))),
        "device": trial.scorer.compute.device.type,
        "max_batch_tokens": trial.scorer.compute.max_batch_tokens,
        "checkpoint_bytes": on_disk,
        "seconds": float(sum(seconds.values())),
        "seconds_by_part": {name: float(part) for name, part in seconds.items()},
    } | _of_the_judge(trainer, trial, evaluations)
    return Run(
        trainer.folder.path, {"method": method.name, "dry_run": forecast}, None, trainer.spec.tokenizer
    )


def _seconds_of_a_check(trainer: Trainer, trial: Trainer) -> float:
    """Of generating for the verdict once, on the run's own prompts and budget. Nothing is scored."""
    with console_settings(silent=True):  # the trial has given the notes
        check = generation_check(
            trainer.method, trainer.run, trainer.eval_dataset, trainer.plan.steps, trainer.reward
        )
    if not check:
        return 0
    with trial.generating() as sampler:
        seconds = _seconds(partial(check.generation.run, sampler, most=_HELD_OUT_ROWS))
    return seconds * max(1, len(check.prompts) / _HELD_OUT_ROWS)


def _of_the_judge(trainer: Trainer, trial: Trainer, evaluations: int) -> dict[str, Any]:
    """The calls to a judge behind an API. The trial makes none."""
    if not (judge := api_judge_in(trainer.reward)):
        return {}
    method, plan = trainer.method, trainer.plan
    prompts, held_out = (
        mapped(attrgetter("example"), own) for own in (trainer.dataset, trainer.eval_dataset)
    )
    if not (isinstance(method, OnlineMethod) and isinstance(trial, OnlineTrainer)):
        return {
            "judge": judge.forecast(held_out, 2, getattr(method, "max_new_tokens", None) or _VERDICT_BUDGET)
        }
    budget, drawn = (
        trial.generator.budgets[-1],
        plan.steps * method.global_batch_size * method.sampling_rounds,
    )
    training = judge.forecast(prompts, method.completions_per_prompt, budget, drawn / len(prompts))
    evaluating = judge.forecast(held_out, 2, budget, evaluations)
    return {"judge": {key: own if key == "name" else own + evaluating[key] for key, own in training.items()}}


def _cost_of(updates: Iterable[list[int]], costs: Any) -> float:
    return sum(float(costs[rows].sum()) for rows in updates)


def _seconds(work: Callable[[], Any]) -> float:
    clock = TrainerState()
    with clock.timed():
        work()
    return clock.seconds


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
