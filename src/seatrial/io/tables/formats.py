"""NumPy files as blocks of rows."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seatrial.core.errors import InputError
from seatrial.core.limits import require_within
from seatrial.io.containers import npy_header, read_array
from seatrial.io.tables.source import MAX_CELLS, MAX_COLUMNS, TOO_LARGE, Block, TableFormat, choose_part, undecodable


def npy_block(stream: IO[bytes], name: str, stated: TableFormat) -> Block:
    array = read_array(stream, name, TOO_LARGE, MAX_CELLS)
    if array.dtype.names:
        return _columns_block({field: array[field] for field in array.dtype.names}, name, stated)
    return replace(_columns_block({"": array[:, None] if array.ndim == 1 else array}, name, stated), named=False)


def npz_block(archive: zipfile.ZipFile, name: str, stated: TableFormat) -> Block:
    keys = [member.removesuffix(".npy") for member in archive.namelist()]
    if stated.sheet is None and len(keys) > 1:
        shapes = [npy_header(archive.open(f"{key}.npy"), f"{name}[{key}]")[0] for key in keys]
        # Arrays such as X and y are one table's columns; two matrices are more likely two tables.
        if len({shape[:1] for shape in shapes}) == 1 and sum(len(shape) > 1 for shape in shapes) <= 1:
            require_within(sum(map(math.prod, shapes)), MAX_CELLS, where=name, unit="cells", remedy=TOO_LARGE)
            arrays = {key: read_array(archive.open(f"{key}.npy"), f"{name}[{key}]", TOO_LARGE) for key in keys}
            return _columns_block(arrays, name, stated)
    key = choose_part(keys, stated.sheet, name, "array")
    return npy_block(archive.open(f"{key}.npy"), name, stated)


def _columns_block(arrays: Mapping[str, NDArray[Any]], name: str, stated: TableFormat) -> Block:
    columns: dict[str, pa.Array] = {}
    for key, array in arrays.items():
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufSU":
            raise InputError(
                f"{name}: expected rows of real numbers or text, found {array.dtype} of shape {array.shape}.\n"
                "Save an array of shape (n, d)."
            )
        if array.dtype.kind == "S":
            try:
                array = np.char.decode(array, stated.encoding or "utf-8")
            except (UnicodeError, LookupError) as error:
                raise undecodable(name, stated.encoding, error) from error
        array = array.astype(np.float64 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)
        if array.ndim == 1:
            columns[key] = pa.array(array)
        else:
            require_within(array.shape[1], MAX_COLUMNS, where=name, unit="columns", remedy="Is it transposed?")
            columns |= {
                f"{key}_{place}" if key else str(place): pa.array(column) for place, column in enumerate(array.T)
            }
    return Block(pa.table(columns))
