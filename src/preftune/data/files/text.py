"""Open a file as bytes or as text, gzipped or not."""

import codecs
import gzip
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO, cast

from preftune.console import quote, say
from preftune.data.files.rows import LARGEST_ROW
from preftune.errors import PreftuneError

_BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# Real UTF-8 beside the stray bytes, bytes that cp1252 lacks, or whole words of another script.
_NOT_WESTERN = re.compile("[^\x00-\x7f\udc80-\udcff]|[\udc81\udc8d\udc8f\udc90\udc9d]|[\udc80-\udcff]{5}")


@dataclass(frozen=True)
class Dialect:
    """What a file cannot say about itself."""

    encoding: str | None = None
    sheet: str | None = None
    quoting: bool = True
    is_column: Callable[[str], bool] = bool
    """Tells a header from a title above it."""
    remark: Callable[[str, str], None] = say


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self) -> TextIO:
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, newline="")

    def head(self) -> str:
        with self.open() as file:
            return file.read(_BLOCK)

    def lines(self) -> Iterator[str | None]:
        """With their ends; None for one that is too long. U+2028 and the like end no line."""
        with self.open() as file:
            while line := file.readline(LARGEST_ROW + 2):
                whole = len(line) < LARGEST_ROW + 2
                yield line if whole else None
                while not whole and line and line[-1] not in "\r\n":
                    line = file.readline(_BLOCK)

    def has_only_crlf(self) -> bool:
        return not any(line and line[-1] == "\n" and line[-2:] != "\r\n" for line in self.lines())


def text_file(path: Path, dialect: Dialect) -> TextFile:
    with open_bytes(path) as file:
        start = file.read(4096)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), dialect.encoding)
    if encoding is None and start.count(b"\0") > len(start) / 8:
        raise PreftuneError(
            f"{path} is not text, or is UTF-16 without a byte-order mark.",
            "Save it as UTF-8, or pass --encoding utf-16-le.",
        )
    return TextFile(path, encoding or _utf8_or_cp1252(path, dialect))


def _utf8_or_cp1252(path: Path, dialect: Dialect) -> str:
    def lines() -> Iterator[str]:
        with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as file:
            yield from iter(lambda: file.readline(_BLOCK), "")

    with suppress(UnicodeDecodeError), TextFile(path, "utf-8").open() as file:
        while file.read(_BLOCK):
            pass
        return "utf-8-sig"
    number, line = next((number, line) for number, line in enumerate(lines(), 1) if _NOT_UTF8.search(line))
    if any(map(_NOT_WESTERN.search, lines())):
        raise PreftuneError(
            f"{path}, line {number}: this is not UTF-8 text.",
            "Save the file as UTF-8, or name its encoding, as in --encoding cp1251.",
        )
    word = next(filter(_NOT_UTF8.search, line.split())).encode(errors="surrogateescape").decode("cp1252")
    dialect.remark(
        "warning",
        f"{path} is not UTF-8, and is read as cp1252: line {number} has {quote(word)}.\n"
        "If that looks wrong, name the file's --encoding.",
    )
    return "cp1252"
