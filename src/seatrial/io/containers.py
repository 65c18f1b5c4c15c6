"""The outsides of zip, NPY and safetensors files: what they hold, and how much, before any of it is read."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped
from seatrial.core.limits import require_within

MAX_BYTES = 2 << 30
ZIP_ERRORS = (zipfile.BadZipFile, OSError, RuntimeError, KeyError, ValueError, OverflowError, EOFError, zlib.error)
"""What zipfile raises for an archive that is damaged, encrypted or packed in an unknown way."""
TENSOR_TYPES = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{"BF16": np.dtype("<u2"), "BOOL": np.dtype("?")},
}
_MAX_TENSOR_HEADER = 100_000_000  # The format's own limit.


def damaged(name: str, cause: object) -> InputError:
    return InputError(f"{name} is damaged or cut short ({clipped(str(cause), 240)}).\nSave it again.")


@contextmanager
def open_archive(source: Path | IO[bytes], name: str, too_large: str) -> Iterator[zipfile.ZipFile]:
    """An archive that unpacks to at most `MAX_BYTES`. Damage that is met while reading it is an input error."""
    try:
        with zipfile.ZipFile(source) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            require_within(unpacked, MAX_BYTES, where=name, unit="unpacked bytes", remedy=too_large)
            yield archive
    except InputError:
        raise
    except ZIP_ERRORS as error:
        raise damaged(name, error) from error


def npy_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The array's shape, whether it lies by column, and its type. The stream is left at its first number."""
    npy = np.lib.format
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return header(stream)
    except Exception as error:  # NumPy's header parser lets tokenizer and syntax errors through.
        raise damaged(name, error) from error


def read_array(stream: IO[bytes], name: str, too_large: str, most_cells: int = MAX_BYTES) -> NDArray[Any]:
    """One NPY array. Its size is checked before it is read, and nothing is unpickled."""
    shape, _, dtype = npy_header(stream, name)
    if dtype.hasobject:
        raise InputError(f"{name} holds pickled objects, which can run code.\nSave numbers or fixed-width text.")
    require_within(math.prod(shape) * dtype.itemsize, MAX_BYTES, where=name, unit="bytes", remedy=too_large)
    require_within(math.prod(shape), most_cells, where=name, unit="cells", remedy=too_large)
    stream.seek(0)
    try:
        return np.lib.format.read_array(stream, allow_pickle=False)
    except (*ZIP_ERRORS, TypeError) as error:
        raise damaged(name, error) from error


@dataclass(frozen=True, slots=True)
class TensorPlace:
    kind: str
    """As the file names the type. NumPy can hold those in `TENSOR_TYPES`."""
    shape: tuple[int, ...]
    offset: int
    size: int


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def tensor_places(stream: IO[bytes], name: str) -> tuple[dict[str, TensorPlace], dict[str, str]]:
    """A safetensors file's header and metadata. Its own library gives neither a mapping nor bfloat16 without torch."""
    length = int.from_bytes(stream.read(8), "little")
    require_within(length, _MAX_TENSOR_HEADER, where=name, unit="bytes of header", remedy="Save it again.")
    try:
        header = json.loads(stream.read(length))
        metadata = {key: str(value) for key, value in dict(header.pop("__metadata__", None) or {}).items()}
        places, end = {}, 0
        for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            kind, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
            if not all(type(each) is int and 0 <= each < 2**48 for each in (*shape, start, stop)) or start != end:
                raise ValueError(f'"{key}" has no shape, or does not start where the tensor before it ends')
            if kind in TENSOR_TYPES and stop - start != math.prod(shape) * TENSOR_TYPES[kind].itemsize:
                raise ValueError(f'the bytes of "{key}" do not fit its shape')
            places[key], end = TensorPlace(kind, shape, 8 + length + start, stop - start), stop
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(name, error) from error
    return places, metadata


def from_bfloat16(halves: NDArray[Any]) -> NDArray[np.float32]:
    """A bfloat16 is the upper half of a float32."""
    return np.asarray(np.left_shift(halves, 16, dtype=np.uint32)).view(np.float32)
