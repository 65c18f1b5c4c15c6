"""The columns as the search sees them, centred and of length 1, with their correlations."""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.special import ndtri

from seatrial.core.parallel import thread_map

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]

RIDGE = 1e-10
"""Added to each variance, so that columns which sum to another still have a Cholesky factor."""
_CELLS_PER_SORT = 1 << 16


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


def standardise(columns: Floats, batches: list[Indices] | None, *, ranks: bool, jobs: int | None = None) -> None:
    """Centre (p, n) columns in each batch and scale them to length 1, in place. A constant column becomes zeros."""
    if batches is None and ranks:
        _normal_scores(columns, jobs)
    for rows in batches or []:
        part = np.ascontiguousarray(columns[:, rows])
        if ranks:
            _normal_scores(part, jobs)
        # Taking out one of its own values first leaves a constant column at exactly zero.
        part -= part[:, :1].copy()
        columns[:, rows] = part - part.mean(axis=1, keepdims=True)
    _unit_length(columns, batches is None)


@njit(cache=True, nogil=True, fastmath={"reassoc", "nnan", "nsz"}, error_model="numpy")
def _unit_length(columns: Floats, centre: bool) -> None:
    for index in range(len(columns)):
        column, size, total, squares = columns[index], 0.0, 0.0, 0.0
        first = column[0] if centre else 0.0
        for row in range(len(column)):
            column[row] -= first
            size += abs(column[row])
        if size == 0:
            continue
        # Squares of very large or very small numbers would leave the range of a float.
        scale = 1 / max(size, 1e-300)
        for row in range(len(column)):
            column[row] *= scale
            total += column[row]
        mean = total / len(column) if centre else 0.0
        for row in range(len(column)):
            squares += (column[row] - mean) ** 2
        scale = 1 / np.sqrt(squares)
        for row in range(len(column)):
            column[row] = (column[row] - mean) * scale


def _normal_scores(columns: Floats, jobs: int | None) -> None:
    """Replace each value by ndtri(average rank / (n + 1))."""
    count = columns.shape[1]
    by_half_rank, mask = ndtri(np.arange(2, 2 * count + 1) / (2 * count + 2)), (1 << count.bit_length()) - 1
    step = max(1, _CELLS_PER_SORT // count)

    def rank(start: int) -> None:
        part = columns[start : start + step]
        # Sorting values that carry their row in the lowest bits is several times faster than argsort.
        keys = part.view(np.int64) & ~mask
        keys |= np.arange(count)
        keys.view(np.float64).sort(axis=1)
        for index in np.flatnonzero(_write_scores(part, keys, mask, by_half_rank)):
            _write_scores(part[index : index + 1], part[index : index + 1].argsort(axis=1), mask, by_half_rank)

    thread_map(rank, range(0, len(columns), step), jobs=jobs)


@njit(cache=True, nogil=True)
def _write_scores(columns: Floats, keys: NDArray[np.int64], mask: int, by_half_rank: Floats) -> Flags:
    """Score each column that its keys put in order. Return the others, whose lowest bits mattered, untouched."""
    count = columns.shape[1]
    disordered, ordered = np.empty(len(columns), np.bool_), np.empty(count)
    for index in range(len(columns)):
        column, order, falls, ties = columns[index], keys[index], 0, 0
        for rank in range(count):
            ordered[rank] = column[np.uint64(order[rank] & mask)]
        for rank in range(count - 1):
            falls += ordered[rank + 1] < ordered[rank]
            ties += ordered[rank + 1] == ordered[rank]
        disordered[index] = falls > 0
        if falls == ties == 0:
            for rank in range(count):
                column[np.uint64(order[rank] & mask)] = by_half_rank[2 * rank]
        elif falls == 0:
            first = 0
            for last in range(count):
                if last + 1 == count or ordered[last + 1] != ordered[last]:
                    for tied in range(first, last + 1):
                        column[order[tied] & mask] = by_half_rank[first + last]
                    first = last + 1
    return disordered


@njit(cache=True, nogil=True)
def find_twins(correlations: Floats, twins: Indices) -> None:
    """Write, for each column that repeats an earlier one up to sign, which one that is."""
    for column in range(len(correlations)):
        row, earliest = correlations[column], column
        for earlier in range(column):
            earliest = min(earliest, earlier if abs(row[earlier]) > 1 - RIDGE else column)
        if earliest < column:
            twins[column] = earliest
