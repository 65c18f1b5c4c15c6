"""This run's checks beside the last release's. What cannot be compared fails, unless the user says why it is so."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from seatrial.commands.contract import Command
from seatrial.core.errors import FAILED, listing
from seatrial.core.estimate import Estimate
from seatrial.core.families import family_of
from seatrial.core.result import Metric, Result, Table
from seatrial.core.sharing import shareable
from seatrial.core.verdict import Change, CheckOutcome, SuiteOutcome
from seatrial.suite.differences import Difference, Pairing
from seatrial.suite.execute import digests
from seatrial.suite.scales import may_have_changed_scale, scale_change

if TYPE_CHECKING:
    from seatrial.suite.breakdowns import Breakdowns

_MOST_WORSE_ITEMS = 1_000
_NO_EFFECT = {"jobs", "show_replies"}
_CONTINUOUS = 20
"""This many distinct scores do not recur by chance, so two runs that share them all had the same model."""


@dataclass(frozen=True, slots=True)
class Comparison:
    differences: dict[str, Difference] = field(default_factory=dict)
    changes: dict[str, Change] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = "no --baseline was given"
    """Why no metric at all could be compared."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """Why single metrics could not."""
    losses: dict[str, str] = field(default_factory=dict)
    """By metric, the evidence that the baseline has and this run lacks."""
    suspects: set[str] = field(default_factory=set)
    """The metrics that moved so far that their scale may have changed."""
    gated: list[str] = field(default_factory=list)
    """The metrics that had a rule in the baseline."""
    was_binding: bool = False
    """Whether the check could fail the baseline's gate."""
    remedy: str = "Give the last release's --out folder as `--baseline`, or `--first-release` if there is none."
    excuse: str | None = None
    """The flag by which the user accepted that there may be nothing to compare with."""
    worse_items: Callable[[Sequence[str]], Table | None] = lambda _: None
    """Finds the items that lost in any of these metrics."""

    def why_not(self, metric: str) -> str:
        return self.obstacle or self.obstacles.get(metric, "the baseline has no value of it")


FIRST_RELEASE = Comparison(obstacle="there is no baseline yet", excuse="--first-release")


def compare(
    check_id: str, result: Result, baseline: SuiteOutcome, command: Command[Any] | None, *, acknowledged: bool = False
) -> Comparison:
    flag = f"--acknowledge {check_id}"
    terms: dict[str, Any] = {
        "excuse": flag if acknowledged else None,
        "remedy": f"Measure what the baseline measured, under the same `id`. If the change is meant, give `{flag}`.",
    }
    old_check = next((check for check in baseline.checks if check.id == check_id), None)
    old = old_check.result if old_check else None
    if old_check and old:
        terms["gated"] = [gate.metric for gate in old_check.gates if gate.metric in old.metrics]
        terms["was_binding"] = not old_check.advisory and bool(old_check.gates or baseline.first_release)
    if old is None:
        return Comparison(obstacle=f'the baseline has no result for the check "{check_id}"', **terms)
    if old.command != result.command:
        return Comparison(obstacle=f'the baseline ran "{old.command}" under this id', **terms)
    # A stored baseline holds its prompts as digests, and one of an earlier release holds them as text.
    now, then = (shareable(each.replace(metrics={})).provenance.options for each in (result, old))
    # An option that is newer than the baseline was at its default, if that is "none given".
    fields = command.options.model_fields if command else {}
    then = {name: each.default for name, each in fields.items() if each.default in (None, [], {})} | then
    changed = [name for name in now if name in then and now[name] != then[name] and name not in _NO_EFFECT]
    comparable_on = command.comparable_on if command else ()
    if clashes := [f"{name} was {then[name]!r} and is {now[name]!r}" for name in changed if name in comparable_on]:
        return Comparison(obstacle=f"the baseline measured something else ({'; '.join(clashes)})", **terms)

    is_renamed = now.get("base_url") and "model" in changed and "base_url" not in changed
    if is_renamed and not acknowledged and _has_the_same_scores(result, old):
        terms["remedy"] = f"Check which model the server runs. If it was only renamed, give `{flag}`."
        same = f"{now['model']!r} scores exactly as {then['model']!r} did, so the server may ignore the name"
        return Comparison(obstacle=same, **terms)

    breakdowns = None
    if any(_is_breakdown(metric) for each in (result, old) for metric in each.metrics.values()):
        from seatrial.suite.breakdowns import Breakdowns  # Late, since it loads NumPy and pandas.

        breakdowns = Breakdowns(result, old, acknowledged=acknowledged)
    comparison = Comparison(obstacle=None, worse_items=partial(_worse_items, result, old, breakdowns), **terms)
    is_imported = bool(command and command.own_metrics)
    inputs = digests(result.provenance.inputs)
    same_run = not changed and not now.get("base_url") and inputs == digests(old.provenance.inputs) != {}
    # A new release is expected to bring new files.
    if settings := [name for name in changed if not any(label.startswith(name) for label in inputs)]:
        comparison.notes.append(f"Options that differ from the baseline's: {listing(settings)}.")
    families = {family_of(name, command.metrics) or "" for name in old.metrics} if command else set()
    for name, metric in result.metrics.items():
        before = old.metrics.get(name)
        if before is None and family_of(name, families):
            before = Metric.of(Estimate.exact(0))
        if metric.value is None or before is None:
            continue
        sample, twin = command.sample_figures.get(name, ("", "")) if command else ("", "")
        if twin in result.metrics and inputs.get(sample) != digests(old.provenance.inputs).get(sample):
            metric, before = result.metrics[twin], old.metrics.get(twin, before)
        pairing = Pairing(name, metric, before, acknowledged=acknowledged)
        derived = breakdowns if _is_breakdown(metric) or before.groups else None
        mismatch = derived.mismatch(name) if derived else pairing.mismatch(is_imported)
        if mismatch and mismatch.is_loss:
            comparison.losses[name] = mismatch.text
        if before.value is None:
            continue
        if is_imported and may_have_changed_scale(metric, before):
            comparison.suspects.add(name)
        if obstacle := scale_change(metric, before) or (mismatch.text if mismatch and not acknowledged else None):
            comparison.obstacles[name] = obstacle
        elif same_run and _is_rerun(result, metric, before, is_imported):
            _record(comparison, name, before.value, Difference(Estimate.exact(0)))
        elif difference := derived.difference(name) if derived else pairing.difference():
            _record(comparison, name, before.value, difference)
        else:
            comparison.obstacles[name] = "it shares no item with the baseline"
    return comparison


