"""A column of categories as a block of contrasts, and the linear algebra that judges a block as one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from scipy.special import chdtrc, gammaln, ndtri_exp

from seatrial.data.graph.sample import RIDGE, Flags, Floats, Indices, Sample, standardise

LEAST_VARIANCE = 1e-6
"""A direction with less is fixed by other columns, as a city fixes its state, and is no degree of freedom."""


@dataclass(frozen=True, slots=True)
class Blocks:
    """Every node as a block of orthonormal columns: a number is one, and K categories are K - 1."""

    columns: Floats
    correlations: Floats
    starts: Indices
    is_nominal: Flags
    codes: Mapping[int, Indices]
    """Each row's category, for the nominal nodes and those of two values."""
    batch_codes: Indices | None

    @classmethod
    def of(cls, sample: Sample, is_nominal: Flags, codes: Mapping[int, Indices], batches: list[Indices] | None) -> Self:
        parts = [
            _contrasts(codes[node], batches) if is_nominal[node] else column[None]
            for node, column in enumerate(sample.columns)
        ]
        columns, batch_codes = np.concatenate(parts), None
        if batches is not None:
            batch_codes = np.empty(columns.shape[1], np.intp)
            for code, rows in enumerate(batches):
                batch_codes[rows] = code
        return cls(columns, columns @ columns.T, np.cumsum([0, *map(len, parts)]), is_nominal, codes, batch_codes)

    @property
    def widths(self) -> Indices:
        return np.diff(self.starts)

    def members(self, *nodes: int) -> Indices:
        """Which of `columns` belong to these nodes."""
        return np.array([at for node in nodes for at in range(self.starts[node], self.starts[node + 1])], np.intp)


def _contrasts(codes: Indices, batches: list[Indices] | None) -> Floats:
    indicators = (codes == np.arange(codes.max() + 1)[:, None]).astype(np.float64)
    standardise(indicators, batches, ranks=False)
    return whitener(indicators @ indicators.T) @ indicators


def whitener(covariance: Floats) -> Floats:
    """(rank, d): takes variables of this covariance to uncorrelated ones of variance 1."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > LEAST_VARIANCE
    return np.asarray((directions[:, kept] / np.sqrt(variances[kept])).T)


def on_one_degree(statistic: ArrayLike, freedom: ArrayLike) -> Floats:
    """The chi-squared of one degree of freedom that is as unlikely as `statistic` is with `freedom`.

    >>> on_one_degree([3.841, 18.307, 5000], [1, 10, 1]).round(2).tolist()
    [3.84, 3.84, 5000.0]
    """
    half, shape = np.maximum(statistic, 1e-300) / 2, np.maximum(freedom, 1) / 2
    tail = chdtrc(2 * shape, 2 * half)
    with np.errstate(all="ignore"):
        # Where the tail underflows, the first term of its expansion is exact enough.
        far = (shape - 1) * np.log(half) - half - gammaln(shape) - np.log1p((1 - shape) / half)
        logarithm = np.where(tail > 1e-290, np.log(tail), far)
    return np.asarray(ndtri_exp(logarithm - np.log(2)) ** 2)


def block_statistic(trace: ArrayLike, rank: ArrayLike, other_rank: ArrayLike, freedom: ArrayLike) -> Floats:
    """Bartlett's chi-squared from the sum of two blocks' squared canonical correlations, taken as equal.

    `freedom` is what the columns that are held fixed leave.
    """
    pairs = np.maximum(np.minimum(rank, other_rank), 1)
    rows = np.maximum(freedom - (np.add(rank, other_rank) + 1) / 2, 0)
    return np.asarray(-rows * pairs * np.log(np.maximum(1 - trace / pairs, RIDGE)))


@dataclass(frozen=True, slots=True)
class Link:
    """What one neighbour adds to a regression."""

    directions: Floats
    """(regressors, rank): what no other neighbour holds, in the whitened regressors."""
    trace: float
    """The sum of its squared partial canonical correlations with the target."""
    target_rank: int
    spread: float
    """The variance that the other neighbours leave in it, if it is one column."""

    @property
    def rank(self) -> int:
        return self.directions.shape[1]


class BlockRegression:
    """One node's block on the blocks of its neighbours, by least squares."""

    def __init__(self, blocks: Blocks, node: int, neighbours: Indices) -> None:
        self.blocks, self.target, self.members = blocks, blocks.members(node), blocks.members(*neighbours)
        self.starts = np.cumsum([0, *blocks.widths[neighbours]])
        unit, correlations = np.eye(len(self.members)), blocks.correlations
        factor = np.linalg.cholesky(correlations[np.ix_(self.members, self.members)] + RIDGE * unit)
        self.inverse = solve_triangular(factor, unit, lower=True, check_finite=False)
        self.loadings = self.inverse @ correlations[np.ix_(self.members, self.target)]
        self.left = np.eye(len(self.target)) - self.loadings.T @ self.loadings

    def link(self, index: int) -> Link:
        own = self.inverse[:, self.starts[index] : self.starts[index + 1]]
        directions, sizes, _ = np.linalg.svd(own, full_matrices=False)
        directions = directions[:, sizes**-2 > LEAST_VARIANCE]
        explained = directions.T @ self.loadings
        white = whitener(self.left + explained.T @ explained)
        return Link(directions, float(((explained @ white.T) ** 2).sum()), len(white), float(sizes[0] ** -2))

    def slopes(self) -> Floats:
        """Of the first column of each neighbour, for the target's first."""
        return np.asarray(self.loadings[:, 0] @ self.inverse)[self.starts[:-1]]

    def optimism(self, links: list[Link], mean_leverage: Floats) -> Floats:
        """How much each link adds to log(PRESS / RSS)."""
        white = self.inverse @ self.blocks.columns[self.members]
        residuals = self.blocks.columns[self.target] - self.loadings.T @ white
        slack = 1 - mean_leverage - np.einsum("ij,ij->j", white, white)

        def log_ratio(errors: Floats, slack: Floats) -> float:
            squares = np.einsum("ij,ij->j", errors, errors)
            return float(np.log(((squares / np.maximum(slack, 1e-12) ** 2).sum() + RIDGE) / (squares.sum() + RIDGE)))

        def without(link: Link) -> float:
            own = link.directions.T @ white
            return log_ratio(
                residuals + self.loadings.T @ link.directions @ own, slack + np.einsum("ij,ij->j", own, own)
            )

        return log_ratio(residuals, slack) - np.array([without(link) for link in links])


