"""An array that lies whole in an NPY or safetensors file: mapped into memory, or read some rows at a time."""

import io
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.core.files import explaining_full_disk
from seatrial.io.containers import MAX_BYTES, TENSOR_TYPES, binary_format, damaged, npy_header, open_safetensors
from seatrial.io.tables.source import TOO_LARGE, choose_part, size_to_read_whole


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
        fits = cells.itemsize <= (4 if cells.dtype.kind == "f" else 2)
        floats: FloatArray = cells.astype(np.float32 if fits else np.float64, copy=False)
        return floats if floats.flags.aligned else floats.copy()


def find_array(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray | None:
    """The array of an NPY file of plain numbers, or the `chosen` one of a safetensors file. Else `None`."""
    kind = binary_format(stream)
    if kind == "safetensors":
        return _tensor(stream, name, chosen)
    if kind != "npy":
        return None
    shape, by_column, dtype = npy_header(stream, name)
    if dtype.kind not in "biuf":
        return None
    array = StoredArray(stream, name, stream.tell(), *_rows_and_width(shape, name), dtype, by_column)
    if _is_plain_file(stream) and stream.seek(0, io.SEEK_END) < array.offset + math.prod(shape) * dtype.itemsize:
        raise damaged(name, "it ends before its last row")
    return array


def _tensor(stream: IO[bytes], name: str, chosen: str | None) -> StoredArray:
    """The library copies a tensor that it reads. To map one, we count back from the file's end, which tensors fill."""
    with _as_path(stream, name) as path, open_safetensors(path, name) as file:
        keys, end = file.offset_keys(), path.stat().st_size
        key = choose_part(keys, chosen, name, "tensor")
        tensors = [(each.get_dtype(), tuple(each.get_shape())) for each in map(file.get_slice, keys[keys.index(key) :])]
    kind, shape = tensors[0]
    if kind not in TENSOR_TYPES:
        raise InputError(f'{name}: tensor "{key}" has the type {kind}.\nSave it as float32, float16 or bfloat16.')
    # A type's name starts with its bits, as in F8_E4M3, but for BOOL.
    bits = sum(math.prod(shape) * int([*re.findall(r"\d+", kind), 8][0]) for kind, shape in tensors)
    return StoredArray(stream, name, end - bits // 8, *_rows_and_width(shape, name), TENSOR_TYPES[kind])


@contextmanager
def _as_path(stream: IO[bytes], name: str) -> Iterator[Path]:
    """safetensors opens files only by name, so a gzipped one is unpacked first."""
    if _is_plain_file(stream):
        yield Path(stream.name)
        return
    size_to_read_whole(stream, name)
    with explaining_full_disk(f"An unpacked copy of {name}"), tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "unpacked")).open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield path


def _rows_and_width(shape: tuple[int, ...], name: str) -> tuple[int, int]:
    if len(shape) not in (1, 2):
        raise InputError(f"{name}: expected one row a point, found shape {shape}.\nSave an array of shape (n, d).")
    if min(shape) < 1:
        raise InputError(f"{name} is empty (shape {shape}).\nGive at least one row and one column.")
    return shape[0], math.prod(shape[1:])


def _is_plain_file(stream: IO[bytes]) -> bool:
    return isinstance(stream, io.BufferedReader)
