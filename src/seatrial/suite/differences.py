"""One metric beside the baseline's: item by item where both runs have the same items, and else as two samples."""

import math
from dataclasses import dataclass, field, replace

from seatrial.core.estimate import Estimate
from seatrial.core.result import ORDER_STATED, ORDER_UNKNOWN, Metric
from seatrial.core.sharing import item_key
from seatrial.core.wording import count, number
from seatrial.suite.doubts import Forecast

Scores = dict[str, float]
"""By item key, with NaN for an item that was not scored."""


@dataclass(frozen=True, slots=True)
class Difference:
    estimate: Estimate
    """This run minus the baseline."""
    pairs: int | None = None
    gaps: str | None = None
    """What to do about the items that either run did not score."""
    forecast: Forecast | None = None
    note: str | None = None
    baseline: float | None = None
    """What it is a change from, if that is not the baseline's value of the metric."""
    group: str | None = None
    groups: dict[str, "Difference"] = field(default_factory=dict)
    """For the figure of the worst group, each group's own change. The estimate is that of the one that lost most."""
    whole: "Difference | None" = None
    """With `groups`: the worst group now against the worst group then."""


@dataclass(frozen=True, slots=True)
class Mismatch:
    """How this run's items fall short of the baseline's."""

    text: str
    is_loss: bool
    """Whether evidence went missing. Otherwise this run measured another sample altogether."""


