"""The stream's pass over the clients: for each guess r of the radius, pivots over 2r apart."""

import math

import numpy as np
from scipy.spatial.distance import pdist

from seatrial.data.fair_centers.scans import Floats, assign, by_column, nearest
from seatrial.data.fair_centers.space import Space


class Guesses:
    """A ladder of radii, each 1 + eps/3 times the last. It starts and grows by itself, so no range need be known."""

    def __init__(self, space: Space, k: int, eps: float):
        self._space, self._k, self._ratio = space, k, 1 + eps / 3
        self._base = 0.0
        self._rungs: dict[int, list[int]] = {}
        self.points: dict[int, Floats] = {}
        """Every pivot by its row, the first client first."""
        self.floor = 0.0
        """No k centers, fair or not, have a smaller radius."""
        self.most_held = 0

    def live(self) -> list[tuple[float, list[int]]]:
        """Each guess that has at most k pivots, with their rows, the greatest first."""
        return [(self._radius(rung), rows) for rung, rows in reversed(self._rungs.items())]

    def add(self, points: Floats, first_row: int) -> None:
        if not self._rungs:
            self._take_spread(points, first_row, list(self.points), 0.0)
            self.most_held = len(self.points)
            if len(self.points) <= self._k:
                return
            # Two of these k + 1 clients share a center. Those skipped on the way were copies.
            rows, held = list(self.points), np.array(list(self.points.values()))
            least = pdist(held, "sqeuclidean" if self._space.squared else "cityblock").min()
            self._base = self.floor = float(self._space.distance(least)) / 2
            self._rungs[0] = rows[:1]
            self._climb(held)
            replayed = dict(self.points)
            for row in rows[1:]:
                self._offer(replayed[row][None], row)
            points, first_row = points[rows[-1] + 1 - first_row :], rows[-1] + 1
        if len(points):
            self._climb(points)
            self._offer(points, first_row)
        self.most_held = max(self.most_held, len(self.points))
        needed = set().union(*self._rungs.values())
        self.points = {row: self.points[row] for row in sorted(needed)}

    def _radius(self, rung: int) -> float:
        return math.exp(math.log(self._base) + rung * math.log(self._ratio))

    def _climb(self, points: Floats) -> None:
        """Add guesses until one reaches all these from the first client. Such a guess has missed no pivot so far."""
        farthest, top = nearest(points, self.points[0][None], self._space.squared)[1].max(), max(self._rungs)
        while self._space.key(2 * self._radius(top)) < farthest:
            top += 1
            self._rungs[top] = [0]

    def _offer(self, points: Floats, first_row: int) -> None:
        for rung, rows in reversed(self._rungs.items()):
            self._take_spread(points, first_row, rows, self._space.key(2 * self._radius(rung)))
            if len(rows) > self._k:
                self.floor = max(self.floor, self._radius(rung))
                self._rungs = {higher: pivots for higher, pivots in self._rungs.items() if higher > rung}
                return

    def _take_spread(self, points: Floats, first_row: int, rows: list[int], limit: float) -> None:
        """Append to `rows`, in order, each point beyond `limit` of them all, until there are k + 1."""
        indices, squared = np.arange(len(points)), self._space.squared
        if rows:
            pivots = np.array([self.points[row] for row in rows])
            indices = indices[assign(points, pivots, by_column(pivots), squared, limit, np.zeros_like(indices)) > limit]
        while len(indices) and len(rows) <= self._k:
            rows.append(first_row + int(indices[0]))
            self.points[rows[-1]] = points[indices[0]].copy()
            indices = indices[nearest(points[indices], points[indices[:1]], squared)[1] > limit]
