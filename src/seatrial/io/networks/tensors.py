"""The named arrays of a file of weights."""

from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, clipped
from seatrial.core.files import shown
from seatrial.io.containers import open_archive, open_safetensors, read_array

Tensors = dict[str, NDArray[Any]]
TOO_LARGE = "Load the weights yourself, and give them to lipschitz_bound in Python."
_UNQUANTISED = ("F64", "F32", "F16", "BF16", "I64", "I32")


def read_safetensors(path: Path) -> Tensors:
    tensors = {}
    with open_safetensors(path, shown(path)) as file:
        metadata = file.metadata() or {}
        for key in file.offset_keys():
            if (kind := file.get_slice(key).get_dtype()) not in _UNQUANTISED:
                raise _quantised(path, key, kind)
            tensors[key] = file.get_tensor(key).astype(np.float32) if kind == "BF16" else file.get_tensor(key)
    # Of tied weights, `save_model` keeps one, and lists the others' names in the metadata.
    return {key: tensors[kept] for key, kept in metadata.items() if kept in tensors} | tensors


def _quantised(path: Path, key: str, kind: object) -> InputError:
    return InputError(
        f'{shown(path)}, tensor "{clipped(key)}": {kind} values may be quantised, and their scale is not known.\n'
        "Save the weights as floats of 16 bits or more."
    )


def _read_array(stream: IO[bytes], path: Path, key: str, where: str) -> NDArray[Any]:
    array = read_array(stream, where, TOO_LARGE)
    if array.dtype.kind in "iub" and array.itemsize <= 2:
        raise _quantised(path, key, array.dtype)
    return array


def read_npz(path: Path) -> Tensors:
    name, tensors = shown(path), {}
    with open_archive(path, name, TOO_LARGE) as archive:
        for member in archive.infolist():
            key = member.filename.removesuffix(".npy")
            if key in tensors:
                raise InputError(f'{name} has two arrays named "{clipped(key)}".\nSave it again.')
            with archive.open(member) as stream:
                tensors[key] = _read_array(stream, path, key, f'{name}, array "{clipped(key)}"')
    return tensors


def read_npy(path: Path) -> Tensors:
    with path.open("rb") as stream:
        return {"weight": _read_array(stream, path, "weight", shown(path))}
