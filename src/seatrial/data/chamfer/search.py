"""The ways to bound and to solve rows, and the choice among them.

Choices come from a fixed model of cost, in nanoseconds of one core. A clock would give one seed many results.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.data.chamfer import cells
from seatrial.data.chamfer.cells import Sketch
from seatrial.data.chamfer.kd import KdTree, may_prune
from seatrial.data.chamfer.metric import Lengths, Rows
from seatrial.data.chamfer.scan import Nearest, distinct_rows, scan
from seatrial.data.chamfer.screens import pair_cost

CURVE_COLUMNS = 7
_SMALL_ROWS = 10_000
_FEWEST_FOR_A_TREE = 500
_LOADING_NUMBA_NS = 3e8


class Search(Protocol):
    """The rows of one set, and what it costs to learn their distances from another."""

    count: int
    query_cost: float
    batch_cost: float
    """What a call of `solve` costs beside its queries."""
    tighten_cost: float

    def bounds(self) -> Lengths:
        """For every row, a length that is at least the distance to its nearest neighbour."""

    def tighten(self, bounds: Lengths) -> None:
        """Lower some of `bounds`, in place."""

    def solve(self, rows: Rows | slice) -> Nearest:
        """The exact neighbours of these rows, which are given in rising order."""

    def original(self, rows: Rows) -> Rows:
        """The caller's numbers for these rows."""


@dataclass(frozen=True, slots=True)
class Settings:
    p: float
    sketch: Sketch | None
    rng: np.random.Generator
    jobs: int


class CellSearch:
    """Any dimension: bounds from cells of a sketch, and a scan for exact answers."""

    def __init__(self, points: FloatArray, reference: FloatArray, settings: Settings):
        self._points, self._reference, self._settings = points, reference, settings
        self.count, columns = points.shape
        self.query_cost = len(reference) * pair_cost(columns, settings.p)
        self.batch_cost = 3e5 + 1.5 * reference.size
        self.tighten_cost = cells.bound_cost(self.count, len(reference), columns, settings.p)

    def bounds(self) -> Lengths:
        bounds = np.full(self.count, np.inf)
        self.tighten(bounds)
        return bounds

    def tighten(self, bounds: Lengths) -> None:
        how = self._settings
        cells.tighten(bounds, self._points, self._reference, how.p, how.sketch or "gaussian", how.rng, how.jobs)

    def solve(self, rows: Rows | slice) -> Nearest:
        return scan(self._points[rows], self._reference, self._settings.p, self._settings.jobs)

    def original(self, rows: Rows) -> Rows:
        return rows


class SmallSearch(CellSearch):
    """SciPy's k-d tree, for lp on inputs that it solves before numba would have loaded."""

    def __init__(self, points: FloatArray, reference: FloatArray, settings: Settings):
        super().__init__(points, reference, settings)
        self.tighten_cost = np.inf

    def bounds(self) -> Lengths:
        return self.solve(slice(None)).lengths

    def solve(self, rows: Rows | slice) -> Nearest:
        from scipy.spatial import KDTree

        distinct = distinct_rows(self._reference)
        lengths, indices = KDTree(self._reference[distinct]).query(self._points[rows], p=self._settings.p)
        # SciPy answers an infinite distance with a row past the end.
        return Nearest(lengths, distinct.take(indices, mode="clip"))


class KdSearch(CellSearch):
    """Bounds from cells, and exact answers from a k-d tree."""

    def __init__(self, points: FloatArray, reference: FloatArray, settings: Settings):
        super().__init__(points, reference, settings)
        self._tree = KdTree(points, reference, settings.p, self.query_cost, settings.jobs)
        self.query_cost = self._tree.query_cost

    def solve(self, rows: Rows | slice) -> Nearest:
        return self._tree.solve(self._points[rows])


def probed_search(points: FloatArray, reference: FloatArray, settings: Settings) -> Search:
    """`search_for`, which goes by the sets' shapes alone, or a k-d tree where a look at the rows favours one."""
    fewer, more = sorted((len(points), len(reference)))
    columns = points.shape[1]
    # The curve is the stronger rival: it yields only on modest sets, and in under 5 columns only to a near-copy.
    wide = columns > CURVE_COLUMNS
    worth_a_look = fewer >= _FEWEST_FOR_A_TREE and more >= _SMALL_ROWS and (wide or more <= 7000 * columns)
    largest_crowd = 300 if wide else 16 if columns >= 5 else 0
    if worth_a_look and not settings.sketch and may_prune(points, reference, largest_crowd):
        tree = KdSearch(points, reference, settings)
        if tree.query_cost < len(reference) * pair_cost(columns, settings.p):
            return tree
    return search_for(points, reference, settings)


def search_for(points: FloatArray, reference: FloatArray, settings: Settings) -> Search:
    if settings.sketch:
        return CellSearch(points, reference, settings)
    columns, pairs, p = points.shape[1], len(points) * len(reference), settings.p
    small = max(len(points), len(reference)) < _SMALL_ROWS
    if columns <= CURVE_COLUMNS and not small:
        from seatrial.data.chamfer.curve import CurveSearch

        return CurveSearch(points, reference, p, settings.jobs)
    if p != 2 and (columns <= 3 or pairs * columns * (1 if p == 1 else 20) < _LOADING_NUMBA_NS):
        return SmallSearch(points, reference, settings)
    return CellSearch(points, reference, settings)


def exact_is_cheaper(search: Search, eps: float) -> bool:
    """Whether solving every row costs less than sampling would on ordinary data."""
    draws = 100 + 4 / eps + 0.02 / eps / eps
    sampling = search.tighten_cost + draws * search.query_cost + 4 * search.batch_cost
    # An exact answer is worth a little more time, and on a small set any time that goes unnoticed.
    return search.count * search.query_cost <= 1.25 * sampling + (5e7 if search.count < _SMALL_ROWS else 5e6)
