"""`score`."""

import json
from pathlib import Path
from typing import Any

from preftune.data.examples import Demonstration, Labelled, Pair, Row
from preftune.data.splits import inference_split
from preftune.errors import PreftuneError
from preftune.lazy import torch
from preftune.models.record import saved_columns
from preftune.options.inference import ScoreOptions
from preftune.training.folder import require_writable

_VERDICTS = ("p_chosen", "p_chosen_as_a", "p_chosen_as_b")


def main(options: ScoreOptions) -> list[dict[str, Any]]:
    """Every row comes back, in order. One that was left out has null scores."""
    output = None if options.output is None else Path(options.output).expanduser()
    if output:
        _require_new(output)
    saved = saved_columns(options.model, options.model_revision)
    split = inference_split(options, (Pair, Labelled, Demonstration), saved)

    from preftune.evaluation.subject import Subject

    subject = Subject.of(options, split)
    judging = subject.blueprint.role == "judge"
    names = ["chosen_score", "rejected_score"] if isinstance(split.examples[0], Pair) else ["score"]
    columns = [(options.column_prefix or "") + name for name in (_VERDICTS if judging else names)]
    _require_free(columns, split.rows)

    values = subject.scores()
    if judging:
        each_order = values[:, ::2].exp()
        values = torch.cat([each_order.mean(1, keepdim=True), each_order], dim=1)
    scores = dict(zip((item.example.row for item in subject.items), values.tolist(), strict=True))
    missing = [None] * len(columns)
    rows = [row.values | dict(zip(columns, scores.get(row, missing), strict=True)) for row in split.rows]
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    return rows


def _require_new(output: Path) -> None:
    if output.exists():
        raise PreftuneError(f"{output} already exists.", "Choose another --output, or move it away.")
    if output.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise PreftuneError(
            f"--output is {output}, but scores are written as JSON Lines.", "End the name in .jsonl."
        )
    require_writable(output.parent, "--output")


def _require_free(columns: list[str], rows: list[Row]) -> None:
    for row in rows:
        if taken := [column for column in columns if column in row.values]:
            raise PreftuneError(
                f"{row.where}: there is already a column named {taken[0]}.",
                "Pass --column_prefix, such as new_, to keep both.",
            )
