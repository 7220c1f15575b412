"""The held-out rows as a run folder keeps them, so that `compare` can ask the same prompts."""

import json
from collections.abc import Iterable
from pathlib import Path

from preftune.data.cells import native
from preftune.data.examples import Example, Row
from preftune.data.layouts.columns import Columns
from preftune.data.layouts.plain import plain_row
from preftune.data.row_log import RowLog
from preftune.data.splits.split import Split
from preftune.errors import PreftuneError, first_line
from preftune.outputs import as_line, open_lines
from preftune.run_format import HELD_OUT_FILE


def write_held_out(examples: Iterable[Example], folder: Path) -> None:
    """In a plain layout. The file's own columns are kept apart, or they would suggest another."""
    with open_lines(folder / HELD_OUT_FILE, "w") as file:
        for example in examples:
            columns = {str(name): native(value) for name, value in example.row.values.items()}
            file.write(as_line(plain_row(example) | {"source_row": columns}))


def held_out_prompts(folder: Path, columns: Columns) -> Split:
    """Each prompt once, unless there is only one. They were made by these `columns` already."""
    path, examples = folder / HELD_OUT_FILE, []
    if not path.exists():
        raise PreftuneError(f"the run in {folder} has kept no held-out rows.", "Give prompts in --data.")
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        where = f"{path}, line {number}"
        try:
            values = json.loads(line)
            source = values.pop("source_row")
            if turns := values.get("messages"):
                values |= {"prompt": turns[:-1], "completion": turns[-1:]}
            prompt = values.get("prompt", "")
            examples.append(
                Example(row=Row(values | source, where), prompt=prompt, tools=values.get("tools"))
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise PreftuneError(
                f"{where} is not as the run wrote it: {first_line(error)}.", "Restore it, or give --data."
            ) from None
    distinct = {json.dumps([own.prompt, own.tools]): own for own in examples}
    examples = list(distinct.values()) if len(distinct) > 1 else examples
    row_log = RowLog(str(path), read=len(examples))
    row_log.require_rows()
    forms: set[type] = {type(example.prompt) for example in examples}
    return Split(examples, row_log, columns, forms, [example.row for example in examples])