def propose_blocks(blocks: Blocks, freedom: int, bar: float, patience: int) -> Flags:
    """Forward selection of whole blocks, as `select.propose` does it of columns."""
    correlations, widths, count = blocks.correlations, blocks.widths, len(blocks.widths)
    single = np.flatnonzero(widths == 1)
    wide = [np.flatnonzero(widths == width) for width in np.unique(widths[widths > 1])]
    groups = [(nodes, blocks.starts[nodes, None] + np.arange(widths[nodes[0]])) for nodes in wide]
    proposed, most = np.zeros((count, count), bool), freedom / max(2.0, np.log(freedom))
    for node in range(count):
        target, basis, taken = blocks.members(node), np.empty((0, len(correlations))), list[int]()
        balance, kept = 0.0, 0
        while len(taken) < kept + patience:
            covariance = correlations[target] - basis[:, target].T @ basis
            if not len(white := whitener(covariance[:, target]) @ covariance):
                break
            traces, ranks = np.zeros((2, count))
            variances = (1 - np.einsum("ij,ij->j", basis, basis))[blocks.starts[single]]
            ranks[single] = variances > LEAST_VARIANCE
            traces[single] = (white**2).sum(axis=0)[blocks.starts[single]] / np.maximum(variances, LEAST_VARIANCE)
            for nodes, members in groups:
                known = basis[:, members].transpose(1, 2, 0)
                variances, directions = np.linalg.eigh(np.eye(members.shape[1]) - known @ known.transpose(0, 2, 1))
                free = variances > LEAST_VARIANCE
                squares = ((white[:, members].transpose(1, 0, 2) @ directions) ** 2).sum(axis=1)
                traces[nodes], ranks[nodes] = (
                    (squares * free / np.where(free, variances, 1)).sum(axis=1),
                    free.sum(axis=1),
                )
            ranks[[node, *taken]] = 0
            ranks[len(basis) + ranks > most] = 0
            # Among single columns the largest trace wins, so only that one is converted.
            rivals = np.concatenate([*wide, single[np.argsort(-(traces * ranks)[single])[:1]]])
            if not len(rivals := rivals[ranks[rivals] > 0]):
                break
            statistics = block_statistic(traces[rivals], ranks[rivals], len(white), freedom - len(basis))
            evidence = on_one_degree(statistics, ranks[rivals] * len(white))
            taken.append(int(rivals[evidence.argmax()]))
            if (balance := balance + evidence.max() - bar) > 0:
                balance, kept = 0.0, len(taken)
            chosen = blocks.members(taken[-1])
            fresh = correlations[chosen] - basis[:, chosen].T @ basis
            basis = np.concatenate([basis, whitener(fresh[:, chosen]) @ fresh])
        proposed[node, taken[:kept]] = True
    return np.triu(proposed | proposed.T)
