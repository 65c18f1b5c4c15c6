"""Every pair of many small clouds in one call, where a tree each would cost more. Importing this loads numba."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Reals = NDArray[Any]
Integers = NDArray[np.int64]


@njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz"})
def scan_clouds(
    points: Reals, counts: Integers, columns: Reals, their_counts: Integers, p: float, powers: Reals, out: Integers
) -> None:
    """`points` is clouds by rows by axes, and `columns` clouds by axes by rows, so that the inner loops vectorise."""
    for cloud in range(len(points)):
        width = their_counts[cloud]
        for i in range(counts[cloud]):
            for j in range(width):
                powers[j] = 0.0
            for axis in range(points.shape[2]):
                value, theirs = np.float64(points[cloud, i, axis]), columns[cloud, axis]
                if p == 2:
                    for j in range(width):
                        powers[j] += (value - theirs[j]) ** 2
                elif p == 1:
                    for j in range(width):
                        powers[j] += abs(value - theirs[j])
                else:
                    for j in range(width):
                        powers[j] += abs(value - theirs[j]) ** p
            best, nearest = np.inf, 0
            for j in range(width):
                nearer = powers[j] < best
                best, nearest = powers[j] if nearer else best, j if nearer else nearest
            out[cloud, i] = nearest
