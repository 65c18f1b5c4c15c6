"""A confidence interval for the mean of draws in [0, 1], by betting (Waudby-Smith and Ramdas).

Against each candidate mean, one gambler bets that the draws come out higher and another that they come out lower.
If the candidate is the truth both games are fair, so a fortune rarely grows large: the candidates against which
one did are ruled out. This holds for any distribution and any rule for stopping, provided that each stake was
fixed before its draws were seen.
"""

import math

import numpy as np
from numpy.typing import NDArray

Draws = NDArray[np.float64]
_MOST_AT_RISK = 0.9


class Bets:
    def __init__(self, alpha: float):
        self._goal = math.log(2 / alpha)
        self.draws: Draws = np.empty(0)
        self._stakes: Draws = np.empty(0)

    def needed(self, earlier: Draws, width: float) -> float:
        """About how many draws like `earlier` it takes for an interval of this width."""
        if width <= 0:
            return math.inf
        mean, variance = float(earlier.mean()), _variance(earlier)

        def reach(count: float, room: float) -> float:
            stake = min(self._stake(count, variance), _MOST_AT_RISK / max(room, 1e-9))
            return self._goal / (count * stake) + stake * variance / 2

        few, count = 16.0, 1e12
        while count > 1.02 * few:
            middle = math.sqrt(few * count)
            few, count = (middle, count) if reach(middle, mean) + reach(middle, 1 - mean) > width else (few, middle)
        return count

    def stake_for(self, earlier: Draws, count: float) -> float:
        """The stake that gives the narrowest interval after `count` draws like `earlier`."""
        return self._stake(count, _variance(earlier))

    def _stake(self, count: float, variance: float) -> float:
        return math.sqrt(2 * self._goal / (count * variance))

    def record(self, draws: Draws, stake: float) -> None:
        self.draws = np.concatenate([self.draws, draws])
        self._stakes = np.concatenate([self._stakes, np.full(len(draws), stake)])

    def interval(self) -> tuple[float, float]:
        return self._lowest_mean(self.draws), 1 - self._lowest_mean(1 - self.draws)

    def _lowest_mean(self, draws: Draws) -> float:
        sample_mean = float(draws.mean())
        ruled_out, standing = 0.0, sample_mean
        # The fortune falls as the candidate rises. Bisection ends on the side that is ruled out.
        for _ in range(40 if standing > 0 else 0):
            if standing - ruled_out < (sample_mean - standing) / 100:
                break
            mean = (ruled_out + standing) / 2
            stakes = np.minimum(self._stakes, _MOST_AT_RISK / mean)
            if np.log(1 + stakes * (draws - mean)).sum() >= self._goal:
                ruled_out = mean
            else:
                standing = mean
        return ruled_out


def _variance(draws: Draws) -> float:
    # A few draws that happen to agree must not pass for certainty.
    return float(draws.var()) + 0.02 / len(draws)
