"""Which column is which, and how the prompt is made from a row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from preftune.config.reading import ColumnOptions
from preftune.console import quote, say
from preftune.data.cells import column_value, plain
from preftune.data.examples import E, Example, Row
from preftune.data.layouts.sampled import made_by_pairs
from preftune.data.messages import read_text
from preftune.data.transcripts import prompt_turns
from preftune.errors import BadRow, PreftuneError, nearest
from preftune.placeholders import Form


def cell_text(row: Row, name: str) -> str:
    """A value that is to stand within a text."""
    value = column_value(row, name)
    text = read_text(name, str(value) if isinstance(value, int | float) and value == value else value)
    if not isinstance(text, str):
        raise BadRow(f"{name} is a list, so it cannot stand within a text.", "Use a column of text")
    return text


@dataclass(frozen=True)
class Columns:
    """Saved with a model, so that later commands make its prompts the same way."""

    names: dict[str, str] = field(default_factory=dict)
    """For a field of the plain layouts, the column that holds it."""
    prompt_template: str | None = None
    prefixes: dict[str, str] = field(default_factory=dict)
    prefix_column: str = "lang"

    @classmethod
    def of(cls, options: ColumnOptions, saved: Self | None, present: Collection[str]) -> Self:
        """What was asked for, and else how the model was trained, as far as this data allows."""
        saved, given = saved or cls(), options.columns or {}
        template = options.prompt_template or (None if "prompt" in given else saved.prompt_template)
        template = None if template == "{prompt}" else template
        prefixes = saved.prefixes if options.prefixes is None else options.prefixes
        if options.prefix_column and options.prefixes is None and not prefixes:
            raise PreftuneError("--prefix_column is given, but there are no prefixes.", "Add --prefixes.")
        # New names for the completions may mean another layout, so they replace all the saved ones.
        kept = {
            name: column
            for name, column in saved.names.items()
            if root_of(plain(column), present)
            if (not template if name == "prompt" else not given.keys() - {"prompt"})
        }
        names = given if options.columns == {} else kept | given
        return cls(names, template, prefixes, options.prefix_column or saved.prefix_column)

    def exceeds(self, options: ColumnOptions) -> bool:
        """Whether any of it came from the model and not from the options."""
        return bool(
            self.names != (options.columns or {})
            or (self.prompt_template and not options.prompt_template)
            or (self.prefixes and not options.prefixes)
        )

    @property
    def makes_prompt(self) -> bool:
        return bool(self.prompt_template or self.prefixes)

    @property
    def prompt_columns(self) -> list[str]:
        """The columns that the template and the prefix read."""
        templated = Form.of(self.prompt_template).names if self.prompt_template else []
        return [plain(name) for name in (*templated, *([self.prefix_column] if self.prefixes else []))]

    @property
    def only_column(self) -> str | None:
        """If the prompt is a template around one column, so that a bare question can stand for it."""
        names = set(self.prompt_columns)
        return min(names) if len(names) == 1 and not self.prefixes else None

    def column_of(self, name: str) -> str:
        return plain(self.names.get(name, name))

    def require_in(self, present: list[str], where: str) -> None:
        for column in map(plain, self.names.values()):
            _require(column, present, where, "--columns names", "Correct --columns.")
        for column in self.prompt_columns:
            off = "--prefixes '{}'" if column == plain(self.prefix_column) else "--prompt_template '{prompt}'"
            _require(column, present, where, "the prompt is made from", f"Add the column, or pass {off}.")
        if self.prompt_template and not Form.of(self.prompt_template).names:
            say("warning", "--prompt_template names no {column}, so every row gets the same prompt")

    def prompt(self, row: Row) -> Any:
        if self.prompt_template:
            return Form.of(self.prompt_template).fill(lambda column: cell_text(row, column))
        return column_value(row, self.column_of("prompt"))

    def prefixed(self, example: E) -> E:
        """Of a dialogue, the last user turn takes the prefix."""
        prompt = example.prompt
        key = cell_text(example.row, self.prefix_column).strip()
        if key not in self.prefixes:
            raise BadRow(
                f"{self.prefix_column} is {quote(key)}, which has no prefix.",
                f"Add it to --prefixes (which has {', '.join(self.prefixes)})",
            )
        if isinstance(prompt, str):
            asked = [turn for turn in prompt_turns(prompt) if turn.role == "user"]
            start = len(prompt) - len(prompt[asked[-1].content_start :].lstrip()) if asked else 0
            return replace(example, prompt=prompt[:start] + self.prefixes[key] + prompt[start:])
        last = max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=None)
        if last is None:
            raise BadRow("the prompt has no user turn to take the prefix.", "Add one")
        turn = prompt[last] | {"content": self.prefixes[key] + prompt[last]["content"]}
        return replace(example, prompt=[*prompt[:last], turn, *prompt[last + 1 :]])

    def remade(self, example: Example, opened: Sequence[str] = ()) -> Example:
        """With the prompt made of its row in this way. An opening stands in for the `opened` columns."""
        values = {plain(name): value for name, value in example.row.values.items()}
        if made_by_pairs(values):
            return example
        values |= dict.fromkeys([*opened, self.column_of("prompt")] if opened else [], example.prompt)
        made = self.prompt(Row(values, example.row.where)) or values.get("prompt")
        example = replace(example, prompt=read_text("prompt", made)) if made else example
        return self.prefixed(example) if self.prefixes else example

    def opened_by(self, prompt_tokens: list[int] | None) -> list[str]:
        """The columns of which only the first tokens are the prompt."""
        return [self.column_of(name) for name in ("prompt", "text") if prompt_tokens]

    def __str__(self) -> str:
        parts = [f"{name} is {column}" for name, column in self.names.items()]
        if self.prompt_template:
            parts.append(f"prompt is {quote(self.prompt_template)}")
        if self.prefixes:
            parts.append(f"a prefix by {self.prefix_column}")
        return "; ".join(parts)


def root_of(path: str, present: Collection[str]) -> str | None:
    """The column that is the path, or that it leads into."""
    return path if path in present else next((name for name in present if path.startswith(f"{name}.")), None)


def require_column(rows: Sequence[Row], column: str, flag: str) -> None:
    if all(column_value(row, column) is None for row in rows):
        present = list(dict.fromkeys(plain(name) for row in rows for name in row.values))
        _require(plain(column), present, rows[0].where, f"{flag} names", f"Correct {flag}.")
        raise PreftuneError(f"{flag} names {quote(column)}, which is empty in every row.", f"Correct {flag}.")


def _require(column: str, present: list[str], where: str, user: str, remedy: str) -> None:
    if not root_of(column, present):
        guess = nearest(column, present)
        raise PreftuneError(
            f"{where}: {user} {quote(column)}, but the columns are {quote(present, 200)}.",
            f"Did you mean {quote(guess)}? {remedy}" if guess else remedy,
        )
