"""What refinement has learnt about the objective's curvature: all of it (BFGS), or the last steps' (L-BFGS)."""

from collections import deque

import numpy as np
from scipy.linalg import blas

from seatrial.core.arrays import FloatArray

_MEMORY = 20


def _first_direction(gradient: FloatArray) -> FloatArray:
    return gradient * (-0.1 / (np.abs(gradient).max() or 1.0))


class FullCurvature:
    """For few neurons, where it is both the cheaper one and the better."""

    def __init__(self) -> None:
        self._inverse: FloatArray | None = None

    def learn(self, move: FloatArray, change: FloatArray) -> None:
        if not (along := blas.ddot(move, change)) > 0:
            return
        if self._inverse is None:
            self._inverse = np.eye(len(move), order="F") * (along / blas.ddot(change, change))
        expected = blas.dsymv(1 / along, self._inverse, change)
        other = move * ((1 + blas.ddot(change, expected)) / (2 * along)) - expected
        self._inverse = blas.dsyr2(1.0, move, other, a=self._inverse, overwrite_a=1)

    def direction(self, gradient: FloatArray) -> FloatArray:
        return _first_direction(gradient) if self._inverse is None else blas.dsymv(-1.0, self._inverse, gradient)


class RecentCurvature:
    def __init__(self) -> None:
        self._pairs: deque[tuple[FloatArray, FloatArray, float]] = deque(maxlen=_MEMORY)

    def learn(self, move: FloatArray, change: FloatArray) -> None:
        if (along := blas.ddot(move, change)) > 0:
            self._pairs.append((move, change, along))

    def direction(self, gradient: FloatArray) -> FloatArray:
        if not self._pairs:
            return _first_direction(gradient)
        direction, shares = -gradient, []
        for move, change, along in reversed(self._pairs):
            shares.append(blas.ddot(move, direction) / along)
            direction = blas.daxpy(change, direction, a=-shares[-1])
        _, change, along = self._pairs[-1]
        direction *= along / blas.ddot(change, change)
        for (move, change, along), share in zip(self._pairs, reversed(shares), strict=True):
            direction = blas.daxpy(move, direction, a=share - blas.ddot(change, direction) / along)
        return direction
