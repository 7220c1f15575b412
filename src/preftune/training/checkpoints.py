"""Checkpoints. Each is a model's folder, and under `resume/` the rest, as safetensors and JSON."""

import json
import re
import shutil
import time
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from preftune.config.training import TrainOptions
from preftune.console import say
from preftune.data.cache import digest_of
from preftune.distributed import Distributed
from preftune.errors import PreftuneError, nearest
from preftune.models.loading.classes import are_text_only, can_load_without_towers
from preftune.models.loading.info import ModelInfo
from preftune.models.parts import is_within, towers
from preftune.models.scoring.scorer import Scorer
from preftune.outputs import write_folder
from preftune.run_format import (
    CHECKPOINT,
    CHECKPOINTS,
    FORMAT_VERSION,
    LOGS,
    from_stored,
    require_known_format,
    to_stored,
)
from preftune.training.saving.saver import Saver

State = dict[str, Any]
"""What JSON can hold, and tensors."""

_STATE, _TENSORS, _CHECKSUMS = (
    f"resume/{name}" for name in ("state.json", "tensors.safetensors", "checksums.json")
)
_TENSOR = "$tensor"

_LOWER_IS_BETTER = (
    "loss",
    "perplexity",
    "kl",
    "calibration_error",
    "brier",
    "copy_rate",
    "repetition",
    "cut_share",
)


