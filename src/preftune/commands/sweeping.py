"""`sweep`."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune.commands.training import require_what_it_needs, splits_of
from preftune.config.recipes import written
from preftune.config.resolve import resolve
from preftune.config.schema import Setting, find_option, options_of
from preftune.config.sweeping import Sweep
from preftune.console import console_settings, count, say
from preftune.data.examples import Labelled
from preftune.data.splits.choosing import hold_out
from preftune.data.splits.split import Split
from preftune.distributed import Distributed
from preftune.errors import NoWinner, PreftuneError
from preftune.evaluation.diagnostics import collapse_in
from preftune.evaluation.text import LINES
from preftune.methods.base import BaseMethod
from preftune.outputs import locked, writing
from preftune.run_format import SUMMARY_FILE, SWEEP_FILE, TRIALS
from preftune.training.folder import RunFolder

if TYPE_CHECKING:
    from preftune.training.result import Run
    from preftune.training.sweep_record import SweepRecord
    from preftune.training.trials import Trial

MOST_TRIALS = 200
_RATE_FACTORS, _BETA_FACTORS = (0.5, 1, 2, 4), (0.5, 1, 3)
_SHARE_CHOSEN_ON, _MOST_CHOSEN_ON = 0.15, 1000
_SHARE_REPORTED_ON = 0.15


def main(sweep: Sweep) -> dict[str, Any]:
    base: BaseMethod = sweep.base
    _require_one_plain_process(base)
    require_what_it_needs(base)
    if prod(map(len, sweep.over.values())) > MOST_TRIALS:
        raise PreftuneError(f"--over makes more than {MOST_TRIALS} trials.", "Search fewer values.")
    folder = _folder(base, resume=sweep.resume)
    data = list(base.data) if isinstance(base.data, Iterator) else base.data  # it may be read twice
    base = replace(base, output_dir=str(folder), data=data)
    train, held_out = splits_of(base)
    if not held_out and base.eval_fraction is None:
        base = replace(base, eval_fraction=_SHARE_REPORTED_ON)
        train, held_out = splits_of(base)
    tried_on, chosen_on = _split_for_choosing(train, base)

    from preftune.training.sweep_record import SweepRecord
    from preftune.training.trials import grid_of, ranked

    trials = grid_of(sweep.over or _default_axes(base))
    methods = [_method_of(trial, sweep, base) for trial in trials]
    _check_the_models(methods, train, resume=sweep.resume)
    with writing(folder):
        (folder / TRIALS).mkdir(parents=True, exist_ok=True)
    with locked(folder / TRIALS, "Wait for it, or choose another --output_dir."):
        record = SweepRecord(folder, trials, base, train, len(chosen_on.examples))
        record.begin(resume=sweep.resume)
        _run_trials(record, methods, tried_on, chosen_on)
        for trial in ranked(trials):
            run = _train_the_winner(methods[trials.index(trial)], trial, record, train, held_out)
            if not (collapse := collapse_in(run.summary["eval"].get("after", {}))):
                shown = {name: run.summary[name] for name in ("outcome", "verdict", "warnings")}
                return record.result() | shown | {"output_dir": str(folder), "report": str(run.report)}
            trial.status, trial.reason = "collapsed", f"trained again on all rows, {collapse}"
            record.write()
    left = f" The model in {folder} is no winner." if (folder / SUMMARY_FILE).exists() else ""
    raise NoWinner(
        f"no trial has won: they collapsed, diverged or hardly moved. See {record.path}.{left}",
        "Search other values of the learning rate with --over.",
    )


def _require_one_plain_process(base: BaseMethod) -> None:
    if Distributed.from_env().world_size > 1:
        raise PreftuneError("a sweep runs in one process.", "Start it without torchrun.")
    if base.dry_run:
        raise PreftuneError("a sweep has no dry run.", f"Try one with `preftune {base.command} --dry_run`.")


def _folder(base: BaseMethod, *, resume: bool) -> Path:
    folder = RunFolder.of(replace(base, resume=resume), base.data)
    path, is_a_sweep = folder.path, (folder.path / SWEEP_FILE).exists() and (folder.path / TRIALS).is_dir()
    if is_a_sweep and not (resume or base.overwrite_output_dir):
        raise PreftuneError(
            f"{path} already holds a sweep.",
            "Add --resume to go on with it, or --overwrite_output_dir to replace it.",
        )
    others = [
        name for name in (SWEEP_FILE, TRIALS) if (path / name).is_file() or any((path / name).glob("*"))
    ]
    if not is_a_sweep and (others or folder.resuming):
        raise PreftuneError(
            f"{path} already holds {others[0] if others else 'a run'}, which is not from a sweep.",
            "Choose another --output_dir.",
        )
    return path


def _split_for_choosing(train: Split, base: BaseMethod) -> tuple[Split, Split]:
    """Out of the training rows, so that the held-out ones have no part in the choice."""
    tried_on = train.copy()
    chosen_on = hold_out(tried_on, min(_SHARE_CHOSEN_ON, _MOST_CHOSEN_ON / len(train.examples)), base)
    labels = {own.good for own in chosen_on.examples if isinstance(own, Labelled)} if chosen_on else set()
    if not chosen_on or (len(labels) == 1 and not base.imitates):
        problem = "have only one label" if chosen_on else "cannot be set apart"
        raise PreftuneError(
            f"the training rows on which to choose {problem}.", "Give more, and more varied, rows."
        )
    return tried_on, chosen_on


def _check_the_models(methods: list[BaseMethod], train: Split, *, resume: bool) -> None:
    """Before any trial runs, or an earlier sweep is replaced."""
    from preftune.training.setup import RunSetup

    for method in {str(own.model) if isinstance(own.model, str) else None: own for own in methods}.values():
        with console_settings(silent=True):
            RunSetup.of(
                method, train.forms, train.columns, RunFolder.of(replace(method, resume=resume), None)
            )


def _default_axes(base: BaseMethod) -> dict[str, list[Any]]:
    from preftune.models.loading.locating import locate_model
    from preftune.training.setup import learning_rate_of

    middles: dict[str, tuple[float, tuple[float, ...]]] = {
        "learning_rate": (learning_rate_of(base, locate_model(base)), _RATE_FACTORS)
    }
    if beta := getattr(base, "beta", None):
        middles["beta"] = beta, _BETA_FACTORS
    return {
        name: list(dict.fromkeys(float(f"{middle * factor:.3g}") for factor in factors))
        for name, (middle, factors) in middles.items()
    }


def _method_of(trial: Trial, sweep: Sweep, base: BaseMethod) -> BaseMethod:
    """Read again from the settings, since one option's default may follow from another."""
    cls: Any = type(base)
    own = trial.options | {"output_dir": base.output_dir}
    own |= {"eval_fraction": base.eval_fraction} if base.eval_fraction else {}
    replaced = {*own, *(name for option in trial.options for name in options_of(cls)[option].about.replaces)}

    def is_kept(setting: Setting) -> bool:
        try:
            return find_option(cls, setting.name).name not in replaced
        except PreftuneError:  # another tool's name, which `resolve` translates
            return True

    with console_settings(quiet=True):
        return resolve(cls, [*filter(is_kept, sweep.settings), *(Setting(*item) for item in own.items())])


