"""What a run left in its folder, read back. The run may be unfinished, or from an earlier release."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_64_hexdigest

from preftune.console import say
from preftune.errors import PreftuneError
from preftune.kinds import Metrics
from preftune.methods import METHODS
from preftune.methods.base import BaseMethod, Method
from preftune.methods.online import OnlineMethod
from preftune.run_format import CONFIG_FILE, LOGS, SUMMARY_FILE, method_of, read_mapping, run_folder_of


@dataclass(frozen=True)
class History:
    folder: Path
    method: str
    options: dict[str, Any]
    summary: dict[str, Any]
    """Empty until the run has ended."""
    metrics: list[Metrics]
    samples: list[dict[str, Any]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / CONFIG_FILE).is_file():
            problem = "is not a run's folder: it has no config.yaml" if folder.exists() else "does not exist"
            raise PreftuneError(f"{folder} {problem}.", "Name the --output_dir of a run.")
        options, ended = read_mapping(folder / CONFIG_FILE), folder / SUMMARY_FILE
        summary = read_mapping(ended) if ended.exists() else {}
        method = summary.get("method") or method_of(folder / CONFIG_FILE)
        return cls(folder, method, options, summary, *(_lines(folder / name) for name in LOGS))

    @classmethod
    def of_model(cls, model: object) -> Self | None:
        folder = run_folder_of(model)
        return cls.read(folder) if folder and _names(model, folder) else None

    def is_named_by(self, model: object) -> bool:
        return _names(model, self.folder)

    @property
    def digest(self) -> str:
        """Tells it from another run that has since been written to the same folder."""
        return xxh3_64_hexdigest(json.dumps(self.summary).encode())

    @property
    def before(self) -> Metrics:
        return self.summary.get("eval", {}).get("before", {})

    @property
    def after(self) -> Metrics:
        return self.summary.get("eval", {}).get("after", {})

    @property
    def generated(self) -> Metrics:
        """How its own completions to held-out prompts compare with those of its start."""
        return self.after.get("generated", {})

    @property
    def method_class(self) -> type[BaseMethod]:
        """It declares what the report and the diagnostics need to know."""
        return METHODS.get(self.method, Method)

    @property
    def is_online(self) -> bool:
        return issubclass(self.method_class, OnlineMethod)

    def curve(self, name: str) -> list[tuple[int, float]]:
        """Steps and values. One on held-out data starts before training."""
        start = self.before.get(name.removeprefix("eval_")) if name.startswith("eval_") else None
        points = [(0, start), *((line["step"], line.get(name)) for line in self.metrics)]
        return [(step, value) for step, value in points if isinstance(value, int | float)]


def _names(model: object, folder: Path) -> bool:
    """If it is the run's own folder. A checkpoint, or an object that may have been trained on, is not."""
    return isinstance(model, str) and folder == Path(model).expanduser()


def _lines(path: Path) -> list[dict[str, Any]]:
    lines = []
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            line = json.loads(text)
            line["step"] = int(line["step"])
            lines.append(line)
        except (ValueError, KeyError, TypeError):
            say("warning", f"{path}, line {number} is damaged or still being written, so it is left out")
    return lines
