"""The named arrays of a file of weights."""

import json
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.io.tables.formats import ZIP_ERRORS, read_array

Tensors = dict[str, NDArray[Any]]
MAX_BYTES = 2 << 30
TOO_LARGE = "Load the weights yourself, and give them to lipschitz_bound in Python."
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4"}


def read_safetensors(path: Path) -> Tensors:
    content = path.read_bytes()
    try:
        stored = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"{shown(path)} is damaged or cut short ({error}).\nSave it again.") from error
    tensors = {}
    for key, tensor in stored:
        if tensor["dtype"] not in _TYPES:
            raise _quantised(path, key, tensor["dtype"])
        array = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        # A bfloat16 is the upper half of a float32.
        tensors[key] = (array.astype("<u4") << 16).view("<f4") if tensor["dtype"] == "BF16" else array
    # Of tied weights, `save_model` keeps one, and lists the others' names in the metadata.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return {key: tensors[kept] for key, kept in (header.get("__metadata__") or {}).items() if kept in tensors} | tensors


def _quantised(path: Path, key: str, kind: object) -> InputError:
    return InputError(
        f'{shown(path)}, tensor "{clipped(key)}": {kind} values may be quantised, and their scale is not known.\n'
        "Save the weights as floats of 16 bits or more."
    )


def _read_array(stream: IO[bytes], path: Path, key: str, where: str) -> NDArray[Any]:
    array = read_array(stream, where)
    if array.dtype.kind in "iub" and array.itemsize <= 2:
        raise _quantised(path, key, array.dtype)
    return array


def read_npz(path: Path) -> Tensors:
    name, tensors = shown(path), {}
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            require_within(unpacked, MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                if key in tensors:
                    raise InputError(f'{name} has two arrays named "{clipped(key)}".\nSave it again.')
                with archive.open(member) as stream:
                    tensors[key] = _read_array(stream, path, key, f'{name}, array "{clipped(key)}"')
    except InputError:
        raise
    except ZIP_ERRORS as error:
        raise InputError(f"{name} is damaged or cut short ({error}).\nSave it again with numpy.savez.") from error
    return tensors


def read_npy(path: Path) -> Tensors:
    with path.open("rb") as stream:
        return {"weight": _read_array(stream, path, "weight", shown(path))}
