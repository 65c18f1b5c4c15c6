"""The rows near the boundary. Once the weights have grown, the others pull by less than rounding."""

import math

import numpy as np

from seatrial.models.margin.geometry import Floats, lengths

_FEWEST_CELLS = 100_000


class Nearby:
    """Gives the rows that matter at some weights, and looks at all rows again only when it can no longer be sure."""

    def __init__(self, rows: Floats):
        self._all = self._near = rows
        self._radius = float(lengths(rows).max())
        self._reach = math.log(len(rows)) + 28
        """Rows this far beyond the nearest add up to less than 1e-12 of its pull."""
        self._anchor, self._cut = np.zeros(rows.shape[1]), 0.0

    def at(self, weights: Floats) -> tuple[Floats, Floats]:
        """Those rows and their margins."""
        margins = self._near @ weights
        if self._all.size < _FEWEST_CELLS:
            return self._near, margins
        if self._near is self._all:
            if weights @ weights <= 1.5 * (self._anchor @ self._anchor):
                return self._near, margins
        else:
            # A row that was left out had a margin of at least `cut` at the anchor.
            along = weights @ self._anchor / (self._anchor @ self._anchor)
            least = along * self._cut - self._radius * np.linalg.norm(weights - along * self._anchor)
            if least >= max(margins.min(), 0) + self._reach:
                return self._near, margins
            margins = self._all @ weights
        self._anchor, self._cut = weights.copy(), 3 * (max(margins.min(), 0) + self._reach)
        near = margins < self._cut
        if not 0 < 3 * near.sum() < len(near):
            self._near = self._all
            return self._all, margins
        self._near = self._all[near]
        return self._near, margins[near]
