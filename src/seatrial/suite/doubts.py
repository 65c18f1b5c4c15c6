"""Why a value that meets its threshold is not yet sure, and what would settle it."""

import math
from collections.abc import Callable

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.result import Metric
from seatrial.core.wording import number, told_apart
from seatrial.suite.thresholds import Threshold

Forecast = Callable[[float], Estimate]
"""The interval of a sample like this one, but so many times as large."""
_MOST_TIMES, _MOST_SAMPLES = 1_000, 1_000_000


def doubt(
    estimate: Estimate,
    threshold: Threshold,
    budget: str | None,
    forecast: Forecast | None,
    gaps: str | None,
    can_state_range: bool,
) -> str:
    """The rest of a sentence whose subject is the figure: "could be as low as 0.8", and the advice."""
    far = estimate.high if threshold.holds(estimate.low) else estimate.low
    said = f"could be as {'high' if far > estimate.value else 'low'} as {told_apart(far, threshold.bound)}."
    how = f": {budget}" if budget else ""
    if gaps:
        return f"{said} {gaps}"
    if math.isinf(far) and can_state_range:
        return (
            f"{said} Equal scores, or a single one, bound nothing unless their range is known: state it with --range."
        )
    if estimate.interval != "confidence" or math.isinf(far):
        return f"{said} A tighter interval would settle it{how}."
    times = _times_needed(estimate, threshold, forecast)
    if times is None:
        return f"{said} The value is too close to the threshold for any likely sample to settle it: allow a margin."
    need = (
        f"{_rounded_up(times * estimate.n):,} samples instead of {estimate.n:,}"
        if estimate.n
        else f"{number(max(times, 1.1), 2)} times the sample"
    )
    return f"{said} If the value holds, about {need} would settle it{how}."


def forecast_of(metric: Metric) -> Forecast | None:
    """For a plain mean or share. `doubt` uses it only if it gives back the metric's own interval."""
    from seatrial.core.intervals import Sample, share_interval

    if metric.items:
        clusters = [metric.clusters.get(name, name) for name in metric.items] if metric.clusters else None
        return Sample.of(list(metric.items.values()), metric.known_range(), clusters).interval
    share, trials = metric.estimate().value, metric.n
    if trials and metric.known_range() == SHARE:
        return lambda times: share_interval(share * round(trials * times), round(trials * times))
    return None


def _times_needed(estimate: Estimate, threshold: Threshold, forecast: Forecast | None) -> float | None:
    def by_square_root(times: float) -> Estimate:
        low, high = (
            estimate.value + (end - estimate.value) / math.sqrt(times) for end in (estimate.low, estimate.high)
        )
        return Estimate(estimate.value, low, high)

    is_faithful = (
        forecast and math.isclose(forecast(1).low, estimate.low) and math.isclose(forecast(1).high, estimate.high)
    )
    grown = forecast if forecast and is_faithful else by_square_root
    few, many = 1.0, max(_MOST_TIMES, _MOST_SAMPLES / (estimate.n or math.inf))
    if not threshold.holds_throughout(grown(many)):
        return None
    while many > 1.002 * few:
        middle = math.sqrt(few * many)
        few, many = (few, middle) if threshold.holds_throughout(grown(middle)) else (middle, many)
    return many


def _rounded_up(samples: float) -> int:
    """To two significant figures, which is all that a forecast deserves."""
    step = 10 ** max(0, int(math.log10(samples)) - 1)
    return math.ceil(samples / step) * step
