"""One sheet of an xlsx workbook, as a table."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from preftune.console import quote
from preftune.data.examples import Row
from preftune.data.files.tables import Record, table_rows
from preftune.data.files.text import Dialect
from preftune.errors import BadRow, PreftuneError, first_line

_LONGEST_CELL = 32767
_AS_TEXT = "Format the column as text and enter it again"


def read_workbook(path: Path, dialect: Dialect) -> Iterator[Row]:
    with ExitStack() as stack:
        try:  # twice, since one view has the results of formulas and the other says which cells are such
            results, formulas = (
                openpyxl.load_workbook(stack.enter_context(path.open("rb")), read_only=True, data_only=only)
                for only in (True, False)
            )
        except Exception as error:  # zip, XML and openpyxl share no base class
            raise PreftuneError(
                f"{path} is not an xlsx workbook: {first_line(error)}.", "Save it again, or unpack it."
            ) from None
        name = _sheet_name(path, results, dialect)
        label = f"{path}, sheet {name}" if len(results.worksheets) > 1 else str(path)
        yield from table_rows(_records(label, results[name], formulas[name], dialect), dialect)


def _sheet_name(path: Path, workbook: Any, dialect: Dialect) -> str:
    if dialect.sheet:
        if dialect.sheet not in workbook.sheetnames:
            raise PreftuneError(
                f"{path} has no sheet {quote(dialect.sheet)}.",
                f"Give --sheet one of {quote(workbook.sheetnames, 200)}.",
            )
        return dialect.sheet

    def known_names(sheet: Any) -> int:
        top = [
            [str(cell) for cell in row if cell is not None]
            for row in sheet.iter_rows(1, 20, values_only=True)
        ]
        return max((sum(map(dialect.is_column, row)) for row in top if row), default=-1)

    merits = {sheet.title: known_names(sheet) for sheet in workbook.worksheets}
    name = max(merits, key=merits.__getitem__)
    if others := [other for other, merit in merits.items() if merit >= 0 and other != name]:
        dialect.remark("warning", f"reading the sheet {name} of {path}, not {', '.join(others)}; see --sheet")
    return name


def _records(label: str, results: Any, formulas: Any, dialect: Dialect) -> Iterator[Record]:
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some writers state them wrongly
    texts: Counter[int] = Counter()
    others: dict[int, list[str]] = defaultdict(list)
    width = 0
    for number, (cells, sources) in enumerate(zip(results.iter_rows(), formulas.iter_rows(), strict=True), 1):
        width = max(width, len(cells))
        for column, cell in enumerate(cells):
            if isinstance(cell.value, str):
                texts[column] += 1
            elif cell.value is not None:
                others[column].append(f"{cell.coordinate} as {quote(_text(cell.value))}")
        damage = next(filter(None, map(_damage, cells, sources)), None)
        values = [_text(cell.value) for cell in cells]
        yield Record(f"{label}, line {number}", values + [""] * (width - len(values)), damage)
    if retyped := [cells[0] for column, cells in others.items() if texts[column] > 1]:
        dialect.remark(
            "warning",
            f"{label} has numbers or dates among text, where a spreadsheet may have changed what was typed: "
            f"read {', '.join(retyped)}",
        )


def _damage(result: Any, source: Any) -> BadRow | None:
    if result.data_type == "e":
        return BadRow(f"the cell {result.coordinate} holds the error {result.value}.", _AS_TEXT)
    if source.data_type == "f" and result.value is None and result.data_type == "n":
        return BadRow(f"the cell {source.coordinate} is a formula without a result.", _AS_TEXT)
    if isinstance(result.value, str) and len(result.value) == _LONGEST_CELL:
        return BadRow(f"the cell {result.coordinate} is full, so its text was likely cut.", "Use a CSV file")
    return None


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else unescape(str(value))
