"""Ctrl-C and SIGTERM wait for the step to end, so that the run can be saved first."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from preftune.console import say

_ONE_KEYSTROKE = 1.0
"""Seconds. A launcher passes on a signal that its processes may also have got themselves."""


@dataclass
class Signals:
    caught: int = 0
    _when: float = 0.0
    _interrupted: bool = False
    _waits: bool = True

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that has nothing to save."""
        self._waits = False
        try:
            yield
        finally:
            self._waits = True

    def catch(self, number: int, _: object) -> None:
        if not self._waits:
            exit_for(number)
        if not self.caught:
            self.caught, self._when = number, time.monotonic()
            again = "Ctrl-C again" if number == signal.SIGINT else "a second signal"
            with suppress(RuntimeError):  # it may have come in the middle of another message
                say("stopping", f"saving a checkpoint after this step; {again} stops at once")
        elif time.monotonic() - self._when > _ONE_KEYSTROKE:
            # A reward function may catch any exception, but a notebook must outlive its Ctrl-C.
            if number == signal.SIGINT and (not self._interrupted or _is_interactive()):
                self._interrupted = True
                raise KeyboardInterrupt
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    signals = Signals()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (earlier := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    signal.signal(number, signals.catch)
                    stack.callback(signal.signal, number, earlier)
        yield signals


def exit_for(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
