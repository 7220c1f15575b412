"""The run folder. Nothing in it is ever overwritten."""

import json
import os
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import yaml

from preftune.errors import PreftuneError
from preftune.models.record import MERGED_BASE

REPORT_FILE = "report.html"
_WRITTEN_BY_A_RUN = re.compile(
    r"config\.(yaml|json)|(metrics|samples)\.jsonl|(summary|preftune|generation_config)\.json|README\.md|checkpoints"
    r"|(adapter_|value_head|tokenizer|chat_template|model[-.]|vocab\.|merges\.|spiece\.|sentencepiece\.|special_tokens|added_tokens).*"
)


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is what `summary.json` holds."""

    output_dir: Path
    summary: dict[str, Any]
    model: Any = field(repr=False)
    tokenizer: Any = field(repr=False)
    report: Path | None = None


def short_name(source: Any, otherwise: str) -> str:
    """The last part of a path or hub id, fit to be a folder's name."""
    source = source[0] if isinstance(source, list) and source and isinstance(source[0], str) else source
    name = source if isinstance(source, str) else getattr(source, "name_or_path", "")
    name = re.sub(r"(\.(jsonl?|[ct]sv|parquet|gz))+$", "", Path(name).name)
    return re.sub(r"[^\w.-]+", "", name).strip(".") or otherwise


def require_writable(path: Path, flag: str) -> None:
    """`path` is a folder that exists or can be made."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PreftuneError(
            f"cannot write to {path}: {nearest} is not a writable folder.", f"Choose another {flag}."
        )


def open_lines(path: Path, mode: str, buffering: int = -1) -> IO[str]:
    return path.open(mode, buffering, encoding="utf-8", errors="backslashreplace")


def as_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


class RunFolder:
    def __init__(self, pattern: str, model: Any, data: Any, *, with_base: bool = False) -> None:
        """Check the place, but write nothing yet: a run that is refused leaves no trace."""
        fillings = {
            "model": short_name(model, "model"),
            "data": short_name(data, "data"),
            "time": time.strftime("%Y%m%d-%H%M%S"),
        }
        self.path = Path(
            re.sub(r"\{(model|data|time)\}", lambda match: fillings[match[1]], pattern)
        ).expanduser()
        self._also_written = [MERGED_BASE] if with_base else []
        self._require_unused()

    def claim(self, recipe: dict[str, Any], comment: str) -> None:
        self._require_unused()  # again, since loading took a while
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
            file.write(comment + yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def release(self) -> None:
        """Take back what a run wrote before it failed at its start, so that it can be tried again."""
        for name in ("config.yaml", "samples.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        for name in self._also_written:
            shutil.rmtree(self.path / name)

    def log(self, name: str, lines: list[dict[str, Any]]) -> None:
        with open_lines(self.path / name, "a") as file:
            file.writelines(map(as_line, lines))

    def write_summary(self, summary: dict[str, Any]) -> None:
        (self.path / "summary.json").write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step}"

    def _require_unused(self) -> None:
        require_writable(self.path, "--output_dir")
        names = sorted(entry.name for entry in self.path.iterdir()) if self.path.exists() else []
        if clashes := [
            name for name in names if _WRITTEN_BY_A_RUN.fullmatch(name) or name in self._also_written
        ]:
            holds = "a run" if {"config.yaml", "metrics.jsonl"} <= set(names) else clashes[0]
            raise PreftuneError(
                f"{self.path} already holds {holds}.", "Choose another --output_dir, or move it away."
            )
