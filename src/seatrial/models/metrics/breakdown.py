"""Percentiles and groups of a metric that keeps its items."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.checks import require_positive, require_whole
from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import UNBOUNDED, Floats, Sample, percentile_interval
from seatrial.core.means import mean_metric
from seatrial.core.result import Metric
from seatrial.models.metrics.groups import Grouping, members, note_left_out, worst_group
from seatrial.models.metrics.meanings import WORST_GROUP

_UNSEEN_CROSSINGS = 2.0
"""Items on different sides of the two runs' percentiles that the sample may have missed. Chosen by simulation."""


@dataclass(frozen=True, slots=True)
class Breakdown:
    metrics: dict[str, Metric]
    groups: dict[str, dict[str, Metric]] = field(default_factory=dict)
    """By group, then by metric."""
    sizes: dict[str, int] = field(default_factory=dict)


def break_down(
    metrics: Mapping[str, Metric],
    grouped: Mapping[str, tuple[list[str], list[Grouping]]],
    percentiles: Sequence[float],
    min_group_size: int,
) -> Breakdown:
    """The metrics with their percentiles and their worst groups. `grouped` has each metric's items and their groups."""
    require_whole(1, min_group_size=min_group_size)
    for each in percentiles:
        require_positive(100, percentiles=each)
        if each < 1:
            raise InputError(f"{argument('percentiles')}: {each:g} looks like a share.\nWrite the 95th as 95.")
    sources = {name: metric for name, metric in metrics.items() if metric.items}
    if percentiles and not sources:
        raise InputError(f"{argument('percentiles')}: there are only finished figures.\nGive a score for each item.")
    found = Breakdown(dict(metrics))
    worst = {}
    for source, whole in sources.items():
        items, groupings = grouped.get(source, ([], []))
        parts = {group: [items[row] for row in rows.tolist()] for group, rows in members(groupings)}
        found.sizes.update({group: max(len(part), found.sizes.get(group, 0)) for group, part in parts.items()})
        is_graded = len(set((whole.items or {}).values())) > 2 or whole.known_range() not in ((0, 1), (0, 100))
        for percentile in (None, *dict.fromkeys(percentiles if is_graded else ())):
            name = source if percentile is None else source + f"_p{percentile:g}".replace(".", "_")
            about = (
                "The mean of the items' scores." if percentile is None else f"Percentile {percentile:g} of {source}."
            )
            marks = {"source": source, "percentile": percentile}
            if percentile is not None:
                _add(found.metrics, name, _bare(part_of(whole, None, percentile), marks | {"about": about}))
            for group, part in parts.items():
                figure = _bare(part_of(whole, part, percentile), {"members": part})
                found.groups.setdefault(group, {})[name] = figure
            if parts:
                counted = {group: found.groups[group][name] for group in parts if len(parts[group]) >= min_group_size}
                worst[WORST_GROUP + name] = worst_group(counted, whole.better, about).model_copy(update=marks)
    for name, metric in worst.items():
        _add(found.metrics, name, metric)
    note_left_out(found.sizes, min_group_size)
    return found


def _add(metrics: dict[str, Metric], name: str, metric: Metric) -> None:
    if metrics.setdefault(name, metric) is not metric:
        raise InputError(f'the scores already have a metric "{name}".\nRename it.')


def _bare(metric: Metric, marks: Mapping[str, object]) -> Metric:
    """Its source keeps the items."""
    return metric.model_copy(update={"items": None, "unscored": [], "clusters": None, "order": None, **marks})


def part_of(whole: Metric, names: Iterable[str] | None, percentile: float | None) -> Metric:
    """The mean or a percentile of these items of a metric, or of all. An item without a score counts against it."""
    scored = whole.items or {}
    items = {name: scored.get(name, math.nan) for name in ((*scored, *whole.unscored) if names is None else names)}
    ends, about = whole.known_range(), {"better": whole.better, "unit": whole.unit}
    if percentile is None:
        # Without a range, a group whose scores are all 0 or 1 would be taken for passes and failures.
        mean = mean_metric(items, **about, score_range=ends or UNBOUNDED, clusters=whole.clusters, order=whole.order)  # type: ignore[arg-type]
        return mean.model_copy(update={"range": whole.range})
    scores, (least, most) = np.array(list(items.values())), ends or UNBOUNDED
    clusters = None if whole.clusters is None else [whole.clusters[name] for name in items]
    floor, ceiling = (
        _percentile(np.where(np.isnan(scores), end, scores), percentile, (least, most), clusters)
        for end in (least, most)
    )
    value = {"higher": floor.value, "lower": ceiling.value, None: floor.value if floor == ceiling else math.nan}
    gaps = f"{int(np.isnan(scores).sum()):,} of {len(scores):,} items have no score, and the percentile may be theirs"
    estimate = replace(floor, value=value[whole.better], high=ceiling.high, range=ends)
    return Metric.of(estimate, better=whole.better, unit=whole.unit, reason=gaps)


def _percentile(scores: Floats, percentile: float, ends: tuple[float, float], clusters: list[str] | None) -> Estimate:
    estimate = percentile_interval(scores, percentile, ends)
    if clusters is None or not math.isfinite(estimate.value):
        return estimate
    # Woodruff's interval: that of the share of items below the percentile, read back through the sorted scores.
    ordered = np.concatenate([[ends[0]], np.sort(scores), [ends[1]]])
    is_below = np.argsort(np.argsort(scores, kind="stable")) < percentile / 100 * len(scores)
    share, wanted = Sample.of(is_below, (0, 1), clusters).interval(), percentile / 100
    places = (wanted - (share.high - share.value)) * len(scores), (wanted + (share.value - share.low)) * len(scores) + 1
    low, high = ordered[np.clip([math.floor(places[0]), math.ceil(places[1])], 0, len(scores) + 1)].tolist()
    return replace(estimate, low=min(low, estimate.low), high=max(high, estimate.high), n=share.n)


def percentile_change(now: Metric, then: Metric, names: Sequence[str], percentile: float) -> Estimate | None:
    """The change of a percentile of these items, which both metrics have. `None` if either run's is undefined.

    The two distribution-free intervals are joined with the correlation of which items lie above the percentile
    (Zou and Donner's MOVER).
    """
    figures = [part_of(each, names, percentile) for each in (now, then)]
    if any(each.value is None for each in figures):
        return None
    new, old = (each.estimate() for each in figures)
    scores = np.array([[(each.items or {}).get(name, math.nan) for name in names] for each in (now, then)])
    above = (scores > np.array([[new.value], [old.value]])).astype(np.float64)
    above -= above.mean(axis=1, keepdims=True)
    size = 1.0
    if now.clusters:
        clusters = np.unique([now.clusters[name] for name in names], return_inverse=True)[1]
        above, size = np.array([np.bincount(clusters, each) for each in above]), float(np.bincount(clusters).max())
    agreement = above[0] @ above[1] / math.sqrt(((above**2).sum(axis=1) + _UNSEEN_CROSSINGS * size**2).prod())
    if np.isnan(scores).any():  # The intervals are then bounds, which add up.
        agreement = -1

    def joined(first: float, second: float) -> float:
        return (
            math.inf
            if math.inf in (first, second)
            else math.sqrt(first**2 + second**2 - 2 * agreement * first * second)
        )

    moved = new.value - old.value
    below, above_it = (
        joined(new.value - new.low, old.high - old.value),
        joined(new.high - new.value, old.value - old.low),
    )
    return Estimate(moved, moved - below, moved + above_it, n=new.n)
