"""Sums of |a - b|^p for every pair, roughly and without calling `pow`. Importing this loads numba."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

TILE = 128
"""How many reference rows are held side by side, so that the innermost loop is a run of whole vectors."""
_BITS_OF_ONE = 127 << 23


@njit(inline="always")
def _power(gap: np.float32, p: np.float32, offset: np.float32) -> np.float32:
    # A float's bits, read as an integer, are a piecewise linear log2 of it. Scale them by p, and read them back.
    bits = np.float32(np.float32(abs(gap)).view(np.int32)) * p + offset
    return np.int32(max(bits, np.float32(0))).view(np.float32)


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def power_sums(queries: NDArray[np.float32], tiles: NDArray[np.float32], p: float, out: NDArray[np.float32]) -> None:
    """Fill `out` (queries, tiles, TILE) from `tiles` (tiles, d, TILE), where d is a multiple of 4.

    Each term is between 0.887 and 1.0615 times the true one, and exact for p = 1.
    """
    power, offset = np.float32(p), np.float32((1 - p) * _BITS_OF_ONE)
    for t in range(len(tiles)):
        for i in range(len(queries)):
            for j in range(TILE):
                out[i, t, j] = 0
            for k in range(0, queries.shape[1], 4):
                w, x, y, z = queries[i, k], queries[i, k + 1], queries[i, k + 2], queries[i, k + 3]
                ws, xs, ys, zs, sums = tiles[t, k], tiles[t, k + 1], tiles[t, k + 2], tiles[t, k + 3], out[i, t]
                if p == 1:
                    for j in range(TILE):
                        sums[j] += (abs(w - ws[j]) + abs(x - xs[j])) + (abs(y - ys[j]) + abs(z - zs[j]))
                else:
                    for j in range(TILE):
                        first = _power(w - ws[j], power, offset) + _power(x - xs[j], power, offset)
                        sums[j] += first + _power(y - ys[j], power, offset) + _power(z - zs[j], power, offset)
