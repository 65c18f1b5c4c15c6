"""This run's metrics beside the last release's, item by item where both kept their items."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from seatrial.core.errors import listing
from seatrial.core.estimate import Estimate
from seatrial.core.result import Metric, Result
from seatrial.core.verdict import Change, SuiteOutcome

_NO_EFFECT = {"jobs"}


@dataclass(frozen=True, slots=True)
class Comparison:
    differences: dict[str, Estimate] = field(default_factory=dict)
    """This run minus the baseline, by metric."""
    changes: dict[str, Change] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = "no --baseline was given"
    """Why no metric at all could be compared."""

    def why_not(self, metric: str) -> str:
        return self.obstacle or f"the baseline has no comparable value of {metric}"


def compare(check_id: str, result: Result, baseline: SuiteOutcome | None, comparable_on: Sequence[str]) -> Comparison:
    if baseline is None:
        return Comparison()
    old = next((check.result for check in baseline.checks if check.id == check_id), None)
    if old is None:
        return _blocked(f'the baseline has no result for the check "{check_id}"')
    if old.command != result.command:
        return _blocked(f'the baseline ran "{old.command}" under this id')
    now, then = result.provenance.options, old.provenance.options
    changed = [name for name in now if name in then and now[name] != then[name] and name not in _NO_EFFECT]
    if clashes := [f"{name} was {then[name]!r} and is {now[name]!r}" for name in changed if name in comparable_on]:
        return _blocked(f"the baseline measured something else ({'; '.join(clashes)})")

    comparison = Comparison(obstacle=None)
    same_run = not changed and not now.get("base_url") and _contents(result) == _contents(old) != {}
    # A new release is expected to bring new files.
    if settings := [name for name in changed if not any(label.startswith(name) for label in _contents(result))]:
        comparison.notes.append(f"Options that differ from the baseline's: {listing(settings)}.")
    for name, metric in result.metrics.items():
        before = old.metrics.get(name)
        if metric.value is None:
            continue
        if before is None or before.value is None or before.unit != metric.unit:
            comparison.notes.append(f"The baseline has no comparable value of {name}.")
            continue
        # The same inputs and seed share their sampling error, so two equal answers do not differ by chance.
        is_rerun = same_run and metric == before
        moved, pairs = (Estimate.exact(0), None) if is_rerun else _difference(name, metric, before, comparison.notes)
        comparison.differences[name] = moved
        comparison.changes[name] = Change(
            baseline=before.value, difference=moved.value, low=moved.low, high=moved.high, paired_items=pairs
        )
    return comparison


def _contents(result: Result) -> dict[str, str | None]:
    return {name: each.sha256 for name, each in result.provenance.inputs.items()}


def _blocked(obstacle: str) -> Comparison:
    return Comparison(notes=[f"Not compared: {obstacle}."], obstacle=obstacle)


def _difference(name: str, metric: Metric, before: Metric, notes: list[str]) -> tuple[Estimate, int | None]:
    now, then = metric.estimate(), before.estimate()
    moved = 0.0 if math.isclose(now.value, then.value, rel_tol=1e-12) else now.value - then.value
    if metric.items and before.items:
        shared = [item for item in metric.items if item in before.items]
        total = max(len(metric.items), len(before.items))
        # A small overlap says little about either whole.
        if len(shared) >= max(2, total / 2):
            from seatrial.core.intervals import paired_difference

            if len(shared) < total:
                notes.append(f"{name} was compared on the {len(shared):,} of {total:,} items that both runs have.")
            pairs = [[items[item] for item in shared] for items in (metric.items, before.items)]
            paired = paired_difference(*pairs)
            if not math.isclose(moved, paired.value, rel_tol=1e-6, abs_tol=1e-6 * abs(then.value)):
                # The items that only one run has may hold the whole loss, so the interval reaches the whole change.
                paired = replace(paired, low=min(paired.low, moved), high=max(paired.high, moved))
            return paired, len(shared)
        notes.append(f"{name} was compared whole: the two runs share only {len(shared):,} of {total:,} items.")

    reaches = [(now.value - now.low, then.high - then.value), (now.high - now.value, then.value - then.low)]
    if "certified" in (now.interval, then.interval):
        return Estimate(moved, moved - sum(reaches[0]), moved + sum(reaches[1]), "certified"), None
    # Independent errors add in squares (Newcombe's rule, which keeps each interval's skew).
    return Estimate(moved, moved - math.hypot(*reaches[0]), moved + math.hypot(*reaches[1])), None
