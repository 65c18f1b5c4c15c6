"""What every table format is read from and into, and the limits on both."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.files import require_exists, shown
from seatrial.core.limits import require_within
from seatrial.io.containers import MAX_BYTES

MAX_MEMORY = 2 * MAX_BYTES
MAX_CELLS = 250_000_000
MAX_COLUMNS = 100_000
MAX_LINE = 16 << 20
BLOCK_CHARACTERS = 4 << 20
TOO_LARGE = "Give a sample of the rows, or use --stream where the command has it."

Decimal = Literal["point", "comma"]


@dataclass(frozen=True, slots=True)
class TableFormat:
    """What the user said about a file. Whatever is `None` is found out from the file."""

    separator: str | None = None
    decimal: Decimal | None = None
    encoding: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    text: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Block:
    """Consecutive rows. Cells that were text in the file are still text; an empty one is null."""

    cells: pa.Table
    lines: NDArray[np.int64] | None = None
    """The line on which each row starts, counted from 1."""
    decimal: Decimal | None = "point"
    """The decimal mark that the format implies, failing evidence in the cells. `None`: either is as likely."""
    named: bool = True
    """Whether the file named the columns."""
    hollow_lines: tuple[int, ...] = ()
    """The lines of the skipped rows that had all their cells, each empty, as pandas writes a row of NaN."""
    blank_lines: tuple[int, ...] = ()
    """The skipped lines that had nothing at all."""


def choose_part(names: list[str], stated: str | None, where: str, noun: str) -> str:
    """The sheet or array that the user named, or the only one."""
    if stated is not None:
        matches = [name for name in names if name == stated] or [n for n in names if n.casefold() == stated.casefold()]
        if not matches:
            raise InputError(f'{where} has no {noun} "{stated}".\n{suggestion(stated, names)}')
        return matches[0]
    if not names:
        raise InputError(f"{where} is empty.\nGive a file with at least one row.")
    if len(names) > 1:
        raise InputError(f"{where} holds several {noun}s: {listing(names)}.\nChoose one with --sheet.")
    return names[0]


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A seekable stream of the file's content, unpacked if it is gzip."""
    require_exists(path)
    if path.is_dir():
        raise InputError(f"{shown(path)} is a folder.\nGive a file.")
    try:
        with path.open("rb") as file:
            stream: IO[bytes] = file
            if not file.seekable():
                piped = file.read(MAX_BYTES + 1)
                require_within(
                    len(piped), MAX_BYTES, where=shown(path), unit="bytes", remedy="Give a file, not a pipe."
                )
                stream = io.BytesIO(piped)
            yield gzip.open(stream) if peek(stream, 2) == b"\x1f\x8b" else stream  # type: ignore[misc]  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{shown(path)} is damaged or cut short ({error}).\nCopy or compress it again.") from error
    except PermissionError as error:
        raise InputError(f"{shown(path)}: {error.strerror}.\nGive a file that can be read.") from error


def size_to_read_whole(path: Path) -> int:
    """The bytes of a file's content, which are at most `MAX_BYTES`. Unpacking is quick beside parsing."""
    if not path.is_file():
        return 0  # A pipe is held to the limit as it is read.
    name, size = shown(path), path.stat().st_size
    require_within(size, MAX_BYTES, where=name, unit="bytes", remedy=TOO_LARGE)
    with open_bytes(path) as stream:
        if isinstance(stream, gzip.GzipFile):
            while stream.read(BLOCK_CHARACTERS):
                require_within(size := stream.tell(), MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
    return size


def occurrences(path: Path, mark: bytes) -> int:
    """At least how often a mark stands in a file's content. One that straddles two blocks is missed."""
    with open_bytes(path) as stream:
        return sum(block.count(mark) for block in iter(lambda: stream.read(BLOCK_CHARACTERS), b""))


def peek(stream: IO[bytes], size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("seatrial-cp1252", _as_windows_1252)
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_text(stream: IO[bytes], name: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """Decode as the user or a byte-order mark says; else as UTF-8, with Windows-1252 for bytes that are not."""
    head, errors = peek(stream, 1 << 16), "strict"
    encoding = encoding or next((codec for mark, codec in _MARKS if head.startswith(mark)), None)
    if encoding is None and b"\0" in head[:2]:
        encoding = "utf-16-be" if head[0] == 0 else "utf-16-le"
    if encoding is None:
        encoding, errors = "utf-8", "seatrial-cp1252"
        try:
            codecs.getincrementaldecoder("utf-8")().decode(head)
        except UnicodeDecodeError:
            if b"\0" not in head:
                warn(f"{name} is not UTF-8, and was read as Windows-1252. If its text looks wrong, give --encoding.")
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        text = io.TextIOWrapper(stream, encoding=codec, errors=errors)
    except (LookupError, ValueError) as error:
        raise InputError(f'unknown encoding "{encoding}".\nGive one such as utf-8, utf-16 or cp1251.') from error
    try:
        yield text
    except UnicodeError as error:
        raise InputError(f"{name} is not valid {encoding} text ({error}).\nGive its --encoding.") from error


def text_blocks(text: IO[str], name: str, most: int, remedy: str) -> Iterator[str]:
    """All of the text, which may have at most `most` characters."""
    size = 0
    while block := text.read(BLOCK_CHARACTERS):
        require_within(size := size + len(block), most, where=name, unit="characters", remedy=remedy)
        yield block


def read_lines(text: IO[str], name: str, size: int = BLOCK_CHARACTERS) -> str:
    """About `size` characters, ending with a whole line."""
    block, rest = text.read(size), text.readline(MAX_LINE)
    if "\0" in block or "\0" in rest:
        raise InputError(
            f"{name} is not a table that seatrial reads: it holds binary data.\n"
            "Save it as CSV, TSV, Parquet, xlsx, JSON Lines, NPY or NPZ."
        )
    if len(rest) == MAX_LINE:
        raise InputError(f"{name} has a line of over {MAX_LINE:,} characters.\nPut each row on a line of its own.")
    return block + rest
