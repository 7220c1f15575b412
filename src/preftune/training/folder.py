"""The run folder. Nothing in it is overwritten but by the run that wrote it, or on request by another."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from preftune.config.training import TrainOptions
from preftune.console import say
from preftune.errors import PreftuneError
from preftune.naming import folder_for
from preftune.outputs import as_line, locked, open_lines, require_writable, write_text, writing
from preftune.run_format import (
    CHECKPOINTS,
    CONFIG_FILE,
    HELD_OUT_FILE,
    LOGS,
    MERGED_BASE,
    MODEL_FILES,
    RECORD_FILE,
    REPORT_FILE,
    SAMPLES_FILE,
    SUMMARY_FILE,
    TRAINED_ON_FILE,
    is_a_report,
    method_of,
    read_mapping,
)

_WRITTEN_BY_A_RUN = re.compile(
    r"config\.(yaml|json)|(metrics|samples)\.jsonl|(summary|preftune|generation_config)\.json|README\.md|checkpoints"
    r"|(adapter_|value_head|tokenizer|chat_template|model[-.]|vocab\.|merges\.|spiece\.|sentencepiece\.|special_tokens|added_tokens).*"
)


_CHECKPOINT = re.compile(r"step-[0-9]+(\.set-aside-[0-9]+)?")
_REPLACED = ".replaced"
"""Where the files of an overwritten run wait, until the new one has taken a step."""


class RunFolder:
    def __init__(
        self,
        pattern: str,
        model: Any,
        data: Any,
        *,
        with_base: bool = False,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Check the place, but write nothing yet: a run that is refused leaves no trace."""
        if resume and "{time}" in pattern:
            raise PreftuneError("--resume needs to know which run.", "Give its folder in --output_dir.")
        self.path = folder_for(pattern, model, data)
        self.resuming = resume and (self.path / CONFIG_FILE).is_file()
        self.finished = self.resuming and (self.path / SUMMARY_FILE).is_file()
        self._also_written = [MERGED_BASE] if with_base else []
        self._overwrite, self._provisional = overwrite, False
        self._lock: ExitStack | None = None
        self._require_unused()

    @classmethod
    def of(cls, options: TrainOptions, data: Any) -> Self:
        return cls(
            str(options.output_dir),
            options.model,
            data,
            with_base=options.merge_adapter,
            resume=options.resume,
            overwrite=options.overwrite_output_dir,
        )

    def lock(self) -> None:
        if self._lock is None:
            with ExitStack() as stack, writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path, "Wait for it, or choose another --output_dir."))
                self._lock = stack.pop_all()

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def claim(self, recipe: dict[str, Any], comment: str, *, from_the_start: bool) -> None:
        text = comment + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
        self.lock()
        if self._overwrite and (self.path / _REPLACED).exists():  # from a run that was killed at its start
            self._restore_the_replaced()
        self._require_unused()  # again, since loading took a while
        if replaced := self._replaced_files():
            with writing(self.path):
                (self.path / _REPLACED).mkdir()
        self._provisional = not self.resuming
        if replaced:
            say(
                "note",
                f"replacing the run in {self.path}; until the first step, its files are in {_REPLACED}",
            )
            for stale in self.path.glob("comparison*.json"):
                say(
                    "warning",
                    f"{stale} is about the run that is replaced, but `preftune report` will show it",
                )
            with writing(self.path):
                for path in sorted(replaced, key=lambda path: path.name != CONFIG_FILE):
                    os.renames(path, self.path / _REPLACED / path.relative_to(self.path))
        if from_the_start:
            self._remove_the_base()
            write_text(self.path / CONFIG_FILE, text)

    def commit(self) -> None:
        """The run has something to keep, so it no longer gives the folder back."""
        replaced, self._provisional = self.path / _REPLACED, False
        if self._lock and (self._overwrite or self.resuming) and replaced.exists():
            # Renamed first, so that half of it is never restored.
            shutil.rmtree(replaced.rename(replaced.with_name(f"{_REPLACED}.{os.getpid()}.removed")))

    def release(self) -> None:
        """Undo `claim` for a run that ends before its first step, so that it can be tried again."""
        if self._provisional and (self.path / _REPLACED).exists():
            self._restore_the_replaced()
        elif self._provisional:
            self._remove_what_a_start_writes()
        self._provisional = False

    def _restore_the_replaced(self) -> None:
        replaced = self.path / _REPLACED
        if (replaced / CONFIG_FILE).exists() and (self.path / CONFIG_FILE).exists():  # the new run had begun
            self._remove_what_a_start_writes()
        for path in [path for path in replaced.rglob("*") if not path.is_dir() or path.is_symlink()]:
            os.renames(path, self.path / path.relative_to(replaced))
        shutil.rmtree(replaced, ignore_errors=True)  # only empty folders are left

    def _remove_what_a_start_writes(self) -> None:
        for name in (CONFIG_FILE, SAMPLES_FILE):
            (self.path / name).unlink(missing_ok=True)
        self._remove_the_base()

    def require_kept(self, inputs: Iterable[str]) -> None:
        """Refuse to overwrite a model or data that the new run reads."""
        if replaced := [path.resolve() for path in self._replaced_files()]:
            for name in inputs:
                path = Path(name).resolve()
                if path == self.path.resolve() or any(map(path.is_relative_to, replaced)):
                    raise PreftuneError(
                        f"--overwrite_output_dir would delete {name}, which this run reads.",
                        "Choose another --output_dir.",
                    )

    def _replaced_files(self) -> list[Path]:
        """With `overwrite`, what an earlier run wrote here. Nothing else is ever removed."""
        recipe = self.path / CONFIG_FILE
        if not (self._overwrite and recipe.is_file() and method_of(recipe)):
            return []
        options, present = read_mapping(recipe), {path.name for path in self.path.iterdir()}
        names = {CONFIG_FILE, SUMMARY_FILE, *LOGS, *([MERGED_BASE] if options.get("merge_adapter") else [])}
        names |= {HELD_OUT_FILE, TRAINED_ON_FILE}
        names |= {name for name in present if name.endswith(REPORT_FILE) and is_a_report(self.path / name)}
        if RECORD_FILE in present:
            names |= set(filter(MODEL_FILES.fullmatch, present))
        if "adapter_config.json" in present:  # then a whole model beside it is somebody's merge
            names -= {name for name in present if name == "config.json" or name.startswith("model")}
        checkpoints = [
            path for path in self.path.glob(f"{CHECKPOINTS}/*") if _CHECKPOINT.fullmatch(path.name)
        ]
        events = (
            self.path.glob("tensorboard/events.out.*")
            if "tensorboard" in str(options.get("report_to"))
            else []
        )
        return [*(self.path / name for name in names & present), *checkpoints, *events]

    def _remove_the_base(self) -> None:
        for name in self._also_written:
            shutil.rmtree(self.path / name, ignore_errors=True)

    def log(self, name: str, lines: list[dict[str, Any]]) -> None:
        with writing(self.path / name), open_lines(self.path / name, "a") as file:
            file.writelines(map(as_line, lines))

    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in LOGS if (self.path / name).exists()}

    def truncate_logs(self, sizes: dict[str, int]) -> None:
        """The steps after a checkpoint are taken again, and logged again."""
        for name, size in self.log_sizes().items():
            os.truncate(self.path / name, min(size, sizes.get(name, 0)))

    def _require_unused(self) -> None:
        require_writable(self.path, "--output_dir")
        names = sorted(entry.name for entry in self.path.iterdir()) if self.path.exists() else []
        replaced = [path.name for path in self._replaced_files()]
        taken = (MODEL_FILES if replaced else _WRITTEN_BY_A_RUN).fullmatch
        clashes = [
            name for name in names if (taken(name) or name in self._also_written) and name not in replaced
        ]
        if not clashes or self.resuming:
            return
        if self._overwrite or CONFIG_FILE not in names or not method_of(self.path / CONFIG_FILE):
            raise PreftuneError(
                f"{self.path} already holds {clashes[0]}, which is not from a preftune run.",
                "Choose another --output_dir, or move it away.",
            )
        resume = "" if SUMMARY_FILE in names else "--resume to go on with it, or "
        raise PreftuneError(
            f"{self.path} already holds a run.",
            f"Add {resume}--overwrite_output_dir to replace it; or choose another --output_dir.",
        )
