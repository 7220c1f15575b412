"""Which of a reward model's heads a row belongs to."""

from collections.abc import Iterable, Sequence

from preftune.console import quote
from preftune.data.cells import column_value, is_blank
from preftune.data.examples import Example
from preftune.errors import PreftuneError

MOST_CRITERIA = 64


def criterion_of(example: Example, column: str) -> str:
    value = column_value(example.row, column)
    if is_blank(value) or isinstance(value, list | dict):
        raise PreftuneError(
            f"{example.row.where}: {column} names no criterion.",
            "Give every row a name of at most 64 characters there.",
        )
    return str(value).strip()


def heads_of(examples: Iterable[Example], column: str, criteria: Sequence[str]) -> list[int]:
    heads = []
    for example in examples:
        if (name := criterion_of(example, column)) not in criteria:
            raise PreftuneError(
                f"{example.row.where}: {column} is {quote(name)}, for which there is no head.",
                f"Use one of {quote([*criteria], 400)}.",
            )
        heads.append(criteria.index(name))
    return heads
