"""An example as a row of one of the plain layouts."""

from typing import Any

from preftune.data.examples import Demonstration, Example, Labelled, Pair


def plain_row(example: Example) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": example.prompt}
    if isinstance(example, Pair):
        row |= {"chosen": example.chosen, "rejected": example.rejected}
        row |= {"margin": example.margin} if example.margin else {}
    elif isinstance(example, Labelled):
        row |= {"completion": example.completion, "label": example.good}
    elif isinstance(example, Demonstration) and example.scope == "conversation":
        row = {"messages": [*example.prompt, *example.completion]}
    elif isinstance(example, Demonstration):
        whole = example.scope == "document"
        row = {"text": example.completion} if whole else row | {"completion": example.completion}
    return row | ({"tools": example.tools} if example.tools else {})
