"""Crude upper bounds: sort both sets into small cells by their sketches, and look for a neighbour within the cell.

A bound is the true distance to some reference row, so a poor sketch makes it loose and never too small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import blas_threads
from seatrial.data.chamfer.metric import Lengths, Rows, lengths_between
from seatrial.data.chamfer.scan import distinct_rows, product_map, slices
from seatrial.data.chamfer.screens import PowerScreen, ProductScreen, pair_cost

Sketch = Literal["gaussian", "toeplitz", "stable"]
Sketched = NDArray[np.float32]
_SKETCH_WIDTH = 32
_BRANCHES = 48
_TRAINING_ROWS_A_BRANCH = 24
_LLOYD_STEPS = 2
_CELLS_AT_ONCE = 1 << 17
_ROWS_AT_ONCE = 4096
_CELLS_WORTH_THREADS = 2_000_000


def cell_size(count: int, reference_count: int) -> int:
    """Reference rows in a cell. Searching the cells then costs about as much as the exact queries that follow."""
    return int(np.clip(192 * reference_count / count, 48, 192))


def bound_cost(count: int, reference_count: int, columns: int, p: float) -> float:
    """About how many nanoseconds of one core `tighten` takes."""
    search = cell_size(count, reference_count) * pair_cost(columns, p) + 2 * columns
    return 1e6 + (count + reference_count) * (250 + 2 * columns) + count * search


def tighten(
    bounds: Lengths,
    points: FloatArray,
    reference: FloatArray,
    p: float,
    sketch: Sketch,
    rng: np.random.Generator,
    jobs: int,
) -> None:
    """Lower each of `bounds` to the row's distance from its nearest cell-mate, under a fresh sketch."""
    if (len(points) + len(reference)) * points.shape[1] < _CELLS_WORTH_THREADS:
        jobs = 1
    project = sketch_map(sketch, points.shape[1], p, rng)
    middle = np.median(reference[rng.integers(len(reference), size=33)], axis=0)
    width = min(_SKETCH_WIDTH, points.shape[1]) if sketch == "gaussian" else _SKETCH_WIDTH
    # The last column stays 1, to carry each centre's own term through the product.
    sketches = [np.empty((len(each), width + 1), np.float32) for each in (points, reference)]

    def fill(task: tuple[FloatArray, Sketched]) -> None:
        task[1][:, :-1] = project((task[0] - middle).astype(np.float32, copy=False))
        task[1][:, -1] = 1

    step = max(64, _CELLS_AT_ONCE // points.shape[1])
    pairs = zip((points, reference), sketches, strict=True)
    product_map(fill, [(rows[part], out[part]) for rows, out in pairs for part in slices(len(rows), step)], jobs)
    size = cell_size(len(points), len(reference))
    tree = _Tree(points, reference, sketches[0], sketches[1], bounds, p, sketch == "stable", size)
    rows, mates = np.arange(len(points)), np.arange(len(reference))
    if len(reference) <= 2 * size:
        branches = [(rows[part], mates) for part in slices(len(rows), _ROWS_AT_ONCE)]
    else:
        with blas_threads(1):
            branches = tree.split(rows, mates, rng, jobs)
    tasks = sorted(zip(branches, rng.spawn(len(branches)), strict=True), key=lambda task: -len(task[0][0]))
    product_map(lambda task: tree.descend(*task[0], task[1]), tasks, jobs)


@dataclass(frozen=True, slots=True)
class _Tree:
    """A k-means tree that is walked as it is grown, and never stored."""

    points: FloatArray
    reference: FloatArray
    point_sketch: Sketched
    reference_sketch: Sketched
    bounds: Lengths
    p: float
    compare_in_l1: bool
    size: int

    def descend(self, rows: Rows, mates: Rows, rng: np.random.Generator) -> None:
        waiting, cells, held = [(rows, mates)], [], 0
        while waiting:
            rows, mates = waiting.pop()
            if len(mates) > 2 * self.size:
                waiting += self.split(rows, mates, rng)
                continue
            for part in slices(len(rows), 1024):
                cells.append((rows[part], mates))
                held += len(rows[part]) + len(mates)
                if held * (self.points.shape[1] + 16) > 2 * _CELLS_AT_ONCE:
                    self._search(cells)
                    cells, held = [], 0
        if cells:
            self._search(cells)

    def _search(self, cells: list[tuple[Rows, Rows]]) -> None:
        """Many cells at once: threads that make short NumPy calls spend their time waiting for each other."""
        rows, mates = (np.concatenate(side) for side in zip(*cells, strict=True))
        runs = list(zip(*(_runs([len(each) for each in side]) for side in zip(*cells, strict=True)), strict=True))
        queries, block = self.points.take(rows, axis=0), self.reference.take(mates, axis=0)
        if self.p == 2:
            best = ProductScreen(block).best_within(queries, runs)
        else:
            scores = ((PowerScreen(block[theirs], self.p).scores(queries[mine])[0], theirs) for mine, theirs in runs)
            best = np.concatenate([each.argmin(axis=1) + theirs.start for each, theirs in scores])
        self.bounds[rows] = np.minimum(self.bounds[rows], lengths_between(queries, block.take(best, axis=0), self.p))

    def split(self, rows: Rows, mates: Rows, rng: np.random.Generator, jobs: int = 1) -> list[tuple[Rows, Rows]]:
        """Cells with fewer reference rows each, and at least one."""
        branches = min(_BRANCHES, 1 + len(mates) // self.size)
        training = self.reference_sketch[mates[rng.integers(len(mates), size=branches * _TRAINING_ROWS_A_BRANCH)]]
        centres = self._centres(training, branches)
        of_mates = self._labels(self.reference_sketch, mates, centres, jobs)
        mate_counts = np.bincount(of_mates, minlength=len(centres))
        if mate_counts.max() == len(mates):
            distinct = mates[distinct_rows(self.reference_sketch[mates])]
            # With no copies to blame, the sketch cannot tell these rows apart, and any half is as good.
            return [(rows, distinct if len(distinct) < len(mates) else mates[::2])]
        used = np.flatnonzero(mate_counts)
        of_rows = self._labels(self.point_sketch, rows, centres[used], jobs)
        cells = zip(
            _grouped(rows, of_rows, np.bincount(of_rows, minlength=len(used))),
            _grouped(mates, of_mates, mate_counts[used]),
            strict=True,
        )
        return [cell for cell in cells if len(cell[0])]

    def _centres(self, training: Sketched, count: int) -> Sketched:
        centres = training[:count]
        # A mean of heavy-tailed sketches lies nowhere near them, so l1 keeps the rows that were drawn.
        for _ in range(0 if self.compare_in_l1 else _LLOYD_STEPS):
            members = self._nearest(training, centres) == np.arange(len(centres))[:, None]
            sums = members.astype(np.float32) @ training
            sums = sums[sums[:, -1] >= min(3, sums[:, -1].max())]
            centres = sums / sums[:, -1:]
        return centres

    def _labels(self, sketches: Sketched, rows: Rows, centres: Sketched, jobs: int) -> NDArray[np.uint8]:
        parts = slices(len(rows), _ROWS_AT_ONCE)

        def label(part: slice) -> NDArray[np.uint8]:
            whole = len(rows) == len(sketches)
            return self._nearest(sketches[part] if whole else sketches.take(rows[part], axis=0), centres)

        return np.concatenate(product_map(label, parts, jobs) if jobs > 1 else [label(part) for part in parts])

    def _nearest(self, sketches: Sketched, centres: Sketched) -> NDArray[np.uint8]:
        if self.compare_in_l1:
            return PowerScreen(centres, 1.0).scores(sketches)[0][:, : len(centres)].argmin(axis=1).astype(np.uint8)
        lifted = -centres
        lifted[:, -1] = np.einsum("ij,ij->i", centres[:, :-1], centres[:, :-1]) / 2
        return (sketches @ lifted.T).argmin(axis=1).astype(np.uint8)


def _grouped(rows: Rows, labels: NDArray[np.uint8], counts: Rows) -> list[Rows]:
    ordered = rows[labels.argsort(kind="stable")]
    return [ordered[run] for run in _runs(counts.tolist())]


def _runs(lengths: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def sketch_map(kind: Sketch, columns: int, p: float, rng: np.random.Generator) -> Callable[[Sketched], Sketched]:
    """A random linear map to a few columns, in which near rows stay near."""
    if kind == "toeplitz":
        return toeplitz_map(columns, _SKETCH_WIDTH, rng)
    if kind == "gaussian" and columns <= _SKETCH_WIDTH:
        return lambda rows: rows
    matrix = (
        stable_matrix(columns, _SKETCH_WIDTH, p, rng) if kind == "stable" else rng.normal(size=(columns, _SKETCH_WIDTH))
    )
    single = matrix.astype(np.float32)
    return lambda rows: rows @ single


def toeplitz_map(columns: int, width: int, rng: np.random.Generator) -> Callable[[Sketched], Sketched]:
    """The fast Johnson-Lindenstrauss transform: random signs, then `width` rows of a Gaussian circulant, by FFT.

    It keeps squared l2 lengths on average, at a cost of d log d a row whatever the width.
    """
    length = 1 << (max(columns, width) - 1).bit_length()
    signs = rng.choice(np.array([-1, 1], np.float32), size=columns)
    spectrum = np.fft.rfft(rng.normal(size=length) / math.sqrt(width)).astype(np.complex64)
    return lambda rows: np.fft.irfft(np.fft.rfft(rows * signs, length) * spectrum, length)[:, :width].astype(np.float32)


def stable_matrix(columns: int, width: int, p: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """The lopsided embedding of lp in l1: p-stable entries, drawn by the Chambers-Mallows-Stuck formula.

    Each output is the input's lp length times one stable variable. Their tails are heavy and their middle is not,
    so the l1 length of the image is often too long, and hardly ever much too short.
    """
    angle = rng.uniform(-math.pi / 2, math.pi / 2, size=(columns, width))
    wait = rng.exponential(size=(columns, width))
    return np.sin(p * angle) / np.cos(angle) ** (1 / p) * (np.cos(angle - p * angle) / wait) ** ((1 - p) / p) / width
