"""JSON values of unknown type, and the metrics that numbers among them make."""

import math
from collections.abc import Mapping
from typing import Any, TypeGuard

import numpy as np

from seatrial.core.errors import listing
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import Z_95, mean_interval
from seatrial.core.result import Metric


def is_figure(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not (isinstance(value, int) and abs(value) > 1e300)


# Another tool's log is read for what it has: a part that is not of the expected kind is empty.
def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mean_of(items: Mapping[str, float | None]) -> Metric:
    """A gap is an item that was not scored. Averaging the rest would hide failures, so the mean is undefined."""
    if gaps := [item for item, score in items.items() if score is None or not math.isfinite(score)]:
        return Metric.undefined(f"{len(gaps):,} of {len(items):,} items have no finite score ({listing(gaps, 3)})")
    scores: Any = items
    with np.errstate(over="ignore", invalid="ignore"):  # A sum that overflows leaves the metric undefined.
        return Metric.of(mean_interval(list(scores.values())), items=scores)


def with_stderr(value: float, stderr: object, n: object = None) -> Metric:
    if not is_figure(stderr) or not math.isfinite(stderr):
        return Metric.of(value)
    counted = int(n) if is_figure(n) and n % 1 == 0 else None
    return Metric.of(Estimate(value, value - Z_95 * stderr, value + Z_95 * stderr, n=counted))


def filter_suffix(filter_name: str) -> str:
    return "" if filter_name in ("", "none") else f".{filter_name}"
