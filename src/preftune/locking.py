"""Keep two processes from working on one output. The system lets go of a lock when its process dies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from preftune.errors import PreftuneError


@contextmanager
def locked(path: Path, remedy: str) -> Iterator[None]:
    """`path` is a file or a folder, and need not exist."""
    from filelock import FileLock, Timeout

    place = path / ".lock" if path.is_dir() else path.with_name(f".{path.name}.lock")
    lock = FileLock(place, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PreftuneError(f"{path} is in use by a job that is still running.", remedy) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows refuses, and removes it itself
            place.unlink()
        lock.release()
