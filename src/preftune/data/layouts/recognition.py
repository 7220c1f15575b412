"""Choose the layout that some rows are in, or say what is missing or unclear."""

from dataclasses import dataclass

from preftune.config.reading import ReadOptions
from preftune.console import quote
from preftune.data.cells import snake
from preftune.data.examples import (
    KIND_NAMES,
    Demonstration,
    Example,
    Kinds,
    Labelled,
    Log,
    Opening,
    Pair,
    Rated,
    Unranked,
)
from preftune.data.layouts.candidates import VERDICTS, Found
from preftune.data.layouts.finder import Finder
from preftune.data.layouts.logs import POINTERS, LogReader
from preftune.data.layouts.names import NAMES, is_column
from preftune.data.layouts.shapes import LAYOUTS, Layout
from preftune.data.layouts.survey import Survey
from preftune.errors import PreftuneError, nearest

_FEEDBACK = (Pair, Labelled, Rated)


@dataclass(frozen=True)
class Wanted:
    """What a command can use."""

    kinds: Kinds
    richest: bool = False
    """Use all that the rows say, even where their columns also fit a plain layout."""
    row_by_row: bool = False

    def can_use(self, layout: Layout) -> bool:
        if layout.kind in _FEEDBACK and {Pair, Labelled, Demonstration} & set(self.kinds):
            return not (self.row_by_row and layout.one_completion_a_row)
        return layout.kind in self.kinds


def wanted_as(name: str | None) -> Wanted:
    """By the name of a kind, or any kind."""
    kinds = tuple(kind for kind, own in KIND_NAMES.items() if name in (own, None) and kind is not Opening)
    return Wanted(kinds, richest=True)


def recognise(survey: Survey, finder: Finder, wanted: Wanted, options: ReadOptions) -> tuple[Layout, Found]:
    layouts = [layout for layout in LAYOUTS if wanted.can_use(layout)]
    if options.prefer:
        layouts = [layout for layout in layouts if set(layout.required) & set(VERDICTS)]
    plain_first = not (wanted.richest or options.converts)

    def precedence(layout: Layout) -> tuple[int, bool]:
        """Those that use what was named come first, and then plain ones under their own names."""
        beside = {"prompt", "chosen", "rejected", "answers"} if layout.kind is Example else {"prompt"}
        named = sum(finder.is_named(name) for name in layout.required if name not in beside)
        own_names = all(name in survey.headers or finder.is_named(name) for name in layout.required)
        usable_as_it_is = layout.kind in wanted.kinds and layout.kind is not Opening
        if layout.kind is Unranked and "completion" in layout.required:  # what `generate` has added counts
            named += {"completion", "finished"} <= survey.headers.keys()
        return -named, not (plain_first and own_names and usable_as_it_is)

    fitting = ((own, finder.find(own.required, own.optional)) for own in sorted(layouts, key=precedence))
    layout, found = next(((layout, found) for layout, found in fitting if found), (None, None))
    has_rivals = layout and {"chosen", "good", "answers", "ranked"} & set(layout.required)
    if (
        not has_rivals
        and Unranked not in wanted.kinds
        and (log := _as_a_log(survey, finder, wanted, options, layout))
    ):
        return log
    if layout and found:
        if Pair in wanted.kinds and (layout.kind is Example or "ranked" in layout.required):
            _require_no_lost_verdict(survey, finder, found)
        if layout.kind is Demonstration and wanted.kinds[0] is Demonstration:
            return _with_its_labels(finder, layout, found)
        return layout, found
    if options.prefer:
        raise PreftuneError(
            f"{survey.where}: --prefer names {quote(options.prefer)}, which is no winner, score or label of "
            f"these rows. The columns are {quote(list(survey.headers), 200)}.",
            "Correct --prefer, or say which column is which in --columns.",
        )
    if Pair in wanted.kinds:
        _require_no_lost_verdict(survey, finder, Found())
    raise _missing(survey, finder, layouts, wanted)


def _with_its_labels(finder: Finder, layout: Layout, found: Found) -> tuple[Layout, Found]:
    """A reply that was given a thumb down is no demonstration, whatever the thumb's column is called."""
    for other in (own for own in LAYOUTS if own.required == (*layout.required, "label")):
        labelled = finder.find(other.required, other.optional)
        if labelled and snake(str(labelled.places["label"])) not in NAMES["score"]:
            return other, labelled
    return layout, found


