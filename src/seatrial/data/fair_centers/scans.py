"""Passes over many points.

Each compares *keys*: sums of squared or of absolute differences, which order pairs as their distances do. All add in
one order, without fused or reordered arithmetic, so a pair has the same key to the last bit in every pass.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]
_BLOCK = 256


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
    # Four axes a sweep keep the running sum in a register.
    whole = points.shape[1] // 4 * 4
    for axis in range(0, whole, 4):
        a, b, c, d = points[row, axis], points[row, axis + 1], points[row, axis + 2], points[row, axis + 3]
        for other in range(len(keys)):
            e, f = a - columns[axis, other], b - columns[axis + 1, other]
            g, h = c - columns[axis + 2, other], d - columns[axis + 3, other]
            if squared:
                keys[other] = keys[other] + e * e + f * f + g * g + h * h
            else:
                keys[other] = keys[other] + abs(e) + abs(f) + abs(g) + abs(h)
    for axis in range(whole, points.shape[1]):
        value = points[row, axis]
        for other in range(len(keys)):
            step = value - columns[axis, other]
            keys[other] += step * step if squared else abs(step)


@njit(cache=True, nogil=True)
def paired_keys(points: Floats, centers: Floats, owners: Rows, squared: bool) -> Floats:
    """The key of each point to its owner among the centers."""
    keys = np.empty(len(points))
    for row in range(len(points)):
        keys[row] = _key(points, row, centers, owners[row], squared)
    return keys


@njit(cache=True, nogil=True)
def farthest(points: Floats, centers: Floats, squared: bool, ceilings: Floats, seen: NDArray[np.int32]) -> int:
    """The point farthest from a growing list of centers. Its entry of `ceilings` is its exact key.

    A point's ceiling is its key to the first `seen` centers. Only one that could still be the farthest meets more.
    """
    best, best_key = 0, -1.0
    for row in range(len(points)):
        ceiling = ceilings[row]
        if ceiling > best_key:
            met = seen[row]
            while ceiling > best_key and met < len(centers):
                ceiling = min(ceiling, _key(points, row, centers, met, squared))
                met += 1
            ceilings[row], seen[row] = ceiling, met
            if ceiling > best_key:
                best, best_key = row, ceiling
    return best


@njit(cache=True, nogil=True)
def assign(points: Floats, centers: Floats, columns: Floats, squared: bool, enough: float, owners: Rows) -> Floats:
    """Move each point's owner to its nearest center, unless the present one is within `enough`. Returns the keys."""
    least_keys, keys = np.empty(len(points)), np.empty(len(centers))
    for row in range(len(points)):
        owner = owners[row]
        least = _key(points, row, centers, owner, squared)
        if least > enough:
            _keys(points, row, columns, squared, keys)
            for center in range(len(keys)):
                if keys[center] < least:
                    owner, least = center, keys[center]
        owners[row], least_keys[row] = owner, least
    return least_keys


@njit(cache=True, nogil=True, inline="always")
def _block(points: Floats, start: int, columns: Floats) -> int:
    """Copy the next rows into `columns`, where a few others meet them at vector speed. Returns how many."""
    size = min(columns.shape[1], len(points) - start)
    for index in range(size):
        for axis in range(points.shape[1]):
            columns[axis, index] = points[start + index, axis]
    return size


@njit(cache=True, nogil=True)
def nearest(points: Floats, centers: Floats, squared: bool) -> tuple[Rows, Floats]:
    """Each point's nearest center, the first of equals, and its key."""
    owners, least_keys = np.empty(len(points), dtype=np.int64), np.empty(len(points))
    columns, keys = np.zeros((points.shape[1], _BLOCK)), np.empty(_BLOCK)
    best, least = np.empty(_BLOCK, dtype=np.int64), np.empty(_BLOCK)
    for start in range(0, len(points), _BLOCK):
        size = _block(points, start, columns)
        for center in range(len(centers)):
            _keys(centers, center, columns, squared, keys)
            for index in range(_BLOCK):
                nearer = (center == 0) | (keys[index] < least[index])
                best[index] = center if nearer else best[index]
                least[index] = keys[index] if nearer else least[index]
        for index in range(size):
            owners[start + index], least_keys[start + index] = best[index], least[index]
    return owners, least_keys


@njit(cache=True, nogil=True)
def nearest_of_types(points: Floats, types: Rows, pivots: Floats, squared: bool, least: Floats, rows: Rows) -> None:
    """Lower `least[pivot, type]` to the key of that type's nearest point, and note the point in `rows`."""
    columns, keys, ceilings = np.zeros((points.shape[1], _BLOCK)), np.empty(_BLOCK), np.empty(len(pivots))
    for pivot in range(len(pivots)):
        ceilings[pivot] = np.inf
    for start in range(0, len(points), _BLOCK):
        size = _block(points, start, columns)
        for pivot in range(len(pivots)):
            _keys(pivots, pivot, columns, squared, keys)
            # Soon, few blocks hold a point nearer than the farthest of the types.
            ceiling, nearer = ceilings[pivot], 0
            for index in range(_BLOCK):
                nearer += keys[index] < ceiling
            if nearer:
                for index in range(size):
                    kind = types[start + index]
                    if keys[index] < least[pivot, kind]:
                        least[pivot, kind], rows[pivot, kind] = keys[index], start + index
                ceilings[pivot] = 0.0
                for kind in range(least.shape[1]):
                    ceilings[pivot] = max(ceilings[pivot], least[pivot, kind])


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
    near, count = np.empty(len(points) * others + 1, dtype=np.int32), 0
    for row in range(len(points)):
        _keys(points, row, columns, squared, keys)
        for other in range(others):
            near[count] = other
            count += keys[other] <= limit
        starts[row + 1] = count
    return starts, near[:count]


@njit(cache=True, nogil=True)
def standardise(points: FloatArray, origin: Floats, spread: Floats, scaled: Floats) -> None:
    """NumPy broadcasts slowly along rows as short as these."""
    for row in range(len(points)):
        for axis in range(len(origin)):
            scaled[row, axis] = (points[row, axis] - origin[axis]) / spread[axis]
