"""One split of all the sources, as one stream of examples of one kind."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from preftune.config.reading import ReadOptions
from preftune.data.cells import plain
from preftune.data.examples import Demonstration, Example, Labelled, Pair, Row, Unranked
from preftune.data.files.sources import Part
from preftune.data.layouts.columns import Columns, root_of
from preftune.data.layouts.reader import Reader, survey_of
from preftune.data.layouts.recognition import Wanted
from preftune.data.layouts.sampled import RATER_KIND, SAMPLED_FROM, SCORED_BY, SCORER_SEPARATOR, made_by_pairs
from preftune.data.layouts.survey import Survey
from preftune.data.row_log import RowLog
from preftune.errors import PreftuneError


class Stream:
    """Making it settles how the rows are read. `saved` is how the model's run read its own."""

    def __init__(
        self, parts: list[Part], options: ReadOptions, wanted: Wanted, saved: Columns | None
    ) -> None:
        self.row_log = row_log = RowLog(" + ".join(part.label for part in parts), options.skip_bad_rows)
        surveys = [survey_of(part, options, saved, row_log, gather=not wanted.row_by_row) for part in parts]
        self.columns = columns = _columns_of(surveys, options, saved, row_log)
        for survey in surveys if Unranked not in wanted.kinds else ():
            _note_who_labelled(survey, row_log)
        self.rows = sum(survey.count for survey in surveys)
        self._readers = [
            Reader(part.label, survey, _as_far_as_present(columns, survey), wanted, options, row_log)
            for part, survey in zip(parts, surveys, strict=True)
        ]
        kinds = {reader.conversion(wanted).kind for reader in self._readers}
        # Each of these can be made of the ones after it.
        self.kind = next(kind for kind in (Example, Demonstration, Labelled, Pair, *kinds) if kind in kinds)
        if self.kind is Example and kinds & {Demonstration, Labelled, Pair}:
            raise PreftuneError(
                f"some of {row_log.source} has prompts alone.", "Take the sources one by one."
            )
        mixed = len(kinds) > 1 and self.kind is not Example
        self._target = replace(wanted, kinds=(self.kind,)) if mixed else wanted

    @property
    def layout(self) -> str:
        return " + ".join(dict.fromkeys(reader.name for reader in self._readers))

    def has_column(self, path: str) -> bool:
        return any(root_of(plain(path), reader.survey.headers) for reader in self._readers)

    def examples(
        self, stratum_column: str | None = None, keep: Callable[[Row], None] | None = None
    ) -> Iterator[Example]:
        """`keep` gets every row that is read."""

        def rows_of(reader: Reader) -> Iterator[Row]:
            for row in reader.survey.rows():
                if keep:
                    keep(row)
                yield row

        for reader in self._readers:
            own = rows_of(reader)
            yield from reader.conversion(self._target)(reader.examples(own, stratum_column))
        self.row_log.require_rows()


def _columns_of(
    surveys: list[Survey], options: ReadOptions, saved: Columns | None, row_log: RowLog
) -> Columns:
    """Rows from `pairs` need none, but the model that learns from them is still to be asked in its way."""
    own = [survey for survey in surveys if not made_by_pairs(survey.headers)]
    present = list(dict.fromkeys(column for survey in own for column in survey.headers))
    columns = Columns.of(options, saved, present or [*map(plain, (saved or Columns()).names.values())])
    if own:
        if columns.exceeds(options):
            row_log.remark("note", f"reading {row_log.source} as the model was trained: {columns}")
        columns.require_in(present, own[0].where)
    if len(own) < len(surveys) and columns != Columns():
        row_log.remark(
            "note",
            f"the rows that `preftune pairs` wrote are read as they are, and not so: {columns}\n"
            f"Their prompts are whole. To change that, remove the column {SAMPLED_FROM}.",
        )
    return columns


def _note_who_labelled(survey: Survey, row_log: RowLog) -> None:
    by_a_model = RATER_KIND in survey.headers and "model" in survey.values(RATER_KIND)
    if by_a_model or made_by_pairs(survey.headers):
        named = {name for cell in survey.values(SCORED_BY) for name in cell.split(SCORER_SEPARATOR)}
        row_log.scorers = sorted({*row_log.scorers, *named})
        if by_a_model:
            names = {name.rpartition("@")[0] or name for name in named} or {"a model"}
            row_log.model_labelled_by = sorted({*row_log.model_labelled_by, *names})


def _as_far_as_present(columns: Columns, survey: Survey) -> Columns:
    """Of several sources, each may have only some of the columns that are named."""
    if made_by_pairs(survey.headers):
        return Columns()
    names = {name: path for name, path in columns.names.items() if root_of(plain(path), survey.headers)}
    for path in map(plain, names.values()):
        if path not in survey.headers and not survey.profile(path).shapes:
            raise PreftuneError(
                f"{survey.where}: --columns names {path}, which no row has.", "Correct --columns."
            )
    return replace(columns, names=names)