class CheckpointManager:
    """A run's checkpoints: when to write one, which to resume from, and which to remove."""

    def __init__(self, run_folder: Path, options: TrainOptions, distributed: Distributed) -> None:
        self.folder, self._options, self._distributed = run_folder / CHECKPOINTS, options, distributed
        self._last_saved, self.failed_to_save = time.monotonic(), False

    def at(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-([0-9]+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def is_overdue(self) -> bool:
        minutes = self._options.minutes_between_saves
        return minutes is not None and self._distributed.on_main(
            lambda: time.monotonic() - self._last_saved >= 60 * minutes
        )

    def save(
        self, step: int, saver: Saver, scorer: Scorer, state: State | None, best_step: int | None
    ) -> None:
        """Without a `state` it holds weights only, and no older one is removed."""

        def write(draft: Path) -> None:
            saver.save(draft)
            if state:
                _write_state(draft, state, scorer)

        def write_and_prune() -> None:
            write_folder(self.at(step), write, with_files=[self.folder.parent / name for name in LOGS])
            if state and (most := self._options.checkpoints_kept):
                self._prune(most, best_step)

        self.failed_to_save = True
        self._distributed.on_main(write_and_prune)
        self._last_saved, self.failed_to_save = time.monotonic(), False

    def load_best(self, step: int, scorer: Scorer | None) -> bool:
        """Whether its weights could be loaded. A process that holds no weights passes None."""
        path = self.at(step)
        if damage := self._distributed.on_main(lambda: _damage_in(path)):
            say(
                "warning", f"the best checkpoint, {path}, is damaged ({damage}), so the last weights are kept"
            )
            return False
        if scorer:
            load_weights(path, scorer)
        say("keeping", f"the weights of step {step}, which were the best on the held-out data")
        return True

    def latest_good(self) -> int | None:
        """None if there is no checkpoint at all."""
        problems: list[str] = []
        for step in reversed(self.steps()):
            path = self.at(step)
            damage = _damage_in(path) if _can_resume(path) else None
            if _can_resume(path) and not damage:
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

    def _prune(self, most: int, best_step: int | None) -> None:
        """The oldest go first. The latest has just been written, so one good checkpoint always stays."""
        steps = self.steps()
        for step in [step for step in steps[:-1] if step != best_step][: max(0, len(steps) - most)]:
            # Renamed first, so that half of one is never taken for a checkpoint.
            shutil.rmtree(self.at(step).rename(self.folder / f".step-{step}.removed"))


@dataclass
class BestEvaluation:
    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    waited: int = 0
    """Evaluations since the last one that gained more than --early_stopping_threshold."""

    def update(self, step: int, metrics: dict[str, Any], options: TrainOptions) -> None:
        name, greater = metric_for_best(options, metrics), options.greater_is_better
        if greater is None:
            greater = not name.endswith(_LOWER_IS_BETTER)
        gain = (metrics[name] - self.metrics[name]) * (1 if greater else -1) if self.metrics else float("inf")
        self.waited = 0 if gain > options.early_stopping_threshold else self.waited + 1
        if gain > 0:
            self.step, self.metrics = step, metrics

    def is_out_of_patience(self, options: TrainOptions) -> bool:
        return options.early_stopping_patience is not None and self.waited >= options.early_stopping_patience


def metric_for_best(options: TrainOptions, metrics: dict[str, Any]) -> str:
    name = options.metric_for_best_model or ("loss" if "loss" in metrics else "reward")
    name = name.removeprefix("eval_")
    known = [key for key, value in metrics.items() if isinstance(value, float)]
    if name not in known:
        guess = nearest(name, known)
        raise PreftuneError(
            f"--metric_for_best_model is {name}, which this run does not measure.",
            f"Did you mean {guess}?" if guess else f"Choose from {', '.join(known)}.",
        )
    return name


def _write_state(folder: Path, state: State, scorer: Scorer) -> None:
    """Beside the model that has been saved there. The checksums come last, and cover every file."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Tensor):  # a reward function may have logged anything
            return str(value)
        tensors[key := str(len(tensors))] = value.detach().cpu().contiguous()
        return {_TENSOR: key}

    whole = to_stored(
        CHECKPOINT, {"format_version": FORMAT_VERSION, **state, "weights": _locate_weights(folder, scorer)}
    )
    (folder / _STATE).parent.mkdir()
    (folder / _STATE).write_text(json.dumps(whole, default=set_aside), encoding="utf-8")
    save_file(_unshared(tensors), folder / _TENSORS)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): digest_of(path) for path in files}
    (folder / _CHECKSUMS).write_text(json.dumps(checksums, indent=1), encoding="utf-8")


def read_state(folder: Path) -> State:
    """The tensors are mapped, not read, until they are used."""
    text = (folder / _STATE).read_bytes()
    require_known_format(json.loads(text)["format_version"], folder)
    tensors = load_file(folder / _TENSORS)
    stored = json.loads(text, object_hook=lambda part: tensors[part[_TENSOR]] if _TENSOR in part else part)
    return from_stored(CHECKPOINT, stored)


@torch.no_grad()
def load_weights(folder: Path, scorer: Scorer, *, mapped: bool = False) -> None:
    """If `mapped`, they stay in their files: a copy would be as large as the model, in every process."""
    trained, frozen = scorer.trained(), towers(scorer.model)
    # Some checkpoints list the towers of a multimodal model, though text never changed them.
    weights = {
        name: place
        for name, place in read_state(folder)["weights"].items()
        if name in trained or not is_within(name, frozen)
    }
    if odd := trained.keys() ^ weights.keys():
        raise PreftuneError(
            f"{folder} is not of these weights: only one of the two trains {min(odd)}.",
            "Use the versions in its run's summary.json, or start a new run from it with --model.",
        )
    for name, place in weights.items():
        if not isinstance(place, Tensor):
            with safe_open(folder / place["file"], "pt") as file:
                place = file.get_tensor(place["key"])
        if mapped:
            trained[name].data = place
        else:
            trained[name].copy_(place)


def lacks_towers(folder: Path, start: ModelInfo) -> bool:
    """Whether a checkpoint holds only the language model of a multimodal start."""
    if start.live is not None or not can_load_without_towers(start.config):
        return False
    return are_text_only(read_state(folder)["weights"])


def _can_resume(folder: Path) -> bool:
    return (folder / _STATE).parent.exists()


def _damage_in(folder: Path) -> str | None:
    try:
        checksums = json.loads((folder / _CHECKSUMS).read_bytes())
        changed = [name for name in {*checksums, _STATE} if digest_of(folder / name) != checksums[name]]
    except OSError as error:
        return f"{Path(error.filename).name} cannot be read"
    except (ValueError, TypeError, KeyError):
        return "its checksums cannot be read"
    return f"{min(changed)} is not as it was written" if changed else None


def _locate_weights(folder: Path, scorer: Scorer) -> dict[str, Any]:
    """For each trained weight, its place in the model's files; or itself, if saving renamed it."""
    places: dict[str, Any] = scorer.trained()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                own = places.get(f"model.{key}")
                if isinstance(own, Tensor) and torch.equal(file.get_tensor(key), own.cpu()):
                    places[f"model.{key}"] = {"file": path.name, "key": key}
    return places


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses two that share their memory."""
    seen = set()
    for key, tensor in tensors.items():
        if (storage := tensor.untyped_storage().data_ptr()) in seen:
            tensors[key] = tensor.clone()
        seen.add(storage)
    return tensors
