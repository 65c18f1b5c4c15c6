"""The ridge router: linear in the main directions of the queries, and solved from summed moments in one exchange.

    logit quality(x, m) = logit a_m + z(x) . (shared + own_m)        cost(x, m) = b_m (1 + z(x) . (shared' + own'_m))

What makes a query hard or long for every model is learnt from all records. How far a model departs from that is
shrunk by as much as the evidence says.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, logit

from seatrial.federated.routing import blind
from seatrial.federated.routing.centres import SMALLEST_GROUP
from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.log import Floats, Log

# The prior variances, over all queries, of the shared term and of a model's own: in logits, and in mean costs.
_QUALITY_PRIOR, _COST_PRIOR = (0.5, 0.02), (0.3, 0.02)
# The own term's may be e**step times that, at a cost of step**2 / 2 in log evidence.
_STEPS = np.arange(-2, 6.1, 0.5)


def main_directions(centres: Vectors, sizes: Floats, wanted: int) -> dict[str, Vectors]:
    """The principal axes of the clients' centres. They are as good as the queries' own, and reveal nothing more."""
    mean = np.average(centres, axis=0, weights=sizes)
    _, spread, axes = np.linalg.svd((centres - mean) * np.sqrt(sizes / sizes.sum())[:, None], full_matrices=False)
    kept = min(wanted, int((spread > 1e-5 * np.abs(centres).max()).sum()))
    return {"mean": mean.astype(np.float32), "directions": np.ascontiguousarray(axes[:kept].T, np.float32)}


def features(arrays: Mapping[str, Any], vectors: Vectors) -> Floats:
    return np.column_stack([np.ones(len(vectors)), (vectors - arrays["mean"]) @ arrays["directions"]])


def sums_of(log: Log, arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """For each model, Z'Z and Z'(quality, cost)."""
    placed, grams, moments = features(arrays, log.vectors), [], []
    for model in range(len(log.models)):
        rows = np.flatnonzero(log.model == model)
        own = placed[log.query[rows]]
        if len(np.unique(log.query[rows])) < SMALLEST_GROUP:
            own[:, 1:] = 0  # So few would be given away. They count as average queries.
        grams.append(own.T @ own)
        moments.append(np.stack([log.quality[rows], log.cost[rows]]) @ own)
    return {"grams": np.stack(grams), "moments": np.stack(moments)}


def solve(arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """Quality takes one Newton step of logistic regression from the blind router, which needs only these sums."""
    totals, grams, moments = arrays["totals"], arrays["grams"], arrays["moments"]
    records, (quality, cost) = totals[:, blind.RECORDS], blind.means(totals)
    covariance = grams.sum(axis=0)[1:, 1:] / records.sum()

    variance = quality * (1 - quality)
    squares = totals[:, blind.QUALITY_SQUARED] - 2 * quality * totals[:, blind.QUALITY] + records * quality**2
    dispersion = max(squares.sum() / (records @ variance), 0.01)  # About 1 for scores of 0 and 1.
    residuals = moments[:, 0] - quality[:, None] * grams[:, 0]
    scaled = grams * variance[:, None, None] / dispersion
    quality_weights = _most_probable(scaled, residuals / dispersion, covariance, _QUALITY_PRIOR)
    quality_weights[:, 0] += logit(quality)

    paid, unit = cost > 0, blind.divisor(cost)
    noise = max((totals[:, blind.COST_SQUARED] / unit**2 - records)[paid].sum() / max(records[paid].sum(), 1), 1e-4)
    residuals = (moments[:, 1] / unit[:, None] - grams[:, 0]) * paid[:, None]
    cost_weights = _most_probable(grams * paid[:, None, None] / noise, residuals / noise, covariance, _COST_PRIOR)
    cost_weights[:, 0] += 1
    return {"quality_weights": quality_weights, "cost_weights": cost_weights}


def predict(arrays: Mapping[str, Any], vectors: Vectors) -> tuple[Floats, Floats]:
    placed, mean_cost = features(arrays, vectors), blind.means(arrays["totals"])[1]
    relative = np.maximum(placed @ arrays["cost_weights"].T, blind.LEAST_COST_SHARE)
    return expit(placed @ arrays["quality_weights"].T), mean_cost * relative


def posterior(grams: Floats, residuals: Floats, shared: Floats, own: Floats) -> tuple[Floats, float]:
    """Each model's weights, and the log evidence up to a constant, under Gaussian priors of these variances.

    The models' own terms are eliminated first, so the work grows with their number and not with its cube.
    """
    precisions = grams + np.diag(1 / own)
    solved = np.linalg.solve(precisions, np.concatenate([grams, residuals[..., None]], axis=2))
    passed_on, alone = solved[..., :-1], solved[..., -1]
    precision = np.diag(1 / shared) + passed_on.sum(axis=0) / own[:, None]
    pull = alone.sum(axis=0) / own
    common = np.linalg.solve(precision, pull)
    volume = np.linalg.slogdet(precisions)[1].sum() + np.linalg.slogdet(precision)[1]
    volume += len(grams) * np.log(own).sum() + np.log(shared).sum()
    return common + alone - passed_on @ common, float((residuals * alone).sum() + pull @ common - volume) / 2


def _most_probable(grams: Floats, residuals: Floats, covariance: Floats, prior: tuple[float, float]) -> Floats:
    spread, axes = np.linalg.eigh(covariance)
    kept = spread > 1e-8 * spread.max(initial=0)
    spread, white = spread[kept], np.zeros((len(kept) + 1, kept.sum() + 1))
    white[0, 0], white[1:, 1:] = 1, axes[:, kept] / np.sqrt(spread)
    grams, residuals = white.T @ grams @ white, residuals @ white
    shared = np.r_[1e-6, prior[0] * spread / spread.sum()]
    candidates = []
    # Models differ mostly along the widest directions, which are the kinds of query. Plain ridge is the rival.
    for shape, doubt in ((spread**2, 0.0), (spread, 2.0)):
        for step in _STEPS:
            own = np.r_[1.0, prior[1] * np.exp(step) * shape / shape.sum()]
            weights, evidence = posterior(grams, residuals, shared, own)
            candidates.append((evidence - doubt - step**2 / 2, weights))
    scores = np.array([score for score, _ in candidates])
    return np.average([each for _, each in candidates], axis=0, weights=np.exp(scores - scores.max())) @ white.T