def _as_a_log(
    survey: Survey, finder: Finder, wanted: Wanted, options: ReadOptions, plain: Layout | None
) -> tuple[Layout, Found] | None:
    """If the rows hold feedback that the `plain` layout would lose."""
    optional = ("system", "tools", "label", "score", "edit", "original")
    found = finder.find(["messages"], [*optional, *POINTERS, "current_id"])
    if not found or (plain and "messages" not in plain.required):
        found = finder.find(["prompt", "completion"], [*optional, "input", "history"])
    if not found and (found := finder.find(["prompt", "original", "edit"], [*optional, "input", "history"])):
        found.places["completion"] = found.places.pop("original")
    if not found or ("messages" not in found.places and not {"edit", "original"} & found.places.keys()):
        return None
    if {"label", "score"} <= found.places.keys():
        del found.places["label" if finder.is_named("score") else "score"]
    log = LogReader(survey, found.places, options.prefer, finder.is_named)
    wants_feedback = {Pair, Labelled} & set(wanted.kinds) and not wanted.row_by_row
    is_at_fault = log.is_unreadable and "messages" in found.places and not plain  # reading it will say why
    if not (log.has_branches or is_at_fault or (log.is_a_log and (wants_feedback or log.points))):
        return None
    # As in a column, scores say nothing of what to imitate until there is a threshold.
    only_scores = not (log.scale.is_labels or log.has_edits or log.has_branches or options.converts)
    if wanted.kinds[0] is Demonstration and only_scores and plain and plain.kind is Demonstration:
        return None
    log.require_one_counting()
    found.passed_over += log.passed_over
    return Layout("an assistant's log", Log, tuple(found.places), log, ()), found


def _require_no_lost_verdict(survey: Survey, finder: Finder, found: Found) -> None:
    """Several completions are not to be passed over, nor taken in their own order beside a ranking."""
    completions = finder.find(["answers"], [])
    if completions and "ranking" in survey.headers and "ranking" not in found.paths:
        raise PreftuneError(
            f"{survey.where}: ranking may be each completion's rank, or their numbers from best to worst.",
            """Pass --columns '{"ranks": "ranking"}' or '{"order": "ranking"}' to say which.""",
        )
    listed = found.places.get("ranked")
    others = [c for c in survey.headers if not any(path.startswith(c) for path in found.paths)]
    may_be_rated = listed not in survey.headers or any(
        survey.profile(c).mostly("list", "list as text") for c in others
    )
    if completions and not finder.is_named("ranked") and may_be_rated:
        raise PreftuneError(
            f"{survey.where}: each row has several completions in {', '.join(completions.paths)}, but no "
            f"column ranks them. The columns are {quote(list(survey.headers), 200)}.",
            """Name the winner, scores, ranks or order, as in --columns '{"winner": "my column"}'."""
            + " If the completions themselves are listed best first, name their column as ranked."
            * bool(listed),
        )


def _missing(survey: Survey, finder: Finder, layouts: list[Layout], wanted: Wanted) -> PreftuneError:
    present = list(survey.headers)
    plain = [layout for layout in layouts if layout.kind in wanted.kinds and "answers" not in layout.required]
    offered = {
        name for layout in plain for name in layout.required if name in present or finder.is_named(name)
    }
    closest = max(plain, key=lambda layout: len(offered & set(layout.required)))
    missing = [name for name in closest.required if name not in offered] or list(closest.required)
    guess = nearest(missing[0], {name for name in present if not is_column(name)}, cutoff=0.75)
    needs = dict.fromkeys(", ".join(layout.required) for layout in plain)
    return PreftuneError(
        f"{survey.where}: no column named {' or '.join(missing)}. The columns are {quote(present, 200)}.",
        (f"Rename {quote(guess)} to {missing[0]}. " if guess else "")
        + f"This command needs {'; or '.join(needs)}. --columns says which column is which."
        + " To add completions to prompts, use `preftune generate`." * (Unranked in wanted.kinds),
    )
