"""From a rough map to the nearest good one, by alternating partners with a least-squares fit."""

from dataclasses import dataclass

import numpy as np

from seatrial.data.procrustes.assignment import dense_partners
from seatrial.data.procrustes.judging import ROUNDING, outlier_cutoff
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.transform import Floats, Transform, fit_pairs, moved, squared_norms


@dataclass(frozen=True, slots=True)
class Polisher:
    targets: Neighbours
    reflection: bool
    scaled: bool

    def one_to_one(self, start: Transform, x: Floats) -> Transform:
        """One-to-one partners pull from much farther than nearest neighbours, which crowd onto a few central rows."""
        y, transform, cost, earlier = self.targets.points, start, np.inf, np.empty(0, np.intp)
        for _ in range(30):
            image = moved(x, transform)
            partners = dense_partners(image, y)
            squared = squared_norms(image - y[partners])
            kept = squared < outlier_cutoff(squared)
            if np.array_equal(partners[kept], earlier) or squared[kept].mean() > 0.998 * cost:
                break
            cost, earlier = squared[kept].mean(), partners[kept]
            transform = self._fitted(x[kept], y[earlier], start)
        return transform

    def closest_points(
        self, start: Transform, x: Floats, steps: int, *, enough: float = 0.001, momentum: bool = True
    ) -> tuple[float, Transform]:
        """Iterative closest points, and the cost reached. Without momentum, a surface slides along itself slowly."""
        best = trial = fitted = start
        least, cutoff, streak = np.inf, np.inf, 0
        for _ in range(steps):
            distances, rows = self.targets.nearest(moved(x, trial), 1)
            squared, nearest = distances[:, 0], rows[:, 0]
            if np.minimum(squared, cutoff).mean() >= (1 - enough) * least - ROUNDING**2:
                if trial is fitted:
                    break
                trial, streak = fitted, 0  # It overshot.
                continue
            cutoff = outlier_cutoff(squared)
            least, kept = float(np.minimum(squared, cutoff).mean()), squared < cutoff
            earlier, fitted = fitted, self._fitted(x[kept], self.targets.points[nearest[kept]], start)
            best = trial = fitted
            if momentum and streak:
                push = streak / (streak + 2)
                trial = self._fitted(x, (1 + push) * moved(x, fitted) - push * moved(x, earlier), start)
            streak += 1
        return least, best

    def _fitted(self, x: Floats, y: Floats, start: Transform) -> Transform:
        # With its scale unbounded, a wrong map shrinks x onto a single row of y, at no cost.
        scale = (0.7 * start.scale, start.scale / 0.7) if self.scaled else 1.0
        return fit_pairs(x, y, reflection=self.reflection, scale=scale)
