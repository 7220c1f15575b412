"""A run's checkpoints: which to go on from, and which to remove."""

import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from preftune.console import say
from preftune.errors import PreftuneError
from preftune.training.checkpoints.files import can_resume, damage_in


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def at(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def latest_good(self) -> int | None:
        """None if there is no checkpoint at all."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            path = self.at(step)
            damage = damage_in(path) if can_resume(path) else None
            if can_resume(path) and not damage:
                for problem in problems:
                    say("warning", f"{problem}, so the run goes on from an earlier one")
                return step
            problems.append(f"{path} is damaged: {damage}" if damage else f"{path} holds weights only")
        if problems:
            raise PreftuneError(
                f"no checkpoint can be resumed from. {problems[0]}.",
                f"Start a new run from one with --model; or move {self.folder} away, and --resume starts "
                "again.",
            )
        return None

    def clear_after(self, step: int) -> None:
        """Make way for the steps to come. What was whole once is kept under another name."""
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover)
        for path in (self.at(later) for later in self.steps() if later > step):
            names = (path.with_name(f"{path.name}.set-aside-{number}") for number in count(1))
            say(
                "note", f"{path} is now {path.rename(next(name for name in names if not name.exists())).name}"
            )

    def prune(self, most: int, spared: Collection[int | None]) -> None:
        """The oldest go first. The latest has just been written, so one good checkpoint always stays."""
        steps = self.steps()
        for step in [step for step in steps[:-1] if step not in spared][: max(0, len(steps) - most)]:
            self.remove(step)

    def remove(self, step: int) -> None:
        if self.at(step).exists():  # out of sight first, so that half of one is never taken for a checkpoint
            shutil.rmtree(self.at(step).rename(self.folder / f".step-{step}.removed"))
