"""Telling a table's format by its content, and holding it to the limits."""

import gzip
import re
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.wording import count
from seatrial.io.containers import binary_format, open_archive
from seatrial.io.tables.columnar import npy_block, npz_block, parquet_blocks
from seatrial.io.tables.delimited import count_cells, delimited_blocks
from seatrial.io.tables.json_rows import json_blocks
from seatrial.io.tables.rows import empty_rows, without_footer, without_skipped, without_totals
from seatrial.io.tables.source import (
    MAX_CELLS,
    MAX_MEMORY,
    TOO_LARGE,
    Block,
    TableFormat,
    open_bytes,
    open_text,
    size_to_read_whole,
    spooled,
)
from seatrial.io.tables.table import DataTable
from seatrial.io.tables.workbooks import measure_sheets, workbook_block

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{]|\[[-\d\s.,eE+]+(\]\s*$|\]\s*\n|$))')


def read_table(path: str | PathLike[str], options: TableFormat | None = None) -> DataTable:
    """Read a whole table. A file that is damaged, ambiguous or past a limit raises `InputError`.

    Args:
        path: A CSV, TSV, Parquet, Excel, ODS, JSON Lines, NPY or NPZ file, gzipped or not. Its content tells which.
        options: What the file does not show, such as its encoding or the sheet to read.
    """
    with open_bytes(path := Path(path)) as stream:
        return table_in(stream, path, options or TableFormat())


def table_in(stream: IO[bytes], path: Path, options: TableFormat) -> DataTable:
    """As `read_table`, for a file that is open already: a pipe cannot be opened twice."""
    name = shown(path)
    if size_to_read_whole(stream, name) > MAX_CELLS:
        _count_before_parsing(stream, path, options)
    blocks, names, rows, size = list[Block](), set[str](), 0, 0
    for block, _ in _blocks(stream, path, options, whole=True):
        names.update(block.cells.column_names)  # Records need not share their keys.
        rows, size = rows + len(block.cells), size + block.cells.nbytes
        _require_small(rows * max(len(names), block.cells.num_columns), size, name)
        blocks.append(block)
    lines = [block.lines for block in blocks if block.lines is not None]
    cells = _concatenate([block.cells for block in blocks], name)
    whole = without_totals(
        replace(blocks[0], cells=cells, lines=np.concatenate(lines) if lines else None), name, options
    )
    if whole.lines is not None and len(empty := whole.lines[empty_rows(whole.cells)]):
        warn(
            f"{name}, line {empty[0]}: kept {count(len(empty), 'empty row')} as missing values. "
            "If they are only spacing, give --skip-empty-rows."
        )
    return DataTable(whole, name, options)


def read_chunks(path: str | PathLike[str], options: TableFormat | None = None) -> Iterator[DataTable]:
    """Read a table a few megabytes at a time. Text, JSON Lines and Parquet files may then be of any size.

    Args:
        path: As for `read_table`.
        options: As for `read_table`.

    Yields:
        Consecutive rows. Each chunk's `first_row` is where it starts in the table.
    """
    options, name, first_row, decimal = options or TableFormat(), shown(path), 0, None
    with open_bytes(path := Path(path)) as stream:
        for block, is_last in _blocks(stream, path, options, whole=False):
            rows = without_totals(block, name, options, first_row, is_last)
            chunk = DataTable(rows, name, options, first_row, decimal)
            first_row, decimal = first_row + len(chunk), chunk.decimal
            yield chunk


def _require_small(cells: int, size: int, name: str) -> None:
    require_within(cells, MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
    require_within(size, MAX_MEMORY, where=name, unit="bytes in memory", remedy=TOO_LARGE)


def _count_before_parsing(stream: IO[bytes], path: Path, options: TableFormat) -> None:
    if not binary_format(stream):
        with closing(_text_blocks(stream, path, options, whole=False)) as blocks:
            first = next(blocks, None)
        stream.seek(0)
        if first is not None and first.lines is not None and len(first.lines) > 1:
            with open_text(stream, shown(path), options.encoding) as text:
                _require_small(*count_cells(text, shown(path), first), shown(path))
            stream.seek(0)


def _concatenate(tables: list[pa.Table], name: str) -> pa.Table:
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    try:
        return pa.concat_tables(tables, promote_options="default")
    except pa.ArrowException as error:
        raise InputError(f"{name}: a column holds lists in some rows only ({error}).\nGive it one type.") from error


def _blocks(stream: IO[bytes], path: Path, options: TableFormat, whole: bool) -> Iterator[tuple[Block, bool]]:
    """The blocks that have rows, each with whether it is the last."""
    name, rows, kept = shown(path), 0, 0
    blocks = (block for block in _blocks_by_format(stream, path, options, whole) if len(block.cells))
    held = next(blocks, None)
    while held is not None:
        block, held = held, next(blocks, None)
        block = without_footer(block, name, options, rows) if held is None else block
        rows += len(block.cells)
        if len((block := without_skipped(block, name, options)).cells):
            kept += len(block.cells)
            yield block, held is None
    if not kept:
        raise InputError(f"{name} has no rows of data.\nGive a table with at least one row below its header.")
    if kept < rows:
        warn(f"{name}: --skip-row or --skip-empty-rows left out {rows - kept:,} of {count(rows, 'row')}.")


def _blocks_by_format(stream: IO[bytes], path: Path, options: TableFormat, whole: bool) -> Iterator[Block]:
    name, kind = shown(path), binary_format(stream)
    if kind == "npy":
        yield npy_block(stream, name, options)
    elif kind == "parquet":
        # Parquet is read from its end, which gzip cannot seek to.
        with spooled(stream, name, "Unpack it.") if isinstance(stream, gzip.GzipFile) else nullcontext(stream) as file:
            yield from parquet_blocks(file, name, whole)
    elif kind == "zip":
        yield _archive_block(stream, name, options)
    elif kind == "xls":
        yield workbook_block(stream, name, options, {})
    else:
        yield from _text_blocks(stream, path, options, whole)


def _text_blocks(stream: IO[bytes], path: Path, options: TableFormat, whole: bool) -> Generator[Block, None, None]:
    with open_text(stream, name := shown(path), options.encoding) as text:
        start = text.read(4096)
        text.seek(0)
        is_json = _JSON_START.match(start) or {".jsonl", ".ndjson", ".json"} & set(path.suffixes[-2:])
        yield from json_blocks(text, name) if is_json else delimited_blocks(text, name, options, whole)


def _archive_block(stream: IO[bytes], name: str, options: TableFormat) -> Block:
    """NPZ files and most workbooks are zip archives."""
    with open_archive(stream, name, TOO_LARGE) as archive:
        if (members := archive.namelist()) and all(member.endswith(".npy") for member in members):
            return npz_block(archive, name, options)
        heights = measure_sheets(archive, name)
    stream.seek(0)
    return workbook_block(stream, name, options, heights)
