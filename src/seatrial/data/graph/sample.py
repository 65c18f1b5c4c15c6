"""Step 1: the columns as the search sees them, centred and of length 1, with their correlations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import ndtri

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

RIDGE = 1e-10
"""Added to each variance, so that columns which sum to another still have a Cholesky factor."""
_CELLS_PER_SORT = 1 << 18


@dataclass(frozen=True, slots=True)
class Sample:
    columns: Floats
    """(p, n)."""
    correlations: Floats
    leverage: Floats
    """Each row's leverage on the mean of its batch."""
    freedom: int
    """The rows, less one for each batch's mean."""
    logistic: Flags
    """The columns that are scored by logistic regression."""


def standardise(columns: Floats, batches: list[Indices] | None, *, ranks: bool) -> None:
    """Centre (p, n) columns in each batch and scale them to length 1, in place. A constant column becomes zeros."""
    centre = _normal_scores if ranks else _centre
    if not ranks:
        # Squares of very large or very small numbers leave the range of a float.
        columns /= np.maximum(np.maximum(columns.max(axis=1), -columns.min(axis=1)), 1e-300)[:, None]
    if batches is None:
        centre(columns)
    for rows in batches or []:
        part = np.ascontiguousarray(columns[:, rows])
        centre(part)
        columns[:, rows] = part
    lengths = np.sqrt(np.einsum("ij,ij->i", columns, columns))
    columns *= 1 / np.where(lengths > 0, lengths, 1)[:, None]


def _centre(columns: Floats) -> None:
    # Taking out one of its own values first leaves a constant column at exactly zero.
    columns -= columns[:, :1].copy()
    columns -= columns.mean(axis=1, keepdims=True)


def _normal_scores(columns: Floats) -> None:
    count = columns.shape[1]
    by_half_rank = ndtri(np.arange(2, 2 * count + 1) / (2 * count + 2))
    step = max(1, _CELLS_PER_SORT // count)
    for start in range(0, len(columns), step):
        part = columns[start : start + step]
        _write_scores(part, part.argsort(axis=1), by_half_rank)
    columns -= columns.mean(axis=1, keepdims=True)


@njit(cache=True, nogil=True)
def _write_scores(columns: Floats, orders: Indices, by_half_rank: Floats) -> None:
    count = columns.shape[1]
    for place in range(len(columns)):
        column, order, first = columns[place], orders[place], 0
        while first < count:
            last = first
            while last + 1 < count and column[order[last + 1]] == column[order[first]]:
                last += 1
            for tied in range(first, last + 1):
                column[order[tied]] = by_half_rank[first + last]
            first = last + 1


@njit(cache=True, nogil=True)
def find_twins(correlations: Floats, twins: NDArray[Any]) -> None:
    """Write, for each column that repeats an earlier one up to sign, which one that is."""
    for column in range(len(correlations)):
        for earlier in range(column):
            if abs(correlations[column, earlier]) > 1 - RIDGE:
                twins[column] = earlier
                break
