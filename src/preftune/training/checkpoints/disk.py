"""Write so that a crash or a full disk leaves either all of something, or none of it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from preftune.errors import CannotWrite, first_line


def write_folder(target: Path, write: Callable[[Path], None], *, rescue: bool = True) -> None:
    """Into a folder that exists, the files are moved one by one, once all are on the disk."""
    draft = target / ".unfinished" if target.is_dir() else target.with_name(f".{target.name}.unfinished")
    try:
        _drafted(draft, write)
    except CannotWrite as error:
        elsewhere = _rescued(target.name, write) if rescue else None
        kept = f"It is in {elsewhere} instead: make room, and move it. " if elsewhere else "Make room. "
        raise CannotWrite(f"cannot write {target}: {error.problem}.", kept.strip()) from error.__cause__
    if draft.parent == target:
        for path in draft.iterdir():
            if path.is_dir():
                shutil.rmtree(target / path.name, ignore_errors=True)
            path.replace(target / path.name)
        draft.rmdir()
    else:
        draft.rename(target)
    flush(target)
    flush(target.parent)


def flush(path: Path) -> None:
    """Through to the disk, since a machine that loses power can keep a file's name and not its contents."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:  # Windows opens no folders
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def _drafted(draft: Path, write: Callable[[Path], None]) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        write(draft)
        for path in draft.rglob("*"):
            flush(path)
    except BaseException as error:
        shutil.rmtree(draft, ignore_errors=True)
        # safetensors and tokenizers raise errors of their own, which only quote the system's.
        if isinstance(error, OSError) or "os error" in str(error):
            raise CannotWrite(
                getattr(error, "strerror", None) or first_line(error).rpartition("error: ")[2], ""
            ) from error
        raise


def _rescued(name: str, write: Callable[[Path], None]) -> Path | None:
    """The system's folder for temporary files is often on another disk."""
    try:
        place = Path(tempfile.mkdtemp(prefix="preftune-"))
    except OSError:
        return None
    try:
        _drafted(place / name, write)
    except CannotWrite:
        place.rmdir()
        return None
    return place / name
