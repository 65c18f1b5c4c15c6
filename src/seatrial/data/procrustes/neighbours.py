"""The nearest rows of a fixed cloud: a k-d tree in few dimensions, matrix products in more, or a device's search."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from seatrial.core.parallel import blas_threads, thread_map, worker_count
from seatrial.core.progress import report_progress
from seatrial.data.procrustes.axes import Frame
from seatrial.data.procrustes.transform import Floats, Rows, squared_norms
from seatrial.engines.neighbours import Backend

_TREE_DIMENSIONS = 7
_SMALL_PAIRS = 4_000_000
_TILE_ROWS, _TILE_COLUMNS = 256, 768
_PAIRS_PER_REPORT = 2_000_000_000
_CELL_PAIRS, _CUT_AXES, _MOST_PASSES = 600_000, 12, 12


def _as_queries(points: Floats) -> NDArray[np.float32]:
    """[x, 1], whose product with `_as_targets` is |x - y|^2 - |x|^2."""
    return np.concatenate([points, np.ones((len(points), 1))], axis=1, dtype=np.float32)


def _as_targets(points: Floats) -> NDArray[np.float32]:
    # The cap keeps absurdly far clutter from overflowing.
    lengths = np.minimum(squared_norms(points), 1e36)[:, None]
    return np.concatenate([-2 * points, lengths], axis=1, dtype=np.float32)


def _least(scores: NDArray[np.float32], k: int) -> Rows:
    """Repeated `argmin` is vectorised, and beats `argpartition` for the small k used here."""
    rows = np.empty((len(scores), k), np.intp)
    for index in range(k):
        rows[:, index] = scores.argmin(axis=1)
        scores[np.arange(len(scores)), rows[:, index]] = np.inf
    return rows


def _by_cell(points: Floats) -> Rows:
    """An order in which neighbours follow one another, so that the tree's nodes stay in the cache."""
    cells = np.zeros(len(points), np.uint16)
    for column in points.T[:3]:
        low, high = np.quantile(column[::16], [0.01, 0.99])
        cells = 32 * cells + ((column - low) * (32 / (high - low or 1))).clip(0, 31).astype(np.uint16)
    return np.argsort(cells, kind="stable")


