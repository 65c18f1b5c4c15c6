"""Parquet and NumPy files as blocks of rows."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.errors import InputError
from seatrial.core.formats import SHAP_BACKGROUND, refuse_later
from seatrial.core.limits import require_within
from seatrial.io.containers import read_array
from seatrial.io.tables.source import MAX_CELLS, MAX_COLUMNS, MAX_MEMORY, TOO_LARGE, Block, TableFormat, choose_part

_BLOCK_CELLS = 1 << 20
_FORMAT_IN_ATTRS = re.compile(rb'"format": ?"([\w./-]+)"')
_PARQUET_BYTES = {"BOOLEAN": 0, "DOUBLE": 8, "INT64": 8}  # A value of any other type takes at least four.


def parquet_blocks(stream: IO[bytes], name: str, whole: bool) -> Iterator[Block]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream)
        if stamp := _FORMAT_IN_ATTRS.search((file.metadata.metadata or {}).get(b"PANDAS_ATTRS", b"")):
            refuse_later(stamp[1].decode(), name, SHAP_BACKGROUND)
        width = max(1, file.metadata.num_columns)
        require_within(width, MAX_COLUMNS, where=name, unit="columns", remedy="Save it as NPY.")
        if whole:
            require_within(file.metadata.num_rows * width, MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
            require_within(
                _least_bytes(file.metadata), MAX_MEMORY, where=name, unit="bytes in memory", remedy=TOO_LARGE
            )
        for batch in file.iter_batches(batch_size=max(1, min(1 << 14, _BLOCK_CELLS // width))):
            batch.validate(full=True)  # Arrow takes a file's word that its text is UTF-8.
            table = pa.Table.from_batches([batch]).flatten()
            yield Block(
                table.drop_columns([column for column in table.column_names if column.startswith("__index_level_")])
            )
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name} is not a Parquet file that can be read ({error}).\nSave it again.") from error


def _least_bytes(metadata: Any) -> int:
    """A column of lists is one cell a row, however long they are."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    return sum(chunk.num_values * _PARQUET_BYTES.get(chunk.physical_type, 4) for chunk in chunks)


def npy_block(stream: IO[bytes], name: str) -> Block:
    return _array_block(read_array(stream, name, TOO_LARGE, MAX_CELLS), name)


def _array_block(array: NDArray[Any], name: str) -> Block:
    if array.dtype.names:
        return _columns_block({field: array[field] for field in array.dtype.names}, name)
    return replace(_columns_block({"": array[:, None] if array.ndim == 1 else array}, name), named=False)


def npz_block(archive: zipfile.ZipFile, name: str, stated: TableFormat) -> Block:
    keys = [member.removesuffix(".npy") for member in archive.namelist()]
    if stated.sheet is None and len(keys) > 1:
        arrays = {key: read_array(archive.open(f"{key}.npy"), f"{name}[{key}]", TOO_LARGE, MAX_CELLS) for key in keys}
        # Arrays such as X and y are one table's columns; two matrices are more likely two tables.
        one_length = len({array.shape[:1] for array in arrays.values()}) == 1
        if one_length and sum(array.ndim > 1 for array in arrays.values()) <= 1:
            return _columns_block(arrays, name)
    key = choose_part(keys, stated.sheet, name, "array")
    return npy_block(archive.open(f"{key}.npy"), name)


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
