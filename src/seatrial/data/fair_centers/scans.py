"""Passes over many points.

Each compares *keys*: sums of squared or of absolute differences, which order pairs as their distances do. All add in
one order, without fused or reordered arithmetic, so a pair has the same key to the last bit in every pass.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]


def by_column(points: Floats) -> Floats:
    """The (d, n) layout in which one point meets many at vector speed."""
    return np.array(points.T, order="C")


@njit(cache=True, nogil=True, inline="always")
def _key(left: Floats, row: int, right: Floats, other: int, squared: bool) -> float:
    total = 0.0
    for axis in range(left.shape[1]):
        step = left[row, axis] - right[other, axis]
        total += step * step if squared else abs(step)
    return total


@njit(cache=True, nogil=True, inline="always")
def _keys(points: Floats, row: int, columns: Floats, squared: bool, keys: Floats) -> None:
    for other in range(len(keys)):
        keys[other] = 0.0
    for axis in range(points.shape[1]):
        value = points[row, axis]
        for other in range(len(keys)):
            step = value - columns[axis, other]
            keys[other] += step * step if squared else abs(step)


@njit(cache=True, nogil=True)
def farthest(points: Floats, centers: Floats, squared: bool, ceilings: Floats, seen: NDArray[np.int32]) -> int:
    """The point farthest from a growing list of centers. Its entry of `ceilings` is its exact key.

    A point's ceiling is its key to the first `seen` centers. Only one that could still be the farthest meets more.
    """
    best, best_key = 0, -1.0
    for row in range(len(points)):
        while ceilings[row] > best_key and seen[row] < len(centers):
            ceilings[row] = min(ceilings[row], _key(points, row, centers, seen[row], squared))
            seen[row] += 1
        if ceilings[row] > best_key:
            best, best_key = row, ceilings[row]
    return best


@njit(cache=True, nogil=True)
def assign(points: Floats, centers: Floats, columns: Floats, squared: bool, enough: float, owners: Rows) -> Floats:
    """Move each point's owner to its nearest center, unless the present one is within `enough`. Returns the keys."""
    found, keys = np.empty(len(points)), np.empty(len(centers))
    for row in range(len(points)):
        owner = owners[row]
        least = _key(points, row, centers, owner, squared)
        if least > enough:
            _keys(points, row, columns, squared, keys)
            for center in range(len(keys)):
                if keys[center] < least:
                    owner, least = center, keys[center]
        owners[row], found[row] = owner, least
    return found


def nearest(points: Floats, centers: Floats, squared: bool) -> tuple[Rows, Floats]:
    """Each point's nearest center, the first of equals, and its key."""
    owners = np.zeros(len(points), dtype=np.int64)
    return owners, assign(points, centers, by_column(centers), squared, -1.0, owners)


@njit(cache=True, nogil=True)
def nearest_of_types(points: Floats, types: Rows, columns: Floats, squared: bool, least: Floats, rows: Rows) -> None:
    """Lower `least[type, pivot]` to the key of that type's nearest point, and note the point in `rows`."""
    keys = np.empty(columns.shape[1])
    for row in range(len(points)):
        _keys(points, row, columns, squared, keys)
        kind, nearer = types[row], 0
        for pivot in range(len(keys)):
            nearer += keys[pivot] < least[kind, pivot]
        if nearer:
            for pivot in range(len(keys)):
                if keys[pivot] < least[kind, pivot]:
                    least[kind, pivot], rows[kind, pivot] = keys[pivot], row


@njit(cache=True, nogil=True)
def nearest_allowed(
    points: Floats, types: Rows, allowed: NDArray[np.bool_], taken: NDArray[np.bool_], to: Floats, squared: bool
) -> int:
    """The point of an allowed type, not yet taken, that is nearest to the one row of `to`."""
    best, least = -1, np.inf
    for row in range(len(points)):
        if allowed[types[row]] and not taken[row]:
            key = _key(points, row, to, 0, squared)
            if key < least:
                best, least = row, key
    return best


@njit(cache=True, nogil=True)
def weight_within(points: Floats, columns: Floats, weights: Rows, squared: bool, limit: float) -> Rows:
    """For each point, the total weight of the others within `limit` of it. Whole weights make the sums exact."""
    totals, keys = np.empty(len(points), dtype=np.int64), np.empty(len(weights))
    for row in range(len(points)):
        _keys(points, row, columns, squared, keys)
        total = 0
        for other in range(len(keys)):
            total += weights[other] * (keys[other] <= limit)
        totals[row] = total
    return totals


@njit(cache=True, nogil=True)
def neighbours(points: Floats, columns: Floats, squared: bool, limit: float) -> tuple[Rows, NDArray[np.int32]]:
    """The others within `limit` of each point, as the row pointers and the indices of a sparse matrix."""
    others = columns.shape[1]
    starts, keys = np.zeros(len(points) + 1, dtype=np.int64), np.empty(others)
    # Pages that are never written cost no memory.
    found, count = np.empty(len(points) * others + 1, dtype=np.int32), 0
    for row in range(len(points)):
        _keys(points, row, columns, squared, keys)
        for other in range(others):
            found[count] = other
            count += keys[other] <= limit
        starts[row + 1] = count
    return starts, found[:count]
