"""95% confidence intervals for shares, means and paired differences."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, stdtrit

from seatrial.core.estimate import Estimate

Z_95 = 1.959963984540054


def share_interval(successes: float, trials: int) -> Estimate:
    """The share `successes / trials` with Wilson's score interval, which never has zero width."""
    share, pull = successes / trials, Z_95**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Estimate(share, min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach)), n=trials)


def mean_interval(scores: ArrayLike) -> Estimate:
    """The mean of independent scores: Wilson's interval for 0/1 scores, else Student's. One score bounds nothing."""
    values = np.asarray(scores, dtype=np.float64)
    if np.isin(values, (0, 1)).all():
        return share_interval(int(values.sum()), values.size)
    return _student(values)


def paired_difference(first: ArrayLike, second: ArrayLike) -> Estimate:
    """The mean of `first - second` over the same items.

    For 0/1 scores this is Bonett and Price's (2012) interval, which stays honest when few items differ.
    """
    left, right = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
    differences, count = left - right, left.size
    if not (np.isin(left, (0, 1)).all() and np.isin(right, (0, 1)).all()):
        return _student(differences)
    mean = float(differences.mean())
    if not differences.any():
        # With no item changed, the exact bound on the share that could change is the sharper one.
        reach = float(betaincinv(1, count, 0.95))
        return Estimate(mean, -reach, reach, n=count)
    up, down = (float((differences == sign).sum() + 1) / (count + 2) for sign in (1, -1))
    reach = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return Estimate(mean, min(mean, max(-1.0, up - down - reach)), max(mean, min(1.0, up - down + reach)), n=count)


def _student(values: np.ndarray) -> Estimate:
    mean, count = float(values.mean()), values.size
    if count < 2:
        return Estimate(mean, -math.inf, math.inf, n=count)
    reach = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count))
    return Estimate(mean, mean - reach, mean + reach, n=count)
