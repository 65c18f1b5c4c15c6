"""A figure together with how sure it is."""

from dataclasses import dataclass
from typing import Literal

IntervalKind = Literal["confidence", "certified", "exact"]


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value and the interval around it."""

    value: float
    low: float
    high: float
    interval: IntervalKind = "confidence"
    """`confidence` holds the truth 95 times in 100, `certified` always, and `exact` has no width."""
    n: int | None = None
    """How many items or draws the interval rests on."""

    @classmethod
    def exact(cls, value: float, n: int | None = None) -> "Estimate":
        return cls(float(value), float(value), float(value), "exact", n)

    def __float__(self) -> float:
        return float(self.value)
