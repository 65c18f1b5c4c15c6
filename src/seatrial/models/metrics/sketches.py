"""Pairing two runs' figures without their rows: influences summed in buckets, and the interval of their difference."""

import base64
import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.special import betaincinv, stdtrit

from seatrial.core.estimate import Estimate
from seatrial.core.intervals import TAIL, Z_95, Floats
from seatrial.core.result import Metric, Sketch

BUCKETS = 256
_LARGEST = 2**15 - 1
_UNSEEN = 0.85
"""The weight of a row that moved as far as it could and that the sample missed, as for paired means."""


def packed(values: NDArray[Any], kind: DTypeLike) -> str:
    return base64.b64encode(zlib.compress(values.astype(kind).tobytes())).decode()


def unpacked(text: str, kind: DTypeLike) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), kind)


def sketch_of(influence: Floats, buckets: NDArray[np.intp], step: float | None, slack: float = 0.0) -> Sketch:
    """`buckets` gives each row or cluster its bucket, which must be the same in both runs, and as good as random."""
    sums = np.bincount(buckets, influence, BUCKETS)
    scale = float(np.abs(sums).max()) / _LARGEST
    text = packed(np.round(sums / (scale or 1)), "<i2")
    return Sketch(sums=text, scale=scale, draws=len(influence), step=step, slack=slack)


def sketched_change(metric: Metric, before: Metric) -> Estimate:
    """`metric` minus `before`, which were measured on the same rows.

    The buckets are a random split of the rows, so their squared differences sum to the variance of the change.
    """
    now, then = metric.sketch, before.sketch
    assert now is not None
    assert then is not None
    sums, old_sums = (each.scale * unpacked(each.sums, "<i2") for each in (now, then))
    new, old, moves = metric.estimate(), before.estimate(), sums - old_sums
    moved, draws = new.value - old.value, min(now.draws, then.draws)
    variance = float(moves @ moves) * BUCKETS / (BUCKETS - 1)
    if now.step is not None and then.step is not None:
        step = max(now.step, then.step)
    elif draws < 2:
        return Estimate(moved, -math.inf, math.inf, n=draws)
    else:
        # No limit is known, so the largest move that was seen stands for it.
        widening = float(stdtrit(draws - 1, 1 - TAIL)) / Z_95 * math.sqrt(draws / (draws - 1))
        variance, step = variance * widening**2, max(float(np.abs(moves).max()), abs(moved) / draws)
    below, above = _reaches(moved / step, variance / step**2, draws) if step else (0.0, 0.0)
    below, above = below * step, above * step
    # A row without a prediction took the worst in both runs, and may have been the best in either.
    if metric.better == "higher":
        below, above = below + then.slack, above + now.slack
    else:
        below, above = below + now.slack, above + then.slack
    if now.step is not None and sums @ old_sums >= 0 and not (now.slack or then.slack):
        # Near the end of its range a figure has less room than a step, which its own interval knows.
        below = min(below, math.hypot(new.value - new.low, old.high - old.value))
        above = min(above, math.hypot(new.high - new.value, old.value - old.low))
    least, most = metric.known_range() or (-math.inf, math.inf)
    return Estimate(moved, max(moved - below, least - most), min(moved + above, most - least), n=draws)


def _reaches(net: float, variance: float, draws: float) -> tuple[float, float]:
    """How far the interval reaches below and above a net number of steps up.

    The change is taken for one in which some draws went a whole step up and some down, with this net and variance, as
    is so for accuracy. Each count's exact bound is then joined with the other's (Zou and Donner's MOVER).
    """
    moving = variance + net**2 / draws
    # What a change has beyond that is a shift of all draws, which adds no doubt.
    net, draws = math.copysign(min(abs(net), moving), net), max(draws, moving)
    up, down = (moving + net) / 2, (moving - net) / 2
    opposed = min(1.0, math.sqrt(up * down / max((draws - up) * (draws - down), 1e-12)))

    def joined(more: float, fewer: float) -> float:
        rise = draws * float(betaincinv(more + _UNSEEN, draws - more, 1 - TAIL)) - more if more < draws else 0.0
        fall = fewer - draws * float(betaincinv(fewer, draws - fewer + _UNSEEN, TAIL)) if fewer > 1e-9 else 0.0
        return math.sqrt(rise**2 + fall**2 + 2 * opposed * rise * fall)

    return joined(down, up), joined(up, down)
