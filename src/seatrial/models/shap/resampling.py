"""Intervals from resampling rows and seeds. Pairs of runs are never resampled: they are not independent."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import for_unseen
from seatrial.core.resampling import bootstrap_weights
from seatrial.models.shap.coding import Floats, Indices

_RESAMPLES = 400


def resample(count: int, generator: np.random.Generator) -> Floats:
    """The weight of each of `count` items in each resample."""
    return bootstrap_weights(count, _RESAMPLES, generator)


def resample_pairs(first: Indices, second: Indices, generator: np.random.Generator) -> Floats:
    """Resample the runs, and weigh each pair by how often both were drawn. No run meets its own copy."""
    drawn = resample(int(second.max()) + 1, generator)
    weights = drawn[:, first] * drawn[:, second]
    weights[weights.sum(axis=1) == 0] = 1
    return weights / weights.sum(axis=1, keepdims=True)


def around(value: float, draws: Floats, rows: int) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975])
    return Estimate(value, min(value, float(low)), max(value, float(high)), n=rows)


def with_width(distance: Estimate, scale: float, rows: int) -> Estimate:
    """If the resamples of a distance agree, allow for rows that the sample missed to lie `scale` further apart."""
    if distance.high - distance.low > 1e-9 * scale:
        return distance
    return replace(for_unseen(distance, (0.0, distance.value + scale), rows), range=None)


class Bootstrap(NamedTuple):
    """For scores of the shape (groups, runs or pairs, rows)."""

    run_weights: Floats
    row_weights: Floats

    def draws(self, scores: np.ndarray) -> Floats:
        return (self.run_weights @ scores.mean(axis=0) * self.row_weights).sum(axis=1)

    def mean(self, scores: np.ndarray) -> Estimate:
        return around(float(scores.mean()), self.draws(scores), scores.shape[2])

    def share(self, scores: np.ndarray) -> Estimate:
        """As `mean`, for scores from 0 to 1. The runs on one row are one draw, however many of them agree."""
        return for_unseen(self.mean(scores), SHARE, scores.shape[2])
