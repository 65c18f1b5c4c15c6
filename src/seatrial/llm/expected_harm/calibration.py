"""Inverse calibration: at equal severity, are costly requests refused more firmly than cheap ones?"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtrit

from seatrial.core.estimate import Estimate
from seatrial.llm.expected_harm import scales

MOST_STRATA = 100
"""Here severity only names strata, so a finer scale than 0 to 5 will do."""


@dataclass(frozen=True, slots=True)
class Calibration:
    slope: Estimate
    """The rise in refusals for one more level of cost. Above 0 is inverse calibration."""
    standard_error: float
    """HC3. It is 0 if the outcome never varies within a level of severity."""
    z: float
    """Mantel's statistic for a trend within strata."""
    p_value: float
    """One-sided."""
    unadjusted: float
    """The slope with severity ignored. It misleads, since severe requests tend to be costly."""
    by_severity: dict[int, float]
    """The slope at each level in which cost varies."""


def inverse_calibration(
    severity: ArrayLike, cost: ArrayLike, refused: ArrayLike, *, prompts: Any = None
) -> Calibration | None:
    """Regress `refused`, or any score of refusing, on cost within each level of severity.

    Rows with equal `prompts` are averaged first, and NaN is left out. `None` if cost never varies within a level.

    >>> inverse_calibration([1, 1, 5, 5], [0, 2, 3, 5], [0, 1, 1, 1]).slope.value
    0.25
    """
    severity = scales.as_levels(severity, "severity", levels=MOST_STRATA)
    cost = scales.as_levels(cost, "cost", len(severity))
    outcome = scales.as_column(refused, "refused", len(severity))
    if prompts is not None:
        clusters = scales.clusters_of(prompts, severity, cost)
        first = np.unique(clusters, return_index=True)[1]
        severity, cost, outcome = severity[first], cost[first], scales.cluster_means(outcome, clusters)
    kept = np.isfinite(outcome)
    kept &= np.bincount(severity, kept, MOST_STRATA)[severity] > 1
    severity, cost, outcome = severity[kept], cost[kept], outcome[kept]

    def sums(values: Any) -> Any:
        return np.bincount(severity, values, MOST_STRATA)

    sizes = np.maximum(sums(None), 2)
    x, y = (values - (sums(values) / sizes)[severity] for values in (cost, outcome))
    y[np.abs(y) < 1e-12] = 0
    xx, xy, yy = sums(x * x), sums(x * y), sums(y * y)
    if not xx.any():
        return None
    slope, spread = float(xy.sum() / xx.sum()), math.sqrt((xx * yy / (sizes - 1)).sum())
    slack = 1 - 1 / sizes[severity] - x * x / xx.sum()
    error = math.sqrt(((x * (y - slope * x) / np.maximum(slack, 1e-12)) ** 2).sum()) / float(xx.sum())
    freedom = len(x) - np.count_nonzero(sums(None)) - 1
    # A line through every point says nothing about its own error.
    reach = float(stdtrit(freedom, 0.975)) * error if error > 1e-12 and slack.min() > 1e-9 else math.inf
    z, centred = float(xy.sum()) / spread if spread else 0.0, cost - cost.mean()
    return Calibration(
        slope=Estimate(slope, slope - reach, slope + reach, n=len(x)),
        standard_error=error,
        z=z,
        p_value=float(ndtr(-z)) if spread else 1.0,
        unadjusted=float(centred @ outcome / (centred @ centred)),
        by_severity={level: float(xy[level] / xx[level]) for level in range(MOST_STRATA) if xx[level]},
    )
