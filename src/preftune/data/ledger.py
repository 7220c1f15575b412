"""The account of what happened to every row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from preftune.console import count, say
from preftune.data.examples import Row
from preftune.errors import BadRow, PreftuneError

_DROPS = {
    "bad_row": "cannot be read",
    "identical": "the two answers are the same",
    "identical_tokens": "the two answers are the same once tokenised and cut",
    "overlong": "longer than --max_length, or its limit for the prompt or the answer",
    "no_room": "--max_length leaves no room for the answer, or --max_prompt_length none for the prompt",
    "over_max_eval_rows": "beyond --max_eval_rows",
    "empty": "no text",
    "short_text": "shorter than --min_text_length",
    "bad_label": "labelled bad",
}
NOTES = {
    "prompt_cut": "the prompt was cut to fit the length limit",
    "answer_cut": "an answer was cut to fit the length limit",
    "empty_prompt": "the prompt is empty",
    "empty_answer": "an answer is empty",
    "quoted_control_token": "a control token is read as plain text (see --split_special_tokens)",
    "rewritten_by_template": "the chat template leaves out or rewrites part of an answer",
    "turn_left_out": "the chat template leaves out a system or user turn",
    "joined_mid_word": "no space between the prompt's last word and the answer's first",
    "last_turn_only": "an encoder-decoder is scored on the last assistant turn only",
    "prompt_unused": "--judge_template does not show the prompt",
    "margin_unused": "the margin is not used by this method",
    "tools_unused": "tools or tool calls are not shown to the model, which has no template for them",
}


@dataclass
class Ledger:
    """`read` = `used` + `held_out` + all that were dropped. Noted rows are among the used."""

    source: str
    skip_bad_rows: bool = False
    read: int = 0
    held_out: int = 0
    dropped: dict[str, list[str]] = field(default_factory=dict)
    noted: dict[str, list[str]] = field(default_factory=dict)
    unknown_tokens: dict[str, float] = field(default_factory=dict)

    @property
    def used(self) -> int:
        return self.read - self.held_out - sum(map(len, self.dropped.values()))

    def drop(self, row: Row, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(row.where)

    def note(self, row: Row, reason: str) -> None:
        self.noted.setdefault(reason, []).append(row.where)

    @contextmanager
    def reading(self, row: Row) -> Iterator[None]:
        """Stop at a bad row and say where it is, or count it and go on."""
        try:
            yield
        except BadRow as error:
            if not self.skip_bad_rows:
                raise PreftuneError(
                    f"{row.where}: {error.problem}",
                    f"{error.remedy}, or pass --skip_bad_rows to go on without it.",
                ) from None
            self.dropped.setdefault("bad_row", []).append(f"{row.where}: {error.problem.rstrip('.')}")

    def require_rows(self) -> None:
        if not self.used:
            raise PreftuneError(
                "\n".join(
                    [f"{self.source} has no usable row.", *self._lines("dropped", self.dropped, _DROPS)]
                ),
                "Correct the data, or the option named above.",
            )

    def report(self, label: str) -> None:
        held_out = f", {self.held_out:,} held out" if self.held_out else ""
        lines = [f"{self.source}: {count(self.read, 'row')} read, {self.used:,} used{held_out}"]
        lines += self._lines("dropped", self.dropped, _DROPS) + self._lines("kept", self.noted, NOTES)
        if self.unknown_tokens:
            shares = ", ".join(f"{group} {100 * share:.3g}%" for group, share in self.unknown_tokens.items())
            lines.append(f"unknown tokens: {shares}")
        say(label, "\n".join(lines))

    def as_dict(self) -> dict[str, Any]:
        return {
            "read": self.read,
            "used": self.used,
            "held_out": self.held_out,
            "dropped": {reason: len(rows) for reason, rows in self.dropped.items()},
            "noted": {reason: len(rows) for reason, rows in self.noted.items()},
            "unknown_tokens": self.unknown_tokens,
        }

    @staticmethod
    def _lines(verb: str, rows: dict[str, list[str]], reasons: dict[str, str]) -> list[str]:
        return [f"{len(found):,} {verb}: {reasons[key]} (first: {found[0]})" for key, found in rows.items()]
