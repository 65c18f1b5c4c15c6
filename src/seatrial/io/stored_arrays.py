"""An array that lies whole in an NPY or safetensors file: mapped into memory, or read some rows at a time."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.core.limits import require_within
from seatrial.io.tables.formats import choose_part
from seatrial.io.tables.source import MAX_BYTES, TOO_LARGE, peek

_MAX_HEADER = 100_000_000  # The safetensors format's own limit.
_TENSOR_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2", "BOOL": "?"},
}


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
            raise _damaged(self.name, "it ends before its last row")
        return cells

    def _as_floats(self, cells: NDArray[Any]) -> FloatArray:
        if self.bfloat16:  # The upper half of a float32.
            return np.left_shift(cells, 16, dtype=np.uint32).view(np.float32)
        fits = cells.itemsize <= (4 if cells.dtype.kind == "f" else 2)
        floats: FloatArray = cells.astype(np.float32 if fits else np.float64, copy=False)
        return floats if floats.flags.aligned else floats.copy()


def find_array(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray | None:
    """The array of an NPY file of plain numbers, or the `chosen` one of a safetensors file. Else `None`."""
    head = peek(stream, 9)
    if head.startswith(b"\x93NUMPY"):
        found = _npy(stream, name)
    elif head[4:] == b"\0\0\0\0{":
        found = _tensor(stream, name, chosen)
    else:
        return None
    if found and _is_plain_file(stream):
        end = found.offset + found.rows * found.width * found.dtype.itemsize
        if stream.seek(0, io.SEEK_END) < end:
            raise _damaged(name, "it ends before its last row")
    return found


def _npy(stream: IO[bytes], name: str) -> StoredArray | None:
    npy = np.lib.format
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = header(stream)
    except Exception as error:  # NumPy's header parser lets tokenizer and syntax errors through.
        raise _damaged(name, error) from error
    if dtype.kind not in "biuf":
        return None
    return StoredArray(stream, name, stream.tell(), *_rows_and_width(shape, name), dtype, by_column)


def _tensor(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray:
    """The format is a JSON header and raw bytes. Its own library gives neither a mapping nor bfloat16 without torch."""
    size = int.from_bytes(stream.read(8), "little")
    require_within(size, _MAX_HEADER, where=name, unit="bytes of header", remedy="Save it again.")
    try:
        header = json.loads(stream.read(size))
        key = choose_part([key for key in header if key != "__metadata__"], chosen, name, "tensor")
        kind, shape = header[key]["dtype"], tuple(map(int, header[key]["shape"]))
        start, end = map(int, header[key]["data_offsets"])
        if kind not in _TENSOR_TYPES:
            raise InputError(f'{name}: tensor "{key}" has the type {kind}.\nSave it as float32, float16 or bfloat16.')
        dtype = np.dtype(_TENSOR_TYPES[kind])
        if start < 0 or end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f'the bytes of "{key}" do not fit its shape')
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise _damaged(name, error) from error
    return StoredArray(stream, name, 8 + size + start, *_rows_and_width(shape, name), dtype, bfloat16=kind == "BF16")


def _rows_and_width(shape: tuple[int, ...], name: str) -> tuple[int, int]:
    if len(shape) not in (1, 2):
        raise InputError(f"{name}: expected one row a point, found shape {shape}.\nSave an array of shape (n, d).")
    if min(shape) < 1:
        raise InputError(f"{name} is empty (shape {shape}).\nGive at least one row and one column.")
    return shape[0], math.prod(shape[1:])


def _is_plain_file(stream: IO[bytes]) -> bool:
    return isinstance(stream, io.BufferedReader)


def _damaged(name: str, cause: object) -> InputError:
    return InputError(f"{name} is damaged or cut short ({cause}).\nSave it again.")
