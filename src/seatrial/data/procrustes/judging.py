"""What a sample's nearest neighbours say of a map: whether partners stand out from the rows around them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seatrial.data.procrustes.transform import Floats, Transform, middle

ROUNDING = 1e-12
"""Squared distances under this, in clouds of radius 1, count as 0. Files hold six or seven digits."""
NEIGHBOURS = 6


def outlier_cutoff(squared: Floats) -> float:
    """The squared distance beyond which a pair is no pair.

    That is 6 median distances, or 2 if the rows are also farther apart than two random ones.
    """
    typical = middle(squared)
    return max(min(36 * typical, max(4 * typical, 2.0)), 100 * ROUNDING)


def is_clear(partner: Floats, runner_up: Floats) -> np.ndarray:
    """Whether a partner's squared distance is under half the runner-up's."""
    return 2 * partner + 1e-20 < runner_up


@dataclass(frozen=True, eq=False)
class Candidate:
    """A map, and the squared distances from the sampled rows to their `NEIGHBOURS` nearest under it."""

    transform: Transform
    squared: Floats
    nearest: np.ndarray

    def cost(self, cutoff: float) -> float:
        return float(np.minimum(self.squared[:, 0], cutoff).mean())

    @cached_property
    def cutoff(self) -> float:
        return outlier_cutoff(self.squared[:, 0])

    @property
    def reach(self) -> float:
        """The cutoff, or less: under heavy noise, a row over an empty site is within the cutoff of the next one."""
        return min(self.cutoff, max(9 * middle(self.squared[:, 0]), middle(self.squared[:, 1]) / 2))

    @property
    def clear_share(self) -> float:
        return float(is_clear(self.squared[:, 0], self.squared[:, 1]).mean())

    @cached_property
    def contrast(self) -> float:
        """How far a typical row's nearest leads its second nearest, as a multiple of the lead that chance gives.

        Among points strewn at random, k log(d_k+1 / d_k) has one exponential law for every k, whose mean falls with
        their dimension. A true partner raises only the first of these, so the others tell what chance looks like.
        A fixed bar would not do: on a surface, half of all unrelated points have a clear nearest one.
        """
        steps = np.diff(np.log(self.squared + ROUNDING), axis=1) * np.arange(1, self.squared.shape[1])
        chance = max(float(steps[:, 1:].mean()) if steps.shape[1] > 1 else 0.0, 2 / len(self.transform.shift))
        # A row can be the partner of only one. A cloud shrunk to a speck has the same clear nearest for all its rows.
        order = np.argsort(self.squared[:, 0])
        owners = order[np.unique(self.nearest[order, 0], return_index=True)[1]]
        leads = np.zeros(len(steps))
        leads[owners] = steps[owners, 0]
        return float(np.median(leads) / (np.log(2) * chance))

    @property
    def obvious(self) -> float:
        """A squared distance within which most partners lie and next to no runner-up; 0 if there is none."""
        bar = min(0.9 * float(np.quantile(self.squared[:, 1], 0.002)), self.cutoff)
        return bar if (self.squared[:, 0] < bar).mean() > 0.5 else 0.0
