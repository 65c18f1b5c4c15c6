"""Features ranked by the size of their attributions, and how far apart two rankings lie by chance."""

import numpy as np

from seatrial.core.checks import require_whole
from seatrial.core.errors import warn
from seatrial.models.shap.coding import Flags, Floats, Indices

TIE = 1e-9
"""Sizes closer than this share of the row's largest differ by rounding alone."""
_MOST_K = 50
MALLOWS_DISPERSIONS = (0.3, 0.5)
DIRICHLET_GRID = [(share, concentration) for share in (0.6, 0.7, 0.8) for concentration in (5, 15)]


def ranks(values: Floats) -> Indices:
    """Each feature's rank along the last axis, from 0. Ties go by column order.

    >>> ranks(np.array([0.1, -0.5, 0.1])).tolist()
    [1, 0, 2]
    """
    sizes = np.abs(values)
    largest = sizes.max(axis=-1, keepdims=True)
    steps = np.rint(sizes / np.where(largest > 0, largest, 1) / TIE)
    return np.argsort(-steps, axis=-1, kind="stable").argsort(axis=-1)


def has_effect(values: Floats) -> Flags:
    sizes = np.abs(values)
    return np.asarray(sizes > TIE * sizes.max(axis=-1, keepdims=True))


def rank_weights(features: int) -> Floats:
    """p^(t-1) (1 - p) / t for t = 1..d, with p = 1 - 1/d: what each shared top-t feature adds to the RBO."""
    depths, persistence = np.arange(1, features + 1), 1 - 1 / features
    return (1 - persistence) * persistence ** (depths - 1) / depths


def usable_k(k: int, features: int) -> int:
    require_whole(1, _MOST_K, k=k)
    if k >= features:
        warn(f"The top {k} of {features} features can never change, so the top {features - 1} are compared.")
    return min(k, features - 1)


def dirichlet_l2(total: float, features: int, k: int, share: float, concentration: float) -> float:
    """The root mean square distance of two draws of total * Dir(concentration * m), with `share` of m on k features."""
    return total * float(np.sqrt(2 * (1 - share**2 / k - (1 - share) ** 2 / (features - k)) / (concentration + 1)))


def mallows_jaccard_distance(features: int, k: int, dispersion: float) -> float:
    """The mean Jaccard distance of the top k of two rankings, each with probability proportional to q^inversions."""
    law = np.zeros((k + 1, k + 1, k + 1))  # Places left in one top k, places left in the other, overlap.
    law[k, k, 0] = 1
    for item in range(features):
        joins = _joins(k, features - item, dispersion)
        first, second = joins[:, None, None], joins[None, :, None]
        after = law * (1 - first) * (1 - second)
        after[:-1] += (law * first * (1 - second))[1:]
        after[:, :-1] += (law * (1 - first) * second)[:, 1:]
        after[:-1, :-1, 1:] += (law * first * second)[1:, 1:, :-1]
        law = after
    overlaps = np.arange(k + 1)
    return float(1 - law[0, 0] @ (overlaps / (2 * k - overlaps)))


def mallows_rbo_distance(features: int, dispersion: float) -> float:
    """The mean of 1 - RBO for two such rankings. The mean overlap at depth t is the sum of P(item in top t)²."""
    law, overlap = np.eye(features + 1)[1:], np.zeros(features)  # Depth t, places left in the top t.
    for item in range(features):
        joining = law * _joins(features, features - item, dispersion)
        overlap += joining.sum(axis=1) ** 2
        law -= joining
        law[:, :-1] += joining[:, 1:]
    return float(rank_weights(features) @ (np.arange(1, features + 1) - overlap))


def _joins(most_places: int, items_left: int, dispersion: float) -> Floats:
    """The probability that the next item joins the top set, for each number of places left in it."""
    return np.minimum(1, (1 - dispersion ** np.arange(most_places + 1)) / (1 - dispersion**items_left))
