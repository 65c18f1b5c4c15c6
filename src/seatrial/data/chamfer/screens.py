"""Quick scores of every pair of a query and a reference row, with a limit on how wrong they can be.

A screen never gives a distance. It tells which few pairs are worth measuring from differences.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.data.chamfer.metric import Lengths, Rows


def _middle(block: FloatArray) -> FloatArray:
    """A point amid the rows. Coordinates taken from it keep their digits in float32, however far the origin is."""
    few = block[:: 1 + len(block) // 16]
    return np.add.reduce(few / len(few))


class ProductScreen:
    """l2 by one matrix product: the score |b|^2 / 2 - a.b is half of the squared distance less |a|^2."""

    def __init__(self, block: FloatArray, dtype: type[np.floating[Any]] = np.float32):
        self._middle = _middle(block)
        self._rows = np.empty((len(block), block.shape[1] + 1), dtype)
        centred = self._rows[:, :-1]
        np.subtract(block, self._middle, out=centred, dtype=np.result_type(block, dtype), casting="same_kind")
        np.vecdot(centred, centred, out=self._rows[:, -1])

    def scores(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The scores, a row for each query, and the queries as `limits` needs them."""
        lifted = self._lifted(queries)
        return lifted @ self._rows.T, lifted[:, :-1]

    def best_within(self, queries: FloatArray, cells: list[tuple[slice, slice]]) -> Rows:
        """For each run of queries, the rows that score lowest in its own run of the block."""
        lifted, rows = self._lifted(queries), self._rows
        return np.concatenate([(lifted[mine] @ rows[mates].T).argmin(axis=1) + mates.start for mine, mates in cells])

    def _lifted(self, queries: FloatArray) -> FloatArray:
        lifted = np.empty((len(queries), self._rows.shape[1]), self._rows.dtype)
        precision = np.result_type(queries, self._middle, lifted)
        np.subtract(self._middle, queries, out=lifted[:, :-1], dtype=precision, casting="same_kind")
        lifted[:, -1] = 0.5
        return lifted

    def limits(self, centred: FloatArray, lengths: Lengths) -> Lengths:
        """The highest score that a row within `lengths` of each query can get."""
        squares = np.vecdot(centred, centred).astype(np.float64)
        # Such a row is at most |a| + length from the middle, and that bounds every term of its product.
        reach = (2 * np.sqrt(squares) + lengths) ** 2
        rounding = np.finfo(centred.dtype)
        limits = lengths**2 - squares + (centred.shape[1] + 8) * (float(rounding.eps) * reach + 4 * rounding.tiny)
        return np.where(reach < float(rounding.max) / 16, limits / 2, np.inf)


class PowerScreen:
    """lp for p below 2: the score is the sum of |a - b|^p, to within a few percent."""

    def __init__(self, block: FloatArray, p: float):
        from seatrial.data.chamfer.power_kernel import TILE

        self._p, self._count, self._middle = p, len(block), _middle(block)
        rows = self._centred(block, -(-len(block) // TILE) * TILE).reshape(-1, TILE, block.shape[1])
        # A vector that straddles two cache lines takes twice as long to load.
        room = np.empty(rows.size + 16, np.float32)
        start = -room.ctypes.data % 64 // 4
        self._tiles = room[start : start + rows.size].reshape(-1, block.shape[1], TILE)
        self._tiles[...] = rows.transpose(0, 2, 1)

    def _centred(self, points: FloatArray, height: int) -> NDArray[np.float32]:
        padded = np.zeros((height, points.shape[1]), np.float32)
        np.subtract(points, self._middle, out=padded[: len(points)], casting="same_kind")
        # The kernel's squares must not overflow. Clipping only shortens a gap, so a limit still holds.
        return padded.clip(-1e16, 1e16, out=padded)

    def scores(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        from seatrial.data.chamfer.power_kernel import power_sums

        centred = self._centred(queries, len(queries))
        sums = np.empty((len(queries), self._tiles.size // centred.shape[1]), np.float32)
        power_sums(centred, self._tiles, self._p, sums)
        sums[:, self._count :] = np.inf
        return sums, centred

    def limits(self, centred: FloatArray, lengths: Lengths) -> Lengths:
        columns, eps = centred.shape[1], float(np.finfo(np.float32).eps)
        rounded = lengths + 2 * eps * (np.abs(centred).sum(axis=1) + lengths)
        excess = (1.0 if self._p == 1 else 1.062) + (columns + 4) * eps
        underflow = 4 * columns * 2.0 ** (-63.5 * self._p)
        # Finite, so that the padding never passes.
        return np.minimum(excess * rounded**self._p + underflow, 3e38)


Screen = ProductScreen | PowerScreen


def screen_for(block: FloatArray, p: float) -> Screen:
    return ProductScreen(block) if p == 2 else PowerScreen(block, p)


def pair_cost(columns: int, p: float) -> float:
    """About how many nanoseconds of one core it takes to screen a pair."""
    return 0.3 + columns * (0.025 if p == 2 else 0.045)
