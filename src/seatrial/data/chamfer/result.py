"""What `chamfer` returns."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from seatrial.core.estimate import Estimate


@dataclass(frozen=True, slots=True, eq=False)
class Direction:
    """The distance from the rows of one set to the other, and the rows that were solved on the way."""

    distance: Estimate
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

    def farthest(self, count: int = 10) -> NDArray[np.intp]:
        """The places in `rows` of the largest distances, largest first. Those that reach `ceiling` are certain."""
        cut = np.partition(self.distances, -count)[-count] if 0 < count < len(self.rows) else -np.inf
        places = np.flatnonzero(self.distances >= cut)
        return places[np.argsort(-self.distances[places], kind="stable")[:count]]


@dataclass(frozen=True, slots=True, eq=False)
class Chamfer:
    """A Chamfer distance under both conventions. When symmetric, each is the sum of the two directions' figures."""

    distance: Estimate
    """The sum over the rows."""
    mean: Estimate
    """The mean over the rows."""
    forward: Direction
    """From the first set to the second."""
    backward: Direction | None = None
    """From the second to the first, when symmetric."""

    def __float__(self) -> float:
        return self.distance.value
