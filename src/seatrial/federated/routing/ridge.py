"""The ridge router: linear in the main directions of the queries, and solved from summed moments in one exchange.

    logit quality(x, m) = logit a_m + z(x) . (shared + own_m)        cost(x, m) = b_m (1 + z(x) . (shared' + own'_m))

What makes a query hard or long for every model is learnt from all records. How far a model departs from that is
shrunk by as much as the evidence says.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, logit

from seatrial.federated.routing.embedding import Vectors, project
from seatrial.federated.routing.log import (
    COST_SQUARED,
    LEAST_COST_SHARE,
    QUALITY,
    QUALITY_SQUARED,
    RECORDS,
    SMALLEST_GROUP,
    Floats,
    Log,
    cost_unit,
    model_means,
)

# The prior variances, over all queries, of the shared term and of a model's own: in logits, and in mean costs.
_QUALITY_PRIOR, _COST_PRIOR = (0.5, 0.02), (0.3, 0.02)
# The own term's may be e**step times that, at a cost of step**2 / 2 in log evidence.
_STEPS = range(-2, 6)
_WIDEST = (3, 5, 8, 12, 18)


def features(arrays: Mapping[str, Any], vectors: Vectors) -> Floats:
    return np.column_stack([np.ones(len(vectors)), project(arrays, vectors)])


def sums_of(log: Log, arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """For each model, Z'Z and Z'(quality, cost)."""
    design, grams, moments = features(arrays, log.vectors), [], []
    for model in range(len(log.models)):
        rows = np.flatnonzero(log.model == model)
        own = design[log.query[rows]]
        if len(np.unique(log.query[rows])) < SMALLEST_GROUP:
            own[:, 1:] = 0  # So few would be given away. They count as average queries.
        grams.append(own.T @ own)
        moments.append(np.stack([log.quality[rows], log.cost[rows]]) @ own)
    return {"grams": np.stack(grams), "moments": np.stack(moments)}


def solve(arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """Quality takes one Newton step of logistic regression from the blind router, which needs only these sums."""
    totals, grams, moments = arrays["totals"], arrays["grams"], arrays["moments"]
    records, (quality, cost) = totals[:, RECORDS], model_means(totals)
    spread = (arrays["directions"].astype(np.float64) ** 2).sum(axis=0)
    # Queries vary at least as much as their centres, though withheld ones do not show it.
    variances = np.maximum(grams.sum(axis=0).diagonal()[1:] / records.sum(), spread**2 / (spread**2).sum())

    variance = quality * (1 - quality)
    squares = totals[:, QUALITY_SQUARED] - 2 * quality * totals[:, QUALITY] + records * quality**2
    dispersion = max(squares.sum() / (records @ variance), 0.01)  # About 1 for scores of 0 and 1.
    residuals = moments[:, 0] - quality[:, None] * grams[:, 0]
    scaled = grams * variance[:, None, None] / dispersion
    quality_weights = _averaged(scaled, residuals / dispersion, variances, spread, _QUALITY_PRIOR)
    quality_weights[:, 0] += logit(quality)

    paid, unit = cost > 0, cost_unit(cost)
    noise = max((totals[:, COST_SQUARED] / unit**2 - records)[paid].sum() / max(records[paid].sum(), 1), 1e-4)
    residuals = (moments[:, 1] / unit[:, None] - grams[:, 0]) * paid[:, None]
    cost_weights = _averaged(grams * paid[:, None, None] / noise, residuals / noise, variances, spread, _COST_PRIOR)
    cost_weights[:, 0] += 1
    return {"quality_weights": quality_weights, "cost_weights": cost_weights}


def predict(arrays: Mapping[str, Any], vectors: Vectors) -> tuple[Floats, Floats]:
    design, mean_cost = features(arrays, vectors), model_means(arrays["totals"])[1]
    relative = np.maximum(design @ arrays["cost_weights"].T, LEAST_COST_SHARE)
    return expit(design @ arrays["quality_weights"].T), mean_cost * relative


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


def _averaged(
    grams: Floats, residuals: Floats, variances: Floats, spread: Floats, prior: tuple[float, float]
) -> Floats:
    """The weights, averaged over priors by their evidence. `variances` are the queries', and `spread` the centres'."""

    def shaped(total: float, shape: Floats) -> Floats:
        return (total * shape / shape.sum() + 1e-9) / variances

    # Models differ mostly along the widest directions, and often along those alone. Plain ridge is the last rival.
    widest = [(spread**2 * (np.arange(len(spread)) < count), 1.5) for count in _WIDEST if count < len(spread)]
    shared, candidates, scores = np.r_[1e-6, shaped(prior[0], spread)], [], []
    for shape, doubt in ((spread**2, 0.0), *widest, (spread, 2.0)):
        for step in _STEPS:
            weights, evidence = posterior(grams, residuals, shared, np.r_[1, shaped(prior[1] * np.exp(step), shape)])
            candidates.append(weights)
            scores.append(evidence - doubt - step**2 / 2)
    return np.average(candidates, axis=0, weights=np.exp(np.array(scores) - max(scores)))
