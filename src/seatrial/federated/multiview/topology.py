"""Topology signatures: how far each category lies from each other one, which no renaming of columns changes."""

import numpy as np
from scipy.sparse.csgraph import shortest_path
from scipy.spatial.distance import cdist

from seatrial.core.arrays import FloatArray
from seatrial.federated.multiview.anchors import AnchorGraph, Labels, one_hot

_FLAT = 0.05


def path_distances(graph: AnchorGraph, labels: Labels, clusters: int) -> FloatArray | None:
    """The distances between categories along the anchor graph; `None` if it falls apart between them."""
    affinity = graph.affinity
    own = np.sqrt(np.maximum(np.diag(affinity), 1e-300))
    overlap = affinity / own / own[:, None]
    lengths = np.where(overlap > 0, 1 - np.log(np.clip(overlap, 1e-300, 1)), 0)
    paths = shortest_path(lengths, method="D", directed=False)
    mass = graph.matrix.T @ one_hot(labels, clusters).astype(np.float64)
    mass /= np.maximum(mass.sum(axis=0), 1e-12)
    apart = np.isinf(paths)
    if (mass.T @ apart @ mass).max() > 0.5:
        return None
    squares = mass.T @ np.where(apart, 1.5 * paths[~apart].max(), paths) ** 2 @ mass
    # Less each category's own spread, as the distance between two means is in Euclidean space.
    spread = np.diag(squares) / 2
    return np.sqrt(np.maximum(squares - spread - spread[:, None], 0))


def signatures(distances: FloatArray) -> FloatArray:
    """Row a is category a's signature. Off the diagonal the matrix has mean 0 and length 1, or is 0 if it is flat."""
    off = ~np.eye(len(distances), dtype=bool)
    mean, spread = distances[off].mean(), distances[off].std()
    if spread <= _FLAT * mean:
        return np.zeros_like(distances)
    return np.where(off, distances - mean, 0) / (spread * np.sqrt(off.sum()))


def look_alike(distances: FloatArray, rng: np.random.Generator) -> FloatArray:
    """The distances of an unrelated arrangement that extends as far in as many directions."""
    count = len(distances)
    centring = np.eye(count) - 1 / count
    extents = np.sqrt(np.maximum(np.linalg.eigvalsh(-centring @ distances**2 @ centring / 2)[1:], 0))
    points = np.linalg.qr(centring @ rng.normal(size=(count, count - 1)))[0] * extents[::-1]
    return cdist(points, points)
