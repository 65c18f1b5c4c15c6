"""JSON values of unknown type. Another tool's log is read for what it has: a part of another kind is empty."""

import math
import re
from typing import Any, TypeGuard

from pydantic import ValidationError

from seatrial.core.errors import InputError
from seatrial.core.result import Metric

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


def metric_from_fields(fields: dict[str, Any], where: str) -> Metric:
    """A metric that is spelt out as in our own results."""
    has_ends = fields.get("low") is not None or fields.get("high") is not None
    defaults = {"interval": "confidence" if has_ends else None, "reason": "the file gives no finite value"}
    try:
        metric = Metric.model_validate(
            defaults | {key: value for key, value in fields.items() if value is not None or key == "value"}
        )
    except (ValueError, TypeError, ArithmeticError) as error:
        mistakes = error.errors() if isinstance(error, ValidationError) else []
        cause = "; ".join(": ".join([*map(str, each["loc"][:1]), each["msg"]]) for each in mistakes) or error
        raise InputError(f'{where}: {cause}.\nWrite it as {{"value": 0.9, "low": 0.8, "high": 0.95}}.') from error
    if (ends := metric.known_range()) and not ends[0] < ends[1]:
        raise InputError(f'{where}: its range is empty.\nWrite it as "range": [1, 5].')
    if metric.value is None:
        return metric
    estimate = metric.estimate()
    if not estimate.low <= estimate.value <= estimate.high:
        raise InputError(f"{where}: the value lies outside its interval.\nMend the value, low or high.")
    return metric.model_copy(update={"reason": None})
