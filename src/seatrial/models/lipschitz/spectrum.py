"""Eigenvalue estimates. They choose multipliers and fill tables; no certified bound rests on them.

Like the sweep, they use SciPy's BLAS alone: NumPy ships another, and the two thread pools slow each other down.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy.linalg import blas, lapack

from seatrial.core.arrays import FloatArray

DENSE_UP_TO = 256
"""Wider matrices go to Lanczos."""
_CHECK_EVERY = 8
Operator = Callable[[FloatArray], FloatArray]


class Resident(Protocol):
    """A matrix that stays on a device. Vectors go to it, and come back, as arrays."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __len__(self) -> int: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray: ...
    def diagonal(self) -> FloatArray: ...
    def squared(self) -> "Resident": ...
    def times(self, columns: FloatArray, transposed: bool = False) -> FloatArray: ...


Matrix = FloatArray | Resident


def lanczos(
    apply: Operator, start: FloatArray, steps: int, tolerance: float = 0.0
) -> tuple[FloatArray, FloatArray, list[FloatArray]]:
    """Rising Ritz values, their vectors' coordinates, and the basis. Stops once the top one moves by `tolerance`."""
    basis = [start / blas.dnrm2(start)]
    diagonal: list[float] = []
    beside: list[float] = []
    top = 0.0
    while True:
        vector = apply(basis[-1])
        diagonal.append(blas.ddot(vector, basis[-1]))
        vector = blas.daxpy(basis[-1], vector, a=-diagonal[-1])
        if beside:
            vector = blas.daxpy(basis[-2], vector, a=-beside[-1])
        size = blas.dnrm2(vector)
        done = len(diagonal) == steps or size <= 1e-7 * max(diagonal)
        if done or (tolerance and len(diagonal) % _CHECK_EVERY == 0):
            values, coordinates, _ = lapack.dstev(diagonal, beside or [0.0])
            if done or values[-1] - top <= tolerance * values[-1]:
                return values, coordinates, basis
            top = values[-1]
        beside.append(size)
        basis.append(vector / size)


def top_eigenvalue(negated: Matrix, tolerance: float) -> float:
    """The largest eigenvalue of G, from the upper triangle of -G."""
    if len(negated) <= DENSE_UP_TO:
        return -float(lapack.dsyevd(np.asarray(negated), compute_v=False)[0][0])
    start = np.random.default_rng(0).normal(size=len(negated))
    return float(lanczos(lambda vector: gram_times(negated, vector), start, 400, tolerance)[0][-1])


def gram_times(negated: Matrix, vector: FloatArray) -> FloatArray:
    return blas.dsymv(-1.0, negated, vector) if isinstance(negated, np.ndarray) else -negated.times(vector)


def times(weight: Matrix, vector: FloatArray, *, transposed: bool = False) -> FloatArray:
    """weight @ vector in the weight's own precision, without a copy of it."""
    if not isinstance(weight, np.ndarray):
        return weight.times(vector, transposed)
    gemv = blas.sgemv if weight.dtype == np.float32 else blas.dgemv
    return gemv(1.0, weight.T, vector, trans=not transposed).astype(np.float64)


def strongest_output(weight: Matrix, steps: int, tolerance: float = 0.0) -> tuple[float, FloatArray]:
    """The spectral norm from below, and a unit vector near the top left singular one."""
    start = np.random.default_rng(0).normal(size=len(weight))
    values, coordinates, basis = lanczos(
        lambda vector: times(weight, times(weight, vector, transposed=True)), start, steps, tolerance
    )
    direction = np.einsum("k,kn->n", coordinates[:, -1], basis)
    return max(float(values[-1]), 0.0) ** 0.5, direction / blas.dnrm2(direction)


def spectral_norm(weight: Matrix) -> tuple[float, FloatArray | None]:
    """To rounding if a side is at most `DENSE_UP_TO`. Else to about four digits, with the vector that shows it."""
    if min(weight.shape) > DENSE_UP_TO:
        return strongest_output(weight, 400, 3e-3)
    negated = blas.dsyrk(-1.0, np.asarray(weight).T, trans=len(weight) <= weight.shape[1])
    return max(top_eigenvalue(negated, 0.0), 0.0) ** 0.5, None