class Pairing:
    def __init__(self, name: str, metric: Metric, before: Metric, *, acknowledged: bool = False):
        self.name, self.metric, self.before, self.acknowledged = name, metric, before, acknowledged
        self.now, self.then = _scores(metric), _scores(before)
        self.shared = [key for key in self.now if key in self.then]
        # A result without the key `range` predates `order`, so its items 0, 1, 2 may be ids or positions.
        self.is_unmarked = "range" not in before.model_fields_set
        is_numbered = self.is_unmarked and all(key == item_key(str(place)) for place, key in enumerate(self.then))
        self.was_positional = is_numbered and len(self.shared) < len(self.then)
        self.is_positional = metric.order is not None or before.order is not None or self.was_positional
        same_digest = metric.order == before.order and metric.order not in (None, ORDER_UNKNOWN)
        self.can_pair = not self.is_positional or same_digest or metric.order == ORDER_STATED

    def mismatch(self, is_imported: bool) -> Mismatch | None:
        """`is_imported`: the figure is the user's own, so its `n` counts items and not draws of ours."""
        now, then = len(self.now) or self.metric.n or 0, len(self.then) or self.before.n or 0
        fewer = Mismatch(f"it rests on {count(now, 'item')}, and the baseline's on {then:,}", True)
        if not self.then or not self.now or self.was_positional:
            is_counted = self.then or (now and not (self.now and self.is_unmarked))
            return fewer if (is_imported or self.was_positional) and is_counted and now < then else None
        if lost := then - len(self.shared):
            is_loss = bool(self.shared) or now < then
            return Mismatch(f"it lacks {lost:,} of the baseline's {count(then, 'item')}", is_loss)
        new, old = _clusters(self.metric), _clusters(self.before)
        # lm-eval's documents keep their numbers when their text changes, and are clustered by a hash of that text.
        if moved := sum(new[key] != old[key] for key in new.keys() & old.keys() if self.can_pair):
            return Mismatch(f"{moved:,} of its items have another content or cluster than in the baseline", False)
        if not self.can_pair and self.before.order not in (None, ORDER_STATED, ORDER_UNKNOWN):
            return Mismatch("its items are not the baseline's, or stand in another order", False)
        return None

    def difference(self) -> Difference | None:
        """`None` if the items are paired by name and none is shared."""
        if self.now and self.then and self.can_pair:
            return self._paired() if any(not math.isnan(self.then[key]) for key in self.shared) else None
        note = None
        if self.now and self.then:
            note = f"{self.name} was compared as two samples, since the items of a run have no names." + (
                "" if self.was_positional else " Name them, or give --same-order, to compare them in pairs."
            )
        return Difference(two_samples(self.metric, self.before), gaps=self.gaps(can_excuse=False), note=note)

    def gaps(self, can_excuse: bool) -> str | None:
        if self.metric.unscored:
            return f"Score the {count(len(self.metric.unscored), 'unscored item')} to narrow it."
        if self.before.unscored and not (can_excuse and self.acknowledged):
            remedy = "Give --acknowledge ID to compare the others alone." if can_excuse else "Take a whole baseline."
            return (
                f"The baseline's {count(len(self.before.unscored), 'unscored item')} may have been its best. {remedy}"
            )
        return None

    def worsened(self) -> list[tuple[str, float, float | None]]:
        """The items that lost, most first: each one's name, its score in the baseline and its score now."""
        if not (self.can_pair and self.metric.better):
            return []
        sign, scores = -1 if self.metric.better == "lower" else 1, self.metric.items or {}
        pairs = [(name, self.then.get(item_key(name), math.nan), score) for name, score in scores.items()]
        lost = sorted((each for each in pairs if sign * (each[2] - each[1]) < 0), key=lambda e: sign * (e[2] - e[1]))
        unscored = [(name, self.then.get(item_key(name), math.nan), None) for name in self.metric.unscored]
        return [*(each for each in unscored if not math.isnan(each[1])), *lost]

    def _paired(self) -> Difference:
        import numpy as np

        from seatrial.core.intervals import UNBOUNDED, Sample

        # An unscored item counts even if it is new. One that only the baseline did not score can be excused.
        keys = [
            key
            for key, score in self.now.items()
            if math.isnan(score) or (key in self.then and not (self.acknowledged and math.isnan(self.then[key])))
        ]
        now, then = (np.array([scores.get(key, math.nan) for key in keys]) for scores in (self.now, self.then))
        labels = _clusters(self.metric) or _clusters(self.before)
        clusters = [labels.get(key, key) for key in keys] if labels else None
        known = self.metric.known_range()
        least, most = known or UNBOUNDED
        gaps, old_gaps = np.isnan(now), np.isnan(then)
        unscored, is_whole = (
            int((gaps | old_gaps).sum()),
            len(self.now) == len(self.then) == len(self.shared) == len(keys),
        )
        # The baseline's range may have been read off its scores of 0 and 1, and so says nothing of this run's.
        score_range = known or (None if self.before.range is None else UNBOUNDED)

        def filled(new: float, old: float) -> Sample:
            pairs = np.where(gaps, new, now), np.where(old_gaps, old, then)
            return Sample.of_differences(*pairs, score_range, clusters)

        forecast = None
        if not unscored:
            forecast = filled(0, 0).interval
            paired = forecast(1)
        elif math.isfinite(most - least):
            worst = least if self.metric.better == "higher" else most
            paired = replace(filled(least, most).interval(), high=filled(most, least).interval().high)
            paired = replace(paired, value=float(np.mean(np.where(gaps, worst, now) - np.where(old_gaps, worst, then))))
        else:
            paired = Estimate(_moved(self.metric, self.before), *UNBOUNDED)
        moved = _moved(self.metric, self.before)
        if is_whole and not math.isclose(moved, paired.value, rel_tol=1e-6, abs_tol=1e-6 * abs(self.before.value or 0)):
            # The metric is not quite the mean of its items, so the interval reaches its own change too.
            paired = replace(paired, value=moved, low=min(paired.low, moved), high=max(paired.high, moved))
        pairs = sum(key in self.then for key in keys)
        return Difference(paired, pairs, self.gaps(can_excuse=True), forecast, self.pairing_note(pairs))

    def pairing_note(self, pairs: int) -> str | None:
        notes = []
        if self.is_positional:
            why = "as was stated" if self.metric.order == ORDER_STATED else "since both runs have the same rows"
            notes.append(f"{self.name} was paired by position, {why}.")
        if pairs < max(len(self.now), len(self.then)):
            notes.append(f"{self.name} was compared on the {count(pairs, 'item')} that both runs have.")
        if added := [score for key, score in self.now.items() if key not in self.then and not math.isnan(score)]:
            notes.append(f"Over its {count(len(added), 'new item')} it is {number(sum(added) / len(added))}.")
        return " ".join(notes) or None


def two_samples(metric: Metric, before: Metric) -> Estimate:
    """The change, from the two intervals alone."""
    now, then, moved = metric.estimate(), before.estimate(), _moved(metric, before)
    reaches = [(now.value - now.low, then.high - then.value), (now.high - now.value, then.value - then.low)]
    is_certified = "certified" in (now.interval, then.interval)
    # Independent errors add in squares (Newcombe's rule, which keeps each interval's skew). Bounds add up.
    adds_up = is_certified or any(each.unscored or (each.sketch and each.sketch.slack) for each in (metric, before))
    below, above = (sum(reach) if adds_up else math.hypot(*reach) for reach in reaches)
    return Estimate(moved, moved - below, moved + above, "certified" if is_certified else "confidence")


def _moved(metric: Metric, before: Metric) -> float:
    now, then = metric.estimate().value, before.estimate().value
    return 0.0 if math.isclose(now, then, rel_tol=1e-12) else now - then


def _scores(metric: Metric) -> Scores:
    scores = {item_key(name): score for name, score in (metric.items or {}).items()}
    return scores | {item_key(name): math.nan for name in metric.unscored}


def _clusters(metric: Metric) -> dict[str, str]:
    return {item_key(name): item_key(label) for name, label in (metric.clusters or {}).items()}
