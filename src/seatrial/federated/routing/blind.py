"""Each model's mean quality and cost: the router that ignores the query, and the starting point of the others."""

import numpy as np

from seatrial.federated.routing.log import Floats, Log

RECORDS, QUALITY, QUALITY_SQUARED, COST, COST_SQUARED = range(5)
LEAST_COST_SHARE = 0.1
"""No query is expected to cost less than this share of its model's mean."""
_PSEUDO_RECORDS = 2


def totals_of(log: Log) -> Floats:
    """(models, 5): the sums that the names above index."""
    terms = (None, log.quality, log.quality**2, log.cost, log.cost**2)
    return np.column_stack([np.bincount(log.model, term, len(log.models)) for term in terms]).astype(np.float64)


def means(totals: Floats) -> tuple[Floats, Floats]:
    """Quality is pulled a little towards the mean of all, so that one lucky answer does not make a model the best."""
    records, quality = totals[:, RECORDS], totals[:, QUALITY]
    pulled = (quality + _PSEUDO_RECORDS * quality.sum() / records.sum()) / (records + _PSEUDO_RECORDS)
    return pulled.clip(1e-4, 1 - 1e-4), totals[:, COST] / records


def divisor(mean_cost: Floats) -> Floats:
    """Costs are learnt relative to their model's mean, or the dear models drown the cheap. A free one has none."""
    return np.where(mean_cost > 0, mean_cost, 1.0)