def _run_trials(record: SweepRecord, methods: list[BaseMethod], tried_on: Split, chosen_on: Split) -> None:
    from preftune.training.trials import ranked, run_trial, why_hopeless

    trials, warned = record.trials, set[str]()
    say(
        "sweep",
        f"{count(len(trials), 'trial')} on {count(len(tried_on.examples), 'row')}, chosen on "
        f"{len(chosen_on.examples):,} more of the training rows; the winner is then trained on all of them",
    )
    for number, (trial, method) in enumerate(zip(trials, methods, strict=True), 1):
        if trial.status == "waiting" and (reason := why_hopeless(trial, trials, method)):
            trial.status, trial.reason = "skipped", reason
        elif trial.status == "waiting":
            folder, leader = record.folder / TRIALS / str(number), next(iter(ranked(trials)), None)
            try:
                with console_settings(notes=False, warned=warned):
                    run_trial(trial, _with_own_model(method), tried_on, chosen_on, folder, leader)
            finally:
                record.write()
            gc.collect()  # or the last model is still on the device when the next one is loaded
        say(f"trial {number} of {len(trials)}", _in_words(trial))
    record.write()


def _train_the_winner(
    method: BaseMethod, trial: Trial, record: SweepRecord, train: Split, held_out: Split | None
) -> Run:
    from preftune.training.run import run_training

    was_begun, record.best = record.has_begun(trial), trial.options
    method = replace(_with_own_model(method), resume=was_begun, overwrite_output_dir=not was_begun)
    record.write()
    say("winner", _in_words(trial))
    folder = RunFolder.of(method, method.data)
    return run_training(method, train.copy(), held_out and held_out.copy(), folder, sweep=record.result())


def _with_own_model(method: BaseMethod) -> BaseMethod:
    return method if isinstance(method.model, str) else replace(method, model=deepcopy(method.model))


def _in_words(trial: Trial) -> str:
    parts = [", ".join(f"{name} {written(value)}" for name, value in trial.options.items())]
    if trial.metric:
        line = LINES[trial.metric]
        parts.append(f"{line.label} {line.show(trial.value)} after {count(trial.steps, 'step')}")
    return "; ".join([*parts, *([f"{trial.status}: {trial.reason}"] if trial.reason else [])])
