"""The one reader: a source's rows in, examples out, a row at a time."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

from preftune.config.reading import ReadOptions
from preftune.console import quote
from preftune.data.cells import (
    column_value,
    keys_beside,
    keys_in,
    plain,
    snake,
    unpacked,
    unpadded,
    words_in,
)
from preftune.data.examples import Demonstration, E, Example, Log, Rated, Row, Text
from preftune.data.fields import word_of
from preftune.data.files.sources import Part
from preftune.data.files.text import Dialect
from preftune.data.layouts import names
from preftune.data.layouts.candidates import paths_of
from preftune.data.layouts.columns import Columns, cell_text, root_of
from preftune.data.layouts.conversions import Conversion
from preftune.data.layouts.exports import EXPORT_COLUMNS
from preftune.data.layouts.finder import Finder
from preftune.data.layouts.logs import LogReader
from preftune.data.layouts.names import FAULT_WORDS, PRAISE_WORDS, SCORE_WORDS
from preftune.data.layouts.published import PUBLISHED_COLUMNS, Fields, published_as
from preftune.data.layouts.recognition import Wanted, recognise
from preftune.data.layouts.sampled import END_MARKS, RATER_KIND, VOTE_END_MARKS
from preftune.data.layouts.sanity import SAMPLE, Sanity, is_asked
from preftune.data.layouts.survey import Survey
from preftune.data.layouts.threads import gathered
from preftune.data.layouts.verdicts import Verdicts
from preftune.data.layouts.winners import VOTE_KEYS
from preftune.data.messages import Unread, holds_messages, holds_parts, is_padded, read_string, read_text
from preftune.data.row_log import RowLog
from preftune.data.tools import read_tools
from preftune.errors import BadRow, LeftOut, PreftuneError, nearest
from preftune.placeholders import Form

_NAMES_SHOWN = 40
_TEXTS = ("prompt", "history", "chosen", "rejected", "completion", "messages", "answers", "ranked")
_MADE = ""
"""Stands in for the prompt's column where a template makes it."""


def survey_of(
    part: Part, options: ReadOptions, saved: Columns | None, row_log: RowLog, *, gather: bool
) -> Survey:
    earlier = saved or Columns()
    template = options.prompt_template or earlier.prompt_template or ""
    given = [*(options.columns or {}).values(), *earlier.names.values(), *Form.of(template).names]
    known = PUBLISHED_COLUMNS | EXPORT_COLUMNS | {plain(path).partition(".")[0] for path in given}
    dialect = Dialect(
        options.encoding,
        options.sheet,
        options.csv_quoting,
        lambda header: plain(header) in known or names.is_column(header),
        row_log.remark,
    )
    damaged = RowLog(part.label, row_log.skip_bad_rows)
    gather = gather and not (template or {"prompt", "text", "completion"} & (options.columns or {}).keys())
    survey = Survey(
        lambda: gathered(part.rows(dialect), row_log.remark) if gather else part.rows(dialect), damaged.refuse
    )
    if not survey.count:
        raise PreftuneError(f"{part.label} has no rows.", "Check that it is the data you meant.")
    damaged.read = survey.count
    damaged.require_rows()
    return survey


