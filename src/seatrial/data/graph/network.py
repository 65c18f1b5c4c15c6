"""A graph under search, with every node's regression on its neighbours kept up to date."""

from collections.abc import Callable
from typing import Any

import numpy as np

from seatrial.core.parallel import limit_threads, thread_map, worker_count
from seatrial.data.graph.linear import leave_one_out, regress
from seatrial.data.graph.logistic import weigh_neighbours
from seatrial.data.graph.pool import drop_weakest, pool
from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices, Sample

# Multiplications below which threads take longer to start than they save.
_WORTH_THREADS = 5e6
_WORTH_BLAS_THREADS = 1e9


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
        self._graph, self._fits = (
            (self.starts, self.others, self.alive),
            (self.noise, self.slope, self.spread, self.fit),
        )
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
            pool(self.ends, self.others, self.alive, *self._fits, self.cost, self.evidence, self.trust)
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
