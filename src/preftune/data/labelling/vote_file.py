"""People's votes on disk. A change is written through before it is confirmed."""

import json
import os
from pathlib import Path

from preftune.console import say
from preftune.data.examples import Row
from preftune.data.labelling.votes import Values, Vote
from preftune.errors import BadRow, PreftuneError
from preftune.outputs import as_line, drafted, flush, open_lines, writing


class VoteFile:
    """The caller holds the file's lock."""

    def __init__(self, path: Path) -> None:
        self.path, self.votes = path, list[Vote]()
        with writing(path):
            content = path.read_bytes() if path.exists() else b""
        lines = content.split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                self.votes += [self._vote(line, number)] if line.strip() else []
            except (ValueError, BadRow) as error:
                if number == len(lines) and line.startswith(b'{"prompt"') and not line.endswith(b"}"):
                    say(
                        "note",
                        f"the last vote in {path} was cut short before it was confirmed, and is removed",
                    )
                    continue
                problem = error.problem if isinstance(error, BadRow) else "this is not one JSON object."
                raise PreftuneError(
                    f"{path} exists, and the page cannot add to it. Line {number}: {problem}",
                    "Correct that line, or choose another --output.",
                ) from None
        if lines[-1]:
            self._rewrite(self.votes)

    def add(self, row: Values) -> Vote:
        vote = Vote.of(Row(row, str(self.path)))
        with writing(self.path):
            size = self.path.stat().st_size if self.path.exists() else 0
            try:
                with open_lines(self.path, "a") as file:
                    file.write(as_line(row))
                flush(self.path)
            except OSError:  # half a line would spoil the next one
                os.truncate(self.path, size)
                raise
            if not size:
                flush(self.path.parent)
        self.votes.append(vote)
        return vote

    def remove(self, vote: Vote) -> None:
        self._rewrite([own for own in self.votes if own is not vote])

    def _rewrite(self, votes: list[Vote]) -> None:
        with drafted(self.path) as draft:
            with open_lines(draft, "w") as file:
                file.writelines(as_line(vote.row.values) for vote in votes)
            flush(draft)
        flush(self.path.parent)
        self.votes = votes

    def _vote(self, line: bytes, number: int) -> Vote:
        values = json.loads(line)
        vote = Vote.of(Row(values if isinstance(values, dict) else {}, f"{self.path}, line {number}"))
        if not vote.is_a_persons:
            raise BadRow("this vote is a model's.", "")
        return vote
