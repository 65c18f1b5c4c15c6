"""The K-means router: a mean quality and cost for each model in each cell, shrunk where records are few.

The cells come in two stages: each client clusters its queries, and the server clusters the clients' centres.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.log import (
    QUALITY_SQUARED,
    SMALLEST_GROUP,
    Floats,
    Indices,
    Log,
    cost_unit,
    model_means,
)

_MOST_FITTED = 20_000
PSEUDO_RECORDS = 20
# There may be e**step times as many, at a cost of step**2 / 2 in log evidence.
_STEPS = np.arange(-3, 3.1, 0.5)
_LEVEL_VARIANCE = 0.03


def nearest(vectors: Vectors, centres: Vectors) -> Indices:
    # From the centres' mean, or float32 loses vectors that lie far from the origin.
    origin = centres.mean(axis=0)
    moved = centres - origin
    return ((moved**2).sum(axis=1) - 2 * ((vectors - origin) @ moved.T)).argmin(axis=1)


def local_centres(vectors: Vectors, wanted: int, seed: int) -> tuple[Vectors, Floats]:
    """At most `wanted` centres and their sizes. Clusters that are too small are merged into their neighbours."""
    sample = np.random.default_rng(seed).permutation(len(vectors))[:_MOST_FITTED]
    centres = _k_means(vectors[sample], None, min(wanted, len(vectors) // SMALLEST_GROUP), seed)
    while True:
        labels = nearest(vectors, centres)
        sizes = np.bincount(labels, minlength=len(centres))
        if sizes.min() >= SMALLEST_GROUP or len(centres) == 1:
            centres = np.stack([vectors[labels == cell].mean(axis=0, dtype=np.float64) for cell in range(len(sizes))])
            return centres.astype(np.float32), sizes.astype(np.float64)
        centres = np.delete(centres, sizes.argmin(), axis=0)


def global_centres(centres: Vectors, sizes: Floats, wanted: int, seed: int) -> Vectors:
    return centres if len(centres) <= wanted else _k_means(centres, sizes, wanted, seed)


def _k_means(points: Vectors, weights: Floats | None, count: int, seed: int) -> Vectors:
    if count <= 1:
        return np.average(points, axis=0, weights=weights)[None].astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Fewer distinct points than clusters.
        fitted = KMeans(count, n_init=3, max_iter=30, random_state=seed).fit(points, sample_weight=weights)
    return fitted.cluster_centers_.astype(np.float32)


def sums_of(log: Log, arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """(models, 3, cells): the count, the quality and the cost."""
    models, cells = len(log.models), len(arrays["centres"])
    pair = log.model * cells + nearest(log.vectors, arrays["centres"])[log.query]
    sums = [np.bincount(pair, term, models * cells).reshape(models, cells) for term in (None, log.quality, log.cost)]
    return {"cell_sums": np.stack(sums, axis=1).astype(np.float64)}


def solve(arrays: Mapping[str, Any]) -> dict[str, Floats]:
    """A pair with few records falls back on its model's mean, moved by how hard and how long the cell is for all."""
    records, quality, cost = arrays["cell_sums"].transpose(1, 0, 2)
    mean_quality, mean_cost = (each[:, None] for each in model_means(arrays["totals"]))
    ease = (quality - records * mean_quality).sum(axis=0) / (records.sum(axis=0) + PSEUDO_RECORDS)
    usual = (mean_quality + ease).clip(0, 1)
    paid = (records * (mean_cost > 0)).sum(axis=0)
    length = ((cost / cost_unit(mean_cost)).sum(axis=0) + PSEUDO_RECORDS) / (paid + PSEUDO_RECORDS)
    return {
        "cell_quality": (usual + _departures(records, quality, usual, arrays)).clip(0, 1),
        "cell_cost": (cost + PSEUDO_RECORDS * mean_cost * length) / (records + PSEUDO_RECORDS),
    }


def _departures(records: Floats, quality: Floats, usual: Floats, arrays: Mapping[str, Any]) -> Floats:
    """How far each model is from the usual in each cell, averaged over priors by their evidence.

    One kind of query spans several cells, which splits its records. So a prior joins the nearest cells into groups,
    and has its own number of pseudo-records. Each model's level is fitted too: its mean depends on what it was asked.
    """
    seen = records > 0
    within = arrays["totals"][:, QUALITY_SQUARED].sum() - (quality[seen] ** 2 / records[seen]).sum()
    noise = max(within / max(records.sum() - seen.sum(), 1), 1e-3)
    excess, candidates, scores = quality - records * usual, [], []
    for group in _groupings(arrays["centres"]):
        members = np.eye(group.max() + 1)[group]
        counts, sums, departures, evidence = records @ members, excess @ members, [], []
        for step in _STEPS:
            pull = PSEUDO_RECORDS * np.exp(step)
            kept = pull / (counts + pull)
            precision = (counts * kept).sum(axis=1, keepdims=True) + noise / _LEVEL_VARIANCE
            level = (sums * kept).sum(axis=1, keepdims=True) / precision
            explained = (sums**2 / (counts + pull)).sum() + (level**2 * precision).sum()
            evidence.append((explained / noise + np.log(kept).sum() - np.log(precision).sum() - step**2) / 2)
            departures.append(level * kept + sums / (counts + pull))
        candidates.append(np.average(departures, axis=0, weights=softmax(evidence))[:, group])
        scores.append(logsumexp(evidence))
    return np.average(candidates, axis=0, weights=softmax(scores))


def _groupings(centres: Vectors) -> list[Indices]:
    """Each cell's group, from two groups up to one for each cell."""
    if len(centres) == 1:
        return [np.zeros(1, np.intp)]
    tree, sizes = linkage(centres, "ward"), np.unique(np.geomspace(2, len(centres), 50).round())
    return [np.unique(fcluster(tree, size, "maxclust"), return_inverse=True)[1] for size in sizes]


def predict(arrays: Mapping[str, Any], vectors: Vectors) -> tuple[Floats, Floats]:
    cells = nearest(vectors, arrays["centres"])
    return arrays["cell_quality"].T[cells], arrays["cell_cost"].T[cells]