class Reader:
    def __init__(
        self,
        label: str,
        survey: Survey,
        columns: Columns,
        wanted: Wanted,
        options: ReadOptions,
        row_log: RowLog,
    ) -> None:
        self._label, self.survey, self._columns = label, survey, columns
        self._options, self._row_log = options, row_log
        self._wants_feedback = wanted.kinds[0] is not Example and not wanted.row_by_row
        self._learns = not wanted.row_by_row
        self._imitates = wanted.kinds[0] is Demonstration

        self._published = published = published_as(survey.headers)
        own = columns.names | ({"prompt": _MADE} if columns.prompt_template else {})
        presets = {
            name: path
            for name, path in (survey.export.names | published.names).items()
            if survey.profile(path).shapes and not (options.prefer and name == "winner")
        }
        self._prepare = published.prepare if "prompt" not in own else None
        self._finder = Finder(survey, presets | own, options.prefer)
        self.layout, self._found = recognise(survey, self._finder, wanted, options)
        self._packed = {
            path for path in self._found.paths if path and survey.profile(path).mostly("messages as text")
        }
        self._unread: Unread = self.layout.build.unread if isinstance(self.layout.build, LogReader) else set()
        self._unread_paths: set[str] = set()
        self._verdicts = Verdicts(survey, self._finder, self._found, options, published, label, self._unread)
        self._check()
        self._report()

    @property
    def name(self) -> str:
        source = self.survey.export.tool or self._published.name
        return f"{self.layout.name} ({source})" if source else self.layout.name

    def conversion(self, wanted: Wanted) -> Conversion:
        return Conversion(self.layout, wanted, self._options, self._row_log)

    def examples(self, rows: Iterable[Row], stratum_column: str | None = None) -> Iterator[Example]:
        """As the rows have them, before any conversion."""
        row_log, prompted = self._row_log, False
        for row in rows:
            row_log.read += 1
            if row.damage:
                row_log.refuse(row)
                continue
            example = None
            with row_log.reading(row):
                example = self._example(row, stratum_column)
            if example:
                prompted = prompted or bool(example.prompt)
                yield example
        if not prompted and "prompt" in self.layout.optional and "prompt" not in self._found.places:
            self._require_no_misnamed_prompt()
        self._report_unread()

    def _example(self, row: Row, stratum_column: str | None) -> Example:
        fields = self._fields(row)
        self._account_for(row, fields)
        example = self._built(row, fields)
        stratum = cell_text(row, stratum_column).strip() if stratum_column else self._label
        tools = read_tools(fields.get("tools"))

        def finished(own: E) -> E:
            own = replace(own, tools=tools, stratum=stratum, unfinished=self._unfinished(own))
            own = self._sensible(own) if self._options.sanity_checks else own
            return self._columns.prefixed(own) if self._columns.prefixes else own

        if isinstance(example, Log):
            ratings, pairs = tuple(map(finished, example.ratings)), tuple(map(finished, example.pairs))
            example = replace(example, ratings=ratings, pairs=pairs)
            # Where there is feedback, a reply that has none is not used, and need not make sense.
            return example if self._is_feedback else finished(example)
        return finished(example)

    @property
    def _is_feedback(self) -> bool:
        return (
            isinstance(self.layout.build, LogReader)
            and self.layout.build.has_feedback
            and self._wants_feedback
        )

    def _fields(self, row: Row) -> Fields:
        fields = {
            name: self._value(row, place)
            if isinstance(place, str)
            else [self._value(row, path) for path in place]
            for name, place in self._found.places.items()
        }
        if row.padded or any(is_padded(fields.get(name)) for name in ("prompt", "messages", "chosen")):
            fields = unpadded(fields) | {name: None for name, value in fields.items() if value is None}
        texts = [name for name in _TEXTS if isinstance(fields.get(name), str)]
        if row.tabular and len(texts) > 1 and all(holds_messages(str(fields[name])) for name in texts):
            fields |= {name: unpacked(name, fields[name]) for name in texts}  # a conversation among strings
        if isinstance(system := fields.get("system"), str) and holds_parts(system):
            fields["system"] = unpacked("system", system)
        return self._prepare(fields) if self._prepare else fields

    def _built(self, row: Row, fields: Fields) -> Example:
        if self._found.places.get("completion") in self.survey.export.questions and not fields["completion"]:
            raise LeftOut("unrated")
        return self.layout.build(row, fields if self.layout.kind is Log else self._verdicts.read(row, fields))

    def _sensible(self, example: E) -> E:
        try:
            corrected = self._sanity(example)
        except BadRow:
            if self._learns:
                raise
            return example  # `score` says what a model makes of a row, whatever is in it
        if corrected != example:
            self._row_log.note(example.row, "corrected")
        return corrected

    @cached_property
    def _sanity(self) -> Sanity:
        sample = []
        for row in islice(self.survey.rows(), SAMPLE) if self.layout.kind is not Log else ():
            with suppress(BadRow, LeftOut):
                sample.append(self._built(row, self._fields(row)))
        places, is_a_log = self._found.places, self.layout.kind is Log
        has_prompts = bool({"prompt", "messages"} & places.keys()) and any(is_asked(e.prompt) for e in sample)
        if isinstance(prompt := places.get("prompt"), str) and prompt != _MADE and not has_prompts:
            has_prompts = self.survey.profile(prompt).mostly("text")
            if not self.survey.profile(prompt).shapes:
                self._row_log.remark("warning", f"{self._label}: {prompt} is empty in every row")
        has_prompts = has_prompts or (is_a_log and "messages" in places)
        return Sanity.of(sample, self.survey.headers, has_prompts=has_prompts, remark=self._row_log.remark)

    def _account_for(self, row: Row, fields: Fields) -> None:
        """Gather what is within the columns that are used, and is itself not."""
        for column in self._partly_used:
            self._unread_paths.update(keys_beside(column_value(row, column), self._paths, f"{column}."))
        for name in fields.keys() & {"winner", "order"}:
            self._unread |= keys_in(fields[name]) - VOTE_KEYS
        if not isinstance(fields.get("system"), str | None):
            read_string("system", fields["system"], self._unread)
        for name in _TEXTS if self.layout.kind is not Log else ():
            if not isinstance(value := fields.get(name), str | None):
                for own in value if isinstance(value, list | tuple) else [value]:
                    with suppress(BadRow):  # a history's pair of question and answer is no message
                        read_text(name, own, self._unread)

    @cached_property
    def _end_marks(self) -> list[str]:
        """A column for each completion, as `pairs` and `generate` write them."""
        marks = list(END_MARKS.get(self.layout.kind, ()))
        if self.layout.kind is Rated and RATER_KIND in self.survey.headers:  # as `label` writes them
            marks = list(END_MARKS[Demonstration] if self.layout.one_completion_a_row else VOTE_END_MARKS)
        if not marks or not self.survey.headers.keys() >= set(marks):
            return []
        words = {word_of(value) for mark in marks for value in self.survey.values(mark)}
        return marks if words <= {"true", "false"} else []

    def _unfinished(self, example: Example) -> tuple[Text, ...]:
        marked = zip(example.completions, self._end_marks, strict=False)
        return tuple(
            completion for completion, mark in marked if word_of(column_value(example.row, mark)) == "false"
        )

    def _value(self, row: Row, path: str) -> Any:
        if path == _MADE:
            return self._columns.prompt(row)
        value = column_value(row, path)
        packed = path in self._packed and isinstance(value, str) and holds_messages(value)
        return unpacked(path, value) if packed else value

    @cached_property
    def _paths(self) -> list[str]:
        return [*self._found.paths, *self._columns.prompt_columns, *self._end_marks]

    @cached_property
    def _used(self) -> set[str | None]:
        return {root_of(path, self.survey.headers) for path in self._paths} | self.survey.export.opened

    @cached_property
    def _partly_used(self) -> set[str]:
        """The columns of which only some fields are read."""
        roots = {root_of(path, self.survey.headers) or path for path in self._paths}
        return roots - set(self._paths) - self.survey.export.opened

    def _check(self) -> None:
        survey, columns, places = self.survey, self._columns, self._found.places
        if columns.prefixes and "prompt" in self.layout.optional and "prompt" not in places:
            raise PreftuneError(
                f"{survey.where}: there is no prompt to put a prefix before.",
                """Name its column, as in --columns '{"prompt": "source"}'.""",
            )
        if columns.makes_prompt and "prompt" not in places:
            raise PreftuneError(
                f"{self._label} is read as {self.layout.required[0]}, which has no prompt to make.",
                "Give it prompt and completion columns, or pass --prefixes '{}'.",
            )
        for column in filter(survey.clashes.__contains__, sorted(filter(None, self._used))):
            raise PreftuneError(
                f"{survey.clashes[column]}: two columns are named {column}.", "Rename one of them."
            )
        for option, name in (("winner_values", "winner"), ("ranked", "ranked")):
            if getattr(self._options, option) and name not in places:
                self._row_log.remark("note", f"--{option} has no effect on {self._label}")

    def _report(self) -> None:
        remark, places = self._row_log.remark, self._found.places
        parts = [
            f"{name} from {', '.join(paths_of(at))}" for name, at in places.items() if at not in (name, _MADE)
        ]
        if isinstance(log := self.layout.build, LogReader) and log.key:
            parts.append(f"ratings from each reply's {log.key}")
        if "winner" in places:
            parts.append(
                coding.describe() if (coding := self._verdicts.coding) else "the winner is marked by a 1"
            )
        if parts or self.layout.kind in (Rated, Log):
            remark("reading", "; ".join([f"{self._label} as {self.name}", *filter(None, parts)]))
        if others := self._found.passed_over:
            remark(
                "warning",
                f"the verdict could also be {' or '.join(others)}: choose with --prefer {others[0]}",
            )
        for column in (str(places[name]) for name in places.keys() & {"label", "score"}):
            words = set(words_in(column))
            is_unknown = column in self.survey.export.questions and not words & (PRAISE_WORDS | SCORE_WORDS)
            if words & FAULT_WORDS or (is_unknown and not names.is_column(column)):
                remark("warning", f"in {column}, yes or a higher number is taken to mean a better completion")
        if "ranked" in places and not self._options.ranked:
            remark(
                "warning",
                "the completions are taken to be ranked, the best first; see --ranked",
            )
        unused = [column for column in self.survey.headers if column not in self._used]
        questions = [column for column in unused if column in self.survey.export.questions]
        if questions and self.layout.kind is Demonstration and self._learns and "completion" in places:
            remark(
                "warning", f"every completion counts as good, whatever raters said in {', '.join(questions)}"
            )
        self._report_unused(f"columns of {self._label} that the model does not see", unused)

    def _report_unread(self) -> None:
        self._report_unused(
            f"fields of {self._label} that the model does not see", sorted(self._unread_paths)
        )
        self._report_unused(
            f"keys in the messages and ratings of {self._label} that are not read",
            sorted(self._unread | self.survey.export.unread),
        )

    def _report_unused(self, what: str, unused: list[str]) -> None:
        if not unused:
            return
        self._row_log.unused = list(dict.fromkeys([*self._row_log.unused, *unused]))
        more = f", and {len(unused) - _NAMES_SHOWN:,} more (see `check --json`)" * (
            len(unused) > _NAMES_SHOWN
        )
        self._row_log.remark("note", f"{what}: {', '.join(unused[:_NAMES_SHOWN])}{more}")
        scores = [name for name in unused if snake(name) in ("score", "rating", "stars", "reward")]
        if scores and self.layout.kind is Demonstration and self._imitates:
            self._row_log.remark(
                "warning",
                f"every completion is trained on, whatever its {scores[0]}; --threshold keeps the good ones",
            )

    def _require_no_misnamed_prompt(self) -> None:
        unused = [column for column in self.survey.headers if column not in self._used]
        misspelt = [column for column in unused if nearest(column, ["prompt"])]
        sentences = [column for column in unused if " " in str(self.survey.profile(column).first).strip()]
        if not misspelt + sentences:
            return
        problem = f"{self._label} has no prompt column, but it has {quote((misspelt + sentences)[0])}."
        remedy = "Rename it to prompt or name it in --columns, or remove it if the completions stand alone."
        if misspelt or "chosen" not in self._found.places:
            raise PreftuneError(problem, remedy)
        self._row_log.remark("warning", f"{problem}\n{remedy}")
