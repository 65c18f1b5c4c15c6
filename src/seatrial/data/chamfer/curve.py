"""Up to seven dimensions: sort both sets along the Morton curve, bound from it, and query a tree of boxes."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import thread_map
from seatrial.data.chamfer import curve_kernels as kernels
from seatrial.data.chamfer.metric import Lengths, Rows, lengths_between, read_only
from seatrial.data.chamfer.scan import Nearest, slices

_RUN = 1024
"""Queries that one thread takes at a time. It does not depend on the threads, so neither does the choice among ties."""
_ANCHOR_EVERY = 32
_HALVINGS_OF_A_FLOAT = 2100


class CurveSearch:
    """Rows are numbered by their position on the curve; `original` turns them back."""

    def __init__(self, points: FloatArray, reference: FloatArray, p: float, jobs: int):
        self.count, columns = points.shape
        self._p, self._exponent, self._jobs = p, None if p == 2 else p, jobs
        self.query_cost = 120.0 * 1.8**columns * (1 if p in (1, 2) else 10)
        self.batch_cost = 1e6
        self.tighten_cost = self.count * (self.query_cost / _ANCHOR_EVERY + 40)

        self._shift = (max(self.count, len(reference)) - 1).bit_length()
        # Enough cells that the points of a surface seldom share one.
        self._digit = int(np.clip(self._shift // 2 + 2, 8, 12))
        bits = min(16, min(3 * self._digit, 62 - self._shift) // columns)
        self._axes, side = _grid(reference)
        self._cells = 2.0**bits / side, 2.0**bits - 1, _spread_bits(columns, bits)
        self._top_digit = self._shift + bits * columns - self._digit
        self._depth = min(len(reference) + 2, 64 + columns * _HALVINGS_OF_A_FLOAT)

        def sort_points() -> None:
            self._keys, self._points = self._along_curve(points)

        def grow_tree() -> None:
            self._their_keys, self._reference = self._along_curve(reference)
            # Room for the worst case. The pages that stay untouched cost nothing.
            self._nodes = np.empty((2 * len(reference), 3), np.int64)
            self._boxes = np.empty((2 * len(reference), 2, columns))
            stack = np.empty(self._depth, np.int64)
            kernels.grow(self._reference, self._their_keys, self._shift, self._axes, stack, self._nodes, self._boxes)

        thread_map(lambda step: step(), [grow_tree, sort_points], jobs=jobs if self.count > 8 * _RUN else 1)

    def _along_curve(self, rows: FloatArray) -> tuple[NDArray[np.int64], Lengths]:
        """The keys and the rows, sorted. The top digit goes first, so that the other two are sorted in cache."""
        rows = read_only(rows)
        unsorted, keys, ordered = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64), np.empty(rows.shape)
        ends, counts = np.empty((2, 1 << self._digit), np.int64)
        kernels.curve_keys(rows, self._axes, *self._cells, self._shift, unsorted)
        kernels.deal(rows, unsorted, self._axes, self._top_digit, ends, ordered, keys)
        spare = np.empty((np.diff(ends, prepend=0).max(), rows.shape[1]))
        lowest = max(0, self._top_digit - 2 * self._digit)
        kernels.sort_piles(ordered, keys, self._axes, lowest, self._digit, ends, counts, spare, unsorted)
        return keys, ordered

    def original(self, rows: Rows) -> Rows:
        return self._keys[rows] & ((1 << self._shift) - 1)

    def bounds(self) -> Lengths:
        bounds = np.empty(self.count)

        def fill(part: slice) -> None:
            # Without its row number, a key lands before every reference row of its own cell.
            keys, theirs, out = self._keys[part] >> self._shift << self._shift, self._their_keys, bounds[part]
            first = int(theirs.searchsorted(keys[0]))
            kernels.window_bounds(
                self._points[part], keys, self._reference, theirs, first, self._axes, self._exponent, out
            )
            out **= 1 / self._p

        thread_map(fill, slices(self.count, 64 * _RUN), jobs=self._jobs)
        return bounds

    def tighten(self, bounds: Lengths) -> None:
        """Where the sets lie apart the curve says little, but close points have nearly the same neighbour."""
        anchors = self._search(np.ascontiguousarray(self._points[::_ANCHOR_EVERY])).neighbours

        def lower(part: slice) -> None:
            guesses = self._reference.take(anchors[np.arange(part.start, part.stop) // _ANCHOR_EVERY], axis=0)
            np.minimum(bounds[part], lengths_between(self._points[part], guesses, self._p), out=bounds[part])

        thread_map(lower, slices(self.count, 16 * _RUN), jobs=self._jobs)
        self.tighten_cost = np.inf

    def solve(self, rows: Rows | slice) -> Nearest:
        nearest = self._search(self._points[rows])
        return Nearest(nearest.lengths, self._their_keys[nearest.neighbours] & ((1 << self._shift) - 1))

    def _search(self, queries: Lengths) -> Nearest:
        powers, indices = np.empty(len(queries)), np.empty(len(queries), np.int64)

        def run(part: slice) -> None:
            stacks = np.empty(self._depth, np.int64), np.empty(self._depth)
            tree = self._reference, self._nodes, self._boxes
            kernels.search(queries[part], *tree, self._axes, self._exponent, *stacks, powers[part], indices[part])

        thread_map(run, slices(len(queries), _RUN), jobs=self._jobs)
        powers **= 1 / self._p
        return Nearest(powers, indices)


def _grid(reference: FloatArray) -> tuple[tuple[float, ...], float]:
    """The corner and side of a cube around most rows, so that a stray one does not squash the rest into a cell."""
    sample = np.sort(reference[:: 1 + len(reference) // 512].astype(np.float64), axis=0)
    low, high = sample[len(sample) // 100], sample[-1 - len(sample) // 100]
    side = float(np.clip(2 * (high - low).max(), 1e-150, 1e300))
    return tuple((low / 2 + high / 2 - 0.47 * side).tolist()), side


@cache
def _spread_bits(columns: int, bits: int) -> NDArray[np.int64]:
    """For each coordinate of the grid: its bits, `columns` places apart."""
    values, table = np.arange(1 << bits), np.zeros(1 << bits, np.int64)
    for bit in range(bits):
        table |= (values >> bit & 1) << (bit * columns)
    return table
