"""One figure for an edge from the regressions at its two ends, and which edges fall short."""

import math

import numpy as np
from numba import njit

from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices

# A node with many neighbours may lose one in this many at a time; a refit for each would take too long.
_NEIGHBOURS_PER_DROP = 16


@njit(cache=True, nogil=True, error_model="numpy")
def pool(
    ends: Indices,
    others: Indices,
    alive: Flags,
    noise: Floats,
    slope: Floats,
    spread: Floats,
    fit: Floats,
    cost: Floats,
    evidence: Floats,
    trust: Floats,
) -> None:
    """Write each edge's `evidence`, and the `trust` in each end's estimate of it. `ends` is (edges, 2).

    End i sees A times as much of j's variance as j's own regression leaves, and end j sees B times as much of i's.
    Their estimates of the partial correlation then have variances 1/A and 1/B and covariance 1/AB, in units of 1/n,
    so least squares weighs them A - 1 to B - 1. A leaf therefore decides its edge to a hub, which can hardly see it.
    """
    for edge in range(len(ends)):
        if not alive[ends[edge, 0]]:
            continue
        total, variance, product, weights = 0.0, 0.0, 2.0, 0.0
        for side in range(2):
            end, mate = ends[edge, side], ends[edge, 1 - side]
            left = noise[others[end]] + slope[mate] ** 2 * spread[mate]
            sight = max(spread[end] / max(left, RIDGE), 1 + 1e-6)
            total += (sight - 1) * math.copysign(math.sqrt(fit[end] / cost[end] / sight), slope[end])
            variance += (sight - 1) ** 2 / sight
            product *= (sight - 1) / sight
            trust[end] = sight - 1
            weights += sight - 1
        evidence[edge] = total**2 / (variance + product)
        for side in range(2):
            trust[ends[edge, side]] /= weights


@njit(cache=True, nogil=True)
def drop_weakest(worst_first: Indices, ends: Indices, others: Indices, alive: Flags, degree: Indices) -> Indices:
    """Drop each of the edges that is the worst at both its nodes, and return the nodes that lost one.

    The others wait for a refit: of two neighbours that say the same, both look useless until one has gone.
    """
    seen, touched = np.zeros(len(degree), np.intp), np.zeros(len(degree), np.intp)
    for edge in worst_first:
        first, second = others[ends[edge, 0]], others[ends[edge, 1]]
        if (
            seen[first] <= degree[first] // _NEIGHBOURS_PER_DROP
            and seen[second] <= degree[second] // _NEIGHBOURS_PER_DROP
        ):
            alive[ends[edge, 0]] = alive[ends[edge, 1]] = False
            touched[first] += 1
            touched[second] += 1
        seen[first] += 1
        seen[second] += 1
    size = 0
    for node in range(len(degree)):
        degree[node] -= touched[node]
        if touched[node]:
            seen[size] = node
            size += 1
    return seen[:size]
