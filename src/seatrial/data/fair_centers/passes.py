"""The passes over all clients or suppliers, which take most of the time on a large table: the compiled ones."""

from collections.abc import Callable

import numpy as np

from seatrial.data.fair_centers import scans
from seatrial.data.fair_centers.scans import Floats, Rows, by_column

Traversal = Callable[[Floats], tuple[int, float]]
"""From a list of centers that only grows to the point farthest from them, and its key."""


class Passes:
    """Each is described in `scans`. `squared` says whether keys are sums of squares."""

    def __init__(self, squared: bool):
        self.squared = squared

    def nearest(self, points: Floats, centers: Floats) -> tuple[Rows, Floats]:
        return scans.nearest(points, centers, self.squared)

    def assign(self, points: Floats, centers: Floats, enough: float, owners: Rows) -> Floats:
        return scans.assign(points, centers, by_column(centers), self.squared, enough, owners)

    def nearest_of_types(self, points: Floats, types: Rows, type_count: int, pivots: Floats) -> tuple[Floats, Rows]:
        keys, rows = np.full((len(pivots), type_count), np.inf), np.zeros((len(pivots), type_count), np.int64)
        scans.nearest_of_types(points, types, pivots, self.squared, keys, rows)
        return keys, rows

    def weight_within(self, points: Floats, others: Floats, weights: Rows, limit: float) -> Rows:
        return scans.weight_within(points, by_column(others), weights, self.squared, limit)

    def traversal(self, points: Floats) -> Traversal:
        ceilings, seen = np.full(len(points), np.inf), np.zeros(len(points), dtype=np.int32)

        def farthest_from(centers: Floats) -> tuple[int, float]:
            row = scans.farthest(points, centers, self.squared, ceilings, seen)
            return row, float(ceilings[row])

        return farthest_from
