"""What follows the model: its card, the report, and last the summary, which marks a run as finished."""

import json
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from preftune.errors import CannotWrite
from preftune.evaluation import symptoms, verdicts
from preftune.evaluation.history import History
from preftune.evaluation.report.page import report_of_a_run
from preftune.methods.base import Method
from preftune.models.blueprint import Blueprint
from preftune.training.card import model_card
from preftune.training.folder import write_text
from preftune.version import FORMAT_VERSION, __version__


def close_the_books(
    folder: Path, method: Method, blueprint: Blueprint, facts: dict[str, Any], *, adapter: bool
) -> tuple[dict[str, Any], Path]:
    """The summary, and where the report is."""
    summary = {"format_version": FORMAT_VERSION, "method": method.name, **facts, "versions": _versions()}
    history = replace(History.read(folder), summary=summary)
    summary |= verdicts.on_run(history).as_dict()
    summary["warnings"] = [*facts.get("warnings", []), *symptoms.of_run(history)]
    try:
        write_text(folder / "README.md", model_card(method, blueprint, summary, adapter=adapter))
        report = report_of_a_run(history)
        write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    except CannotWrite as error:
        raise CannotWrite(error.problem, f"The model itself is safe in {folder}.") from error
    return summary, report


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "peft")}
    return {"preftune": __version__, "python": platform.python_version(), **libraries}
