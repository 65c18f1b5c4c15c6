"""Control variates, which take most of the background's noise out of sampled Shapley values.

If the model's score is near a sum of h_j(x_j), the value of feature j against one background row b is near
s (h_j(x_j) - h_j(b_j)), where s is the link's slope between the two scores. The mean of that over the whole training
set costs one prediction a row, which leaves only the interactions to be sampled.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import logit

from seatrial.models.shap.coding import Floats, Indices
from seatrial.models.shap.game import Games, blocks

_QUANTILES = np.linspace(0, 1, 17)
_MOST_LEVELS, _SWEEPS = 100, 10
_SURE = 1e-4
_MOST_COEFFICIENT = 1.5
_CELLS_AT_ONCE = 1 << 20


@dataclass(frozen=True, slots=True)
class Controls:
    """Arrays over points hold the training rows, and then the explained ones."""

    size: int
    """The number of training rows."""
    bins: Indices
    """(points, players), numbered through all players."""
    effects: Floats
    """h, as (outputs, bins)."""
    predictions: Floats
    scores: Floats
    """(outputs, points), like `predictions`. They are the same array if there is no link."""
    outputs: Indices
    means: Floats
    """(rows, players)"""

    @classmethod
    def of(cls, games: Games, training: Floats) -> Self:
        points, size = np.concatenate([training, games.rows]), len(training)
        used, outputs = np.unique(games.outputs, return_inverse=True)
        scores = predictions = np.ascontiguousarray(games.model(points)[:, used].T)
        if games.model.classes is not None and not games.model.is_log_odds:
            scores = logit(predictions := predictions.clip(_SURE, 1 - _SURE))
        bins = np.array([_binned(column) for column in points.T])
        bins[1:] += (bins.max(axis=1) + 1).cumsum()[:-1, None]
        effects = np.array([_backfitted(bins, each) for each in scores])
        controls = cls(size, bins.T.copy(), effects, predictions, scores, outputs, np.empty(games.rows.shape))
        for output in range(len(used)):
            rows, theirs = np.flatnonzero(outputs == output), effects[output, controls.bins[:size]]
            for part in blocks(len(rows), max(1, _CELLS_AT_ONCE // size)):
                slopes = controls._slopes(rows[part], np.arange(size))
                own = effects[output, controls.bins[size + rows[part]]]
                controls.means[rows[part]] = slopes.mean(axis=1, keepdims=True) * own - slopes @ theirs / size
        return controls

    def steadied(self, pairs: Floats, rows: Indices, drawn: Indices) -> Floats:
        """`pairs` (rows, players, draws) against the training rows `drawn` (rows, draws), with less variance."""
        output = self.outputs[rows, None, None]
        gaps = self.effects[output, self.bins[self.size + rows, None]] - self.effects[output, self.bins[drawn]]
        guesses = (self._slopes(rows, drawn)[..., None] * gaps).transpose(0, 2, 1)
        centred = guesses - guesses.mean(axis=2, keepdims=True)
        joint, spread = (centred * pairs).sum(axis=2), (centred**2).sum(axis=2)
        # The regression gives 0 to a feature without effect. The limit is for draws that missed a rare value.
        coefficients = (joint / np.where(spread > 0, spread, np.inf)).clip(0, _MOST_COEFFICIENT)
        return np.asarray(pairs - coefficients[..., None] * (guesses - self.means[rows, :, None]))

    def _slopes(self, rows: Indices, others: Indices) -> Floats:
        output, own = self.outputs[rows, None], self.size + rows[:, None]
        run = self.scores[output, own] - self.scores[output, others]
        if self.scores is self.predictions:
            return np.ones_like(run)
        chance = self.predictions[output, own]
        tangent = np.broadcast_to(chance * (1 - chance), run.shape).copy()
        return np.divide(chance - self.predictions[output, others], run, out=tangent, where=np.abs(run) > 1e-6)


def _binned(column: Floats) -> Indices:
    """Quantiles of the distinct values as well as of the rows, for a column that is mostly one value."""
    edges = np.unique(known := column[np.isfinite(column)])
    if len(edges) > _MOST_LEVELS:
        edges = np.union1d(np.quantile(edges, _QUANTILES), np.quantile(known, _QUANTILES))
    return np.searchsorted(edges, column)


def _backfitted(bins: Indices, scores: Floats) -> Floats:
    """The least-squares effect of each bin in an additive model. `bins` is (players, points)."""
    counts, left = np.maximum(np.bincount(bins.ravel()), 1), scores - scores.mean()
    effects = np.zeros(len(counts))
    for _ in range(_SWEEPS):
        for column in bins:
            step = np.bincount(column, left, len(counts)) / counts
            effects += step
            left -= step[column]
    return effects
