"""Parquet, NPY and NPZ files, whose columns come typed, as blocks of rows."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seatrial.core.checks import SHAP_BACKGROUND, refuse_later, require_within
from seatrial.core.errors import InputError
from seatrial.io.containers import npy_header, read_array
from seatrial.io.tables.source import (
    MAX_CELLS,
    MAX_COLUMNS,
    MAX_MEMORY,
    TOO_LARGE,
    Block,
    TableFormat,
    choose_part,
    undecodable,
)

_BLOCK_ROWS, _BLOCK_CELLS, _BLOCK_BYTES = 1 << 14, 1 << 20, 64 << 20
_LONG_TEXT = 1 << 20
_FORMAT_IN_ATTRS = re.compile(rb'"format": ?"([\w./-]+)"')
_VALUE_BYTES = {"BOOLEAN": 0, "DOUBLE": 8, "INT64": 8}  # A value of any other type takes at least four.


def parquet_blocks(stream: IO[bytes], name: str, whole: bool) -> Iterator[Block]:
    try:
        file = _opened(stream)
        if stamp := _FORMAT_IN_ATTRS.search((file.metadata.metadata or {}).get(b"PANDAS_ATTRS", b"")):
            refuse_later(stamp[1].decode(), name, SHAP_BACKGROUND)
        width = max(1, file.metadata.num_columns)
        require_within(width, MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY.")
        groups = list(map(file.metadata.row_group, range(file.metadata.num_row_groups)))
        if whole:
            require_within(file.metadata.num_rows * width, MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
            # A column of lists is one cell a row, however long they are.
            _require_memory(sum(_value_bytes(chunk) for group in groups for chunk in _chunks(group)), name)
        sizes = [_most_bytes(stream, file, index) for index in range(len(groups))]
        row_bytes = max((size // max(1, group.num_rows) for size, group in zip(sizes, groups, strict=True)), default=0)
        # One long cell among short ones must not make every block a single row.
        rows = max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // width, max(16, _BLOCK_BYTES // max(1, row_bytes))))
        if whole and sum(sizes) > MAX_MEMORY:
            size = 0
            for table in _tables(file, rows):  # Measured first, and not kept.
                _require_memory(size := size + table.nbytes, name)
        for table in _tables(file, rows):
            table.validate(full=True)  # Arrow takes a file's word that its text is UTF-8.
            yield Block(
                table.drop_columns([column for column in table.column_names if column.startswith("__index_level_")])
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name} is not a Parquet file that can be read ({error}).\nSave it again.") from error


def _opened(stream: IO[bytes], **options: Any) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False, **options)


def _tables(file: Any, rows: int) -> Iterator[pa.Table]:
    """Categories are spelt out, as they will be in memory."""
    for batch in file.iter_batches(batch_size=rows):
        table = pa.Table.from_batches([batch]).flatten()
        columns = [each.cast(each.type.value_type) if pa.types.is_dictionary(each.type) else each for each in table]
        yield pa.table(columns, names=table.column_names)


def _require_memory(size: int, name: str) -> None:
    require_within(size, MAX_MEMORY, where=name, unit="bytes in memory", remedy=TOO_LARGE)


def _chunks(group: Any) -> Iterator[Any]:
    return map(group.column, range(group.num_columns))


def _value_bytes(chunk: Any) -> int:
    return int(chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 4))


def _most_bytes(stream: IO[bytes], file: Any, group: int) -> int:
    """At most what a row group takes in memory, as if each text were the longest of its dictionary."""
    size = 0
    for index, chunk in enumerate(_chunks(file.metadata.row_group(group))):
        stored, longest = chunk.total_uncompressed_size, 0
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            longest = file.schema.column(index).length
        elif chunk.physical_type == "BYTE_ARRAY" and "DELTA_BYTE_ARRAY" in chunk.encodings:
            longest = min(stored, _LONG_TEXT)  # Each text shares its start with the one before.
        elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            is_small = stored * chunk.num_values <= _LONG_TEXT
            longest = stored if is_small else _longest_text(stream, file, group, index) or min(stored, _LONG_TEXT)
        size += stored + _value_bytes(chunk) + chunk.num_values * longest
    return size


def _longest_text(stream: IO[bytes], file: Any, group: int, column: int) -> int | None:
    """The first rows that have a value bring the whole dictionary with them. `None` for text in lists."""
    path = file.schema.column(column).path
    coded = _opened(stream, metadata=file.metadata, read_dictionary=[path])
    for batch in coded.iter_batches(batch_size=256, row_groups=[group], columns=[path]):
        if batch.num_columns != 1 or not pa.types.is_dictionary(batch.schema[0].type):
            break
        if len(texts := batch.column(0).dictionary):
            return max(1, int(pc.max(pc.binary_length(texts)).as_py()))
    return None


def npy_block(stream: IO[bytes], name: str, options: TableFormat) -> Block:
    array = read_array(stream, name, TOO_LARGE, MAX_CELLS)
    if array.dtype.names:
        return _columns_block({field: array[field] for field in array.dtype.names}, name, options)
    return replace(_columns_block({"": array[:, None] if array.ndim == 1 else array}, name, options), named=False)


def npz_block(archive: zipfile.ZipFile, name: str, options: TableFormat) -> Block:
    keys = [member.removesuffix(".npy") for member in archive.namelist()]
    if options.sheet is None and len(keys) > 1:
        shapes = [npy_header(archive.open(f"{key}.npy"), f"{name}[{key}]")[0] for key in keys]
        # Arrays such as X and y are one table's columns; two matrices are more likely two tables.
        if len({shape[:1] for shape in shapes}) == 1 and sum(len(shape) > 1 for shape in shapes) <= 1:
            require_within(sum(map(math.prod, shapes)), MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
            arrays = {key: read_array(archive.open(f"{key}.npy"), f"{name}[{key}]", TOO_LARGE) for key in keys}
            return _columns_block(arrays, name, options)
    key = choose_part(keys, options.sheet, name, "array")
    return npy_block(archive.open(f"{key}.npy"), name, options)


def _columns_block(arrays: Mapping[str, NDArray[Any]], name: str, options: TableFormat) -> Block:
    columns: dict[str, pa.Array] = {}
    for key, array in arrays.items():
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufSU":
            raise InputError(
                f"{name}: expected rows of real numbers or text, found {array.dtype} of shape {array.shape}.\n"
                "Save an array of shape (n, d)."
            )
        if array.dtype.kind == "S":
            try:
                array = np.char.decode(array, options.encoding or "utf-8")
            except (UnicodeError, LookupError) as error:
                raise undecodable(name, options.encoding, error) from error
        array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)
        if array.ndim == 1:
            columns[key] = pa.array(array)
        else:
            require_within(array.shape[1], MAX_COLUMNS, where=name, unit="columns", remedy="Is it transposed?")
            columns |= {
                f"{key}_{index}" if key else str(index): pa.array(column) for index, column in enumerate(array.T)
            }
    return Block(pa.table(columns))
