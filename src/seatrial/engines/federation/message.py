"""What travels between server and clients: arrays of numbers and plain values, as bytes that hold no code."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Message = dict[str, Any]
"""Arrays of numbers or booleans, numbers, text and `None`, in lists and in dicts with text keys, to any depth."""

_MAGIC = b"seatrial.message/1\n"
_LENGTH_BYTES = 8
_NUMERIC = "biuf"


def encode(message: Mapping[str, Any]) -> bytes:
    """A JSON header, then the arrays' memory. Tuples become lists, and NumPy scalars Python's.

    >>> decode(encode({"sums": np.arange(2), "of": ("a", None)}))
    {'sums': array([0, 1]), 'of': ['a', None]}
    """
    layout: list[Any] = []
    buffers: list[bytes] = []

    def strip(value: Any, path: list[str | int]) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC:
            layout.append([path, value.dtype.str, value.shape])
            buffers.append(value.tobytes())
            return None
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: strip(each, [*path, key]) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [strip(each, [*path, index]) for index, each in enumerate(value)]
        plain = value.item() if isinstance(value, np.generic) else value
        if plain is None or isinstance(plain, str | int | float):
            return plain
        raise TypeError(f"a message holds arrays of numbers and plain values, found {type(value).__name__} at {path}")

    header = json.dumps([strip(dict(message), []), layout], separators=(",", ":")).encode()
    return b"".join([_MAGIC, len(header).to_bytes(_LENGTH_BYTES, "big"), header, *buffers])


def decode(packed: bytes) -> Message:
    """The message, with arrays of its own. Raises `ValueError` for bytes that `encode` did not write."""
    start = len(_MAGIC) + _LENGTH_BYTES
    offset = start + int.from_bytes(packed[len(_MAGIC) : start], "big")
    try:
        if not packed.startswith(_MAGIC):
            raise ValueError("unknown format")
        message, layout = json.loads(packed[start:offset])
        for path, code, shape in layout:
            if (dtype := np.dtype(code)).kind not in _NUMERIC:
                raise ValueError(f"an array of {dtype}")
            array = np.frombuffer(packed, dtype, math.prod(shape), offset).reshape(shape)
            offset += array.nbytes
            holder = message
            for step in path[:-1]:
                holder = holder[step]
            holder[path[-1]] = array.copy()
        if not isinstance(message, dict) or offset != len(packed):
            raise ValueError("wrong length")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a seatrial message ({error})") from error
    return message
