"""What every table format is read from and into, and the limits on both."""

import codecs
import gzip
import io
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.files import is_hub_dataset, require_exists, shown
from seatrial.io.containers import MAX_BYTES, binary_format
from seatrial.io.hub_datasets import as_parquet

MAX_MEMORY = 2 * MAX_BYTES
MAX_CELLS = 250_000_000
MAX_COLUMNS = 100_000
MAX_LINE = 16 << 20
BLOCK_CHARACTERS = 4 << 20
TOO_LARGE = "Give a sample of the rows, or use --stream where the command has it."
_ENCODINGS = (
    "Save it as UTF-8, or name its encoding with --encoding, such as cp1252 (Excel on Windows), utf-16 (PowerShell) or "
    "utf-16-le (UTF-16 without a byte-order mark)."
)

Decimal = Literal["point", "comma"]


@dataclass(frozen=True, slots=True)
class TableFormat:
    """How to read a table. Each field is the flag of that name; what is `None` is inferred from the file."""

    separator: str | None = None
    """The delimiter of a text file: one character, "tab" or "space"."""
    decimal: Decimal | None = None
    """The decimal mark: "point" or "comma"."""
    encoding: str | None = None
    """The encoding of a text file, such as "cp1252". It is never inferred: `None` is UTF-8."""
    header_line: int | None = None
    """The line that names the columns, counted from 1, or 0 if there is none."""
    sheet: str | None = None
    """The sheet of a workbook, or the array of an NPZ file."""
    text: tuple[str, ...] = ()
    """The columns to read as text, even if they hold numbers (`--text-column`)."""
    skip_rows: tuple[str, ...] = ()
    """Rows to leave out, each named by its first cells, joined by commas; `*` stands for any text."""
    keep_rows: tuple[str, ...] = ()
    """Rows that are data though they look like a total or a header, named in the same way."""
    skip_empty_rows: bool = False
    """Leave out rows whose cells are all empty, which are otherwise missing values."""

    def for_side_table(self) -> "TableFormat":
        """What also holds for a small table of another shape, such as a list of edges."""
        return replace(self, separator=None, decimal=None, header_line=None, sheet=None, text=())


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
    is_grid: bool = False
    """Whether the rows are those of a CSV file or a sheet, where a row may also be a header or a footer."""
    blank_lines: tuple[int, ...] = ()
    """The rows of a lone column that are blank lines, as opposed to empty cells in quotes."""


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
    if is_hub_dataset(path):
        yield io.BufferedReader(io.BytesIO(as_parquet(path)))
        return
    if path.is_dir():
        raise InputError(f"{shown(path)} is a folder.\nGive a file.")
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if not stream.seekable():
                stream = stack.enter_context(spooled(stream, shown(path), "Give a file, not a pipe."))
            yield gzip.open(stream) if binary_format(stream) == "gzip" else stream  # type: ignore[misc]  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{shown(path)} is damaged or cut short ({error}).\nCopy or compress it again.") from error
    except PermissionError as error:
        raise InputError(f"{shown(path)}: {error.strerror}.\nGive a file that can be read.") from error


@contextmanager
def spooled(stream: IO[bytes], name: str, too_large: str) -> Iterator[IO[bytes]]:
    """A seekable copy of at most `MAX_BYTES`, kept on disk."""
    with tempfile.TemporaryFile(buffering=0) as copy:
        while block := stream.read(BLOCK_CHARACTERS):
            require_within(copy.tell() + len(block), MAX_BYTES, where=name, unit="bytes", remedy=too_large)
            try:
                while block:
                    block = block[copy.write(block) :]
            except OSError as error:
                raise InputError(
                    f"{name} cannot be copied to {tempfile.gettempdir()}: {error.strerror}.\n"
                    "Give a plain file, or set TMPDIR to a folder with room."
                ) from error
        copy.seek(0)
        yield io.BufferedReader(copy)


def size_to_read_whole(stream: IO[bytes], name: str) -> int:
    """The bytes of a stream from `open_bytes`, which are at most `MAX_BYTES`. Unpacking is quick beside parsing."""
    size = 0
    if isinstance(stream, gzip.GzipFile):
        while stream.read(BLOCK_CHARACTERS):
            require_within(size := stream.tell(), MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
    else:
        require_within(size := stream.seek(0, io.SEEK_END), MAX_BYTES, where=name, unit="bytes", remedy=TOO_LARGE)
    stream.seek(0)
    return size


@contextmanager
def open_text(stream: IO[bytes], name: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """Decode as UTF-8, with or without its mark, unless the user named an encoding. The stream stays open."""
    try:
        codec = codecs.lookup(encoding or "utf-8").name
        text = io.TextIOWrapper(stream, encoding="utf-8-sig" if codec == "utf-8" else codec)
    except (LookupError, ValueError) as error:
        raise InputError(f'--encoding: "{encoding}" is unknown.\nGive one such as cp1252 or utf-16.') from error
    try:
        yield text
    except UnicodeError as error:
        raise undecodable(name, encoding, error) from error
    finally:
        with suppress(ValueError):  # A reader that was left unfinished outlives its file.
            text.detach()


def undecodable(name: str, encoding: str | None, error: Exception) -> InputError:
    cause = str(error)
    if isinstance(error, UnicodeDecodeError):
        cause = f"{error.reason} in {error.object[max(0, error.start - 12) : error.start + 12]!r}"
    return InputError(f"{name} is not {encoding or 'UTF-8'} text ({cause}).\n{_ENCODINGS}")


def require_text(block: str, name: str) -> str:
    """UTF-16 without its mark, and many a binary file, decode as UTF-8 with NUL characters."""
    if "\0" in block:
        raise InputError(f"{name} holds NUL characters: it is binary data, or text in another encoding.\n{_ENCODINGS}")
    return block


def text_blocks(text: IO[str], name: str, most: int, remedy: str) -> Iterator[str]:
    """All of the text, which may have at most `most` characters."""
    size = 0
    while block := text.read(BLOCK_CHARACTERS):
        require_within(size := size + len(block), most, where=name, unit="characters", remedy=remedy)
        yield require_text(block, name)


def read_lines(text: IO[str], name: str, size: int | None = None) -> str:
    """About `size` characters, or a block, ending with a whole line."""
    size = BLOCK_CHARACTERS if size is None else size
    block, rest = require_text(text.read(size), name), require_text(text.readline(MAX_LINE), name)
    if len(rest) == MAX_LINE:
        raise InputError(f"{name} has a line of over {MAX_LINE:,} characters.\nPut each row on a line of its own.")
    return block + rest
