"""Binary files: which format one has, and opening zip, NPY and safetensors within the limits."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped

MAX_BYTES = 2 << 30
ZIP_ERRORS = (zipfile.BadZipFile, OSError, RuntimeError, KeyError, ValueError, OverflowError, EOFError, zlib.error)
"""What zipfile raises for an archive that is damaged, encrypted or packed in an unknown way."""
TENSOR_TYPES = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{"BF16": np.dtype(ml_dtypes.bfloat16), "BOOL": np.dtype("?")},
}
# The libraries that tell a file's type (puremagic, filetype) know neither NPY, Parquet nor safetensors.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "npy": rb"\x93NUMPY",
    "parquet": rb"PAR1\x15",
    "xls": rb"\xd0\xcf\x11\xe0",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "safetensors": rb"(?s).{4}\0{4}\{",
}


def peek(stream: IO[bytes], size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


def binary_format(stream: IO[bytes]) -> str | None:
    """The format whose signature the stream starts with, such as "npy". `None` for text."""
    head = peek(stream, 9)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)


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


@contextmanager
def open_safetensors(path: str | Path, name: str) -> Iterator[Any]:
    """The library's view of a file, whose header it has checked against the file's size."""
    try:
        with safe_open(path, "numpy") as tensors:
            yield tensors
    except InputError:
        raise
    except (SafetensorError, ValueError, OverflowError) as error:
        raise damaged(name, error) from error
