"""A k-d tree over any number of columns, whose queries count their work. Importing this loads numba."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Reals = NDArray[Any]
Integers = NDArray[np.int64]
DEEPEST = 96
_NODE_WORK = 24
"""A step down the tree, in the unit of work: the time that one column of one pair takes."""
_ROW_WORK = 8
_LEAF = 12
_SAMPLE = 6
kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz", "nnan", "reassoc"})


@kernel
def _widest(points: Reals, order: Integers, start: int, end: int, step: int, low: Reals, high: Reals) -> int:
    """The column in which every `step`-th of these rows spreads most. `low` and `high` get their box."""
    for axis in range(len(low)):
        low[axis] = high[axis] = points[order[start], axis]
    for index in range(start + step, end, step):
        row = np.uint64(order[index])
        for axis in range(len(low)):
            low[axis], high[axis] = min(low[axis], points[row, axis]), max(high[axis], points[row, axis])
    widest, width = 0, 0.0
    for axis in range(len(low)):
        if high[axis] - low[axis] > width:
            widest, width = axis, high[axis] - low[axis]
    return widest


@kernel
def grow(points: Reals, order: Integers, nodes: Integers, walls: Reals, low: Reals, high: Reals) -> None:
    """A node is its run of `order`, its first child or 0, and the column that splits it (until then, its depth).

    Its walls are the highest value on the left and the lowest on the right.
    """
    nodes[0, 0], nodes[0, 1], nodes[0, 3], node, count = 0, len(points), 0, 0, 1
    while node < count:
        start, end, depth = nodes[node, 0], nodes[node, 1], nodes[node, 3]
        nodes[node, 2] = 0
        if end - start > _LEAF and depth < DEEPEST:
            axis = _widest(points, order, start, end, (end - start) // _SAMPLE, low, high)
            if low[axis] == high[axis]:
                axis = _widest(points, order, start, end, np.int64(1), low, high)
            if low[axis] == high[axis]:
                nodes[node, 1] = start + 1  # One row stands for all its copies.
            else:
                wall = low[axis] / 2 + high[axis] / 2
                wall = wall if low[axis] <= wall < high[axis] else low[axis]
                cut, left, right = start, low[axis], high[axis]
                for index in range(start, end):
                    row = order[np.uint64(index)]
                    value = np.float64(points[np.uint64(row), np.uint64(axis)])
                    order[np.uint64(index)], order[np.uint64(cut)] = order[np.uint64(cut)], row
                    below = value <= wall
                    left, right = max(left, value if below else left), min(right, right if below else value)
                    cut += below
                nodes[node, 2], nodes[node, 3], walls[node, 0], walls[node, 1] = count, axis, left, right
                nodes[count, 0], nodes[count, 1], nodes[count + 1, 0], nodes[count + 1, 1] = start, cut, cut, end
                nodes[count, 3] = nodes[count + 1, 3] = depth + 1
                count += 2
        node += 1


@kernel
def _power(gap: float, p: float | None) -> float:
    """`None` stands for 2, and compiles to a loop with no branch."""
    return gap * gap if p is None else abs(gap) if p == 1 else abs(gap) ** p


@kernel
def search(
    points: Reals,
    reference: Reals,
    order: Integers,
    nodes: Integers,
    walls: Reals,
    p: float | None,
    limit: float,
    budget: int,
    stack: Integers,
    saved: Reals,
    offsets: Reals,
    powers: Reals,
    neighbours: Integers,
) -> int:
    """Each point's nearest reference row and the p-th power of its distance. Returns the work done.

    The row is -1 where no power is under `limit`, or where the work passed `budget`.
    `offsets` holds each column's part of the distance to the present cell. An entry of the stack is a node, a
    column, that column's offset and the node's distance; node -1 only restores an offset.
    """
    columns, all_work = points.shape[1], 0
    for i in range(len(points)):
        for axis in range(columns):
            offsets[axis] = 0.0
        best, nearest, work, height = limit, -1, 0, 1
        stack[0, 0], stack[0, 1], saved[0, 0], saved[0, 1] = 0, 0, 0.0, 0.0
        while height:
            height -= 1
            node, axis, offset, gap = stack[height, 0], stack[height, 1], saved[height, 0], saved[height, 1]
            if node < 0:
                offsets[axis] = offset
            if node < 0 or gap >= best:
                continue
            stack[height, 0], saved[height, 0], offsets[axis] = -1, offsets[axis], offset
            height += 1
            while nodes[np.uint64(node), 2]:
                child, axis = nodes[np.uint64(node), 2], nodes[np.uint64(node), 3]
                value = points[i, np.uint64(axis)]
                past_left, before_right = value - walls[np.uint64(node), 0], walls[np.uint64(node), 1] - value
                turn = before_right < past_left
                offset = _power(max(past_left, before_right), p)
                far = gap + (offset - offsets[np.uint64(axis)])
                top = np.uint64(height)
                stack[top, 0], stack[top, 1], saved[top, 0], saved[top, 1] = child + 1 - turn, axis, offset, far
                node, height, work = child + turn, height + (far < best), work + _NODE_WORK
            work += (nodes[node, 1] - nodes[node, 0]) * (columns + _ROW_WORK)
            if work > budget:
                nearest, work = -1, budget
                break
            for index in range(nodes[node, 0], nodes[node, 1]):
                row, power = order[np.uint64(index)], 0.0
                for column in range(columns):
                    power += _power(np.float64(points[i, column]) - np.float64(reference[np.uint64(row), column]), p)
                if power < best:
                    best, nearest = power, row
        powers[i], neighbours[i], all_work = best, nearest, all_work + work
    return all_work