class Neighbours:
    def __init__(self, points: Floats, jobs: int | None, backend: Backend | None = None):
        self.points, self.jobs, self.backend = points, worker_count(jobs), backend
        self.is_narrow = points.shape[1] <= _TREE_DIMENSIONS
        if backend:
            from seatrial.engines.neighbours import Index

            self._index = Index(backend.tensor(points)[None], backend)
        elif self.is_narrow:
            self._tree = KDTree(points, 24, balanced_tree=False)
        else:
            self._targets = _as_targets(points)

    def among(self, points: Floats) -> "Neighbours":
        """The same kind of search in another cloud."""
        return Neighbours(points, self.jobs, self.backend)

    def nearest(self, queries: Floats, k: int) -> tuple[Floats, Rows]:
        """The squared distances and the rows of each query's `k` nearest points, nearest first: (q, min(k, m))."""
        k = min(k, len(self.points))
        if self.backend:
            found = self._index.search(self.backend.tensor(queries)[None], k)
            distances, rows = (each[0].cpu().numpy() for each in found)
            return distances**2, rows
        if self.is_narrow:
            order = _by_cell(queries) if len(queries) > 10_000 else slice(None)
            squared, rows = np.empty((len(queries), k)), np.empty((len(queries), k), np.intp)
            workers = self.jobs if len(queries) * k > 10_000 else 1
            squared[order], rows[order] = self._tree.query(queries[order], range(1, k + 1), workers=workers)
            return squared**2, rows
        if len(queries) * len(self.points) <= _SMALL_PAIRS:
            scores = _as_queries(queries) @ self._targets.T
            return self._measured(queries, _least(scores, k))
        answers: list[tuple[Floats, Rows]] = []
        step = _TILE_ROWS * self.jobs * max(1, _PAIRS_PER_REPORT // (_TILE_ROWS * self.jobs * len(self.points)))
        with blas_threads(1):
            for start in range(0, len(queries), step):
                stop = min(start + step, len(queries))
                tiles = [queries[at : at + _TILE_ROWS] for at in range(start, stop, _TILE_ROWS)]
                answers += thread_map(lambda tile: self._scanned(tile, k), tiles, jobs=self.jobs)
                if len(queries) > step:
                    report_progress("searching for neighbours", stop, len(queries))
        return np.concatenate([each[0] for each in answers]), np.concatenate([each[1] for each in answers])

    def _scanned(self, queries: Floats, k: int) -> tuple[Floats, Rows]:
        from seatrial.data.procrustes.kernels import keep_least  # Late: small clouds never wait for numba.

        tile = _as_queries(queries)
        least, rows = np.full((len(tile), k), np.inf, np.float32), np.zeros((len(tile), k), np.intp)
        buffer = np.empty(len(tile) * _TILE_COLUMNS, np.float32)
        for start in range(0, len(self.points), _TILE_COLUMNS):
            targets = self._targets[start : start + _TILE_COLUMNS]
            scores = buffer[: len(tile) * len(targets)].reshape(len(tile), -1)
            keep_least(np.matmul(tile, targets.T, out=scores), start, least, rows)
        return self._measured(queries, rows)

    def _measured(self, queries: Floats, rows: Rows) -> tuple[Floats, Rows]:
        """float32 products only nominate: the distances come from differences, in float64."""
        squared = np.column_stack([squared_norms(queries - self.points[column]) for column in rows.T])
        order = squared.argsort(axis=1, kind="stable")
        return np.take_along_axis(squared, order, axis=1), np.take_along_axis(rows, order, axis=1)


def obvious_partners(x: Floats, y: Floats, within: float, jobs: int) -> Rows:
    """For each row of `x`, a row of `y` at a squared distance under `within`, or -1 if none was come across.

    When partners lie far nearer than any runner-up in a sample, a row that near is the partner, wherever it was found.
    So both clouds are cut into small cells, each cell is searched alone, and the rows whose partner fell across a cut
    try again under other cuts. The time is near linear in the rows.
    """
    axes = Frame.of(y[:: -(-len(y) // 4096)]).axes[:, :_CUT_AXES]
    x_keys, y_keys = axes.T @ x.T, axes.T @ y.T
    partners, free = np.full(len(x), -1), np.ones(len(y), bool)
    cuts = np.random.default_rng(0)

    def search(cell: tuple[Rows, Rows]) -> None:
        rows, columns = cell
        ours, theirs = x[rows], y[columns]
        nearest = (_as_queries(ours) @ _as_targets(theirs).T).argmin(axis=1)
        near = squared_norms(ours - theirs[nearest]) < within
        partners[rows[near]] = columns[nearest[near]]

    with blas_threads(1):
        for _ in range(_MOST_PASSES):
            rows = np.flatnonzero(partners < 0)
            thread_map(search, _cells(x_keys, y_keys, rows, np.flatnonzero(free), cuts), jobs=jobs)
            free[partners[partners >= 0]] = False
            if (partners[rows] >= 0).sum() <= len(rows) // 10:
                break
    return partners


def _cells(
    x_keys: Floats, y_keys: Floats, rows: Rows, columns: Rows, cuts: np.random.Generator
) -> Iterator[tuple[Rows, Rows]]:
    if len(rows) * len(columns) <= _CELL_PAIRS:
        if len(rows) and len(columns):
            yield rows, columns
        return
    sample = y_keys[:, columns[:: -(-len(columns) // 128)]]
    axis = (sample.std(axis=1) * cuts.uniform(0.7, 1, len(sample))).argmax()
    cut = np.sort(sample[axis])[int(sample.shape[1] * cuts.uniform(0.35, 0.65))]
    ours, theirs = x_keys[axis, rows] < cut, y_keys[axis, columns] < cut
    if theirs.any():  # Else the cell is a heap of copies, which the full search sorts out.
        yield from _cells(x_keys, y_keys, rows[ours], columns[theirs], cuts)
        yield from _cells(x_keys, y_keys, rows[~ours], columns[~theirs], cuts)
