"""Errors that are meant to be read: what is wrong, where, and what to do."""

import contextlib
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class PreftuneError(Exception):
    """A problem that the user can put right. The command prints it without a traceback."""

    exit_code = 2

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}"


class BadRow(PreftuneError):
    """One row cannot be used. `RowLog.reading` adds where it is, or skips it if asked to."""


class LeftOut(Exception):
    """One row has nothing to teach, which is no error. Carries the row log's reason."""


class UserCodeFailed(PreftuneError):
    """A loss, a callback or an environment failed. The weights are unharmed, so the run can resume."""


class RewardFailed(UserCodeFailed):
    """A reward could not be given. The policy is unharmed."""


class JudgeFailed(RewardFailed):
    """A judge behind an API cannot go on. Its answers so far are in the cache."""


class ServerFailed(PreftuneError):
    """The server that samples is gone, or runs other weights. The policy is unharmed."""

    exit_code = 1


class NotFinite(PreftuneError):
    """A score, loss or gradient became NaN or infinite."""

    exit_code = 1


class OutOfMemory(PreftuneError):
    """And no smaller micro-batch would help, or none can be tried safely."""

    exit_code = 1


class NoWinner(PreftuneError):
    """No trial of a sweep is worth keeping."""

    exit_code = 1


class CannotWrite(PreftuneError):
    """The disk is full, or gone. What was on it is unharmed."""

    exit_code = 1


class StopTraining(Exception):
    """Raised by a callback to end the run after this step. The model is then evaluated and saved as usual."""


def require_package(name: str, purpose: str) -> None:
    if find_spec(name) is None:
        raise PreftuneError(f"{purpose} needs {name}, which is not installed.", f"Run: pip install {name}")


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name, list(known), n=1, cutoff=cutoff)), None)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote within our own message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def described(error: BaseException) -> str:
    """An error from the user's own code."""
    return ": ".join(dict.fromkeys([type(error).__name__, first_line(error)]))


def raised_at(error: BaseException, caller: str) -> str:
    """The last line of the user's own file in the traceback, where the file `caller` called their code."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if frame.filename not in (caller, contextlib.__file__)] or frames
    last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
    return f"{last.filename}, line {last.lineno}"
