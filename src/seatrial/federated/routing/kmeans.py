"""The K-means router: a mean quality and cost for each model in each cell, shrunk where records are few."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from seatrial.federated.routing import blind
from seatrial.federated.routing.centres import nearest
from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.log import Floats, Log

PSEUDO_RECORDS = 20


def sums_of(log: Log, arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """(models, 3, cells): the count, the quality and the cost."""
    models, cells = len(log.models), len(arrays["centres"])
    pair = log.model * cells + nearest(log.vectors, arrays["centres"])[log.query]
    sums = [np.bincount(pair, term, models * cells).reshape(models, cells) for term in (None, log.quality, log.cost)]
    return {"cell_sums": np.stack(sums, axis=1).astype(np.float64)}


def solve(arrays: Mapping[str, Any], strength: float | None = None) -> dict[str, Floats]:
    """A pair with few records falls back on its model's mean, moved by how hard and how long the cell is for all."""
    records, quality, cost = arrays["cell_sums"].transpose(1, 0, 2)
    mean_quality, mean_cost = (each[:, None] for each in blind.means(arrays["totals"]))
    fixed = PSEUDO_RECORDS if strength is None else strength
    ease = (quality - records * mean_quality).sum(axis=0) / (records.sum(axis=0) + fixed)
    usual = (mean_quality + ease).clip(0, 1)
    pull = _likeliest_strength(records, quality, usual, arrays["totals"]) if strength is None else strength
    paid = (records * (mean_cost > 0)).sum(axis=0)
    length = ((cost / blind.divisor(mean_cost)).sum(axis=0) + fixed) / (paid + fixed)
    return {
        "cell_quality": (quality + pull * usual) / (records + pull),
        "cell_cost": (cost + fixed * mean_cost * length) / (records + fixed),
    }


def _likeliest_strength(records: Floats, quality: Floats, usual: Floats, totals: Floats) -> float:
    """Fewer pseudo-records if the pairs stray from the usual by more than noise would, and more if they do not."""
    seen = records > 0
    counts, means = records[seen], quality[seen] / records[seen]
    within = totals[:, blind.QUALITY_SQUARED].sum() - counts @ means**2
    noise = max(within / max(counts.sum() - len(counts), 1), 1e-3)
    steps = np.arange(-3, 3.1, 0.25)
    variances = noise * (1 / counts + 1 / (PSEUDO_RECORDS * np.exp(steps))[:, None])
    surprise = (np.log(variances) + (means - usual[seen]) ** 2 / variances).sum(axis=1) + (steps / 0.5) ** 2
    return float(PSEUDO_RECORDS * np.exp(steps[surprise.argmin()]))


def predict(arrays: Mapping[str, Any], vectors: Vectors) -> tuple[Floats, Floats]:
    cells = nearest(vectors, arrays["centres"])
    return arrays["cell_quality"].T[cells], arrays["cell_cost"].T[cells]
