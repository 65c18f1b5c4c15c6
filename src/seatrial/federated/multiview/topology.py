"""Topology signatures: how far the categories lie from each other, and the orders under which two views' agree."""

import numpy as np
from scipy.optimize import linear_sum_assignment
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


def correlations(own: FloatArray, reference: FloatArray, orders: Labels) -> FloatArray:
    """Under an order p, category a is the reference's p[a]."""
    return np.einsum("ab,sab->s", own, _reordered(reference, orders))


def local_optima(own: FloatArray, reference: FloatArray, rng: np.random.Generator) -> Labels:
    """Best-swap ascent from many random orders, and from the one that pairs like sorted signatures."""
    count = len(own)
    orders = rng.permuted(np.tile(np.arange(count), (int(np.clip(30_000 // count**2, 8, 128)), 1)), axis=1)
    orders[0] = linear_sum_assignment(cdist(np.sort(own), np.sort(reference)))[1]
    rising = np.arange(len(orders))
    while len(rising):
        gains = swap_gains(own, reference, orders[rising]).reshape(len(rising), -1)
        improves = gains.max(axis=1) > 1e-10
        rising, (first, second) = rising[improves], np.divmod(gains.argmax(axis=1)[improves], count)
        orders[rising, first], orders[rising, second] = orders[rising, second], orders[rising, first]
    return orders


def swap_gains(own: FloatArray, reference: FloatArray, orders: Labels) -> FloatArray:
    """At [s, a, b], what the correlation gains if order s swaps the matches of a and b."""
    reordered = _reordered(reference, orders)
    products = own @ reordered
    products -= np.einsum("saa->sa", products).copy()[:, :, None]
    return 2 * (products + products.transpose(0, 2, 1) + 2 * own * reordered)


def rivals(own: FloatArray, reference: FloatArray, optima: Labels, most: int = 2000) -> Labels:
    """The distinct optima, and the best of the orders that are one swap from them."""
    optima = np.unique(optima, axis=0)
    first, second = np.triu_indices(len(own), 1)
    scores = correlations(own, reference, optima)[:, None] + swap_gains(own, reference, optima)[:, first, second]
    source, swap = np.divmod(np.argsort(-scores.ravel(), kind="stable")[:most], len(first))
    near, rows = optima[source], np.arange(len(source))
    near[rows, first[swap]], near[rows, second[swap]] = near[rows, second[swap]], near[rows, first[swap]]
    return np.unique(np.concatenate([optima, near]), axis=0)


def _reordered(matrix: FloatArray, orders: Labels) -> FloatArray:
    return matrix.take(orders[:, :, None] * len(matrix) + orders[:, None, :])
