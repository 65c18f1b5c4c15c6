"""Telling a table's format by its content, and holding it to the limits."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.io.containers import MAX_BYTES, open_archive
from seatrial.io.tables import formats
from seatrial.io.tables.delimited import delimited_blocks
from seatrial.io.tables.json_rows import json_blocks
from seatrial.io.tables.source import (
    MAX_CELLS,
    MAX_MEMORY,
    TOO_LARGE,
    Block,
    TableFormat,
    occurrences,
    open_bytes,
    open_text,
    peek,
    size_to_read_whole,
)
from seatrial.io.tables.table import DataTable
from seatrial.io.tables.workbooks import require_small_sheets, workbook_block

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{]|\[[-\d\s.,eE+]+(\]\s*$|\]\s*\n|$))')


def read_table(path: Path, stated: TableFormat | None = None) -> DataTable:
    """Read a whole table: CSV and its relatives, Parquet, a workbook, JSON Lines, NPY or NPZ, gzipped or not."""
    stated, name = stated or TableFormat(), shown(path)
    may_be_too_many = size_to_read_whole(path) > MAX_CELLS
    blocks, cells, size = list[Block](), 0, 0
    for block in _blocks(path, stated, whole=True):
        if may_be_too_many and not blocks:
            require_within(_cells_at_a_glance(path, block), MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
        cells, size = cells + len(block.cells) * block.cells.num_columns, size + block.cells.nbytes
        require_within(cells, MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
        require_within(size, MAX_MEMORY, where=name, unit="bytes in memory", remedy=TOO_LARGE)
        blocks.append(block)
    lines = [block.lines for block in blocks if block.lines is not None]
    whole = replace(
        blocks[0],
        cells=_joined([block.cells for block in blocks], name),
        lines=np.concatenate(lines) if lines else None,
        hollow_lines=tuple(line for block in blocks for line in block.hollow_lines),
        blank_lines=tuple(line for block in blocks for line in block.blank_lines),
    )
    table = DataTable(whole, name, stated)
    if whole.cells.num_columns == 1 and table.doubtful_line() is not None:
        warn(f"{name}: empty lines between the rows of its only column were skipped. Write NaN for a missing value.")
    return table


def read_chunks(path: Path, stated: TableFormat | None = None) -> Iterator[DataTable]:
    """Read a table a few megabytes at a time. Text, JSON Lines and Parquet files may then be of any size."""
    first_row, decimal = 0, None
    for block in _blocks(path, stated or TableFormat(), whole=False):
        chunk = DataTable(block, shown(path), stated or TableFormat(), first_row, decimal)
        first_row, decimal = first_row + len(chunk), chunk.decimal
        yield chunk


def _cells_at_a_glance(path: Path, first: Block) -> int:
    """The cells of a text file that goes on as it starts, with a row a line. Of any other, 0."""
    if first.lines is None or len(first.lines) < 2 or (np.diff(first.lines) != 1).any():
        return 0
    return (occurrences(path, b"\n") - int(first.lines[0]) + 1) * int(first.cells.num_columns)


def _joined(tables: list[pa.Table], name: str) -> pa.Table:
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    try:
        return pa.concat_tables(tables, promote_options="default")
    except pa.ArrowException as error:
        raise InputError(f"{name}: a column holds lists in some rows only ({error}).\nGive it one type.") from error


def _blocks(path: Path, stated: TableFormat, whole: bool) -> Iterator[Block]:
    empty = True
    for block in _blocks_by_format(path, stated, whole):
        if len(block.cells):
            empty = False
            yield block
    if empty:
        raise InputError(f"{shown(path)} has no rows of data.\nGive a table with at least one row below its header.")


def _blocks_by_format(path: Path, stated: TableFormat, whole: bool) -> Iterator[Block]:
    name = shown(path)
    with open_bytes(path) as stream:
        magic = peek(stream, 8)
        if magic.startswith(b"\x93NUMPY"):
            yield formats.npy_block(stream, name)
        elif magic.startswith(b"PAR1\x15"):
            # Parquet is read from its end, which gzip cannot seek to.
            seekable = stream if isinstance(stream, io.BufferedReader) else io.BytesIO(stream.read(MAX_BYTES))
            yield from formats.parquet_blocks(seekable, name, whole)
        elif magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            yield _archive_block(stream, name, stated)
        elif magic.startswith(b"\xd0\xcf\x11\xe0"):
            yield workbook_block(stream, name, stated)
        else:
            with open_text(stream, name, stated.encoding) as text:
                start = text.read(4096)
                text.seek(0)
                is_json = _JSON_START.match(start) or {".jsonl", ".ndjson", ".json"} & set(path.suffixes[-2:])
                yield from json_blocks(text, name) if is_json else delimited_blocks(text, name, stated)


def _archive_block(stream: IO[bytes], name: str, stated: TableFormat) -> Block:
    """NPZ files and most workbooks are zip archives."""
    with open_archive(stream, name, TOO_LARGE) as archive:
        if (members := archive.namelist()) and all(member.endswith(".npy") for member in members):
            return formats.npz_block(archive, name, stated)
        require_small_sheets(archive, name)
    stream.seek(0)
    return workbook_block(stream, name, stated)
