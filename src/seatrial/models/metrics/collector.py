"""A file's scores and figures as metrics, each with the range that is known for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from scipy.special import stdtrit

from seatrial.core.arguments import argument
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.estimate import PERCENTAGE, SHARE, Estimate, Range
from seatrial.core.intervals import TAIL, UNBOUNDED, Z_95, share_interval
from seatrial.core.means import mean_metric
from seatrial.core.result import Better, Metric
from seatrial.models.metrics import names
from seatrial.models.metrics.breakdown import Breakdown, break_down
from seatrial.models.metrics.groups import Grouping

MAX_METRICS = 5_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreLayout:
    """Each field is the option of `seatrial metrics` of that name."""

    item: str | None = None
    columns: Sequence[str] = ()
    cluster: str | None = None
    ranges: Mapping[str | None, Range] = field(default_factory=dict)
    """By metric; under `None`, for every other metric."""
    same_order: bool = False
    figures: bool = False
    subset: bool = False
    better: Better | None = None
    groups: Sequence[str] = ()
    min_group_size: int = 1
    percentiles: Sequence[float] = ()


def require_few(metrics: int, file: str) -> None:
    require_within(metrics, MAX_METRICS, where=file, unit="metrics", remedy="Keep the ones that the release needs.")


@dataclass(frozen=True, slots=True)
class Scores:
    """One metric's items."""

    items: Mapping[str, float]
    """NaN for an item without a score."""
    place: Callable[[int], str]
    """Where the item at this position stands. Messages are shared, so it must not quote the item."""
    clusters: Mapping[str, str] | None = None
    order: str | None = None
    groups: list[Grouping] = field(default_factory=list)
    """In the order of the items."""


