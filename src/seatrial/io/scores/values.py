"""JSON values of unknown type. Another tool's log is read for what it has: a part of another kind is empty."""

import math
import re
from typing import Any, TypeGuard

from seatrial.core.errors import InputError, warn
from seatrial.models.metrics.collector import Collector

MAX_LOG_BYTES = 512 << 20
EXPORT = "Export the scores as a table."
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def is_figure(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not (isinstance(value, int) and abs(value) > 1e300)


def unquoted(value: Any) -> Any:
    """A number that was saved as text is that number."""
    return float(value) if isinstance(value, str) and _NUMBER.fullmatch(value.strip()) else value


def as_score(value: Any) -> float:
    """NaN for anything but a finite number."""
    value = unquoted(value)
    return float(value) if is_figure(value) and math.isfinite(value) else math.nan


def as_count(value: Any) -> int | None:
    value = unquoted(value)
    return int(value) if is_figure(value) and 1 <= value < 1e15 and value % 1 == 0 else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dig(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = as_mapping(tree).get(key)
    return tree


def require_subset(collector: Collector, finding: str) -> None:
    """The first items of a sorted data set are no random sample of it, and only the user knows if these are."""
    if not collector.layout.subset:
        raise InputError(
            f"{collector.file}: {finding}, as with --limit, and the first may not be like the rest.\n"
            "Score them all, or give --subset if these stand for the whole."
        )
    warn(f"{collector.file}: {finding}. As --subset says, the intervals take them for a random sample.")
