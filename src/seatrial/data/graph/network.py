"""A graph under search, with every node's regression on its neighbours kept up to date."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from seatrial.core.parallel import limit_threads, thread_map, worker_count
from seatrial.data.graph.regression import leave_one_out, regress, weigh_neighbours
from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices, Sample

# Multiplications below which threads take longer to start than they save.
_WORTH_THREADS = 5e6
_WORTH_BLAS_THREADS = 1e9
# A node with many neighbours may lose one in this many at a time; a refit for each would take too long.
_NEIGHBOURS_PER_DROP = 16


class Network:
    """Each edge has two ends: its place in the regression of either node. A node's ends lie side by side."""

    def __init__(self, sample: Sample, pairs: Indices, jobs: int | None) -> None:
        self.sample, self.pairs, self.jobs = sample, pairs, jobs
        nodes, size = len(sample.columns), pairs.size
        order = np.argsort(pairs.ravel(), kind="stable")
        self.owners, self.others = pairs.ravel()[order], pairs[:, ::-1].ravel()[order]
        self.ends = np.empty(pairs.shape, np.intp)
        self.ends.ravel()[order] = np.arange(size)
        self.degree = np.bincount(self.owners, minlength=nodes)
        self.starts = np.concatenate([[0], self.degree.cumsum()])
        self.alive = np.ones(size, bool)
        self.noise, self.cost, self.evidence = np.ones(nodes), np.ones(size), np.zeros(len(pairs))
        self.slope, self.spread, self.fit, self.trust, self.logit_slope = np.zeros((5, size))
        # The kernels write into these arrays in place.
        self._graph = self.starts, self.others, self.alive
        self._fits = self.noise, self.slope, self.spread, self.fit
        self._stale = self.degree > 0
        self._regress(np.flatnonzero(self._stale))

    @property
    def kept(self) -> Flags:
        """Which of `pairs` are still edges."""
        return self.alive[self.ends[:, 0]]

    def prune(self, bar: float) -> None:
        """Drop edges, the weakest first, until each one's evidence is over `bar`.

        The rows are read only when the correlations alone have nothing more to drop, and only for nodes that changed.
        """
        while True:
            self._pool()
            weak = np.flatnonzero((self.evidence <= bar) & self.kept)
            if len(weak):
                worst_first = weak[self.evidence[weak].argsort()]
                touched = drop_weakest(worst_first, self.ends, self.others, self.alive, self.degree)
                self._regress(touched)
                self._stale[touched] = True
            elif self._stale.any():
                self._cross_validate(self._stale & (self.degree > 0) & (self.noise > 0))
                self._stale[:] = False
            else:
                return

    def partial_correlations(self) -> Floats:
        """For each kept edge, the correlation of its two columns with all the others held fixed."""
        owners, others, noise = self.owners, self.others, self.noise
        if (crowded := noise == 0).any():
            # A row of the precision matrix times a column of the correlations is 1, which gives the missing diagonal.
            shares = self.alive * self.slope * self.sample.correlations[owners, others]
            precision = 1 + np.bincount(others, shares / np.maximum(noise[owners], RIDGE), len(noise))
            noise = np.where(crowded, 1 / np.maximum(precision, 1), noise)
        return np.clip(self._pooled(self.slope * np.sqrt(noise[others] / noise[owners])), -1, 1)

    def couplings(self) -> Floats:
        """For each kept edge, J in P(x) ~ exp(sum J x_i x_j + ...), with each column coded as -1 and 1."""
        half_steps = np.ptp(self.sample.columns, axis=1) / 2
        return self._pooled(self.logit_slope * half_steps[self.others] / 2)

    def _pool(self) -> None:
        pool(self.ends, self.others, self.alive, *self._fits, self.cost, self.evidence, self.trust)

    def _pooled(self, by_end: Floats) -> Floats:
        return (self.trust * by_end)[self.ends[self.kept]].sum(axis=1)

    def _regress(self, nodes: Indices) -> None:
        sample, work = self.sample, float((self.degree[nodes] ** 3).sum())
        share_out(regress, nodes, work, self.jobs, sample.correlations, sample.freedom, *self._graph, *self._fits)

    def _cross_validate(self, chosen: Flags) -> None:
        """Measure the `cost` of each end of these nodes: what it adds to the optimism, in parameters."""
        sample, linear = self.sample, chosen & ~self.sample.logistic
        optimism = np.zeros(len(self.cost))
        work = float(((self.degree[linear] + 2) ** 2).sum()) * len(sample.leverage)
        data = sample.correlations, sample.columns, sample.leverage
        share_out(leave_one_out, np.flatnonzero(linear), work, self.jobs, *data, *self._graph, optimism)
        # A neighbour never costs less than one parameter: a lucky estimate would let noise in.
        costs = np.maximum(1, optimism * (sample.freedom - self.degree[self.owners]) / 2)
        np.copyto(self.cost, costs, where=linear[self.owners])
        for node in np.flatnonzero(chosen & sample.logistic):
            ends = self.starts[node] + np.flatnonzero(self.alive[self.starts[node] : self.starts[node + 1]])
            self.logit_slope[ends], evidence = weigh_neighbours(sample.columns[node], sample.columns[self.others[ends]])
            # The cost that turns the linear fit into the logistic evidence, so that pruning treats all nodes alike.
            self.cost[ends] = np.maximum(self.fit[ends], 1e-9) / np.maximum(evidence, 1e-9)


def share_out(kernel: Callable[..., None], nodes: Indices, work: float, jobs: int | None, *arguments: Any) -> None:
    """Run a kernel that takes the nodes first and writes only what belongs to them."""
    if work < _WORTH_THREADS:
        kernel(nodes, *arguments)
    else:
        shares = 4 * worker_count(jobs)
        parts = [nodes[first::shares].copy() for first in range(min(shares, len(nodes)))]
        # Products this large would start BLAS threads inside ours.
        with limit_threads(1 if work > _WORTH_BLAS_THREADS else None):
            thread_map(lambda part: kernel(part, *arguments), parts, jobs=jobs)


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