def lost_checks(baseline: SuiteOutcome, kept: set[str]) -> list[CheckOutcome]:
    """A failure for each check of the baseline that is not among `kept`."""
    known = {check_id: (check_id, "") for check_id in baseline.left_out}
    known |= {check.id: (check.name, check.command) for check in baseline.checks}
    return [
        CheckOutcome(
            id=check_id,
            name=name,
            command=command,
            status="failed",
            exit_status=FAILED,
            error="The baseline has this check, and the suite has lost it.\n"
            f"Put it back under the id {check_id}, or give --acknowledge {check_id}.",
        )
        for check_id, (name, command) in known.items()
        if check_id not in kept
    ]


def _is_breakdown(metric: Metric) -> bool:
    return bool(metric.sketch or metric.groups or metric.source)


def _has_the_same_scores(result: Result, old: Result) -> bool:
    scores = [
        (metric.items or {}, old.metrics[name].items or {})
        for name, metric in result.metrics.items()
        if name in old.metrics
    ]
    # Two models may well be right on all the same items, and hardly wrong on many of the same and no others.
    unusual = (len(now) - max(Counter(now.values()).values(), default=0) for now, _ in scores)
    return all(now == then for now, then in scores) and max(unusual, default=0) >= _CONTINUOUS


def _is_rerun(result: Result, metric: Metric, before: Metric, is_imported: bool) -> bool:
    """The same inputs and seed share their sampling error. But two models can give the same file of a few scores."""
    source = result.metrics.get(metric.source or "", metric)
    if (metric.value, source.unscored) != (before.value, []):
        return False
    if result.roster:
        return result.roster.is_telling and not result.roster.unpredicted
    if not is_imported:
        return True
    distinct = len(set((source.items or {}).values()))
    return not source.items or distinct >= max(_CONTINUOUS, len(source.items) / 2)


def _worse_items(result: Result, old: Result, breakdowns: "Breakdowns | None", gated: Sequence[str]) -> Table | None:
    if breakdowns and result.roster:
        return breakdowns.worse_rows()
    names = dict.fromkeys(result.metrics[name].source or name for name in gated if name in result.metrics)
    rows = [
        [name, *item]
        for name in names
        if name in old.metrics
        for item in Pairing(name, result.metrics[name], old.metrics[name]).worsened()[:_MOST_WORSE_ITEMS]
    ]
    about = f"The items that lost since the baseline, most first; at most {_MOST_WORSE_ITEMS:,} a metric."
    return Table(columns=["metric", "item", "baseline", "now"], rows=rows, about=about)


def _record(comparison: Comparison, name: str, baseline: float, difference: Difference) -> None:
    moved = difference.estimate
    comparison.differences[name] = difference
    comparison.changes[name] = Change(
        baseline=baseline if difference.baseline is None else difference.baseline,
        difference=moved.value,
        low=moved.low,
        high=moved.high,
        paired_items=difference.pairs,
        group=difference.group,
    )
