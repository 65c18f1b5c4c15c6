"""Category alignment: which of a view's categories is which of the reference's, and how sure that is.

Without pairs it goes by topology signatures: how far the categories lie from each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import expit, gammaln, logsumexp, softmax

from seatrial.core.arrays import FloatArray
from seatrial.federated.multiview.anchors import Labels, best_order, crosstab
from seatrial.federated.multiview.pairs import agreement_beyond_chance, known_pairs, vouched_for
from seatrial.federated.multiview.view import View

FEWEST_FOR_SHAPE = 4
"""Any three distances can be put in the same order as any other three."""
_LOOK_ALIKES = 12
_NOISE_MARGIN = 1.5
_COINCIDENCE = 0.002
"""A fit that unrelated arrangements reach this often gets half the evidence."""
_FLAT = 0.05


@dataclass(frozen=True, slots=True)
class CategoryMatch:
    order: Labels
    """The view's category a is the reference's order[a]."""
    evidence: FloatArray
    """At [a, b], the support from 0 to 1 for a being the reference's b."""
    settled: NDArray[np.bool_]
    """For each category, whether its match stands clear of the others."""
    confidence: float
    basis: Literal["shape", "pairs"]
    shapes: tuple[FloatArray, FloatArray] | None = None
    """The distances between categories in the view and in the reference."""


def match_categories(view: View, reference: View, rng: np.random.Generator) -> CategoryMatch:
    """By the views' shapes or by their few known pairs, whichever is the surer."""
    by_shape = _by_shape(view, reference, rng)
    own_rows, reference_rows = known_pairs(view, reference)
    if len(own_rows) == 0:
        return by_shape
    own, other = view.best.labels[own_rows], reference.best.labels[reference_rows]
    by_pairs = _by_pairs(own, other, by_shape.evidence, float(vouched_for(view, [reference]).mean()))
    # Known pairs outrank a resemblance that most of them contradict.
    contradicted = (by_shape.order[own] != other).sum() > max(1, len(own) / 2)
    return by_pairs if contradicted or by_pairs.confidence >= by_shape.confidence else by_shape


def _by_pairs(own: Labels, other: Labels, hints: FloatArray, coverage: float) -> CategoryMatch:
    counts = crosstab(own, other, len(hints))
    # Each pair is foretold by the match that the others give. Where they give none, it counts as missed.
    foretold = np.zeros_like(counts, dtype=bool)
    for first, second in np.argwhere(counts > 1):
        rest = counts + hints / 2
        rest[first, second] -= 1.01
        foretold[first, second] = best_order(rest)[first] == second
    order = best_order(counts + hints / 2)
    chance = counts.sum(axis=1) @ counts.sum(axis=0)[order] / len(own) ** 2
    confidence = coverage * agreement_beyond_chance(int(counts[foretold].sum()), len(own), chance)
    evidence = counts / (counts.sum(axis=1, keepdims=True) + 1)
    return CategoryMatch(order, evidence, evidence[np.arange(len(order)), order] >= 0.5, confidence, "pairs")


def _by_shape(view: View, reference: View, rng: np.random.Generator) -> CategoryMatch:
    clusters = view.clusters
    if clusters < FEWEST_FOR_SHAPE or len(view.graphs) < 2:
        return CategoryMatch(
            np.arange(clusters), np.zeros((clusters, clusters)), np.zeros(clusters, bool), 0.0, "shape"
        )
    graphs = list(zip(view.graphs, reference.graphs, strict=True))
    matches = [_vote(view, reference, [(own.gaps, other.gaps) for own, other in graphs], rng)]
    # Paths survive a bending of the space, but clusters that lie far apart have none between them.
    paths = [(own.paths, other.paths) for own, other in graphs if own.paths is not None and other.paths is not None]
    if len(paths) == len(graphs):
        matches.append(_vote(view, reference, paths, rng))
    return max(matches, key=lambda match: match.confidence)


def _vote(
    view: View, reference: View, shapes: Sequence[tuple[FloatArray, FloatArray]], rng: np.random.Generator
) -> CategoryMatch:
    """Match each pair of graphs, and let them vote by their evidence."""
    clusters = view.clusters
    chance = np.array([_chance_misfit(*shape, rng) for shape in shapes for _ in range(_LOOK_ALIKES)])
    chance = chance.reshape(len(shapes), -1)
    # The best of many chance fits has a Gumbel law, whose scale also tells how many free numbers a shape has.
    scale = max(float(np.sqrt(6 * chance.var(axis=1, ddof=1).mean()) / np.pi), 1e-3)

    votes, guesses = np.zeros((clusters, clusters)), []
    for shape, typical, own, other in zip(shapes, chance.mean(axis=1), view.graphs, reference.graphs, strict=True):
        order, evidence = _weigh(
            signatures(shape[0]),
            signatures(shape[1]),
            typical + np.euler_gamma * scale,
            scale,
            own.noise + other.noise,
            rng,
        )
        # Each graph numbers its categories in its own way. A view's own rows carry them onto its best graph's.
        to_own = best_order(crosstab(view.best.labels, own.labels, clusters))
        from_other = best_order(crosstab(other.labels, reference.best.labels, clusters))
        votes[:, from_other] += evidence[to_own] / len(shapes)
        guesses.append(from_other[order[own.labels]])
    # With no evidence at all, the graphs' plain guesses still decide.
    plain = sum(crosstab(view.best.labels, guess, clusters) for guess in guesses) / len(view)
    order = best_order(votes + 1e-9 * plain)
    stability = np.mean([np.mean(first == second) for first, second in combinations(guesses, 2)])
    chosen = np.eye(clusters, dtype=bool)[order]
    leads = np.maximum(votes[chosen] - np.where(chosen, 0, votes).max(axis=1), 0)
    return CategoryMatch(order, votes, leads >= 0.25, float(leads.mean() * stability), "shape", shapes[0])


def _weigh(
    own: FloatArray, reference: FloatArray, chance_level: float, scale: float, noise: float, rng: np.random.Generator
) -> tuple[Labels, FloatArray]:
    """The best order, and the evidence for each match: that the shapes are shared, and that no rival fits as well."""
    clusters = len(own)
    orders = rivals(own, reference, local_optima(own, reference, rng))
    misfits = _misfit(correlations(own, reference, orders))
    freedom = clusters * (clusters - 3) / 2
    above_any_order = expit(logsumexp(-freedom / 2 * misfits) - gammaln(clusters + 1))
    above_look_alikes = expit(np.log(_COINCIDENCE) - (misfits.min() - chance_level) / scale)
    # Orders that both fit within sampling error are tied, as a layout and its mirror image are.
    shares = softmax(-min(freedom / 2, 1 / scale) * np.maximum(misfits, np.log(_NOISE_MARGIN * noise + 1e-4)))
    evidence = np.zeros((clusters, clusters))
    np.add.at(evidence, (np.arange(clusters), orders), shares[:, None])
    return orders[misfits.argmin()], evidence * min(above_any_order, above_look_alikes)


def _chance_misfit(own: FloatArray, reference: FloatArray, rng: np.random.Generator) -> float:
    unrelated, fixed = signatures(look_alike(own, rng)), signatures(reference)
    return float(_misfit(correlations(unrelated, fixed, local_optima(unrelated, fixed, rng))).min())


def _misfit(correlation: FloatArray) -> FloatArray:
    return np.log(1.0001 - np.clip(correlation, 0, 1) ** 2)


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
