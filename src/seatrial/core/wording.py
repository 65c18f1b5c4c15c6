"""Numbers as they stand in sentences and tables."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context


def number(value: float, digits: int = 4) -> str:
    """A number to `digits` significant figures, without an exponent at everyday sizes.

    >>> number(0.912345), number(81234.5), number(3.0), number(1.5e-7), number(603, 2), number(99.7, 2)
    ('0.9123', '81,234', '3', '1.5e-07', '603', '100')
    """
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if min(1000, 10**digits - 0.5) <= abs(value) < 1e12:
        text = f"{value:,.{max(0, digits - len(str(int(abs(value)))))}f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    return f"{value + 0.0:.{digits}g}"


def told_apart(value: float, bound: float) -> str:
    """Enough digits that a near miss does not print as its threshold."""
    return next(
        (number(value, digits) for digits in range(4, 13) if number(value, digits) != number(bound, digits)),
        number(value),
    )


def outward(value: float, *, upper: bool, digits: int = 4) -> str:
    """As `number`, rounded outward, so that a bound is still one as printed.

    >>> outward(1.00001, upper=True), outward(1.99999, upper=False), outward(0.1, upper=True)
    ('1.001', '1.999', '0.1')
    """
    context = Context(digits, ROUND_CEILING if upper else ROUND_FLOOR)
    return number(float(context.create_decimal(repr(float(value)))), digits)


def count(how_many: int, noun: str, plural: str | None = None) -> str:
    """
    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{how_many:,} {noun if how_many == 1 else plural or noun + 's'}"
