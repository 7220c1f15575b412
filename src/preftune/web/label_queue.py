"""Which task each person gets next, and what their votes do."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from preftune.config.labelling import LabelOptions
from preftune.console import say
from preftune.data.labelling.tasks import Task, key_of
from preftune.data.labelling.vote_file import VoteFile
from preftune.data.labelling.votes import BY_UNCERTAINTY, RESULTS, Values, Vote, vote_row
from preftune.data.layouts.sampled import RATER_KIND
from preftune.errors import PreftuneError
from preftune.evaluation.agreement import agreement_among
from preftune.kinds import Metrics

_SECONDS_RESERVED = 600
_EVAL_FRACTION = 0.2
_THUMBS = {"good": True, "bad": False}


class Entry(NamedTuple):
    key: str
    task: Task
    held_out: bool
    for_everyone: bool


class Current(NamedTuple):
    """What a person has on their screen. Nobody else gets it for a while."""

    entry: Entry
    since: float
    edits: Sequence[str | None] = ()
    """Of a vote that was undone, in the order shown."""


class LabelQueue:
    def __init__(self, tasks: list[Task], file: VoteFile, options: LabelOptions) -> None:
        self._file, self._options = file, options
        self.has_pairs = len(tasks[0].candidates) > 1
        if any(vote.is_on_a_pair != self.has_pairs for vote in file.votes):
            kinds = ("pairs", "single completions")
            raise PreftuneError(
                f"{file.path} has votes on {kinds[self.has_pairs]}, not on {kinds[not self.has_pairs]}.",
                "Choose another --output.",
            )
        self._by_uncertainty = any(task.certainty is not None for task in tasks)
        default = _EVAL_FRACTION * self._by_uncertainty
        self._eval_fraction = default if options.eval_fraction is None else options.eval_fraction
        self._entries = {entry.key: entry for entry in self._ordered(tasks)}
        self._current: dict[str, Current] = {}
        self._votes: dict[str, list[Vote]] = defaultdict(list)
        for vote in file.votes:
            self._votes[vote.key].append(vote)
        self._labelled = {vote.key for vote in file.votes if vote.result is not None} & self._entries.keys()
        if others := sum(vote.key not in self._entries for vote in file.votes):
            say("note", f"{others:,} of the votes in {file.path} are on other rows, and stay as they are")
        if self._by_uncertainty:
            say(
                "note",
                f"the least certain come first; {self._eval_fraction:.0%} are drawn at random, to hold out",
            )

    def _ordered(self, tasks: list[Task]) -> list[Entry]:
        """The held-out ones are spread evenly, so that they are their share however early people stop."""
        entries, fraction = [], self._eval_fraction
        for task in tasks:
            key = task.key
            held_out = bool(fraction) and self._draw("split", key_of(task.example.prompt, ())) < fraction
            entries.append(Entry(key, task, held_out, self._draw("overlap", key) < self._options.overlap))
        entries.sort(key=lambda entry: self._draw("order", entry.key))
        held = [entry for entry in entries if entry.held_out]
        rest = sorted((own for own in entries if not own.held_out), key=lambda own: own.task.certainty or 0)
        places = [((place + 0.5) / len(part), own) for part in (rest, held) for place, own in enumerate(part)]
        return [entry for _, entry in sorted(places, key=lambda placed: placed[0])]

    def _draw(self, *about: str) -> float:
        """From 0 to 1, and the same after a restart."""
        return xxh3_64_intdigest(" ".join(about).encode(), self._options.seed) / 2**64

    def name_of(self, rater: str) -> str:
        """As it was first typed, in whatever letter case."""
        known = {*self._current, *(vote.rater for vote in self._file.votes)}
        return next((name for name in known if name.casefold() == rater.casefold()), rater)

    def current(self, rater: str) -> Current | None:
        if rater not in self._current and (entry := self._next(rater)):
            self._current[rater] = Current(entry, time.monotonic())
        return self._current.get(rater)

    def _next(self, rater: str) -> Entry | None:
        since, reserved = time.monotonic() - _SECONDS_RESERVED, None
        taken = {own.entry.key for own in self._current.values() if own.since > since}
        for key, entry in self._entries.items():
            if (entry.for_everyone or key not in self._labelled) and not self.has_voted(rater, key):
                if entry.for_everyone or key not in taken:
                    return entry
                reserved = reserved or entry
        return reserved

    def task(self, key: str) -> Task | None:
        return self._entries[key].task if key in self._entries else None

    def has_voted(self, rater: str, key: str) -> bool:
        return any(vote.rater == rater for vote in self._votes.get(key, ()))

    def is_swapped(self, rater: str, key: str) -> bool:
        return self.has_pairs and self._draw("sides", rater, key) < 0.5

    @property
    def choices(self) -> list[str]:
        return [*(RESULTS if self.has_pairs else _THUMBS), "skip"]

    def vote(self, rater: str, key: str, choice: str, edits: Sequence[str | None]) -> None:
        """`choice` and `edits` are by the order shown. The row is in the data's order."""
        entry, swapped = self._entries[key], self.is_swapped(rater, key)
        verdict: Values = {"label": _THUMBS.get(choice)}
        if self.has_pairs:
            winner = {"A": "B", "B": "A"}.get(choice, choice) if swapped else choice
            verdict = {"winner": winner if winner in RESULTS else None, "swapped": swapped}
        verdict |= {"rater": rater, RATER_KIND: "person"}
        verdict["split"] = "validation" if entry.held_out else "train"  # a later sitting may hold some out
        if self._by_uncertainty and not entry.held_out:
            verdict["picked_by"] = BY_UNCERTAINTY
        edits = () if choice == "skip" else edits[::-1] if swapped else edits
        vote = self._file.add(vote_row(entry.task, verdict, self._options.keep_columns or [], edits))
        self._votes[key].append(vote)
        self._recount(key)
        if rater in self._current and self._current[rater].entry is entry:
            del self._current[rater]

    def last_vote(self, rater: str) -> Vote | None:
        votes = reversed(self._file.votes)
        return next((vote for vote in votes if vote.rater == rater and vote.key in self._entries), None)

    def undo(self, vote: Vote) -> None:
        """Its task comes back, with any edits."""
        self._file.remove(vote)
        self._votes[vote.key].remove(vote)
        self._recount(vote.key)
        entry = self._entries[vote.key]
        texts = vote.answers if self.has_pairs else [vote.row.values["completion"]]
        edits = [
            text.strip() if vote.is_edited and isinstance(text, str) and text != original else None
            for text, original in zip(texts, entry.task.completions, strict=True)
        ]
        shown = edits[::-1] if self.is_swapped(vote.rater, vote.key) else edits
        self._current[vote.rater] = Current(entry, time.monotonic(), shown)

    def _recount(self, key: str) -> None:
        if any(vote.result is not None for vote in self._votes[key]):
            self._labelled.add(key)
        else:
            self._labelled.discard(key)

    def progress(self) -> Metrics:
        raters = Counter(vote.rater for vote in self._file.votes if vote.result is not None)
        shared = (vote for votes in self._votes.values() if len(votes) > 1 for vote in votes)
        counts = {"labelled": len(self._labelled), "total": len(self._entries), "raters": dict(raters)}
        return counts | agreement_among(shared)
