"""`sweep.json`: what a sweep searches, and how each trial has ended."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from preftune.config.recipes import as_recipe
from preftune.console import quote, say
from preftune.data.lazy import Lazy
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError
from preftune.methods.base import BaseMethod
from preftune.outputs import write_text
from preftune.run_format import (
    FORMAT_VERSION,
    SUMMARY_FILE,
    SWEEP_FILE,
    TRIAL,
    TRIALS,
    from_stored,
    read_mapping,
    to_stored,
)
from preftune.training.resuming import FREE_TO_CHANGE
from preftune.training.trials import Trial


class SweepRecord:
    def __init__(
        self, folder: Path, trials: list[Trial], base: BaseMethod, train: Split, chosen_on: int
    ) -> None:
        self.folder, self.path, self.trials, self._chosen_on = folder, folder / SWEEP_FILE, trials, chosen_on
        self.best: dict[str, Any] | None = None
        rows, recipe = train.examples, as_recipe(base)[0]
        search = {
            "the method": base.name,
            "the training data": rows.digest
            if isinstance(rows, Lazy)
            else xxh3_64_hexdigest(train.keys.tobytes()),
            "--over": [trial.options for trial in trials],
            **{f"--{name}": recipe[name] for name in recipe if name not in {"data", *FREE_TO_CHANGE}},
        }
        self._search = json.loads(json.dumps(search, default=str))

    def begin(self, *, resume: bool) -> None:
        if resume and self.path.exists():
            self._continue(read_mapping(self.path))
        elif self.path.exists():
            say("note", f"replacing the sweep in {self.folder}; its winner stays until there is a new one")
            for earlier in (self.folder / TRIALS).glob("[0-9]*"):
                shutil.rmtree(earlier)
        self.write()

    def _continue(self, stored: dict[str, Any]) -> None:
        now = self._search
        if changed := [name for name, value in stored["search"].items() if now.get(name, value) != value]:
            raise PreftuneError(
                f"the sweep in {self.folder} cannot be resumed: {quote(changed, 200)} has changed.",
                "Give the command that began it, with --resume added.",
            )
        self.best = stored["best"]
        for trial, earlier in zip(self.trials, stored["trials"], strict=True):
            vars(trial).update(from_stored(TRIAL, earlier))

    def has_begun(self, winner: Trial) -> bool:
        """Whether the run in the folder is this winner's, and not one that it is still to replace."""
        summary = self.folder / SUMMARY_FILE
        is_anothers = summary.exists() and read_mapping(summary).get("sweep") != self.result()
        return self.best == winner.options and not is_anothers

    def result(self) -> dict[str, Any]:
        trials = [to_stored(TRIAL, asdict(trial)) for trial in self.trials]
        return {"best": self.best, "chosen_on": self._chosen_on, "trials": trials}

    def write(self) -> None:
        content = {"format_version": FORMAT_VERSION, **self.result(), "search": self._search}
        write_text(self.path, json.dumps(content, indent=1) + "\n")
