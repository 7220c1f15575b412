"""The judge's replies on disk, so that none is paid for twice."""

import json
import sqlite3
import threading
import weakref
from hashlib import sha256
from typing import Any, Literal, NamedTuple

from preftune.data.cache import cache_folder
from preftune.errors import CannotWrite

Problem = Literal["unreadable", "refused", "truncated", "unanswered"]

_SECONDS_FOR_ANOTHER_JOB = 60


class Reply(NamedTuple):
    text: str
    """With a problem, whatever explains it."""
    problem: Problem | None = None


def key_of(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class ReplyCache:
    """Shared by threads and by jobs. It holds a request's hash, and not its text."""

    def __init__(self) -> None:
        self._path, self._lock = cache_folder("judge") / "replies.sqlite", threading.Lock()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self._path, _SECONDS_FOR_ANOTHER_JOB, isolation_level=None, check_same_thread=False
            )
        except (OSError, sqlite3.Error) as error:
            raise self._unusable(error) from None
        weakref.finalize(self, self._database.close)
        self._execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT)")

    def get(self, key: str) -> Reply | None:
        found = self._execute("SELECT reply FROM replies WHERE key = ?", key)
        return Reply(*json.loads(found[0])) if found else None

    def put(self, key: str, reply: Reply) -> None:
        self._execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", key, json.dumps(reply))

    def _execute(self, statement: str, *values: str) -> Any:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise self._unusable(error) from None

    def _unusable(self, error: Exception) -> CannotWrite:
        return CannotWrite(
            f"cannot keep the judge's replies in {self._path}: {error}.",
            "Make room, or set PREFTUNE_CACHE to another folder.",
        )
