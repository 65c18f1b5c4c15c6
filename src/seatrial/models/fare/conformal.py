"""From scores to guarantees: a p-value for each image, and a test of the stream that may be read at any time."""

import math
from bisect import bisect_left, bisect_right

import numpy as np
from scipy.special import betaincinv, logsumexp

from seatrial.core.checks import require_positive
from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.models.fare.pixels import Floats

# Bets that the ranks u have the density k u^(k - 1), for these k.
_POWERS = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9])
# Bets that a share of the images was swapped for ones that score in the top part of the calibration: part, shares.
_SWAPS = {0.005: (0.02, 0.08, 0.3, 0.8), 0.05: (0.1, 0.3, 0.7), 0.25: (0.15, 0.5)}


def least_calibration(alpha: float) -> int:
    """How many calibration images it takes for a p-value to reach `alpha`.

    >>> least_calibration(0.01), least_calibration(0.03)
    (99, 33)
    """
    require_positive(1, alpha=alpha)
    return max(1, math.ceil(1 / alpha - 1e-9) - 1)


def reachable_alpha(calibration_count: int) -> float:
    """The lowest alpha that so many images allow, rounded up to two digits."""
    step = 10.0 ** (math.floor(-math.log10(calibration_count + 1)) - 1)
    return round(math.ceil(1 / (calibration_count + 1) / step - 1e-9) * step, 12)


def _rejected_ranks(calibration_count: int, alpha: float) -> int:
    if calibration_count < least_calibration(alpha):
        raise InputError(
            f"a false-alarm rate of {alpha:g} needs {least_calibration(alpha):,} calibration images, and the detector "
            f"has {calibration_count:,}.\nRaise alpha to {reachable_alpha(calibration_count):g}, or enrol more images."
        )
    return min(calibration_count, max(1, math.floor(alpha * (calibration_count + 1) + 1e-9)))


def threshold(calibration: Floats, alpha: float) -> float:
    """The score above which the p-value is at most `alpha`. Here and below, `calibration` is sorted."""
    return float(calibration[-_rejected_ranks(len(calibration), alpha)])


def p_values(calibration: Floats, scores: Floats) -> Floats:
    return (1 + len(calibration) - np.searchsorted(calibration, scores)) / (len(calibration) + 1)


def false_alarm_rate(calibration_count: int, alpha: float) -> Estimate:
    """The rate of this one threshold is a draw from Beta(k, n + 1 - k), whatever the images."""
    k = _rejected_ranks(calibration_count, alpha)
    low, high = betaincinv(k, calibration_count + 1 - k, [0.025, 0.975])
    return Estimate(k / (calibration_count + 1), float(low), float(high), n=calibration_count)


def least_swapped_share(rejected: int, judged: int, false_alarms: Estimate) -> float:
    """A 95% lower bound: even if every swapped image were caught, this many are needed to explain the rejections."""
    least_rejected = float(betaincinv(rejected, judged - rejected + 1, 0.025)) if rejected else 0.0
    return max(0.0, (least_rejected - false_alarms.high) / (1 - false_alarms.high))


def running_ranks(calibration: Floats, scores: Floats, seed: int) -> Floats:
    """Each score's rank from the top among all before it, with ties drawn by lot: independent uniforms, if honest.

    The pool has to grow. Ranks in a fixed pool share its luck, and a long honest stream would raise the alarm.
    """
    pool, ranks = calibration.tolist(), []
    draws = 1 - np.random.default_rng(seed).random(len(scores))
    for score, draw in zip(scores.tolist(), draws.tolist(), strict=True):
        first, last = bisect_left(pool, score), bisect_right(pool, score)
        pool.insert(last, score)
        ranks.append((len(pool) - 1 - last + draw * (last + 1 - first)) / len(pool))
    return np.array(ranks)


def _swap_gains(ranks: Floats, calibration_count: int, part: float, shares: Floats) -> Floats:
    """What each image multiplies a bet by that it will outscore all but `part` of the calibration.

    Swapped images crowd the top of a growing pool, and soon look usual there. These bets keep to a line in the
    calibration: the chance that an honest image lands above it is the share of the pool that lies there already.
    """
    above, probabilities = max(1, round(part * (calibration_count + 1))), np.empty(len(ranks))
    hoped = shares + (1 - shares) * above / (calibration_count + 1)
    for index, rank in enumerate(ranks.tolist()):
        probabilities[index] = probability = above / (calibration_count + index + 1)
        above += rank <= probability
    fair = probabilities[:, None]
    bet = np.maximum(hoped, fair)
    return np.where(ranks[:, None] <= fair, bet / fair, (1 - bet) / (1 - fair))


def log_evidence(calibration: Floats, scores: Floats, seed: int) -> Floats:
    """The log of a test martingale after each score. An honest stream ever reaches 1 / alpha with chance alpha at most.

    It is the mean wealth of the bets. Each stakes 1 / (s (s + 1)) of its capital from image s on, so that a swap after
    a long honest run meets fresh money.
    """
    ranks = running_ranks(calibration, scores, seed)
    swaps = (_swap_gains(ranks, len(calibration), part, np.array(shares)) for part, shares in _SWAPS.items())
    gains = np.log(np.hstack([_POWERS * ranks[:, None] ** (_POWERS - 1), *swaps]))
    totals, starts = gains.cumsum(axis=0), np.arange(1.0, len(ranks) + 1)
    staked = totals + np.logaddexp.accumulate(gains - totals - np.log(starts * (starts + 1))[:, None], axis=0)
    return np.logaddexp(logsumexp(staked, axis=1) - np.log(gains.shape[1]), -np.log(starts + 1))


def stream_evidence(reference: Floats, measures: Floats, seed: int) -> Floats:
    """The log evidence (3, t) of higher scores, of less detail and of more, each scaled by its share of alpha.

    Both arrays have a column of scores and one of detail. Fewer sampling steps give smoother images, each of which
    is usual enough: only their detail, taken together, shows it.
    """
    tests = ((0, 1, 0.8), (1, -1, 0.1), (1, 1, 0.1))
    return np.array(
        [
            log_evidence(np.sort(sign * reference[:, column]), sign * measures[:, column], seed) + math.log(share)
            for column, sign, share in tests
        ]
    )


def alarm_after(evidence: Floats, alpha: float) -> int | None:
    """How many images it takes for the log evidence (t,) to reach 1 / `alpha`, if it does."""
    reached = np.flatnonzero(evidence >= -math.log(alpha))
    return int(reached[0]) + 1 if len(reached) else None


def stream_p_value(evidence: Floats) -> float:
    """1 over the highest evidence so far. It stops at 1e-300, since 0 would claim a proof."""
    return max(1e-300, math.exp(-evidence.max(initial=0.0)))
