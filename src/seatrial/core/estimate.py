"""A figure together with how sure it is."""

from dataclasses import dataclass, field
from typing import Literal

IntervalKind = Literal["confidence", "certified", "exact"]
Range = tuple[float, float]
"""The least and the greatest value that a figure can take. Either may be infinite."""
SHARE: Range = (0.0, 1.0)
SHARE_CHANGE: Range = (-1.0, 1.0)
PERCENTAGE: Range = (0.0, 100.0)


@dataclass(frozen=True, slots=True)
class Estimate:
    """A `value`, and the interval around it from `low` to `high`."""

    value: float
    low: float
    high: float
    interval: IntervalKind = "confidence"
    """`confidence` holds the truth 95 times in 100, `certified` always, and `exact` has no width."""
    n: int | None = None
    """How many items or draws the interval rests on."""
    range: Range | None = field(default=None, compare=False, repr=False)
    """The values that the figure can take, where they are known."""

    @classmethod
    def exact(cls, value: float, n: int | None = None) -> "Estimate":
        """A `value` without error, over `n` items."""
        return cls(float(value), float(value), float(value), "exact", n)

    def __float__(self) -> float:
        return float(self.value)


def value_of(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None
