"""A graph under search in which some nodes are columns of categories.

An edge at such a node has many parameters. One of its ends tests them all together, and the result is put on the scale
of one degree of freedom, so that one threshold serves all edges. That end is the one whose model holds in a pairwise
mixed graphical model and is the cheapest: a number's linear regression, or else the softmax of fewer categories.
"""

import numpy as np

from seatrial.data.graph.blocks import BlockRegression, Blocks, Link, block_statistic, on_one_degree
from seatrial.data.graph.multinomial import Design, weigh_terms
from seatrial.data.graph.network import Network
from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices, Sample

# A softmax with more merges its own rarest categories.
_MOST_PARAMETERS = 1500


class MixedNetwork(Network):
    """Nodes that have no edge to a column of categories are left to the compiled kernels."""

    def __init__(self, sample: Sample, blocks: Blocks, pairs: Indices, jobs: int | None) -> None:
        self.blocks, self._is_grouped = blocks, blocks.is_nominal[pairs].any(axis=1)
        self._expense = blocks.widths + np.isin(np.arange(len(blocks.widths)), list(blocks.codes))
        super().__init__(sample, pairs, jobs)

    def partial_correlations(self) -> Floats:
        """At a column of categories, Cramér's V with all the others held fixed."""
        weights, deciding = super().partial_correlations(), self._deciding_ends()[self.kept]
        for at in np.flatnonzero(np.asarray(self._is_grouped)[self.kept]):
            node, other = self.owners[deciding[at]], self.others[deciding[at]]
            own = self.others[self._live_ends(node)]
            # The other end's neighbours are held fixed too, unless they leave nothing to measure.
            for held in (np.union1d(own, self.others[self._live_ends(other)]), own):
                neighbours = np.append(np.setdiff1d(held, [node, other]), other)
                link = (fitted := BlockRegression(self.blocks, node, neighbours)).link(len(neighbours) - 1)
                if link.rank and link.target_rank and 2 * len(fitted.members) <= self.sample.freedom:
                    break
            pairs = max(1, min(link.rank, link.target_rank))
            by_chance = link.rank * link.target_rank / max(self.sample.freedom - len(fitted.members) + link.rank, 1)
            weights[at] = np.sqrt(np.clip((link.trace - by_chance) / max(pairs - by_chance, RIDGE), 0, 1))
        return weights

    def _pool(self) -> None:
        super()._pool()
        ends = self._deciding_ends()[self._is_grouped]
        self.evidence[self._is_grouped] = self.fit[ends] / self.cost[ends]

    def _deciding_ends(self) -> Indices:
        """For each edge. A node with too many neighbours for the rows leaves the say to the other."""
        expense = np.where(self.noise == 0, np.inf, self._expense)[self.pairs]
        return self.ends[np.arange(len(self.pairs)), expense.argmin(axis=1)]

    def _live_ends(self, node: int) -> Indices:
        return self.starts[node] + np.flatnonzero(self.alive[self.starts[node] : self.starts[node + 1]])

    def _meets_categories(self) -> Flags:
        meets = self.blocks.is_nominal.copy()
        meets[self.pairs[self._is_grouped & self.kept]] = True
        return meets

    def _regress(self, nodes: Indices) -> None:
        meets, freedom = self._meets_categories()[nodes], self.sample.freedom
        super()._regress(nodes[~meets])
        for node in nodes[meets]:
            ends = self._live_ends(node)
            size = int(self.blocks.widths[self.others[ends]].sum())
            self.noise[node] = 2 * size <= freedom
            self.slope[ends] = self.spread[ends] = self.fit[ends] = 0
            if not size or not self.noise[node]:
                continue
            fitted = BlockRegression(self.blocks, node, self.others[ends])
            links = [fitted.link(index) for index in range(len(ends))]
            self.fit[ends] = self._evidence(links, size)
            if not self.blocks.is_nominal[node]:
                self.noise[node] = max(fitted.left[0, 0], RIDGE) * freedom / (freedom - size)
                self.slope[ends] = fitted.slopes()
                self.spread[ends] = [freedom / (freedom - size + 1) * link.spread for link in links]

    def _evidence(self, links: list[Link], size: int, costs: Floats | float = 1) -> Floats:
        traces, ranks, target_ranks = np.array([(link.trace, link.rank, link.target_rank) for link in links]).T
        statistics = block_statistic(traces, ranks, target_ranks, self.sample.freedom - size + ranks)
        return on_one_degree(statistics / costs, ranks * target_ranks)

    def _cross_validate(self, chosen: Flags) -> None:
        meets, sample = self._meets_categories(), self.sample
        super()._cross_validate(chosen & ~meets)
        is_grouped, decides = np.zeros((2, len(self.cost)), bool)
        is_grouped[self.ends[self._is_grouped]] = decides[self._deciding_ends()[self._is_grouped]] = True
        for node in np.flatnonzero(chosen & meets).tolist():
            ends = self._live_ends(node)
            fitted = BlockRegression(self.blocks, node, self.others[ends])
            links, size = [fitted.link(index) for index in range(len(ends))], len(fitted.members)
            ranks = np.array([max(link.rank, 1) for link in links])
            costs = fitted.optimism(links, sample.leverage) * (sample.freedom - size) / 2 / ranks
            evidence = self._evidence(links, size, np.maximum(1, costs))
            by_softmax = decides[ends] | (~is_grouped[ends] & sample.logistic[node])
            if node in self.blocks.codes and by_softmax.any():
                self._weigh_by_softmax(node, self.others[ends], np.flatnonzero(by_softmax), links, evidence)
            self.cost[ends] = np.maximum(self.fit[ends], 1e-9) / np.maximum(evidence, 1e-9)

    def _weigh_by_softmax(
        self, node: int, neighbours: Indices, tested: Indices, links: list[Link], evidence: Floats
    ) -> None:
        """Write over the linear `evidence`, which rare categories and curved probabilities both inflate."""
        blocks, outcome = self.blocks, self.blocks.codes[node]
        terms: list[Floats | Indices] = [
            blocks.codes[other] if blocks.is_nominal[other] else self.sample.columns[other] * np.sqrt(len(outcome))
            for other in neighbours
        ]
        design = Design.of(terms if blocks.batch_codes is None else [*terms, blocks.batch_codes])
        if not (most := _MOST_PARAMETERS // design.starts[-1]):
            return
        by_size = np.argsort(-np.bincount(outcome), kind="stable").argsort()
        outcome = np.minimum(by_size[outcome], most)
        saved, added = weigh_terms(design, outcome, (tested + 1).tolist())
        freedom = np.array([links[at].rank * min(links[at].target_rank, outcome.max()) for at in tested])
        costs = np.maximum(1, added / 2 / np.maximum(freedom, 1))
        evidence[tested] = on_one_degree(saved / costs, freedom) * (freedom > 0)
