"""The three update rules. Each yields, for ever, the weights, their least margin and the step they take next."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

from seatrial.models.margin.geometry import Floats, lengths
from seatrial.models.margin.losses import Loss

Iterates = Iterator[tuple[Floats, float, Floats]]
_FEWEST_CELLS = 100_000


def plain(rows: Floats, weights: Floats, rate: float, loss: Loss) -> Iterates:
    """Gradient descent on the mean loss."""
    nearby = Nearby(rows)
    while True:
        near, margins = nearby.at(weights)
        step = (loss.pull(margins) @ near) * (rate / len(rows))
        yield weights, margins.min(), step
        weights = weights + step


def normalised(rows: Floats, weights: Floats, rate: float, *, momentum: bool) -> Iterates:
    """Descent on the log of the exponential loss, alone or with the momentum of Ji, Srebro and Telgarsky (2021)."""
    nearby, carried = Nearby(rows), np.zeros_like(weights)
    for done in count():
        near, margins = nearby.at(weights)
        least = margins.min()
        pulls = np.exp(np.maximum(least - margins, -600))
        step = (pulls @ near) * (rate / pulls.sum())
        if momentum:
            carried = done / (done + 1) * (carried + step)
            step += carried
        yield weights, least, step
        weights = weights + step


class Nearby:
    """The rows near the boundary: once the weights have grown, the others pull by less than rounding."""

    def __init__(self, rows: Floats):
        self._all = self._near = rows
        self._radius = float(lengths(rows).max())
        self._reach = math.log(len(rows)) + 28
        """Rows this far beyond the nearest add up to less than 1e-12 of its pull."""
        self._anchor, self._cut = np.zeros(rows.shape[1]), 0.0

    def at(self, weights: Floats) -> tuple[Floats, Floats]:
        """Those rows and their margins. All rows are read again only when one that was left out might matter."""
        margins = self._near @ weights
        if self._all.size < _FEWEST_CELLS or self._still_serves(weights, margins):
            return self._near, margins
        margins = self._all @ weights
        # Rows to spare cost little, and let the weights turn further before the next look.
        spare = len(margins) // 25
        self._cut = max(2 * (max(margins.min(), 0) + self._reach), np.partition(margins, spare)[spare])
        self._anchor = weights.copy()
        near = margins < self._cut
        if not 0 < 2 * near.sum() < len(near):
            self._near = self._all
            return self._all, margins
        self._near = self._all[near]
        return self._near, margins[near]

    def _still_serves(self, weights: Floats, margins: Floats) -> bool:
        size = self._anchor @ self._anchor
        if not size / 2 <= weights @ weights <= 2 * size:
            return False  # Larger weights may need fewer rows.
        if self._near is self._all:
            return True
        # A row that was left out had a margin of at least `cut` at the anchor.
        along = weights @ self._anchor / size
        least = along * self._cut - self._radius * np.linalg.norm(weights - along * self._anchor)
        return bool(least >= max(margins.min(), 0) + self._reach)
