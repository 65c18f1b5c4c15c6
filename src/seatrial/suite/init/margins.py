"""How much worse than the baseline a figure may be before a retraining of the same recipe no longer explains it."""

from collections.abc import Mapping
from dataclasses import dataclass

from seatrial.core.result import Metric
from seatrial.suite.init.draft import rounded_up

# Retraining with another seed changes up to a third as many predictions as are wrong. The paired difference then has
# two thirds of the figure's own standard error, and the margin must hold its interval (1.96) and its luck (2.6).
REACHES = 1.5
# A retraining also shifts a figure by an amount that no number of test rows shrinks.
_LEAST_OF_A_SHARE, _LEAST_OF_A_LOSS = 0.01, 0.05


def margin(metric: Metric) -> float:
    """For a defined metric. Infinite where its interval is unbounded."""
    estimate = metric.estimate()
    if metric.better == "higher":
        needed = max(REACHES * (estimate.value - estimate.low), _LEAST_OF_A_SHARE)
    else:
        needed = max(REACHES * (estimate.high - estimate.value), _LEAST_OF_A_LOSS * abs(estimate.value))
    return rounded_up(needed) if 0 < needed < float("inf") else needed


@dataclass(frozen=True, slots=True)
class Tier:
    """The largest groups, which can all be held to one margin."""

    min_group_size: int
    groups: int
    margin: float


def tier(groups: Mapping[str, Metric], sizes: Mapping[str, int], widest: float, smallest: int) -> Tier | None:
    """As many of the largest `groups`, of at least `smallest` rows, as need a margin of at most `widest`."""
    needs = {name: float("inf") if each.value is None else margin(each) for name, each in groups.items()}
    floor = max([smallest - 1, *(sizes[name] for name, need in needs.items() if need > widest)])
    if not (kept := [name for name in groups if sizes[name] > floor]):
        return None
    least = min(sizes[name] for name in kept)
    # Below the smallest of them, so that it stays in when the table loses a few rows.
    return Tier(max(floor + 1, int(0.9 * least)), len(kept), max(needs[name] for name in kept))
