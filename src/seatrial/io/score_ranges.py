"""The option `--range`, as a flag or a suite writes it."""

import math
import re
from collections.abc import Iterator
from typing import Any

from seatrial.core.errors import clipped
from seatrial.core.estimate import Range


def parse_range(text: str) -> tuple[str | None, Range]:
    """
    >>> parse_range("1,5"), parse_range("latency=0:inf")
    ((None, (1.0, 5.0)), ('latency', (0.0, inf)))
    """
    name, _, ends = text.rpartition("=")
    try:
        low, high = map(float, re.split(r"\s*[:,]\s*|\s+", ends.strip("[] ")))
    except ValueError:
        low = high = math.nan
    if not low < high:
        raise ValueError(f'expected LOW:HIGH or NAME=LOW:HIGH, such as 1:5 or latency=0:inf, found "{clipped(text)}".')
    return name.strip() or None, (low, high)


def _as_texts(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):  # TOML reads an unquoted name such as judge.mean as nested tables.
        for key, each in value.items():
            yield from _as_texts(each, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and any(isinstance(each, dict) or _is_range(each) for each in value):
        for each in value:
            yield from _as_texts(each, name)
    elif value or name:
        ends = ":".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        yield f"{name}={ends}" if name else ends


def _is_range(value: Any) -> bool:
    return isinstance(value, str) and re.search(r"[:,= ]", value) is not None


def range_texts(value: Any) -> list[str]:
    texts = list(_as_texts(value))
    if len(dict(map(parse_range, texts))) < len(texts):
        raise ValueError("a metric has two ranges. Name each metric, as in rating=1:5.")
    return texts
