"""Call the user's code so that it can be waited for with a timeout. Whatever it raises is kept."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

_CALLS_AT_A_TIME = 64


def start_call(call: Callable[[], Any], *, in_a_thread: bool = True) -> Future[Any]:
    """An async function is always in the background. A call that never ends does not hold up the exit."""
    future: Future[Any] = Future()

    async def finish(coroutine: Coroutine[Any, Any, Any]) -> None:
        with _errors_into(future):
            future.set_result(await coroutine)

    def run() -> None:
        with _errors_into(future):
            if isinstance(result := call(), Coroutine):
                asyncio.run_coroutine_threadsafe(finish(result), _event_loop())
            else:
                future.set_result(result)

    if in_a_thread:
        threading.Thread(target=run, name="preftune-call", daemon=True).start()
    else:
        run()
    return future


def call_all(calls: Sequence[Callable[[], Any]], timeout: float) -> list[tuple[Any, BaseException | None]]:
    """Side by side. Each gives its result or its error, which is a TimeoutError if it is left running."""
    outcomes: list[tuple[Any, BaseException | None]] = []
    for start in range(0, len(calls), _CALLS_AT_A_TIME):
        futures = [start_call(call) for call in calls[start : start + _CALLS_AT_A_TIME]]
        deadline = time.monotonic() + timeout
        for future in futures:
            error: BaseException | None = TimeoutError(f"no answer within {timeout:g} s")
            with suppress(TimeoutError):
                error = future.exception(max(0, deadline - time.monotonic()))
            outcomes.append((None, error) if error else (future.result(), None))
    return outcomes


@contextmanager
def _errors_into(future: Future[Any]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # it is the user's code
        future.set_exception(error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good, since clients bind to theirs; in a thread, since a notebook already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="preftune-async", daemon=True).start()
    return loop
