"""Where metrics go besides the run folder: accelerate's trackers, and the user's callbacks.

A tracker that fails in mid-run is dropped with a warning, since the folder has it all.
"""

import html
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker

from preftune.config.importing import name_of
from preftune.config.training import TrainOptions
from preftune.console import excerpt, say
from preftune.errors import PreftuneError, StopTraining, UserCodeFailed, described, first_line, raised_at

_COLUMNS = ("prompt", "completion", "reference", "chosen", "rejected", "reward")
_LONGEST_CELL = 4000
_REMEDIES = {"wandb": "Run `wandb login`, set WANDB_MODE=offline", "mlflow": "Check MLFLOW_TRACKING_URI"}


class Trackers:
    def __init__(self, run_ids: dict[str, str]) -> None:
        self._started: list[Any] = []
        self.run_ids = run_ids
        """By which a resumed run goes on in the same place."""

    def start(self, options: TrainOptions, folder: Path, recipe: dict[str, Any], next_step: int) -> None:
        for name in options.trackers:
            try:
                tracker = self._make(name, options, folder, next_step)
                tracker.start()
                self._started.append(tracker)
                if name not in self.run_ids and not (name == "tensorboard" and next_step > 1):
                    plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in recipe.items()}
                    tracker.store_init_configuration(recipe if name == "wandb" else plain)
                if name != "tensorboard":
                    self.run_ids[name] = tracker.run.id if name == "wandb" else tracker.active_run.info.run_id
            except Exception as error:  # each tracker has errors of its own
                raise PreftuneError(
                    f"cannot start {name}: {first_line(error)}.",
                    f"{_REMEDIES.get(name, 'Check the folder')}, or pass --report_to none.",
                ) from error

    def _make(self, name: str, options: TrainOptions, folder: Path, next_step: int) -> Any:
        run_name, known = options.run_name or folder.resolve().name, self.run_ids.get(name)
        project = options.project or os.environ.get("WANDB_PROJECT", "preftune")
        if name == "wandb":
            again = {"id": known, "resume": "allow"} if known else {}
            return WandBTracker(project, name=run_name, entity=options.entity, **again)
        if name == "mlflow":
            return MLflowTracker(project, run_id=known, run_name=run_name)
        # It hides what was logged after the checkpoint that a run resumes from.
        return TensorBoardTracker("tensorboard", folder, purge_step=next_step if next_step > 1 else None)

    def log(self, metrics: dict[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if value is not None}
        self._each(lambda tracker: tracker.log(numbers, step=metrics["step"]))

    def log_table(self, name: str, step: int, rows: Sequence[dict[str, Any]]) -> None:
        columns = [column for column in _COLUMNS if column in rows[0]]
        cells = [
            [row.get(c) if c == "reward" else excerpt(row[c], _LONGEST_CELL) for c in columns] for row in rows
        ]

        def send(tracker: Any) -> None:
            if tracker.name == "wandb":
                tracker.log_table(name, columns=columns, data=cells, step=step)
            elif tracker.name == "mlflow":
                import mlflow

                mlflow.log_dict({"columns": columns, "data": cells}, f"{name}/step-{step}.json")
            else:
                tracker.writer.add_text(name, _as_html(columns, cells), step)

        self._each(send)

    def close(self) -> None:
        self._each(_finish)
        self._started = []

    def _each(self, send: Callable[[Any], object]) -> None:
        for tracker in list(self._started):
            try:
                send(tracker)
            except Exception as error:  # each tracker has errors of its own
                self._started.remove(tracker)
                say(
                    "warning",
                    f"{tracker.name} failed, and gets no more: {first_line(error)}.\nSee metrics.jsonl.",
                )


def _finish(tracker: Any) -> None:
    """As failed, if an error is on its way out."""
    if sys.exception() is None or tracker.name == "tensorboard":
        tracker.finish()
    elif tracker.name == "wandb":
        tracker.run.finish(exit_code=1)
    else:
        import mlflow

        mlflow.end_run("FAILED")


def _as_html(columns: list[str], cells: list[list[Any]]) -> str:
    """TensorBoard reads Markdown, but leaves alone what is within a table's tags."""
    rows = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in (columns, *cells))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows).replace("\n", "<br>") + "</table>"


def run_callbacks(callbacks: Sequence[Callable[..., Any]], line: dict[str, Any]) -> str | None:
    """Each gets its own copy of the line. Returns the reason, if one asks for a stop."""
    reason = None
    for callback in callbacks:
        try:
            callback(dict(line))
        except StopTraining as stop:
            reason = reason or str(stop) or f"{name_of(callback)} raised StopTraining"
        except (Exception, SystemExit) as error:  # it is the user's code
            raise UserCodeFailed(
                f"the callback {name_of(callback)} failed at step {line['step']}: {described(error)}.",
                f"See {raised_at(error, __file__)}.",
            ) from error
    return reason
