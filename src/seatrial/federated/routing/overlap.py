"""Which kinds of query each model has met, and the caution that stands in for an estimate where it has not.

A log that a rule wrote never shows the cheap model on hard queries, so its mean there would be that of the easy ones.
The queries are divided into regions, and the clients count each model's records in each.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import pdtr

from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.kmeans import global_centres, nearest
from seatrial.federated.routing.log import Floats

REGIONS = 20
_STRAY_SHARE = 0.08
"""A region's edge catches a few queries of another kind, so up to this part of a fair share counts as none."""
_ENOUGH_RECORDS = 30
_SIGNIFICANCE = 1e-3
_UNMET_ODDS = 0.5


def regions_of(centres: Vectors, sizes: Floats, earlier: Vectors | None, seed: int) -> Vectors:
    """From the clients' centres. The `earlier` regions stay, and queries of a new kind get regions of their own."""
    if earlier is None:
        return global_centres(centres, sizes, REGIONS, seed)
    spacing = np.median(np.sort(cdist(earlier, earlier), axis=1)[:, min(1, len(earlier) - 1)])
    novel = cdist(centres, earlier).min(axis=1) > 1.5 * spacing
    return np.concatenate([earlier, global_centres(centres[novel], sizes[novel], REGIONS // 2, seed)])


def met_regions(records: Floats, regions: Vectors) -> NDArray[np.bool_]:
    """(models, regions): false where a model has next to no records, and chance does not explain that.

    A small region cannot show it alone, so each is also joined with its nearest neighbours, one after another.
    """
    fair = np.outer(records.sum(axis=1), records.sum(axis=0)) / records.sum()
    by_distance = np.argsort(cdist(regions, regions), axis=1, kind="stable")
    observed, expected = (each[:, by_distance].cumsum(axis=2) for each in (records, fair))
    # Against half the fair share, since clients' habits vary more than chance does.
    avoided = (observed <= _STRAY_SHARE * expected) & (pdtr(observed, expected / 2) < _SIGNIFICANCE)
    return ~avoided.any(axis=2) | (records >= _ENOUGH_RECORDS) | (records >= fair / 2)


def met(arrays: Mapping[str, Any], vectors: Vectors) -> NDArray[np.bool_]:
    """(n, models): whether each model has met queries like these."""
    return np.asarray(arrays["met"].T[nearest(vectors, arrays["regions"])])


def cautious(quality: Floats, known: NDArray[np.bool_]) -> Floats:
    """Where a model is not `known`, it gets half the odds of the known models' mean, or of its own estimate if lower.

    So it never beats them all on quality, and is chosen only where a budget leaves little else.
    """
    typical = (quality * known).sum(axis=1, keepdims=True) / known.sum(axis=1, keepdims=True)
    ceiling = np.minimum(quality, typical).clip(max=0.99)
    return np.where(known, quality, _UNMET_ODDS * ceiling / (1 - (1 - _UNMET_ODDS) * ceiling))
