"""A metric that is spelled out as in our own results."""

from typing import Any

from pydantic import ValidationError

from seatrial.core.errors import InputError
from seatrial.core.result import Metric


def described(fields: dict[str, Any], where: str) -> Metric:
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