class Collector:
    """Gathers one file's metrics, and gives each kind of warning once for all of them.

    In every method, `kind` is the metric's name without task or filter, and `given` a range that the file itself gives.
    """

    def __init__(self, file: str, layout: ScoreLayout):
        self.file, self.layout = file, layout
        self._metrics: dict[str, Metric] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._grouped: dict[str, tuple[list[str], list[Grouping]]] = {}
        self._impossible: set[str] = set()
        """The metrics with a value that their name rules out."""
        self._too_wide: list[str] = []
        """Those that look like shares, and took a wider range that was stated for all metrics."""

    def add(self, name: str, metric: Metric) -> None:
        if name in self._metrics:
            raise InputError(f'{self.file} has two metrics named "{name}".\nRename or remove one.')
        require_few(len(self._metrics) + 1, self.file)
        if name in self._impossible:
            reason = (
                "it has a value that its name rules out, such as -1 for a failure. "
                f"Empty that cell, or give {argument('ranges')}"
            )
            metric = Metric.undefined(reason, better=metric.better, unit=metric.unit)
        self._metrics[name] = metric

    def note(self, name: str, message: str) -> None:
        """A warning about a metric."""
        self._notes[message].append(name)

    def add_undefined(self, name: str, reason: str) -> None:
        self.add(name, Metric.undefined(reason, better=names.direction(name)))

    def mark_partial(self, finding: str) -> None:
        """The first items of a sorted data set are no random sample of it, and only the user knows if these are."""
        subset = argument("subset", True)
        if self.layout.subset:
            warn(f"{self.file}: {finding}. As {subset} says, the intervals take them for a random sample.")
            return
        reason = f"{finding}, and the first may not be like the rest. Score all, or give {subset} if they are"
        for name, metric in self._metrics.items():
            self._metrics[name] = Metric.undefined(reason, better=metric.better, unit=metric.unit)

    def add_mean(
        self,
        name: str,
        scores: Scores,
        *,
        kind: str | None = None,
        given: Range | None = None,
        better: Better | None = None,
        unit: str | None = None,
    ) -> None:
        kind = kind or name
        values = np.fromiter(scores.items.values(), np.float64, len(scores.items))
        gaps = ~np.isfinite(values)
        known = self._range(name, kind, given, np.where(gaps, np.nan, values), scores.place)
        better = better or names.direction(kind) or self.layout.better
        if scores.groups:
            self._grouped[name] = list(scores.items), scores.groups
        if gaps.all():
            self.add(name, Metric.undefined(f"none of {len(values):,} items has a score", better=better, unit=unit))
            return
        # Without a range, scores that are all 0 or 1, or 0 or 100, are taken for passes and failures.
        score_range = known or (UNBOUNDED if names.is_magnitude(kind) else None)
        metric = mean_metric(
            scores.items,
            better=better,
            unit=unit,
            score_range=score_range,
            clusters=scores.clusters,
            order=scores.order,
        )
        if gaps.any():
            outcome = (
                "They count against every rule"
                if metric.value is not None
                else f"A finite {argument('ranges')} would score them"
            )
            first = scores.place(int(gaps.argmax()))
            self.note(name, f"{gaps.sum():,} of {len(values):,} items have no score, first at {first}. {outcome}.")
        if metric.value is not None and not known and metric.known_range() in (None, UNBOUNDED):
            self.note_unknown_range(name)
            metric = metric.model_copy(update={"range": None})
        self.add(name, metric)

    def add_figure(self, name: str, metric: Metric, *, kind: str | None = None, where: str | None = None) -> None:
        """A finished figure, with the interval that it came with or none."""
        kind = kind or name
        values = np.array([metric.value, *(metric.items or {}).values()], dtype=np.float64)
        known = self._range(name, kind, metric.known_range(), values, lambda _: where or self.file)
        if (
            metric.value is not None
            and metric.n
            and not metric.interval
            and known
            and math.isfinite(known[1] - known[0])
        ):
            self.add_reported(
                name, metric.value, math.nan, metric.n, kind=kind, is_mean=True, given=known, better=metric.better
            )
            return
        if not known and names.is_edit_rate(kind):
            known = next((ends for ends in (SHARE, PERCENTAGE) if not _outside(values, ends).any()), None)
        ends = known and tuple(end if math.isfinite(end) else None for end in known)
        self.add(name, metric.model_copy(update={"range": ends, "better": metric.better or names.direction(kind)}))

    def add_reported(
        self,
        name: str,
        value: float,
        stderr: float,
        count: int | None,
        *,
        kind: str,
        is_mean: bool,
        given: Range | None = None,
        better: Better | None = None,
    ) -> None:
        """A figure that a tool computed from `count` items that we do not see. `stderr` is NaN if it gave none."""
        if not math.isfinite(value):
            self.add_undefined(name, "the log gives no finite value")
            return
        known = self._range(name, kind, given, np.array([value]), lambda _: self.file)
        least, most = known or UNBOUNDED
        intervals = []
        if stderr > 0:
            reach = stderr * (Z_95 if count is None else float(stdtrit(max(count - 1, 1), 1 - TAIL)))
            intervals.append((value - reach, value + reach))
        if is_mean and count and most - least < math.inf:
            # Scores at the two ends of a range vary the most, so their interval holds for any scores within it.
            share = share_interval(round((value - least) / (most - least) * count, 9), count)
            ends = least + share.low * (most - least), least + share.high * (most - least)
            is_explained = stderr <= 1.001 * (most - least) * math.sqrt(
                share.value * (1 - share.value) / max(count - 1, 1)
            )
            intervals = [ends] if is_explained else [ends, *intervals]
        if not intervals:
            self.note(
                name,
                "The log gives no standard error, so the interval spans all values. Gate the scores of the items, "
                "or copy the figure into a JSON file to gate it without an interval.",
            )
        elif is_mean and not known:
            self.note_unknown_range(name)
        lows, highs = zip(*intervals or [UNBOUNDED], strict=True)
        estimate = Estimate(value, max(least, min(value, *lows)), min(most, max(value, *highs)), n=count, range=known)
        self.add(name, Metric.of(estimate, better=better or names.direction(kind)))

    def note_unknown_range(self, name: str) -> None:
        self.note(
            name,
            "The range of the scores is unknown, and no interval foresees a rare extreme that the sample lacks. "
            f"State it with {_own_range()}.",
        )

    def finish(self) -> Breakdown:
        if not self._metrics:
            raise InputError(
                f'{self.file} holds no figures.\nGive numbers, such as {{"accuracy": 0.93}} or a column of scores.'
            )
        for name in self.layout.ranges:
            if name is not None and name not in self._metrics:
                raise InputError(
                    f'{argument("ranges")}: {self.file} has no metric "{name}".\n{suggestion(name, self._metrics)}'
                )
        if self._too_wide and len(self._metrics) > 1:
            raise InputError(
                f"{argument('ranges')}: {listing(self._too_wide, 4)} lies between 0 and 1, and may be on another scale "
                f"than the other metrics.\nGive each metric its own range with {_own_range()}."
            )
        defined = [metric for metric in self._metrics.values() if metric.value is not None]
        if self.layout.cluster and defined and not any(metric.clusters for metric in defined):
            raise InputError(f"{argument('cluster')}: {self.file} has no items to group.\nGive a score for each item.")
        for message, about in self._notes.items():
            warn(f"{listing(about, 4)}: {message}")
        if self.layout.groups and defined and not self._grouped:
            raise InputError(
                f"{argument('groups')}: {self.file} is no table of items.\n"
                "Give a row for each item, with a column for each score and for the group."
            )
        return break_down(self._metrics, self._grouped, self.layout.percentiles, self.layout.min_group_size)

    def _range(
        self, name: str, kind: str, given: Range | None, values: NDArray[np.float64], place: Callable[[int], str]
    ) -> Range | None:
        """Never from the values alone: blanking a 7 among 0s and 1s would then shrink the range, and so the mean."""
        known = self.layout.ranges.get(name) or given or self.layout.ranges.get(None)
        if known is None:
            implied = names.implied_ranges(kind)
            fitting = [ends for ends in implied or [SHARE] * names.is_verdict(kind) if not _outside(values, ends).any()]
            if (implied and not fitting) or (names.is_never_negative(kind) and (values < 0).any()):
                self._impossible.add(name)
            return next(iter(fitting), None)
        is_blanket = name not in self.layout.ranges and not given
        if is_blanket and 1 < known[1] < math.inf and not _outside(values, SHARE).any():
            self._too_wide.append(name)
        if (outside := _outside(values, known)).any():
            advice = f"Mend it, or give each metric its own range with {_own_range()}."
            raise InputError(
                f'{place(int(outside.argmax()))}: a value of "{name}" is outside its range, '
                f"{known[0]:g} to {known[1]:g}.\n{advice}"
            )
        return known


