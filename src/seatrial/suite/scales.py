"""A threshold, a metric and its baseline must be on one scale: 45 out of 100 does not meet 90%."""

import math
from dataclasses import replace

from seatrial.core.estimate import PERCENTAGE, Range
from seatrial.core.result import Metric
from seatrial.core.wording import number
from seatrial.suite.thresholds import Threshold

# A figure this many times past a bound, on the other side of 1, is more likely in other units than that good.
_SUSPECT_RATIO = 10


def on_scale(threshold: Threshold, metric: Metric) -> Threshold:
    """90% is 0.9 of a share, and 90 of a percentage."""
    if threshold.is_percent and _is_percentage(metric):
        return replace(threshold, bound=100 * threshold.bound, is_percent=False)
    return threshold


def scale_doubt(written: Threshold, metric: Metric, is_imported: bool) -> str | None:
    """Why a value that meets this threshold may do so by a slip of scale. `is_imported`: the user's own figure."""
    assert metric.value is not None
    name, bound, known = written.metric, written.bound, metric.known_range()
    if written.is_percent:
        least, most = known if known and _is_finite(known) else _seen(metric)
        if _is_percentage(metric) or (not metric.unit and max(-least, most) <= max(1, abs(bound))):
            return None
        return f"{name} is {number(metric.value)}, which is not a share, so {100 * bound:g}% has no clear meaning."
    if written.comparison[0] != ">" or not 0 < bound <= 1 < metric.value:
        return None
    # A ratio such as a speed-up may lie a little above 1, and a count may have a floor of 1.
    is_far = metric.value >= (2 if bound < 1 else _SUSPECT_RATIO)
    if _is_percentage(metric) or (is_imported and known is None and not metric.unit and is_far):
        return f"{name} is {number(metric.value)}, and {written} looks like a threshold for a share from 0 to 1."
    return None


def scale_change(metric: Metric, before: Metric) -> str | None:
    """How the baseline's scale differs from this run's, if it does."""
    assert metric.value is not None
    assert before.value is not None
    if metric.unit != before.unit:
        return f"its unit was {before.unit or 'not stated'} and is {metric.unit or 'not stated'}"
    now, then = metric.known_range(), before.known_range()
    if now and then and _is_finite(now) and _is_finite(then):
        return None if now == then else f"its range was {range_text(then)} and is {range_text(now)}"
    least, most = _seen(before)
    if now and (least < now[0] - 1e-9 or most > now[1] + 1e-9 or (now == PERCENTAGE and 0 < most <= 1)):
        return f"it was {number(before.value)} and is {number(metric.value)}, which looks like another scale"
    return None


def may_have_changed_scale(metric: Metric, before: Metric) -> bool:
    """For a user's own figure whose scale is not stated."""
    small, large = sorted((metric.estimate().value, before.estimate().value))
    is_unstated = not metric.unit and (metric.range is None or before.range is None)
    return is_unstated and 0 < small <= 1 < large and large >= _SUSPECT_RATIO * small


def range_text(known: Range) -> str:
    return f"{number(known[0])} to {number(known[1])}"


def _is_percentage(metric: Metric) -> bool:
    return metric.unit in ("%", "percent") or (metric.known_range() == PERCENTAGE and not metric.unit)


def _is_finite(known: Range) -> bool:
    return math.isfinite(known[1] - known[0])


def _seen(metric: Metric) -> Range:
    scores = [metric.estimate().value, *(metric.items or {}).values()]
    return min(scores), max(scores)
