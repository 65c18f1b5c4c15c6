"""K-means in two stages: each client clusters its queries, and the server clusters the clients' centres."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.log import Floats, Indices

SMALLEST_GROUP = 5
"""No vector that leaves a client is made of fewer distinct queries: a centre of one query is that query."""
_MOST_FITTED = 20_000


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


def main_directions(centres: Vectors, sizes: Floats, wanted: int) -> dict[str, Vectors]:
    """The principal axes of the clients' centres, widest first, each as long as the centres spread along it.

    They follow the kinds of query, where the queries' own axes follow any frequent word, and they reveal nothing more.
    """
    mean = np.average(centres, axis=0, weights=sizes)
    _, spread, axes = np.linalg.svd((centres - mean) * np.sqrt(sizes / sizes.sum())[:, None], full_matrices=False)
    kept = min(wanted, int((spread > 1e-5 * np.abs(centres).max()).sum()))
    # The centres then lie at a root mean square distance of 1 from their mean.
    directions = axes[:kept].T * spread[:kept] / np.linalg.norm(spread[:kept] ** 2)
    return {"mean": mean.astype(np.float32), "directions": np.ascontiguousarray(directions, np.float32)}


def _k_means(points: Vectors, weights: Floats | None, count: int, seed: int) -> Vectors:
    if count <= 1:
        return np.average(points, axis=0, weights=weights)[None].astype(np.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # Fewer distinct points than clusters.
        fitted = KMeans(count, n_init=3, max_iter=30, random_state=seed).fit(points, sample_weight=weights)
    return fitted.cluster_centers_.astype(np.float32)
