"""`convert`."""

from collections.abc import Iterator
from typing import Any

from preftune.commands.rows import RowOutput
from preftune.config.inference import ConvertOptions
from preftune.data.cells import column_value
from preftune.data.examples import Example
from preftune.data.layouts.plain import plain_row
from preftune.data.layouts.recognition import wanted_as
from preftune.data.layouts.sampled import END_MARKS, SAMPLED_FROM, SCORED_BY, made_by_pairs
from preftune.data.layouts.stream import Stream
from preftune.data.splits.choosing import sources_of
from preftune.errors import PreftuneError


def main(options: ConvertOptions) -> Iterator[dict[str, Any]]:
    output = RowOutput(options.output)
    sources = sources_of(options, by_column=bool(options.split))
    parts = [source.part(options.split or source.only_split, "--split") for source in sources]
    stream = Stream(parts, options, wanted_as(options.to), None)
    for column in options.keep_columns or []:
        if not stream.has_column(column):
            raise PreftuneError(f"{stream.row_log.source} has no column {column}.", "Correct --keep_columns.")
    rows = (_with_columns(example, options.keep_columns or []) for example in stream.examples())
    yield from output.write(rows)
    stream.row_log.report("data")


def _with_columns(example: Example, others: list[str]) -> dict[str, Any]:
    row = plain_row(example)
    sampled = made_by_pairs(example.row.values)
    if sampled:
        known = [name for name in (SAMPLED_FROM, SCORED_BY, "lang") if name in example.row.values]
        others = list(dict.fromkeys([*known, *others]))
    if example.completions and (example.unfinished or sampled):
        marked = zip(END_MARKS[type(example)], example.completions, strict=True)
        row |= {
            mark: completion not in example.unfinished for mark, completion in marked if mark not in others
        }
    if clashes := row.keys() & set(others):
        raise PreftuneError(f"--keep_columns names {min(clashes)}, which is written anyway.", "Remove it.")
    return row | {name: column_value(example.row, name) for name in others}
