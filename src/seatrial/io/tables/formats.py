"""Workbooks, Parquet, JSON Lines and NumPy files as blocks of rows."""

import datetime
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.formats import SHAP_BACKGROUND, refuse_later
from seatrial.core.limits import require_within
from seatrial.io.tables.layout import SPACE, find_layout, to_block, without_footer
from seatrial.io.tables.source import (
    BLOCK_CHARACTERS,
    MAX_BYTES,
    MAX_CELLS,
    MAX_COLUMNS,
    TOO_LARGE,
    Block,
    TableFormat,
    read_lines,
)

MAX_WORKBOOK_CELLS = 20_000_000
ZIP_ERRORS = (zipfile.BadZipFile, OSError, RuntimeError, KeyError, ValueError, OverflowError, EOFError, zlib.error)
"""What zipfile raises for an archive that is damaged, encrypted or packed in an unknown way."""
_BLOCK_CELLS = 1 << 20
_FORMAT_IN_ATTRS = re.compile(rb'"format": ?"([\w./-]+)"')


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


def archive_blocks(stream: IO[bytes], name: str, stated: TableFormat) -> Iterator[Block]:
    """NPZ and xlsx files are both zip archives."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
            unpacked = sum(member.file_size for member in members)
            require_within(unpacked, MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
            if members and all(member.filename.endswith(".npy") for member in members):
                yield _npz_block(archive, name, stated)
                return
            for member in members:
                if member.filename.startswith("xl/worksheets/"):
                    _require_small_sheet(archive.open(member).read(4096), name)
    except InputError:
        raise
    except ZIP_ERRORS as error:
        raise InputError(f"{name} is damaged or cut short ({error}).\nSave it again.") from error
    stream.seek(0)
    yield workbook_block(stream, name, stated)


def _require_small_sheet(head: bytes, name: str) -> None:
    """One stray cell far away makes a tiny file a vast grid."""
    if extent := re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', head):
        columns = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(extent[1])))
        remedy = "Delete the cells beyond the table, or save it as CSV."
        require_within(columns * int(extent[2]), MAX_WORKBOOK_CELLS, where=name, unit="cells", remedy=remedy)


def workbook_block(stream: IO[bytes], name: str, stated: TableFormat) -> Block:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(stream)
        filled = [sheet for sheet in book.sheet_names if book.get_sheet_by_name(sheet).height]
        grid = book.get_sheet_by_name(choose_part(filled, stated.sheet, name, "sheet")).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise InputError(f"{name} is not a workbook that can be read ({error}).\nSave it as xlsx or CSV.") from error
    rows = [[_cell_text(cell) for cell in row] for row in grid]
    layout = find_layout(list(enumerate(rows[: 200 + (stated.header_line or 0)], 1)), name, stated.header_line)
    data = rows[layout.first_line - 1 :]
    columns = [pa.array([row[place] for row in data], pa.string()) for place in range(len(layout.names))]
    return without_footer(to_block(columns, layout.first_line + np.arange(len(data)), layout, "point"), name)


def _cell_text(cell: object) -> str:
    if isinstance(cell, float):
        # A fourth decimal keeps a true number such as 1.234 from ever being taken for a grouped thousand.
        return (
            str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
        )
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell).strip(SPACE)


def parquet_blocks(stream: IO[bytes], name: str, whole: bool) -> Iterator[Block]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        if stamp := _FORMAT_IN_ATTRS.search((file.metadata.metadata or {}).get(b"PANDAS_ATTRS", b"")):
            refuse_later(stamp[1].decode(), name, SHAP_BACKGROUND)
        width = max(1, file.metadata.num_columns)
        if whole:
            require_within(file.metadata.num_rows * width, MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
        for batch in file.iter_batches(batch_size=max(1, min(1 << 14, _BLOCK_CELLS // width))):
            table = pa.Table.from_batches([batch]).flatten()
            yield Block(
                table.drop_columns([column for column in table.column_names if column.startswith("__index_level_")])
            )
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a Parquet file that can be read ({error}).\nSave it again.") from error


def read_array(stream: IO[bytes], name: str) -> NDArray[Any]:
    """One NPY array. Its size is checked before it is read, and nothing is unpickled."""
    npy = np.lib.format
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(stream)
        if dtype.hasobject:
            raise InputError(f"{name} holds pickled objects, which can run code.\nSave numbers or fixed-width text.")
        size = int(np.prod(shape, dtype=object)) * dtype.itemsize
        require_within(size, MAX_BYTES, where=name, unit="bytes", remedy=TOO_LARGE)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
    except InputError:
        raise
    except Exception as error:  # NumPy's header parser lets tokenizer and syntax errors through.
        raise InputError(f"{name} is damaged or cut short ({error}).\nSave it again with numpy.save.") from error


def array_block(array: NDArray[Any], name: str) -> Block:
    if array.dtype.names:
        return _columns_block({field: array[field] for field in array.dtype.names}, name)
    return replace(_columns_block({"": array[:, None] if array.ndim == 1 else array}, name), named=False)


def _npz_block(archive: zipfile.ZipFile, name: str, stated: TableFormat) -> Block:
    keys = [member.removesuffix(".npy") for member in archive.namelist()]
    if stated.sheet is None and len(keys) > 1:
        arrays = {key: read_array(archive.open(f"{key}.npy"), f"{name}[{key}]") for key in keys}
        # Arrays such as X and y are one table's columns; two matrices are more likely two tables.
        one_length = len({array.shape[:1] for array in arrays.values()}) == 1
        if one_length and sum(array.ndim > 1 for array in arrays.values()) <= 1:
            return _columns_block(arrays, name)
    key = choose_part(keys, stated.sheet, name, "array")
    return array_block(read_array(archive.open(f"{key}.npy"), name), name)


def _columns_block(arrays: Mapping[str, NDArray[Any]], name: str) -> Block:
    columns: dict[str, pa.Array] = {}
    for key, array in arrays.items():
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufSU":
            raise InputError(
                f"{name}: expected rows of real numbers or text, found {array.dtype} of shape {array.shape}.\n"
                "Save an array of shape (n, d)."
            )
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8", "replace")
        array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)
        if array.ndim == 1:
            columns[key] = pa.array(array)
        else:
            require_within(array.shape[1], MAX_COLUMNS, where=name, unit="columns", remedy="Is it transposed?")
            columns |= {
                f"{key}_{place}" if key else str(place): pa.array(column) for place, column in enumerate(array.T)
            }
    return Block(pa.table(columns))


def json_blocks(text: IO[str], name: str) -> Iterator[Block]:
    """JSON Lines, one JSON array of records, or a data frame. Nested objects become columns such as `scores.f1`."""
    first, line = read_lines(text, name), 1
    if first.lstrip().startswith("{") and not re.search(r"\}[ \t]*\n\s*\{", first):
        first += "".join(islice(iter(lambda: read_lines(text, name), ""), MAX_BYTES // 8 // BLOCK_CHARACTERS))
        rows = None
        with suppress(ValueError, RecursionError):
            rows = frame_rows(json.loads(first))
        if rows is not None:
            yield records_block(rows, name)
            return
    blocks = chain([first], iter(lambda: read_lines(text, name), ""))
    if first.lstrip().startswith("["):
        content = first + text.read(MAX_BYTES // 8)
        if text.read(1):
            raise InputError(f"{name}: a JSON array this large does not fit in memory.\nSave it as JSON Lines.")
        if not re.match(r"\s*\[[^\n]*\]\s*\n\s*\[", content[: len(first)]):
            yield records_block(parse_json(content, name), name)
            return
        blocks = chain([content])
    for content in blocks:
        numbered = [(at, row) for at, row in enumerate(content.split("\n"), line) if row.strip(SPACE)]
        if numbered:
            records = [parse_json(row.strip(SPACE), name, at) for at, row in numbered]
            yield records_block(records, name, np.array([at for at, _ in numbered]))
        line += content.count("\n")


def frame_rows(document: dict[str, Any]) -> list[Any] | None:
    """The records of a data frame as pandas' `to_json` writes it: by columns (its default), "split" or "table"."""
    names, rows = document.get("columns"), document.get("data")
    if isinstance(rows, list) and document.keys() == {"schema", "data"}:
        return rows
    if isinstance(rows, list) and isinstance(names, list) and len(set(map(str, names))) == len(names):
        is_whole = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if is_whole else None
    index = next(iter(document.values()), None)
    if not (isinstance(index, dict) and len(index) > 1 and all(map(str.isdigit, index))):
        return None
    if not all(isinstance(column, dict) and column.keys() == index.keys() for column in document.values()):
        return None
    return [{name: column[row] for name, column in document.items()} for row in index]


