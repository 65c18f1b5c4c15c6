"""An image detector, and the history of a stream that it judged, each as one safetensors file.

A state's arrays are the file's tensors, and its plain values are JSON in the header. Nothing in the file is ever run.
"""

import hashlib
import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from seatrial.core.checks import refuse_later, require_within
from seatrial.core.errors import InputError
from seatrial.core.files import replacing, require_exists, shown
from seatrial.core.record import plain

__all__ = ["read_detector", "read_history", "write_detector", "write_history"]

DETECTOR_FILE, HISTORY_FILE = "detector.safetensors", "history.safetensors"
_FORMATS = {
    "detector": ("seatrial.fare-detector/1", "seatrial.fare-detector/2"),
    "history": ("seatrial.fare-history/1",),
}
"""The last is written. Version 2 adds arrays that change the scores, which a reader of version 1 would pass over."""
_MAX_BYTES = 1 << 30


def write_detector(state: Mapping[str, Any], path: str | PathLike[str]) -> None:
    """Save the `state` that `Detector.to_state` gave, as the file `path`."""
    _write(state, Path(path), "detector")


def read_detector(path: str | PathLike[str]) -> dict[str, Any]:
    """The state for `Detector.from_state`, from `path`: the file or the folder that `fare enroll` wrote."""
    return _read(Path(path), "detector", DETECTOR_FILE, "enroll")


def write_history(state: Mapping[str, Any], path: str | PathLike[str]) -> None:
    """Save the `state` that `History.to_state` gave, as the file `path`."""
    _write(state, Path(path), "history")


def read_history(path: str | PathLike[str]) -> dict[str, Any]:
    """The state for `History.from_state`, from `path`: the file or the folder that `fare verify` wrote."""
    return _read(Path(path), "history", HISTORY_FILE, "verify")


def _checksum(values: str, arrays: Mapping[str, Any]) -> str:
    total = hashlib.sha256(values.encode())
    for name, array in sorted(arrays.items()):
        total.update(f"{name} {array.dtype.str} {list(array.shape)}".encode() + array.tobytes())
    return total.hexdigest()


def _write(state: Mapping[str, Any], path: Path, kind: str) -> None:
    arrays = {key: np.ascontiguousarray(value) for key, value in state.items() if isinstance(value, np.ndarray)}
    values = json.dumps({key: value for key, value in state.items() if key not in arrays}, default=plain)
    header = {"format": _FORMATS[kind][-1], "values": values, "sha256": _checksum(values, arrays)}
    with replacing(path) as partial:
        partial.write_bytes(save(arrays, header))


def _read(path: Path, kind: str, file_name: str, command: str) -> dict[str, Any]:
    require_exists(path)
    advice = f"Give the folder that `seatrial fare {command} --out` wrote, or its {file_name}."
    file = path / file_name if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"{shown(path)} holds no {kind}.\n{advice}")
    name = shown(file)
    require_within(file.stat().st_size, _MAX_BYTES, where=name, unit="bytes", remedy=advice)
    try:
        with safe_open(file, "numpy") as stored:
            header = stored.metadata() or {}
            if (version := header.get("format", "")) not in _FORMATS[kind]:
                refuse_later(version, name, *_FORMATS[kind])
                raise InputError(f"{name} is not a {kind}.\n{advice}")
            arrays = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 - it is no mapping
        if header["sha256"] != _checksum(header["values"], arrays):
            raise ValueError("its checksum does not match")
        return json.loads(header["values"]) | arrays
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is damaged, or is not a {kind} ({error}).\n{advice}") from error
