"""Numbers as they stand in sentences and tables."""

import math


def number(value: float, digits: int = 4) -> str:
    """A number to `digits` significant figures, without an exponent at everyday sizes.

    >>> number(0.912345), number(81234.5), number(3.0), number(1.5e-7)
    ('0.9123', '81,234', '3', '1.5e-07')
    """
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 1000 <= abs(value) < 1e12:
        text = f"{value:,.{max(0, digits - len(str(int(abs(value)))))}f}"
        return text.rstrip("0").rstrip(".") if "." in text else text
    return f"{value + 0.0:.{digits}g}"


def count(how_many: int, noun: str, plural: str | None = None) -> str:
    """
    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{how_many:,} {noun if how_many == 1 else plural or noun + 's'}"
