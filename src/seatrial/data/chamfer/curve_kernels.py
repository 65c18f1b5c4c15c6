"""Loops over points in a few dimensions, sorted along the Morton curve. Importing this loads numba.

`axes` is a tuple with an entry for each column. Its length is part of its type, so loops over columns unroll.
The kernels allocate nothing and index by hand, which keeps their compilation short.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Reals = NDArray[Any]
Integers = NDArray[np.int64]
Axes = tuple[float, ...]
_LEAF = 32
_WINDOW = 8
_STRIDE = 4
kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz", "nnan"})


@kernel
def curve_keys(
    points: Reals, axes: Axes, scale: float, top: float, spread: Integers, shift: int, keys: Integers
) -> None:
    """Each row's position on the curve, above its row number. `axes` is the grid's corner."""
    for row in range(len(points)):
        code = 0
        for axis in range(len(axes)):
            index = (points[row, axis] - axes[axis]) * scale
            code |= spread[np.uint64(np.int64(0.0 if index < 0 else top if index > top else index))] << axis
        keys[row] = code << shift | row


@kernel
def deal(
    points: Reals, keys: Integers, axes: Axes, bit: int, ends: Integers, dealt_points: Reals, dealt_keys: Integers
) -> None:
    """One pass of a radix sort, by the digit of the keys that starts at `bit`. `ends` gets each digit's last row."""
    mask, total = len(ends) - 1, 0
    for digit in range(len(ends)):
        ends[digit] = 0
    for row in range(len(keys)):
        ends[np.uint64(keys[row] >> bit & mask)] += 1
    for digit in range(len(ends)):
        ends[digit], total = total, total + ends[digit]
    for row in range(len(keys)):
        pile = np.uint64(keys[row] >> bit & mask)
        index = np.uint64(ends[pile])
        ends[pile] += 1
        dealt_keys[index] = keys[row]
        for axis in range(len(axes)):
            dealt_points[index, axis] = points[row, axis]


@kernel
def sort_piles(
    points: Reals,
    keys: Integers,
    axes: Axes,
    bit: int,
    digit: int,
    ends: Integers,
    counts: Integers,
    spare_points: Reals,
    spare_keys: Integers,
) -> None:
    """Sort each pile that `deal` made by the two digits from `bit` up."""
    start = 0
    for end in ends:
        if end - start > 1:
            pile, its_keys = points[start:end], keys[start:end]
            deal(pile, its_keys, axes, bit, counts, spare_points, spare_keys)
            deal(spare_points, spare_keys[: end - start], axes, bit + digit, counts, pile, its_keys)
        start = end


@kernel
def _between(first: Reals, i: int, second: Reals, j: int, axes: Axes, p: float | None) -> float:
    """The p-th power of a distance. `None` stands for 2, and compiles to a loop with no branch."""
    total = 0.0
    for axis in range(len(axes)):
        gap = first[np.uint64(i), axis] - second[np.uint64(j), axis]
        total += gap * gap if p is None else abs(gap) if p == 1 else abs(gap) ** p
    return total


@kernel
def _to_box(points: Reals, i: int, boxes: Reals, node: int, axes: Axes, p: float | None) -> float:
    total = 0.0
    for axis in range(len(axes)):
        value = points[np.uint64(i), axis]
        below, above = boxes[np.uint64(node), 0, axis] - value, value - boxes[np.uint64(node), 1, axis]
        gap = below if below > above else above
        gap = gap if gap > 0 else 0.0
        total += gap * gap if p is None else gap if p == 1 else gap**p
    return total


@kernel
def window_bounds(
    points: Reals,
    keys: Integers,
    reference: Reals,
    theirs: Integers,
    index: int,
    axes: Axes,
    p: float | None,
    out: Reals,
) -> None:
    """The best of the reference rows around each point's index on the curve. `index` is the first point's."""
    width = _WINDOW if len(theirs) > _WINDOW else len(theirs)
    for i in range(len(keys)):
        # The first steps are counted without a branch, which would be mispredicted at almost every point.
        if index + _STRIDE <= len(theirs):
            passed = 0
            for step in range(_STRIDE):
                passed += theirs[np.uint64(index + step)] < keys[i]
            index += passed
        while index < len(theirs) and theirs[np.uint64(index)] < keys[i]:
            index += 1
        start = index - width // 2 if index > width // 2 else 0
        start = start if start + width < len(theirs) else len(theirs) - width
        best = np.inf
        for j in range(start, start + width):
            power = _between(points, i, reference, j, axes, p)
            best = power if power < best else best
        out[i] = best


