"""The account of what happened to every row."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from preftune.console import count, is_quiet, say
from preftune.data.examples import Row
from preftune.errors import BadRow, LeftOut, PreftuneError

DROPS = {
    "bad_row": "cannot be read",
    "identical": "the two completions are the same",
    "identical_tokens": "the two completions are the same once tokenised and truncated",
    "overlong": "longer than --max_length, or its limit for the prompt or the completion",
    "no_room": "--max_length leaves no room for the completion, or --max_prompt_length for the prompt",
    "over_max_eval_rows": "beyond --max_eval_rows",
    "over_max_train_rows": "beyond --max_train_rows",
    "unrated": "not rated",
    "no_threshold": "scored, but there is no --threshold",
    "zero_weight": "every assistant turn has a weight of 0",
    "empty": "no text",
    "short_text": "shorter than --min_text_length",
    "bad_label": "labelled bad",
    "tie": "a tie: no completion is better than another",
    "not_judged": "the judge gave no verdict",
    "single": "the only completion to its prompt, so there is none to compare it with",
    "repeated": "the same prompt and completions as an earlier row",
    "no_two_models": "not a vote between the two models",
    "edited": "a completion was edited, so the vote is not on what the model wrote",
    "not_at_random": "picked for being uncertain, which would bias a win rate",
    "no_reference": "the reference completion is empty, or does not follow the prompt",
    "small_gap": "the scores are closer than --min_gap",
    "unmatched": "in no pair, for want of a better or a worse completion to its prompt, or by --pairing",
}
NOTES = {
    "prompt_cut": "the prompt was truncated to fit the length limit",
    "answer_cut": "a completion was truncated to fit the length limit",
    "corrected": "a repeated prompt or completion was taken off, or a message in JSON was read as its text",
    "repeated_answer": "a completion that its prompt has twice is labelled once",
    "empty_prompt": "the prompt is empty",
    "empty_answer": "a completion is empty",
    "unfinished": "a completion is marked as truncated by its budget, so a policy gets no end token for it",
    "quoted_control_token": "a control token is read as plain text (see --split_special_tokens)",
    "rewritten_by_template": "the chat template leaves out or rewrites part of a completion",
    "reasoning_left_out": "the chat template leaves out the reasoning of a scored turn",
    "turn_left_out": "the chat template leaves out a system or user turn",
    "joined_mid_word": "no space between the prompt's last word and the completion's first",
    "last_turn_only": "an encoder-decoder is scored on the last assistant turn only",
    "prompt_unused": "--judge_template does not show the prompt",
    "margin_unused": "the margin is not used by this method",
    "judge_unreadable": "the reply could not be read, so its prompt was left out",
    "judge_refused": "the question was refused, so its prompt was left out",
    "judge_truncated": "the reply was truncated, so its prompt was left out",
    "judge_unanswered": "the server gave no reply, so its prompt was left out",
    "tools_unused": "tools or tool calls are not shown to the model, which has no template for them",
}


def unknown_shares(shares: dict[str, float]) -> str:
    return "unknown tokens: " + ", ".join(f"{group} {100 * share:.3g}%" for group, share in shares.items())


def model_labelled(names: list[str]) -> str:
    return f"model-labelled, by {' and '.join(names)}"


@dataclass
class RowLog:
    """`read` + `added` = `used` + `held_out` + all that were dropped. Noted rows are among the used."""

    source: str
    skip_bad_rows: bool = False
    read: int = 0
    held_out: int = 0
    dropped: dict[str, list[str]] = field(default_factory=dict)
    noted: dict[str, list[str]] = field(default_factory=dict)
    unknown_tokens: dict[str, float] = field(default_factory=dict)
    added: int = 0
    """By making several examples of one row; less, by making one of several."""
    remarks: dict[str, str] = field(default_factory=dict)
    """What has been said, with its label, so that it can be said again from the cache."""
    scorers: list[str] = field(default_factory=list)
    """The rewards and judges that ranked its completions, where `pairs` or `label` made it."""
    model_labelled_by: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """The columns, and the keys within them, that nothing was made of."""

    @property
    def used(self) -> int:
        return self.read + self.added - self.held_out - sum(map(len, self.dropped.values()))

    def drop(self, row: Row, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(row.where)

    def note(self, row: Row, reason: str) -> None:
        self.noted.setdefault(reason, []).append(row.where)

    def remark(self, label: str, text: str) -> None:
        if text not in self.remarks:
            self.remarks[text] = label
            say(label, text)

    def clear(self) -> None:
        """Before the same rows are read again. What has been said is not said twice."""
        self.read, self.added, self.dropped, self.noted = 0, 0, {}, {}

    def refuse(self, damaged: Row) -> None:
        assert damaged.damage
        with self.reading(damaged):
            raise damaged.damage

    def absorb(self, later: "RowLog") -> None:
        """Enter what happened to the rows in a later stage."""
        for own, theirs in ((self.dropped, later.dropped), (self.noted, later.noted)):
            for reason, rows in theirs.items():
                own.setdefault(reason, []).extend(rows)
        self.unknown_tokens |= later.unknown_tokens
        self.remarks |= later.remarks

    @contextmanager
    def reading(self, row: Row) -> Iterator[None]:
        """Stop at a bad row and say where it is, or count it and go on."""
        try:
            yield
        except LeftOut as reason:
            self.drop(row, str(reason))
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
                    [f"{self.source} has no usable row.", *self._lines("dropped", self.dropped, DROPS)]
                ),
                "Correct the data, or the option named above.",
            )

    def report(self, label: str) -> None:
        held_out = f" and {self.held_out:,} held out" if self.held_out else ""
        made = f" and made {count(self.read + self.added, 'example')}" if self.added else ""
        lines = [f"{self.source}: read {count(self.read, 'row')}{made}; {self.used:,} used{held_out}"]
        lines += self._lines("dropped", self.dropped, DROPS) + self._lines("kept", self.noted, NOTES)
        if self.model_labelled_by:
            lines.append(model_labelled(self.model_labelled_by))
        if self.unknown_tokens:
            lines.append(unknown_shares(self.unknown_tokens))
        lost = self.dropped.keys() - {
            "over_max_eval_rows",
            "over_max_train_rows",
            "unrated",
        } or self.noted.keys() & {
            "prompt_cut",
            "answer_cut",
        }
        say("warning" if lost and is_quiet() else label, "\n".join(lines))

    def as_dict(self) -> dict[str, Any]:
        return {
            "read": self.read,
            **({"added": self.added} if self.added else {}),
            "used": self.used,
            "held_out": self.held_out,
            "dropped": {reason: len(rows) for reason, rows in self.dropped.items()},
            "noted": {reason: len(rows) for reason, rows in self.noted.items()},
            "unknown_tokens": self.unknown_tokens,
            **({"model_labelled_by": self.model_labelled_by} if self.model_labelled_by else {}),
        }

    @staticmethod
    def _lines(verb: str, rows: dict[str, list[str]], reasons: dict[str, str]) -> list[str]:
        return [f"{len(found):,} {verb}: {reasons[key]} (first: {found[0]})" for key, found in rows.items()]
