"""The orders of one view's categories under which its signatures best agree with another's."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from seatrial.core.arrays import FloatArray
from seatrial.federated.multiview.anchors import Labels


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