@kernel
def grow(points: Reals, keys: Integers, shift: int, axes: Axes, stack: Integers, nodes: Integers, boxes: Reals) -> None:
    """A tree of boxes over sorted points. A node is its first row, its end and its first child or 0.

    A node splits at the highest bit in which its codes differ. Where the grid is too coarse for that, it splits
    across its widest side, and its rows change places.
    """
    nodes[0, 0], nodes[0, 1], stack[0], count, height = 0, len(points), 0, 1, 1
    while height:
        height -= 1
        node = stack[height]
        start, end = nodes[node, 0], nodes[node, 1]
        differing, cut = (keys[start] ^ keys[end - 1]) >> shift, start
        if end - start > _LEAF and differing:
            last = end - 1
            while last - cut > 1:
                middle = (cut + last) >> 1
                if (keys[middle] ^ keys[start]) < (keys[middle] ^ keys[end - 1]):
                    cut = middle
                else:
                    last = middle
            cut = last
        else:
            widest, width = 0, 0.0
            for axis in range(len(axes)):
                low = high = points[start, axis]
                for row in range(start + 1, end):
                    value = points[np.uint64(row), axis]
                    low, high = min(low, value), max(high, value)
                boxes[node, 0, axis], boxes[node, 1, axis] = low, high
                if high - low > width:
                    widest, width = axis, high - low
            if width == 0:
                nodes[node, 1] = start + 1  # One row stands for all its copies.
            elif end - start > _LEAF:
                wall = boxes[node, 0, widest] + width / 2
                wall = wall if wall < boxes[node, 1, widest] else boxes[node, 0, widest]
                for row in range(start, end):
                    if points[row, widest] <= wall:
                        keys[row], keys[cut] = keys[cut], keys[row]
                        for axis in range(len(axes)):
                            points[row, axis], points[cut, axis] = points[cut, axis], points[row, axis]
                        cut += 1
        nodes[node, 2] = 0
        if cut > start:
            nodes[node, 2] = count
            nodes[count, 0], nodes[count, 1], nodes[count + 1, 0], nodes[count + 1, 1] = start, cut, cut, end
            stack[height], stack[height + 1] = count + 1, count
            count, height = count + 2, height + 2
    for parent in range(count - 1, -1, -1):
        child = nodes[parent, 2]
        for axis in range(len(axes) if child else 0):
            boxes[parent, 0, axis] = min(boxes[child, 0, axis], boxes[child + 1, 0, axis])
            boxes[parent, 1, axis] = max(boxes[child, 1, axis], boxes[child + 1, 1, axis])


@kernel
def search(
    points: Reals,
    reference: Reals,
    nodes: Integers,
    boxes: Reals,
    axes: Axes,
    p: float | None,
    stack: Integers,
    gaps: Reals,
    powers: Reals,
    neighbours: Integers,
) -> None:
    """Each point's nearest reference row, and the p-th power of its distance. The stacks hold a node a level."""
    nearest = 0
    for i in range(len(points)):
        # The point before is close by on the curve, so its neighbour already rules out most of the tree.
        best = _between(points, i, reference, nearest, axes, p)
        stack[0], gaps[0], height = 0, 0.0, 1
        while height:
            height -= 1
            node, gap = stack[height], gaps[height]
            while gap < best:
                child = nodes[np.uint64(node), 2]
                if not child:
                    for j in range(nodes[node, 0], nodes[node, 1]):
                        power = _between(points, i, reference, j, axes, p)
                        if power < best:
                            best, nearest = power, j
                    break
                left, right = _to_box(points, i, boxes, child, axes, p), _to_box(points, i, boxes, child + 1, axes, p)
                turn = right < left
                node, gap = child + turn, right if turn else left
                stack[height], gaps[height] = child + 1 - turn, left if turn else right
                height += gaps[height] < best
        powers[i], neighbours[i] = best, nearest
