"""Picking rows by weight, from one number a row and with no second array of that length."""

import numpy as np

from seatrial.data.chamfer.metric import Lengths, Rows
from seatrial.data.chamfer.threads import slices

_CHUNK = 1 << 16


def heaviest(weights: Lengths, count: int) -> Rows:
    """The rows of the `count` largest weights, largest first."""
    # The largest weights lie in the groups with the largest maxima.
    group = max(1, min(256, len(weights) // (8 * count)))
    starts = np.arange(0, len(weights), group)
    if len(starts) > count:
        starts = np.sort(starts[np.argpartition(np.maximum.reduceat(weights, starts), -count)[-count:]])
    rows = (starts[:, None] + np.arange(group)).ravel()
    rows = rows[rows < len(weights)]
    if len(rows) > count:
        rows = rows[np.argpartition(weights[rows], -count)[-count:]]
    return rows[np.argsort(-weights[rows], kind="stable")]


class Urn:
    """Independent draws of rows, each with a chance in proportion to its weight."""

    def __init__(self, weights: Lengths):
        self._weights = weights
        self._group = 16 if len(weights) <= 1 << 24 else 512
        self._ends = np.add.reduceat(weights, np.arange(0, len(weights), self._group)).cumsum()
        self.total = float(self._ends[-1])

    def draw(self, count: int, rng: np.random.Generator) -> Rows:
        """The draws, in rising order."""
        groups = self._ends.searchsorted((1 - np.sort(rng.random(count))[::-1]) * self.total)
        drawn = np.empty(count, np.intp)
        for part in slices(count, _CHUNK // self._group):
            rows = groups[part, None] * self._group + np.arange(self._group)
            ends = (self._weights.take(rows, mode="clip") * (rows < len(self._weights))).cumsum(axis=1)
            marks = (1 - rng.random(len(rows))) * ends[:, -1]
            drawn[part] = rows[:, 0] + (ends >= marks[:, None]).argmax(axis=1)
        return np.sort(drawn)
