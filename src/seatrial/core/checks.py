"""Checks of arguments, sizes and stored versions, each with one wording."""

import math
from collections.abc import Collection
from numbers import Integral
from typing import Any, get_args

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, clipped, suggestion

# A method writes these, and the general readers of records and tables take them back.
PAIRS, EPISODE, SHAP_BACKGROUND = "seatrial.pairs/1", "seatrial.episode/1", "seatrial.shap-background/1"


def require_range(low: float, high: float = math.inf, /, **values: float | None) -> None:
    """Each value is a finite number from `low` to `high`, both included, or `None`."""
    for name, value in values.items():
        if value is not None and not (low <= value <= high and value < math.inf):
            rule = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
            raise InputError(f"{argument(name).strip('`')} must be {rule}, found {value}.")


def require_whole(low: float, high: float = math.inf, /, **values: int) -> None:
    """Each value is a whole number from `low` to `high`. `None` is not."""
    for name, value in values.items():
        if not isinstance(value, Integral):
            raise InputError(f"{argument(name).strip('`')} must be a whole number, found a {type(value).__name__}.")
    require_range(low, high, **values)


def require_positive(below: float = math.inf, /, **values: float | None) -> None:
    """Each value lies between 0 and `below`, both excluded, or is `None`."""
    for name, value in values.items():
        if value is not None and not 0 < value < below:
            rule = "be above 0" if below == math.inf else f"lie between 0 and {below:,}"
            raise InputError(f"{argument(name).strip('`')} must {rule}, found {value}.")


def require_choice(choices: Collection[str] | Any, /, **values: object) -> None:
    """Each value is one of `choices`, which may be a `Literal` type."""
    known = get_args(choices) or tuple(choices)
    for name, value in values.items():
        if value not in known:
            raise InputError(f'unknown {name} "{clipped(str(value))}".\n{suggestion(str(value), filter(None, known))}')


def require_within(found: int, limit: int, *, where: str, unit: str, remedy: str) -> None:
    """Refuse input past a stated limit, before it can exhaust the machine."""
    if found > limit:
        raise InputError(f"{where}: {found:,} {unit} is over the limit of {limit:,}.\n{remedy}")


def refuse_later(found: object, name: str, *known: str) -> None:
    """Refuse another version of a `known` format. Whatever else was found is for the caller to judge."""
    if not isinstance(found, str) or found in known:
        return
    if found.startswith(tuple(each.partition("/")[0] + "/" for each in known)):
        raise InputError(f"{name} has the format {clipped(found)}, of a later release.\nUpgrade seatrial.")
