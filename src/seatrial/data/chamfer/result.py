"""What `chamfer` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.estimate import Estimate
from seatrial.core.points import Gaps
from seatrial.core.result import Reportable, Result

_MOST_ROWS_FOR_SKEW = 20_000


@dataclass(frozen=True, slots=True, eq=False)
class Direction:
    """The distance from the rows of one set to the other, and the rows that were solved on the way."""

    distance: Estimate
    """The sum over the rows."""
    count: int
    """How many rows the set has."""
    rows: NDArray[np.intp] = field(repr=False)
    """The rows whose neighbours were found exactly, in rising order. With `exact=True`, all of them."""
    neighbours: NDArray[np.intp] = field(repr=False)
    """For each of `rows`, its nearest row in the other set."""
    distances: NDArray[np.float64] = field(repr=False)
    """For each of `rows`, what it adds to the sum: its distance from that neighbour, squared if asked."""
    carried: NDArray[np.float64] = field(repr=False)
    """For each of `rows`, the part of the sum that it stands for, with the unsolved rows that it was drawn among."""
    ceiling: float
    """No row outside `rows` adds more than this."""

    @property
    def mean(self) -> Estimate:
        """The mean over the rows."""
        total, rows = self.distance, self.count
        return Estimate(total.value / rows, total.low / rows, total.high / rows, total.interval, total.n)

    @property
    def expected_mean(self) -> Estimate:
        """The mean, with a 95% interval for the source of the rows, if they are independent draws from one."""
        from seatrial.core.intervals import Z_95, mean_interval

        mean, largest = self.mean, float(self.distances.max())
        if len(self.rows) == self.count <= _MOST_ROWS_FOR_SKEW and largest:
            sampled = mean_interval(self.distances / largest)
            below, above = largest * (sampled.value - sampled.low), largest * (sampled.high - sampled.value)
        else:
            mean_square = float((self.carried / (largest or 1)) @ (self.distances / (largest or 1))) / self.count
            variance = max(mean_square - (mean.value / (largest or 1)) ** 2, 0)
            below = above = Z_95 * largest * math.sqrt(variance / self.count)
        return Estimate(mean.value, max(mean.low - below, 0), mean.high + above, n=self.count)

    def farthest(self, count: int = 10) -> NDArray[np.intp]:
        """The indices in `rows` of the `count` largest distances, largest first. Any that reach `ceiling` are sure."""
        cut = np.partition(self.distances, -count)[-count] if 0 < count < len(self.rows) else -np.inf
        indices = np.flatnonzero(self.distances >= cut)
        return indices[np.argsort(-self.distances[indices], kind="stable")[:count]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Chamfer(Reportable):
    """A Chamfer distance under both conventions. When symmetric, each is the sum of the two directions' figures."""

    distance: Estimate
    """The sum over the rows."""
    mean: Estimate
    """The mean over the rows."""
    forward: Direction
    """From the first set to the second."""
    backward: Direction | None
    """From the second to the first, when symmetric."""
    metric: str
    """The distance between two rows, such as "l2"."""
    squared: bool
    """Whether each row's distance was squared."""
    eps: float = field(repr=False)
    """The relative error that was asked for."""
    clouds: tuple[FloatArray, FloatArray] | None = None
    """The two sets, for the report's picture. Tensors on a device stay there, and streamed sets are not kept."""

    @property
    def expected_mean(self) -> Estimate:
        """`mean`, with a 95% interval that also allows for the rows being a sample of their source."""
        parts = [way.expected_mean for way in (self.forward, self.backward) if way]
        low, high = sum(each.low for each in parts), sum(each.high for each in parts)
        return Estimate(self.mean.value, low, high, n=sum(each.n or 0 for each in parts))

    def report(
        self, *, top: int = 10, names: tuple[str, str] = ("points", "reference"), gaps: Sequence[Gaps] = ()
    ) -> Result:
        """The distance, the farthest rows, and pictures of where the distance lies.

        Args:
            top: How many of the farthest rows to list.
            names: What to call the two sets.
            gaps: The rows that a reader left out of each set, so that rows keep their numbers in the file.
        """
        from seatrial.data.chamfer.report import report

        return report(self, top, names, gaps or (Gaps(), Gaps()))

    def __float__(self) -> float:
        return self.distance.value
