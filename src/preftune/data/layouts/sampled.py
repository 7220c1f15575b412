"""The columns by which rows that a model generated are known again when they are read."""

from collections.abc import Collection

from preftune.data.examples import Demonstration, Example, Labelled, Pair

END_MARKS: dict[type[Example], tuple[str, ...]] = {
    Pair: ("chosen_finished", "rejected_finished"),
    Labelled: ("finished",),
    Demonstration: ("finished",),
}
"""For each completion, the column that is false if a budget truncated it."""

SAMPLED_FROM, SCORED_BY = "sampled_from", "scored_by"
SCORER_SEPARATOR = " + "
RATER_KIND = "rater_kind"
"""Who labelled a row: a `person` or a `model`."""
VOTE_END_MARKS = ("a_finished", "b_finished")


def made_by_pairs(columns: Collection[str]) -> bool:
    """Such rows hold whole prompts: any template or prefix is in them already."""
    return any({"prompt", SAMPLED_FROM, *marks} <= set(columns) for marks in END_MARKS.values())
