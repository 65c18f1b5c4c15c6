"""Many columns that hide an easy problem, such as a surface or a near-copy: how to tell, and a k-d tree for it."""

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import blas_threads, thread_map
from seatrial.data.chamfer.metric import Lengths, Rows, read_only
from seatrial.data.chamfer.scan import Nearest, even_slices, scan, slices

_PROBES = 7
_WINDOW = 16
_REACH = 3
_CELLS_AT_ONCE = 1 << 17
_TRIAL_QUERIES = 64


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


class KdTree:
    """Exact queries. One that would cost more than a scan is given up and scanned, so no data makes it crawl."""

    def __init__(self, points: FloatArray, reference: FloatArray, p: float, scan_cost: float, jobs: int):
        from seatrial.data.chamfer import kd_kernels

        self._reference, self._p, self._jobs = read_only(reference), p, jobs
        work_cost = 0.6 if p in (1, 2) else 12.0
        self._budget = int(scan_cost / work_cost)
        self._order = np.arange(len(reference), dtype=np.int64)
        # Room for the worst case. The pages that stay untouched cost nothing.
        self._nodes, self._walls = np.empty((2 * len(reference), 4), np.int64), np.empty((2 * len(reference), 2))
        kd_kernels.grow(self._reference, self._order, self._nodes, self._walls, *np.empty((2, reference.shape[1])))

        powers, neighbours, work = self._search(_evenly(points, _TRIAL_QUERIES), np.inf)
        self.query_cost = (work * work_cost + int(np.count_nonzero(neighbours < 0)) * scan_cost) / len(neighbours)
        """About how many nanoseconds of one core a query takes."""
        self._usual_power = 8 * float(np.sort(powers)[3 * len(powers) // 4]) + 1e-300

    def solve(self, queries: FloatArray) -> Nearest:
        parts = even_slices(len(queries), min(self._jobs, 1 + len(queries) // 1024))
        answers = thread_map(lambda part: self._nearby_first(queries[part]), parts, jobs=self._jobs)
        powers, neighbours = map(np.concatenate, zip(*answers, strict=True))
        nearest = Nearest(powers ** (1 / self._p), neighbours)
        if len(hard := np.flatnonzero(neighbours < 0)):
            scanned = scan(queries[hard], self._reference, self._p, self._jobs)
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
        how = None if self._p == 2 else self._p, limit, self._budget
        height = kd_kernels.DEEPEST + 2
        scratch = np.empty((height, 2), np.int64), np.empty((height, 2)), np.empty(queries.shape[1])
        return powers, neighbours, kd_kernels.search(read_only(queries), *tree, *how, *scratch, powers, neighbours)
