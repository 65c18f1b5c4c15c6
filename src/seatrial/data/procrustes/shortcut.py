"""Partners that need no full search, in clouds too wide for a tree.

When partners lie far nearer than any runner-up in a sample, a row that near is the partner, wherever it was found.
So both clouds are cut into small cells, each cell is searched alone, and the rows whose partner fell across a cut try
again under other cuts. The time is near linear in the rows.
"""

from collections.abc import Iterator

import numpy as np

from seatrial.core.parallel import blas_threads, thread_map
from seatrial.data.procrustes.axes import Frame
from seatrial.data.procrustes.neighbours import as_queries, as_targets
from seatrial.data.procrustes.transform import Floats, Rows, squared_norms

_CELL_PAIRS = 600_000
_CUT_AXES = 12
_MOST_PASSES = 12


def obvious_partners(x: Floats, y: Floats, within: float, jobs: int) -> Rows:
    """For each row of `x`, a row of `y` at a squared distance under `within`, or -1 if none was come across."""
    axes = Frame.of(y[:: -(-len(y) // 4096)]).axes[:, :_CUT_AXES]
    x_keys, y_keys = axes.T @ x.T, axes.T @ y.T
    partners, free = np.full(len(x), -1), np.ones(len(y), bool)
    cuts = np.random.default_rng(0)

    def search(cell: tuple[Rows, Rows]) -> None:
        rows, columns = cell
        ours, theirs = x[rows], y[columns]
        nearest = (as_queries(ours) @ as_targets(theirs).T).argmin(axis=1)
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
