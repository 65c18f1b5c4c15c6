"""The ways to bound and to solve rows, and the choice among them.

Choices come from a fixed model of cost, in nanoseconds of one core. A clock would give one seed many results.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import blas_threads, thread_map
from seatrial.data.chamfer import cells
from seatrial.data.chamfer.cells import Sketch
from seatrial.data.chamfer.metric import Lengths, Rows, read_only
from seatrial.data.chamfer.scan import Nearest, distinct_rows, even_slices, scan, slices
from seatrial.data.chamfer.screens import pair_cost

CURVE_COLUMNS = 7
_SMALL_ROWS = 10_000
_FEWEST_FOR_A_TREE = 500
_LOADING_NUMBA_NS = 3e8
_PROBES = 7
_WINDOW = 16
_REACH = 3
_CELLS_AT_ONCE = 1 << 17
_TRIAL_QUERIES = 64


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


def _evenly(rows: FloatArray, count: int) -> FloatArray:
    # Steps of the golden ratio do not fall in with any period of the rows.
    return rows[(np.arange(1, count + 1) * 0.6180339887 % 1 * len(rows)).astype(np.intp)]


def may_prune(points: FloatArray, reference: FloatArray, most: int) -> bool:
    """Whether at most `most` reference rows are nearly as close to a typical point as its neighbour. No numba."""
    probes = _evenly(points, _PROBES)
    if reference.shape[1] > 2 * _WINDOW:
        # Most wide data is turned down on a few adjacent columns, which are a fraction of the memory.
        spreads = np.convolve(_evenly(reference, 32).std(axis=0), np.ones(_WINDOW), "valid")
        window = slice(start := int(spreads.argmax()), start + _WINDOW)
        if _crowd(probes[:, window], reference[:, window]) > most:
            return False
    return _crowd(probes, reference) <= most


def _crowd(probes: FloatArray, reference: FloatArray) -> int:
    """For the median probe: the other rows within `_REACH` times its nearest distance. About 3^k in k dimensions."""
    middle = np.sort(probes, axis=0)[len(probes) // 2]
    probes, squares = probes - middle, np.empty((len(probes), len(reference)), np.result_type(probes, reference))
    own = np.vecdot(probes, probes)[:, None]
    with blas_threads(1):
        for part in slices(len(reference), max(1, _CELLS_AT_ONCE // reference.shape[1])):
            block = reference[part] - middle
            np.add(-2 * probes @ block.T, np.einsum("ij,ij->i", block, block), out=squares[:, part])
    least = squares.min(axis=1, keepdims=True)
    # Copies of the nearest row cost a tree nothing. A square lost to overflow (NaN) counts as near.
    apart = (squares > _REACH**2 * np.maximum(least + own, 0) - own) | (squares == least)
    return len(reference) - sorted(int(np.count_nonzero(row)) for row in apart)[len(probes) // 2]


class KdSearch(CellSearch):
    """Bounds from cells, and exact answers from a k-d tree. A query that would cost more than a scan is scanned."""

    def __init__(self, points: FloatArray, reference: FloatArray, settings: Settings):
        from seatrial.data.chamfer import kd_kernels

        super().__init__(points, read_only(reference), settings)
        scan_cost, work_cost = self.query_cost, 0.6 if settings.p in (1, 2) else 12.0
        self._budget = int(scan_cost / work_cost)
        self._order = np.arange(len(reference), dtype=np.int64)
        # Room for the worst case. The pages that stay untouched cost nothing.
        self._nodes, self._walls = np.empty((2 * len(reference), 4), np.int64), np.empty((2 * len(reference), 2))
        kd_kernels.grow(self._reference, self._order, self._nodes, self._walls, *np.empty((2, reference.shape[1])))

        powers, neighbours, work = self._search(_evenly(points, _TRIAL_QUERIES), np.inf)
        self.query_cost = (work * work_cost + int(np.count_nonzero(neighbours < 0)) * scan_cost) / len(neighbours)
        self._usual_power = 8 * float(np.sort(powers)[3 * len(powers) // 4]) + 1e-300

    def solve(self, rows: Rows | slice) -> Nearest:
        queries, p, jobs = self._points[rows], self._settings.p, self._settings.jobs
        parts = even_slices(len(queries), min(jobs, 1 + len(queries) // 1024))
        answers = thread_map(lambda part: self._nearby_first(queries[part]), parts, jobs=jobs)
        powers, neighbours = map(np.concatenate, zip(*answers, strict=True))
        nearest = Nearest(powers ** (1 / p), neighbours)
        if len(hard := np.flatnonzero(neighbours < 0)):
            scanned = scan(queries[hard], self._reference, p, jobs)
            nearest.lengths[hard], nearest.neighbours[hard] = scanned.lengths, scanned.neighbours
        return nearest

    def _nearby_first(self, queries: FloatArray) -> tuple[Lengths, Rows]:
        """With no limit, a row whose twin lies just across a wall would search all of its own side first."""
        powers, neighbours, _ = self._search(queries, self._usual_power)
        if len(rest := np.flatnonzero(neighbours < 0)):
            powers[rest], neighbours[rest], _ = self._search(queries[rest], np.inf)
        return powers, neighbours

    def _search(self, queries: FloatArray, limit: float) -> tuple[Lengths, Rows, int]:
        from seatrial.data.chamfer import kd_kernels

        powers, neighbours = np.empty(len(queries)), np.empty(len(queries), np.int64)
        tree = self._reference, self._order, self._nodes, self._walls
        how = None if self._settings.p == 2 else self._settings.p, limit, self._budget
        height = kd_kernels.DEEPEST + 2
        scratch = np.empty((height, 2), np.int64), np.empty((height, 2)), np.empty(queries.shape[1])
        return powers, neighbours, kd_kernels.search(read_only(queries), *tree, *how, *scratch, powers, neighbours)
