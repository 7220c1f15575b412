"""`sweep`."""

from __future__ import annotations

import gc
import json
import shutil
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from preftune.commands.training import require_what_it_needs, splits_of
from preftune.config.recipes import as_recipe, written
from preftune.config.resolve import resolve
from preftune.config.schema import Setting, find_option, options_of
from preftune.config.sweeping import Sweep
from preftune.console import console_settings, count, quote, say
from preftune.data.examples import Labelled
from preftune.data.splits.choosing import hold_out
from preftune.data.splits.split import Split
from preftune.distributed import Distributed
from preftune.errors import NoWinner, PreftuneError
from preftune.evaluation.diagnostics import collapse_in
from preftune.evaluation.text import LINES
from preftune.methods.base import BaseMethod
from preftune.outputs import locked, write_text, writing
from preftune.run_format import FORMAT_VERSION, SWEEP_FILE, TRIALS, read_mapping
from preftune.training.folder import RunFolder

if TYPE_CHECKING:
    from preftune.training.result import Run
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

    from preftune.training.trials import grid_of, ranked

    trials = grid_of(sweep.over or _default_axes(base))
    methods = [_method_of(trial, sweep, base) for trial in trials]  # so that all are checked first
    with writing(folder):
        (folder / TRIALS).mkdir(parents=True, exist_ok=True)
    with locked(folder / TRIALS, "Wait for it, or choose another --output_dir."):
        record = _SweepRecord(folder, base, trials, train, chosen_on, resume=sweep.resume)
        _run_trials(record, methods, tried_on, chosen_on)
        for trial in ranked(trials):
            run = _train_the_winner(methods[trials.index(trial)], trial, record, train, held_out)
            if not (collapse := collapse_in(run.summary["eval"].get("after", {}))):
                shown = {name: run.summary[name] for name in ("outcome", "verdict", "warnings")}
                return record.result() | shown | {"output_dir": str(folder), "report": str(run.report)}
            trial.status, trial.reason = "collapsed", f"trained again on all rows, {collapse}"
            record.write()
    raise NoWinner(
        f"no trial has won: they collapsed, diverged or hardly moved. See {record.path}.",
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


def _run_trials(record: _SweepRecord, methods: list[BaseMethod], tried_on: Split, chosen_on: Split) -> None:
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
            folder, leader = record.path.parent / TRIALS / str(number), next(iter(ranked(trials)), None)
            try:
                with console_settings(notes=False, warned=warned):
                    run_trial(trial, _with_own_model(method), tried_on, chosen_on, folder, leader)
            finally:
                record.write()
            gc.collect()  # or the last model is still on the device when the next one is loaded
        say(f"trial {number} of {len(trials)}", _in_words(trial))
    record.write()


def _train_the_winner(
    method: BaseMethod, trial: Trial, record: _SweepRecord, train: Split, held_out: Split | None
) -> Run:
    from preftune.training.run import run_training

    was_begun, record.best = record.best == trial.options, trial.options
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


class _SweepRecord:
    """`sweep.json`: what is searched, and how each trial ended."""

    def __init__(
        self,
        folder: Path,
        base: BaseMethod,
        trials: list[Trial],
        train: Split,
        chosen_on: Split,
        *,
        resume: bool,
    ) -> None:
        self.path, self.trials, self._rows = folder / SWEEP_FILE, trials, len(chosen_on.examples)
        self.best: dict[str, Any] | None = None
        options = {
            name: own for name, own in as_recipe(base)[0].items() if name not in ("output_dir", "data")
        }
        self._search = json.loads(
            json.dumps(
                {
                    "the method": base.name,
                    "the training data": xxh3_64_hexdigest(train.keys.tobytes()),
                    "--over": [trial.options for trial in trials],
                    **{f"--{name}": value for name, value in options.items()},
                },
                default=str,
            )
        )
        if resume and self.path.exists():
            self._continue(read_mapping(self.path))
        elif self.path.exists():
            say("note", f"replacing the sweep in {folder}")
            for earlier in (folder / TRIALS).glob("[0-9]*"):
                shutil.rmtree(earlier)
        self.write()

    def _continue(self, stored: dict[str, Any]) -> None:
        now = self._search
        if changed := [name for name, value in stored["search"].items() if now.get(name, value) != value]:
            raise PreftuneError(
                f"the sweep in {self.path.parent} cannot be resumed: {quote(changed, 200)} has changed.",
                "Give the command that began it, with --resume added.",
            )
        self.best = stored["best"]
        for trial, earlier in zip(self.trials, stored["trials"], strict=True):
            vars(trial).update(earlier)

    def result(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "chosen_on": self._rows,
            "trials": [asdict(trial) for trial in self.trials],
        }

    def write(self) -> None:
        content = {"format_version": FORMAT_VERSION, **self.result(), "search": self._search}
        write_text(self.path, json.dumps(content, indent=1) + "\n")
