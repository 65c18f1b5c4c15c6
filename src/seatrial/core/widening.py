"""Widening the interval of a bounded figure for the evidence that it lacks."""

from dataclasses import replace

from seatrial.core.estimate import Estimate, Range
from seatrial.core.intervals import share_interval


def for_unseen(estimate: Estimate, ends: Range, draws: int) -> Estimate:
    """At least wide enough for a kind of item that `draws` draws could all have missed, at either of `ends`.

    A bootstrap cannot see such items, and has no width at all where its resamples agree.

    >>> round(for_unseen(Estimate(1.0, 1.0, 1.0), (0, 1), 20).low, 3)
    0.832
    """
    share, value = share_interval(0, draws).high, estimate.value
    low, high = (value + share * (end - value) for end in ends)
    return replace(estimate, low=min(estimate.low, low), high=max(estimate.high, high), range=ends)


def for_unscored(estimate: Estimate, ends: Range, share: float) -> Estimate:
    """Wide enough for this share of the evidence, which has no score, to lie at either of `ends`.

    >>> for_unscored(Estimate(0.9, 0.8, 1.0), (0, 1), 0.5).low
    0.4
    """
    if not share:
        return replace(estimate, range=ends)
    low, high = estimate.low + share * (ends[0] - estimate.low), estimate.high + share * (ends[1] - estimate.high)
    return replace(estimate, low=low, high=high, range=ends)
