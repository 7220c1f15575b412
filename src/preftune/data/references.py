"""The answer that a row gives to its own prompt, to set beside a model's."""

from preftune.data import transcripts
from preftune.data.cells import column_value
from preftune.data.columns import Columns
from preftune.data.examples import Example
from preftune.data.fields import read_text
from preftune.errors import BadRow


def likely_column(example: Example, columns: Columns) -> str | None:
    names = [*map(columns.column_of, ("completion", "chosen")), "reference"]
    return next((name for name in names if column_value(example.row, name) is not None), None)


def reference_of(example: Example, column: str) -> str:
    """Of a whole dialogue, the last reply."""
    try:
        answer = read_text(column, column_value(example.row, column))
    except BadRow as error:
        raise BadRow(error.problem, f"{error.remedy}, or correct --reference_column") from None
    if isinstance(answer, str) and not transcripts.find_turns(answer):
        return answer
    return transcripts.last_reply("", answer) if answer else ""