def _own_range() -> str:
    name = argument("ranges")
    return f"{name} NAME=LOW:HIGH" if name.startswith("-") else 'ranges={"NAME": (LOW, HIGH)}'


def _outside(values: NDArray[np.float64], ends: Range) -> NDArray[np.bool_]:
    """Rounding may leave a score such as 1.0000001, which is no mistake."""
    low, high = ends
    return (values < low - 1e-6 * abs(low)) | (values > high + 1e-6 * abs(high))


def metric_from_fields(fields: dict[str, Any], where: str) -> Metric:
    """A metric that is spelt out as in our own results."""
    has_ends = fields.get("low") is not None or fields.get("high") is not None
    defaults = {"interval": "confidence" if has_ends else None, "reason": "the file gives no finite value"}
    try:
        metric = Metric.model_validate(
            defaults | {key: value for key, value in fields.items() if value is not None or key == "value"}
        )
    except (ValueError, TypeError, ArithmeticError) as error:
        mistakes = error.errors() if isinstance(error, ValidationError) else []
        cause = "; ".join(": ".join([*map(str, each["loc"][:1]), each["msg"]]) for each in mistakes) or error
        raise InputError(f'{where}: {cause}.\nWrite it as {{"value": 0.9, "low": 0.8, "high": 0.95}}.') from error
    if (ends := metric.known_range()) and not ends[0] < ends[1]:
        raise InputError(f'{where}: its range is empty.\nWrite it as "range": [1, 5].')
    if metric.value is None:
        return metric
    estimate = metric.estimate()
    if not estimate.low <= estimate.value <= estimate.high:
        raise InputError(f"{where}: the value lies outside its interval.\nMend the value, low or high.")
    return metric.model_copy(update={"reason": None})
