"""Nearest neighbours within each pair of a padded batch of clouds, on the CPU."""

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import thread_map
from seatrial.data.chamfer.curve import CurveSearch
from seatrial.data.chamfer.loss_kernels import scan_clouds
from seatrial.data.chamfer.scan import even_slices, scan
from seatrial.data.chamfer.search import CURVE_COLUMNS

Integers = NDArray[np.int64]
_SMALL_CELLS = 400_000
"""Up to this many pairs times columns, a plain loop is done before a tree or a screen is set up."""
_COST_OF_A_POWER = 20
_CELLS_A_THREAD = 1_000_000


def nearest_in_batch(
    points: FloatArray, counts: Integers, reference: FloatArray, their_counts: Integers, p: float, jobs: int
) -> Integers:
    """For finite (N, P1, D) and (N, P2, D): each row's neighbour, and 0 for padding and where there is none."""
    nearest = np.zeros(points.shape[:2], np.int64)
    cells = counts * their_counts * points.shape[2] * (1 if p in (1, 2) else _COST_OF_A_POWER)
    is_small = cells <= _SMALL_CELLS
    if work := int(cells[is_small].sum()):
        columns, small_counts = np.ascontiguousarray(reference.transpose(0, 2, 1)), counts * is_small

        def scan_part(part: slice) -> None:
            clouds = points[part], small_counts[part], columns[part], their_counts[part]
            scan_clouds(*clouds, p, np.empty(reference.shape[1]), nearest[part])

        thread_map(scan_part, even_slices(len(points), min(jobs, 1 + work // _CELLS_A_THREAD)), jobs=jobs)

    large = np.flatnonzero(~is_small).tolist()
    jobs_each = max(1, jobs // max(1, len(large)))

    def search(cloud: int) -> None:
        mine, theirs = points[cloud, : counts[cloud]], reference[cloud, : their_counts[cloud]]
        if points.shape[2] <= CURVE_COLUMNS:
            tree = CurveSearch(mine, theirs, p, jobs_each)
            nearest[cloud, tree.original(np.arange(len(mine)))] = tree.solve(slice(None)).neighbours
        else:
            nearest[cloud, : len(mine)] = scan(mine, theirs, p, jobs).neighbours

    # A scan sets BLAS's threads for the whole process, so only trees run side by side.
    thread_map(search, large, jobs=jobs if points.shape[2] <= CURVE_COLUMNS else 1)
    return nearest
