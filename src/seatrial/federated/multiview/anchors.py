"""The anchor graph of a set of rows, its spectral embedding, and the categories in it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import limit_threads

Labels = NDArray[np.integer[Any]]

NEIGHBOURS = 5
ROWS_PER_ANCHOR = 4
MAX_ANCHORS = 1000
_USUAL_ANCHORS = 300
_DIMENSIONS = 40
_FIT_ROWS = 20_000
_BLOCK = 8192


@dataclass(frozen=True)
class AnchorGraph:
    """Each row's few nearest anchors, and weights on them that sum to 1. It holds no coordinates."""

    nearest: Labels
    weights: FloatArray
    anchor_count: int

    def __len__(self) -> int:
        return len(self.nearest)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """Z, rows by anchors."""
        starts = np.arange(len(self) + 1) * self.nearest.shape[1]
        cells = (self.weights.ravel().astype(np.float64), self.nearest.ravel().astype(np.int32), starts)
        return sparse.csr_array(cells, shape=(len(self), self.anchor_count))

    @cached_property
    def affinity(self) -> FloatArray:
        """Z'Z: how much two anchors share rows."""
        return (self.matrix.T @ self.matrix).toarray()

    @cached_property
    def degrees(self) -> FloatArray:
        return np.maximum(self.matrix.sum(axis=0), 1e-12)

    def at_anchors(self, values: FloatArray) -> FloatArray:
        """Each anchor's mean of the rows' values."""
        return (self.matrix.T @ values) / self.degrees[:, None]

    def diffuse(self, values: FloatArray, steps: int) -> FloatArray:
        """Average each row's values with its neighbours', by way of their anchors."""
        walk = np.linalg.matrix_power(self.affinity / self.degrees[:, None], steps - 1)
        return self.matrix @ (walk @ self.at_anchors(values))

    @cached_property
    def _eigen(self) -> tuple[FloatArray, FloatArray]:
        """The rows' graph has the anchors' eigenvalues. Z times the second array, centred, gives its eigenvectors."""
        # A few outliers with an anchor to themselves would take a whole eigenvector, and then a cluster.
        lonely = (np.diag(self.affinity) > 0.8 * self.degrees) & (self.degrees < max(3.5, 0.002 * len(self)))
        scale = (self.degrees * np.where(lonely, 4, 1)) ** -0.5
        centred = self.affinity - np.outer(self.degrees, self.degrees) / len(self)
        values, vectors = np.linalg.eigh(centred * np.outer(scale, scale))
        values, vectors = np.maximum(values[:0:-1], 0), vectors[:, :0:-1]
        return values, scale[:, None] * vectors * np.where(values > 1e-9, np.maximum(values, 1e-9) ** -0.5, 0)

    def eigenvalues(self, count: int) -> FloatArray:
        """The largest of the rows' graph, less the constant eigenvector's."""
        return self._eigen[0][:count]

    def spectrum(self, count: int) -> tuple[FloatArray, FloatArray]:
        """The `eigenvalues` and their unit eigenvectors (n, count)."""
        values, projection = self.eigenvalues(count), self._eigen[1][:, :count]
        return values, self.matrix @ projection - self.degrees @ projection / len(self)

    def embedding(self, clusters: int) -> FloatArray:
        """Unit rows in which the smooth directions of the graph count most."""
        values, vectors = self.spectrum(max(_DIMENSIONS, 2 * clusters))
        return unit_rows(vectors * values**2).astype(np.float32)

    def categories(self, clusters: int, rng: np.random.Generator) -> tuple[Labels, FloatArray]:
        """Spectral clustering: each row's category, and the points that were clustered."""
        values, vectors = self.spectrum(clusters - 1 + clusters // 2)
        vectors = np.column_stack([np.full(len(self), len(self) ** -0.5), vectors])
        # The next few eigenvectors fade in, since one that nearly ties with the last may be the one that matters.
        gaps = np.maximum(1 - np.append(1, values), 1e-9)
        faded = vectors * np.minimum(1, gaps[clusters - 1] / gaps) ** 2
        tries = [
            (nearest_centre(points, k_means(points, clusters, rng, n_init=5)), points)
            for points in (unit_rows(vectors[:, :clusters]), unit_rows(faded))
        ]
        return max(tries, key=lambda each: self._cohesion(each[0], clusters))

    def _cohesion(self, labels: Labels, clusters: int) -> float:
        """The number of clusters less their normalised cut."""
        mass = self.matrix.T @ one_hot(labels, clusters)
        return float(((mass**2 / self.degrees[:, None]).sum(axis=0) / np.maximum(mass.sum(axis=0), 1e-12)).sum())


def place_anchors(rows: FloatArray, clusters: int, rng: np.random.Generator) -> FloatArray:
    count = min(max(_USUAL_ANCHORS, 10 * clusters), MAX_ANCHORS, len(rows) // ROWS_PER_ANCHOR)
    anchors = k_means(rows, count, rng, init="random", n_init=1, max_iter=10)
    # Copies of an anchor would tie for its rows. Sorted anchors would give away their order along the first column.
    return anchors[np.sort(np.unique(anchors, axis=0, return_index=True)[1])]


def link(rows: FloatArray, anchors: FloatArray, clusters: int, neighbours: int = NEIGHBOURS) -> AnchorGraph:
    """A row gives each near anchor the weight by which it is nearer, in squared distance, than the next one."""
    # As many neighbours as a cluster has anchors would tie the clusters together.
    count = min(neighbours, max(2, len(anchors) // (2 * clusters)), len(anchors) - 1)
    nearest, weights = np.empty((len(rows), count), np.uint16), np.empty((len(rows), count), np.float32)
    lengths = np.einsum("ij,ij->i", anchors, anchors)
    for start in range(0, len(rows), _BLOCK):
        block = slice(start, start + _BLOCK)
        distances = lengths - 2 * (rows[block] @ anchors.T)
        near = np.argpartition(distances, count, axis=1)[:, : count + 1]
        candidates = np.take_along_axis(distances, near, axis=1)
        margins = candidates[:, count:] - candidates[:, :count] + 1e-9
        nearest[block], weights[block] = near[:, :count], margins / margins.sum(axis=1, keepdims=True)
    return AnchorGraph(nearest, weights, len(anchors))


def k_means(points: FloatArray, count: int, rng: np.random.Generator, **settings: Any) -> FloatArray:
    sample = points[rng.choice(len(points), min(len(points), _FIT_ROWS), replace=False)]
    # On one thread its sums keep their order, so ties break the same way everywhere.
    with limit_threads(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(count, random_state=int(rng.integers(2**31)), **settings).fit(sample).cluster_centers_


def nearest_centre(points: FloatArray, centres: FloatArray) -> Labels:
    return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def unit_rows(matrix: FloatArray) -> FloatArray:
    return matrix / np.maximum(np.sqrt(np.einsum("ij,ij->i", matrix, matrix)), 1e-12)[:, None]


def one_hot(labels: Labels, clusters: int) -> FloatArray:
    return np.eye(clusters, dtype=np.float32)[labels]


def crosstab(first: Labels, second: Labels, clusters: int) -> Labels:
    cells = first.astype(np.intp) * clusters + second
    return np.bincount(cells, minlength=clusters**2).reshape(clusters, clusters)


def best_order(scores: FloatArray | Labels) -> Labels:
    """The column for each row that gives the highest total."""
    return linear_sum_assignment(scores, maximize=True)[1]


def agreement(first: Labels, second: Labels, clusters: int) -> float:
    """The share of rows that two clusterings put together, under the best renaming."""
    counts = crosstab(first, second, clusters)
    return float(counts[np.arange(clusters), best_order(counts)].sum() / len(first))


def most_typical(tries: Sequence[Labels], clusters: int) -> int:
    """Which clustering agrees most with the others. Now and then a graph splits one cluster and joins two."""
    return int(np.argmax([round(sum(agreement(own, other, clusters) for other in tries), 9) for own in tries]))
