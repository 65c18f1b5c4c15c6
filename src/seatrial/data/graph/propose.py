"""Step 2: each column proposes neighbours by forward selection, on the correlations alone."""

import math

import numpy as np
from numba import njit

from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices

# A pair of neighbours can each hide the other, so the search looks past steps that do not pay.
_PATIENCE = 3
_EXPLAINED = 100 * RIDGE


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def propose(nodes: Indices, correlations: Floats, freedom: int, bar: float, proposed: Flags) -> None:
    """Mark, above the diagonal of `proposed`, the columns that each node takes while a step is worth `bar`."""
    count = len(correlations)
    most = min(count, int(freedom / max(2.0, math.log(freedom))))
    basis, taken = np.empty((most, count)), np.empty(most, np.intp)
    covariance, variance, worth = np.empty(count), np.empty(count), np.empty(count)
    for node in nodes:
        for column in range(count):
            covariance[column], variance[column] = correlations[node, column], 1.0
        variance[node] = 0.0
        balance, kept = 0.0, 0
        for size in range(most):
            chosen = taken[size] = _most_useful(covariance, variance, worth)
            if worth[chosen] == 0 or covariance[node] < _EXPLAINED:
                break
            left = max(covariance[node] - worth[chosen], RIDGE)
            balance += (freedom - size - 1.5) * math.log(covariance[node] / left) - bar
            if balance > 0:
                balance, kept = 0.0, size + 1
            elif size + 1 == kept + _PATIENCE:
                break
            _take_out(chosen, correlations[chosen], basis, size, covariance, variance)
        for step in range(kept):
            proposed[min(node, taken[step]), max(node, taken[step])] = True


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _most_useful(covariance: Floats, variance: Floats, worth: Floats) -> int:
    for column in range(len(worth)):
        fall = covariance[column] ** 2 / max(variance[column], _EXPLAINED)
        worth[column] = fall if variance[column] > _EXPLAINED else 0.0
    # Floats that are not negative order as their bits do, and a maximum of integers is vectorised.
    bits, top = worth.view(np.int64), 0
    for column in range(len(bits)):
        top = max(top, bits[column])
    chosen = 0
    while bits[chosen] != top:
        chosen += 1
    return chosen


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _take_out(chosen: int, with_chosen: Floats, basis: Floats, size: int, covariance: Floats, variance: Floats) -> None:
    """One Gram-Schmidt step: remove what `chosen` explains from every column's variance and covariance."""
    direction = basis[size]
    for column in range(len(direction)):
        direction[column] = with_chosen[column]
    for step in range(size):
        earlier, overlap = basis[step], basis[step, chosen]
        for column in range(len(direction)):
            direction[column] -= overlap * earlier[column]
    scale = 1 / math.sqrt(max(variance[chosen], _EXPLAINED))
    along = covariance[chosen] * scale
    for column in range(len(direction)):
        direction[column] *= scale
        covariance[column] -= along * direction[column]
        variance[column] -= direction[column] ** 2
