"""Beside the baseline's: figures that are no mean of items. Those over predictions, percentiles, and worst groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from seatrial.core.errors import listing
from seatrial.core.estimate import Estimate
from seatrial.core.result import Metric, Result, Table
from seatrial.core.sharing import item_key, keyed
from seatrial.core.wording import count
from seatrial.models.metrics import rows as row_sets
from seatrial.models.metrics.breakdown import part_of, percentile_change
from seatrial.models.metrics.evaluation import measure_rows
from seatrial.models.metrics.evaluation_report import rows_table
from seatrial.models.metrics.groups import among
from seatrial.models.metrics.sketches import sketched_change
from seatrial.suite.differences import Difference, Mismatch, Pairing, two_samples

MOST_WORSE_ROWS = 1_000
_NAME_THEM = "Name them with --item, or give --same-order, to compare them in pairs."


class Breakdowns:
    """Two results of `seatrial metrics`, whose figures all rest on the same rows."""

    def __init__(self, result: Result, old: Result, *, acknowledged: bool):
        self.result, self.old, self.acknowledged = result, old, acknowledged
        self._sources: dict[str, Pairing] = {}

    def mismatch(self, name: str) -> Mismatch | None:
        metric, before = self.result.metrics[name], self.old.metrics[name]
        source = self._source(metric)
        if self.result.roster and self.old.roster:
            found = self._row_mismatch
        else:
            found = (source or Pairing(name, metric, before)).mismatch(is_imported=True)
        return found if found and found.is_loss else _lost_groups(metric, before, self._shrinkage) or found

    def difference(self, name: str) -> Difference | None:
        metric, before = self.result.metrics[name], self.old.metrics[name]
        compare: Callable[[Metric, Metric], Difference | None]
        if (source := self._source(metric)) and source.then and source.can_pair:
            compare = lambda now, then: _by_items(name, source, now, metric.percentile)  # noqa: E731
        elif name in self._paired and self._paired[name].value is not None:
            metric, compare = self._paired[name], lambda now, then: self._by_sketch(name, now, then)
        else:
            note = (
                f"{name} was compared as two samples, since the rows are not known to be the baseline's. {_NAME_THEM}"
            )
            compare = lambda now, then: Difference(two_samples(now, then), note=note)  # noqa: E731
        if metric.groups is None:
            return compare(metric, before)
        return _by_group(name, metric, before, compare)

    def worse_rows(self) -> Table | None:
        then = self.old.roster
        if then is None or (part := self._baseline_part) is None:
            return None
        grown, errors = row_sets.worsened(part, then)
        is_regression = not part.predictions.classes
        more = {"error_in_baseline": errors[:MOST_WORSE_ROWS]} if is_regression else {}
        what = "error grew, most first" if is_regression else "class was right in the baseline and is wrong now"
        first = f" These are the first {MOST_WORSE_ROWS:,}." if len(grown) > MOST_WORSE_ROWS else ""
        table = rows_table(part, grown[:MOST_WORSE_ROWS], **more)
        return table.model_copy(update={"about": f"The {count(len(grown), 'row')} whose {what}.{first}"})

    @cached_property
    def _shrinkage(self) -> dict[str, int]:
        """How many fewer rows each group has than in the baseline."""
        now, then = (
            dict(zip(table.column("group"), table.column("rows"), strict=True)) if table else {}
            for table in (self.result.tables.get("groups"), self.old.tables.get("groups"))
        )
        return {group: size - now[group] for group, size in then.items() if group in now}

    def _source(self, metric: Metric) -> Pairing | None:
        name = metric.source
        if name is None or name not in self.old.metrics:
            return None
        if name not in self._sources:
            now, then = keyed(self.result.metrics[name]), keyed(self.old.metrics[name])
            self._sources[name] = Pairing(name, now, then, acknowledged=self.acknowledged)
        return self._sources[name]

    @cached_property
    def _rows(self) -> row_sets.Rows | None:
        return None if self.result.predictions is None else row_sets.Rows.from_text(self.result.predictions)

    @cached_property
    def _are_the_same(self) -> bool:
        now, then = self.result.roster, self.old.roster
        return bool(now and then and row_sets.are_the_same(now, then))

    @cached_property
    def _baseline_part(self) -> row_sets.Rows | None:
        now, then, rows = self.result.roster, self.old.roster, self._rows
        if now is None or then is None or rows is None:
            return None
        return rows if self._are_the_same else row_sets.baseline_part(rows, now, then)

    @cached_property
    def _paired(self) -> Mapping[str, Metric]:
        """This run's metrics on the baseline's rows alone, so that easy new rows cannot hide a loss."""
        if self._are_the_same:
            return self.result.metrics
        if (part := self._baseline_part) is None:
            return {}
        counted = {group for each in self.old.metrics.values() for group in each.groups or ()}
        return measure_rows(part, lambda group, _: group in counted)[0]

    @cached_property
    def _row_mismatch(self) -> Mismatch | None:
        now, then = self.result.roster, self.old.roster
        assert now is not None
        assert then is not None
        if self._paired:
            part = None if self._are_the_same else self._baseline_part
            gaps = now.unpredicted - int(part.predictions.gaps().sum()) if part else 0
            return Mismatch(f"it has no prediction for {count(gaps, 'new row')}", False) if gaps else None
        if now.known_by == "id" and self._rows and (lost := row_sets.lacking(self._rows, then)):
            is_loss = lost < then.rows or now.rows < then.rows
            return Mismatch(f"it lacks {lost:,} of the baseline's {count(then.rows, 'row')}", is_loss)
        if now.rows < then.rows:
            return Mismatch(f"it rests on {count(now.rows, 'row')}, and the baseline's on {then.rows:,}", True)
        if then.known_by == "position" and now.known_by != "statement":
            return None
        if now.known_by == then.known_by == "id" and (then.ids or now.keys == then.keys) and self._rows:
            return Mismatch("some rows have another label or cluster than in the baseline", False)
        return Mismatch("its rows are not known to be the baseline's, by their labels and their ids or features", False)

    def _by_sketch(self, name: str, metric: Metric, before: Metric) -> Difference | None:
        now, then = self.result.roster, self.old.roster
        assert now is not None
        assert then is not None
        if metric.sketch is None or before.sketch is None:
            return None
        gaps = note = None
        if metric.sketch.slack:
            gaps = f"Predict the {count(now.unpredicted, 'row')} without a prediction to narrow it."
        elif before.sketch.slack:
            gaps = f"The baseline's {count(then.unpredicted, 'row')} without a prediction may have been its best."
        if now.rows > then.rows:
            note = f"{name} was compared on the {count(then.rows, 'row')} that both runs have."
        elif "statement" in (now.known_by, then.known_by):
            note = f"{name} was paired by position, as was stated."
        change = sketched_change(metric, before)
        return Difference(change, change.n, gaps, note=note, baseline=before.value)


def _by_items(name: str, source: Pairing, metric: Metric, percentile: float | None) -> Difference | None:
    """A group is its members in this run, so the baseline need not say which item was in which."""
    keys = list(source.now) if metric.members is None else list(map(item_key, metric.members))
    if not (shared := [key for key in keys if key in source.then]):
        return None
    if percentile is None:
        now, then = part_of(source.metric, keys, None), part_of(source.before, shared, None)
        if now.value is None or then.value is None:
            return None
        difference = Pairing(name, now, then, acknowledged=source.acknowledged).difference()
        return difference and replace(difference, baseline=then.value)
    # An unscored item counts even if it is new.
    keys = list(dict.fromkeys([*shared, *set(source.metric.unscored).intersection(keys)]))
    if (change := percentile_change(source.metric, source.before, keys, percentile)) is None:
        return None
    gaps = source.gaps(can_excuse=False)
    baseline = part_of(source.before, keys, percentile).value
    return Difference(change, len(shared), gaps, note=source.pairing_note(len(source.shared)), baseline=baseline)


def _lost_groups(metric: Metric, before: Metric, shrinkage: Mapping[str, int]) -> Mismatch | None:
    if lost := [group for group in before.groups or () if group not in (metric.groups or ())]:
        return Mismatch(f"it lacks {count(len(lost), 'group')} that the baseline counted: {listing(lost, 4)}", True)
    now, then = metric.groups or {}, before.groups or {}
    if metric.source:  # The table of a score file's groups may not be shared.
        shrinkage = {group: (then[group].n or 0) - (now[group].n or 0) for group in then}
    if smaller := [group for group in then if shrinkage.get(group, 0) > 0]:
        return Mismatch(f"it has fewer rows than the baseline in {listing(smaller, 4)}", True)
    return None


def _by_group(
    name: str, metric: Metric, before: Metric, compare: Callable[[Metric, Metric], Difference | None]
) -> Difference | None:
    """The change of the group that lost most, with every group's own. `None` if a group cannot be compared."""
    now, then = metric.groups or {}, before.groups or {}
    groups = {}
    for group in (each for each in now if each in then):
        if (difference := compare(now[group], then[group])) is None:
            return None
        baseline = then[group].value if difference.baseline is None else difference.baseline
        groups[group] = replace(difference, baseline=baseline, group=group)
    if not groups:
        return None
    # As in `worst_group`, only the good end needs to allow for the number of groups.
    own, wide = (
        [each.estimate for each in groups.values()],
        [among(each.estimate, len(groups)) for each in groups.values()],
    )
    if metric.better == "lower":
        worst = max(groups.values(), key=lambda each: each.estimate.value)
        ends = max(each.low for each in wide), max(each.high for each in own)
    else:
        worst = min(groups.values(), key=lambda each: each.estimate.value)
        ends = min(each.low for each in own), min(each.high for each in wide)
    new = [group for group in now if group not in then]
    note = f"{name}: the baseline did not count {listing(new, 4)}, so that was not compared." if new else None
    estimate = Estimate(worst.estimate.value, *ends, n=worst.estimate.n)
    whole = Difference(two_samples(metric, before), baseline=before.value)
    return replace(worst, estimate=estimate, groups=groups, whole=whole, note=note)