def parse_json(content: str, name: str, line: int | None = None) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        at, cause = line or getattr(error, "lineno", 1), getattr(error, "msg", error)
        advice = "Each line must hold one whole JSON object." if line else "Mend it, or save it again."
        raise InputError(f"{name}, line {at}: not valid JSON ({cause}).\n{advice}") from None


def records_block(records: list[Any], name: str, lines: NDArray[np.int64] | None = None) -> Block:
    """Scalars become text, as in a CSV file, so that columns of mixed types are judged by the same rules."""
    columns: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        if not isinstance(record, dict | list):
            place = f"row {row}" if lines is None else f"line {lines[row]}"
            raise InputError(
                f"{name}, {place}: expected an object, found {type(record).__name__}.\nWrite a row as {{…}}."
            )
        for key, value in flatten(record if isinstance(record, dict) else dict(enumerate(record))):
            if key not in columns:
                remedy = "Give every record the same keys."
                require_within(
                    (len(columns) + 1) * len(records), MAX_CELLS // 4, where=name, unit="cells", remedy=remedy
                )
                columns[key] = [None] * len(records)
            columns[key][row] = value
    named = not records or isinstance(records[0], dict)
    return Block(pa.table({key: _json_column(values) for key, values in columns.items()}), lines, named=named)


def flatten(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield _valid(f"{prefix}{key}".strip(SPACE)), value


def _json_column(values: list[Any]) -> pa.Array:
    if any(isinstance(value, list) for value in values):
        try:
            return pa.array(values, pa.list_(pa.float64()))
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass

    def text(value: Any) -> str | None:
        if value is None or value != value:
            return None
        if isinstance(value, float):
            return _cell_text(value)
        return _valid(value.strip(SPACE)) or None if isinstance(value, str) else json.dumps(value)

    return pa.array(map(text, values), pa.string(), size=len(values))


def _valid(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()
