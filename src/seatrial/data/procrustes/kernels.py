"""The two loops that NumPy cannot express. Only large clouds import this module."""

import heapq

import numpy as np
from numba import njit
from numpy.typing import NDArray

from seatrial.data.procrustes.transform import Floats, Rows

_RUN = 64


@njit(cache=True, nogil=True)
def keep_least(scores: NDArray[np.float32], first: int, least: NDArray[np.float32], columns: Rows) -> None:
    """Merge a tile of scores, whose columns count from `first`, into each row's sorted `least`."""
    last = least.shape[1] - 1
    for row in range(len(scores)):
        bar = least[row, last]
        for start in range(0, scores.shape[1], _RUN):
            run = scores[row, start : start + _RUN]
            # Nearly every run has nothing under the bar, and this test has no branch, so it is vectorised.
            hit = False
            for at in range(len(run)):
                hit |= run[at] < bar
            if not hit:
                continue
            for at in range(len(run)):
                if run[at] < bar:
                    index = last
                    while index and least[row, index - 1] > run[at]:
                        least[row, index], columns[row, index] = least[row, index - 1], columns[row, index - 1]
                        index -= 1
                    least[row, index], columns[row, index] = run[at], first + start + at
                    bar = least[row, last]


@njit(cache=True, nogil=True)
def augment(
    waiting: Rows,
    spans: Rows,
    columns: NDArray[np.int32],
    costs: Floats,
    skip_costs: Floats,
    held: Rows,
    owners: Rows,
    prices: Floats,
) -> None:
    """Add the `waiting` rows to a least-cost matching, each by a shortest augmenting path.

    Row i may take one of `columns[spans[i, 0]:spans[i, 1]]`, at its cost, or none at `skip_costs[i]`. `held` is each
    row's edge and `owners` each column's row, or -1. `prices` are the dual variables that keep the matching optimal.
    """
    reach = np.full(len(owners), np.inf)
    from_row, by_edge = np.empty(len(owners), np.intp), np.empty(len(owners), np.intp)
    touched = np.empty(len(owners), np.intp)
    settled = np.zeros(len(owners), np.bool_)
    heap = [(0.0, 0)]
    for source in waiting:
        heap.clear()
        row, base, count = source, 0.0, 0
        length, skipping, end = np.inf, -1, -1
        while row >= 0:
            if base + skip_costs[row] < length:
                length, skipping, end = base + skip_costs[row], row, -1
            for edge in range(spans[row, 0], spans[row, 1]):
                if base + costs[edge] > length:
                    break  # A row's edges are sorted, and no price is negative.
                column = int(np.intp(columns[edge]))
                distance = base + costs[edge] + prices[column]
                if distance > length or distance >= reach[column] or settled[column]:
                    continue
                if reach[column] == np.inf:
                    touched[count] = column
                    count += 1
                reach[column], from_row[column], by_edge[column] = distance, row, edge
                if owners[column] >= 0:
                    heapq.heappush(heap, (distance, column))
                elif distance < length or end < 0:
                    length, end = distance, column
            row = -1
            while row < 0 and len(heap) and heap[0][0] < length:
                distance, column = heapq.heappop(heap)
                if not settled[column]:
                    settled[column] = True
                    row = owners[column]
                    base = distance - costs[held[row]] - prices[column]
        for at in range(count):
            column = touched[at]
            if settled[column]:
                prices[column] += max(0.0, length - reach[column])
            reach[column], settled[column] = np.inf, False
        if end < 0 and skipping != source:
            end, held[skipping] = columns[held[skipping]], -1
        while end >= 0:
            row = from_row[end]
            owners[end], given_up, held[row] = row, held[row], by_edge[end]
            end = columns[given_up] if given_up >= 0 else -1
