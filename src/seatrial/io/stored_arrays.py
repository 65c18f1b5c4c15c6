"""An array that lies whole in an NPY or safetensors file: mapped into memory, or read some rows at a time."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.core.limits import require_within
from seatrial.io.containers import (
    MAX_BYTES,
    TENSOR_TYPES,
    damaged,
    from_bfloat16,
    is_safetensors,
    npy_header,
    tensor_places,
)
from seatrial.io.tables.source import TOO_LARGE, choose_part, peek


@dataclass(frozen=True, slots=True)
class StoredArray:
    """Where the numbers are in an open stream."""

    stream: IO[bytes]
    name: str
    offset: int
    rows: int
    width: int
    dtype: np.dtype[Any]
    by_column: bool = False
    bfloat16: bool = False

    def whole(self) -> FloatArray:
        """All rows. Those of an uncompressed file of float32 or float64 are mapped, read-only, and not copied."""
        if not _is_plain_file(self.stream):
            size = self.rows * self.width * self.dtype.itemsize
            require_within(size, MAX_BYTES, where=self.name, unit="unpacked bytes", remedy=f"Unpack it. {TOO_LARGE}")
            return next(self.blocks(self.rows))
        shape = (self.rows, self.width)
        mapped = np.memmap(self.stream, self.dtype, "r", self.offset, shape, "F" if self.by_column else "C")
        return self._as_floats(np.asarray(mapped))

    def blocks(self, rows: int) -> Iterator[FloatArray]:
        for start in range(0, self.rows, rows):
            count = min(rows, self.rows - start)
            if self.by_column:
                block = np.column_stack([self._read(at * self.rows + start, count) for at in range(self.width)])
            else:
                block = self._read(start * self.width, count * self.width).reshape(count, self.width)
            yield self._as_floats(block)

    def _read(self, first: int, count: int) -> NDArray[Any]:
        self.stream.seek(self.offset + first * self.dtype.itemsize)
        cells = np.empty(count, self.dtype)
        if self.stream.readinto(cells.view(np.uint8).data) != cells.nbytes:  # type: ignore[attr-defined]
            raise damaged(self.name, "it ends before its last row")
        return cells

    def _as_floats(self, cells: NDArray[Any]) -> FloatArray:
        if self.bfloat16:
            return from_bfloat16(cells)
        fits = cells.itemsize <= (4 if cells.dtype.kind == "f" else 2)
        floats: FloatArray = cells.astype(np.float32 if fits else np.float64, copy=False)
        return floats if floats.flags.aligned else floats.copy()


def find_array(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray | None:
    """The array of an NPY file of plain numbers, or the `chosen` one of a safetensors file. Else `None`."""
    head = peek(stream, 9)
    if head.startswith(b"\x93NUMPY"):
        found = _npy(stream, name)
    elif is_safetensors(head):
        found = _tensor(stream, name, chosen)
    else:
        return None
    if found and _is_plain_file(stream):
        end = found.offset + found.rows * found.width * found.dtype.itemsize
        if stream.seek(0, io.SEEK_END) < end:
            raise damaged(name, "it ends before its last row")
    return found


def _npy(stream: IO[bytes], name: str) -> StoredArray | None:
    shape, by_column, dtype = npy_header(stream, name)
    if dtype.kind not in "biuf":
        return None
    return StoredArray(stream, name, stream.tell(), *_rows_and_width(shape, name), dtype, by_column)


def _tensor(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray:
    places, _ = tensor_places(stream, name)
    place = places[key := choose_part(list(places), chosen, name, "tensor")]
    if place.kind not in TENSOR_TYPES:
        raise InputError(f'{name}: tensor "{key}" has the type {place.kind}.\nSave it as float32, float16 or bfloat16.')
    rows, width = _rows_and_width(place.shape, name)
    return StoredArray(stream, name, place.offset, rows, width, TENSOR_TYPES[place.kind], bfloat16=place.kind == "BF16")


def _rows_and_width(shape: tuple[int, ...], name: str) -> tuple[int, int]:
    if len(shape) not in (1, 2):
        raise InputError(f"{name}: expected one row a point, found shape {shape}.\nSave an array of shape (n, d).")
    if min(shape) < 1:
        raise InputError(f"{name} is empty (shape {shape}).\nGive at least one row and one column.")
    return shape[0], math.prod(shape[1:])


def _is_plain_file(stream: IO[bytes]) -> bool:
    return isinstance(stream, io.BufferedReader)
