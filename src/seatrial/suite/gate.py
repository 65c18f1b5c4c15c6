"""Judging a result against its thresholds. Whatever cannot be judged does not pass."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from seatrial.commands.contract import Command
from seatrial.core.errors import FAILED, PASSED, suggestion
from seatrial.core.estimate import Estimate
from seatrial.core.families import family_of, is_family
from seatrial.core.gates import Gate, GateStatus, Status
from seatrial.core.result import Metric, Result
from seatrial.core.verdict import CheckOutcome
from seatrial.core.wording import count, number, told_apart
from seatrial.suite.baseline import Comparison
from seatrial.suite.differences import Difference
from seatrial.suite.doubts import doubt, forecast_of
from seatrial.suite.scales import on_scale, range_text, scale_doubt
from seatrial.suite.thresholds import Allowance, Threshold
from seatrial.suite.worse import with_worse

Rule = TypeVar("Rule", Threshold, Allowance)
_WORST_FIRST: tuple[GateStatus, ...] = ("failed", "uncertain", "passed")
_DEFINE = "Give the check what it lacks to measure this metric, or gate another."
_STATE_RANGE = "If the scale is other than it seems, state it with `--range`."


def judge(
    check_id: str,
    name: str,
    command: Command[Any] | None,
    result: Result,
    thresholds: Sequence[Threshold],
    allowances: Sequence[Allowance] = (),
    comparison: Comparison | None = None,
    *,
    strict: bool = True,
    advisory: bool = False,
) -> CheckOutcome:
    comparison = comparison or Comparison()
    case = _Case(result, comparison, command.budget if command else None, bool(command and command.own_metrics), [])
    families = [rule.metric for rules in (thresholds, allowances) for rule in rules if is_family(rule.metric)]
    # A member that is gone, such as a column that the table no longer has, did not lose its rule.
    still_due = [name for name in comparison.gated if name in result.metrics or not family_of(name, families)]
    case = replace(case, comparison=replace(comparison, gated=still_due))
    thresholds, allowances = _for_each_member(thresholds, result), _for_each_member(allowances, result)
    gates = [case.require(threshold, thresholds) for threshold in thresholds]
    gates += filter(None, map(case.regress, allowances))
    gates += case.lost_since_baseline(thresholds, allowances)
    binding = list(case.binding_gates(advisory))
    gates = sorted(binding + gates, key=lambda gate: _WORST_FIRST.index(gate.status))
    status: Status = gates[0].status if gates else "measured"
    if advisory and not binding:
        status = "warned" if status == "failed" else status
    elif strict and status == "uncertain":
        status = "failed"
    return CheckOutcome(
        id=check_id,
        name=name,
        command=result.command,
        status=status,
        exit_status=FAILED if status == "failed" else PASSED,
        gates=gates,
        strict=strict,
        advisory=advisory,
        changes=comparison.changes,
        notes=_merged(comparison.notes + case.notes, result.metrics),
        result=with_worse(result, comparison, [allowance.metric for allowance in allowances]),
    )


def _merged(notes: Iterable[str], metrics: Container[str]) -> list[str]:
    """What is said of several metrics is said once.

    >>> _merged(["f1 was paired.", "A note.", "mcc was paired."], ["f1", "mcc"])
    ['f1 and mcc were paired.', 'A note.']
    """
    subjects: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        name, _, said = note.partition(" was ")
        if name in metrics and " its " not in said:
            subjects.setdefault(said, []).append(name)
        else:
            subjects[note] = []
    return [_subject(names) + said for said, names in subjects.items()]


def _subject(names: list[str]) -> str:
    if len(names) < 2:
        return f"{names[0]} was " if names else ""
    return f"{', '.join(names[:-1])} and {names[-1]} were "


def _for_each_member(rules: Sequence[Rule], result: Result) -> list[Rule]:
    """A rule for a family, such as `share.*`, holds for each member that has no such rule of its own."""
    spread, own = [], {rule.metric for rule in rules if not is_family(rule.metric)}
    for rule in rules:
        members = [name for name in result.metrics if family_of(name, [rule.metric])]
        spread += [replace(rule, metric=name) for name in members if name not in own] if members else [rule]
    return spread


@dataclass(frozen=True, slots=True)
class _Case:
    result: Result
    comparison: Comparison
    budget: str | None
    is_imported: bool
    """Whether the figures are the user's own, whose scale we may not know."""
    notes: list[str]

    def binding_gates(self, advisory: bool) -> Iterator[Gate]:
        """What fails even an advisory check."""
        if self.result.rejected:
            message = f"No model was saved, because {self.result.rejected}."
            yield Gate(metric="model", kind="require", rule="no worse", status="failed", message=message)
        if advisory and self.comparison.was_binding:
            message = "This check could fail the gate in the baseline, and is advisory now."
            if self.comparison.excuse:
                self.notes.append(f"{message} Accepted with {self.comparison.excuse}.")
            else:
                rule, remedy = "binding, as in the baseline", self.comparison.remedy
                yield Gate(metric="check", kind="regress", rule=rule, status="failed", message=message, remedy=remedy)

    def require(self, written: Threshold, others: Sequence[Threshold]) -> Gate:
        name = written.metric
        gate = partial(Gate, metric=name, kind="require", rule=str(written))
        if problem := self._undefined(name):
            return gate(status="failed", message=problem, remedy=self.result.remedy or _DEFINE)
        metric = self.result.metrics[name]
        threshold, known = on_scale(written, metric), metric.known_range()
        gate = partial(gate, rule=str(threshold))
        estimate = _with_unscored(metric, threshold)
        status = _status(estimate, threshold)
        stated = f"{_titled(name, metric)} is {told_apart(estimate.value, threshold.bound)}"
        if metric.unscored:
            stated += f" with its {count(len(metric.unscored), 'unscored item')} at the worst score,"
        if status == "failed":
            return gate(status=status, message=f"{stated} and misses {threshold}.")

        if problem := scale_doubt(written, metric, self.is_imported):
            remedy = "Write the threshold on the metric's own scale. " + _STATE_RANGE * self.is_imported
            return gate(status="failed", message=problem, remedy=remedy.strip())
        # One side of a band may be idle, as in [">= 0.9", "<= 1"].
        rules = [on_scale(each, metric) for each in others if each.metric == name]
        if known and all(each.holds_throughout(Estimate(estimate.value, *known)) for each in rules):
            remedy = "Write a threshold inside that range. " + _STATE_RANGE * self.is_imported
            message = f"{name} runs from {range_text(known)}, so no outcome could miss {threshold}."
            return gate(status="failed", message=message, remedy=remedy.strip())
        if status == "passed":
            return gate(status=status, message=f"{stated} and meets {threshold}.")
        if least_sure := _least_sure(metric, threshold):
            group, figure = least_sure
            why = doubt(figure.estimate(), threshold, self.budget, None, None, False)
            where = "" if group == metric.subject else f"in {group} "
            return gate(status=status, message=f"{stated} and meets {threshold}, but {where}it {why}")
        gaps = f"Score the {count(len(metric.unscored), 'unscored item')} to narrow it." if metric.unscored else None
        can_state_range = self.is_imported and bool(metric.items)
        why = doubt(estimate, threshold, self.budget, forecast_of(metric), gaps, can_state_range)
        return gate(status=status, message=f"{stated} and meets {threshold}, but it {why}")

    def regress(self, allowance: Allowance) -> Gate | None:
        """`None` if there is nothing to compare with, and the user has said so."""
        name, comparison = allowance.metric, self.comparison
        gate = partial(Gate, metric=name, kind="regress", rule=str(allowance))
        if problem := self._undefined(name):
            return gate(status="failed", message=problem, remedy=self.result.remedy or _DEFINE)
        metric = self.result.metrics[name]
        better, known = allowance.better or metric.better, metric.known_range()
        if better is None:
            example = f'{name} = {{ by = {allowance.amount:g}, better = "higher" }}'
            message = f"{name} does not say which way is better."
            return gate(status="failed", message=message, remedy=f"State it in the rule: `{example}`.")
        if known and not allowance.is_gain and _is_idle(allowance, known, better):
            message = f"{name} runs from {range_text(known)}, so every outcome is {allowance}."
            return gate(status="failed", message=message, remedy="Write a smaller amount, on the metric's own scale.")
        if name not in comparison.differences:
            message = f"{name} was not compared: {comparison.why_not(name)}."
            if comparison.excuse:
                self.notes.append(f"{message} Accepted with {comparison.excuse}.")
                return None
            return gate(status="failed", message=message, remedy=comparison.remedy)

        change, difference = comparison.changes[name], comparison.differences[name]
        self.notes.extend(filter(None, [difference.note]))
        loss = (lambda moved: moved) if better == "lower" else _negated
        others = ""
        if difference.groups:
            difference, others = _deciding(difference, allowance, loss)
            self.notes.extend(filter(None, [difference.note]))
            change = change.model_copy(update={"baseline": difference.baseline, "paired_items": difference.pairs})
        worse, forecast = loss(difference.estimate), difference.forecast
        limit = allowance.limit_on_loss(change.baseline)
        status = _status(worse, limit)
        size = f"{told_apart(abs(worse.value), abs(limit.bound))} {'worse' if worse.value > 0 else 'better'} than"
        paired = f", on {change.paired_items:,} paired items" if change.paired_items else ""
        title = _titled(name, metric)
        stated = f"{title} is {size if worse.value else 'the same as'} the baseline's {number(change.baseline)}{paired}"
        if difference.group:
            ends = f"{number(change.baseline)} to {number(change.baseline + difference.estimate.value)}"
            moved = size.removesuffix(" than") if worse.value else "no change"
            stated = f"{name}: {others}{difference.group} went from {ends}{paired}, which is {moved}"
        if status != "failed" and name in comparison.suspects and not comparison.excuse:
            return gate(status="failed", message=f"{stated}, which looks like another scale.", remedy=comparison.remedy)
        demand = f"a gain of {number(-limit.bound)} is needed" if limit.bound else "a gain is needed"
        if status != "uncertain":
            allowed = f"{'up to' if status == 'passed' else 'only'} {number(limit.bound)} worse is allowed"
            return gate(status=status, message=f"{stated}; {demand if allowance.is_gain else allowed}.")
        loss_forecast = forecast and (lambda times: loss(forecast(times)))
        can_state_range = self.is_imported and bool(metric.items)
        if allowance.is_gain:
            least = Threshold(name, limit.comparison.replace("<", ">"), abs(limit.bound))
            gain_forecast = loss_forecast and (lambda times: _negated(loss_forecast(times)))
            why = doubt(_negated(worse), least, self.budget, gain_forecast, difference.gaps, can_state_range)
            return gate(status=status, message=f"{stated}; {demand}, and the gain {why}")
        why = doubt(worse, limit, self.budget, loss_forecast, difference.gaps, can_state_range)
        return gate(status=status, message=f"{stated}. It may be {number(limit.bound)} worse, and the loss {why}")

    def lost_since_baseline(self, thresholds: Sequence[Threshold], allowances: Sequence[Allowance]) -> Iterator[Gate]:
        """A check must not pass by leaving out items or rules that the baseline has."""
        comparison, compared = self.comparison, [allowance.metric for allowance in allowances]
        gated = [*(threshold.metric for threshold in thresholds), *compared]
        for name in dict.fromkeys(gated + comparison.gated):
            if name not in gated:
                rule, message = "gated, as in the baseline", f"{name} had a rule in the baseline, and has none now."
            elif name in comparison.losses:
                rule = "measured on every item of the baseline"
                message = f"{name} was measured on less evidence: {comparison.losses[name]}."
            else:
                continue
            if comparison.excuse:
                self.notes.append(f"{message} Accepted with {comparison.excuse}.")
            elif name not in compared:  # Whose own gate has said so.
                yield Gate(
                    metric=name, kind="regress", rule=rule, status="failed", message=message, remedy=comparison.remedy
                )

    def _undefined(self, name: str) -> str | None:
        if name not in self.result.metrics:
            return f"{name} was not measured in this run. {suggestion(name, self.result.metrics)}"
        metric = self.result.metrics[name]
        return None if metric.value is not None else f"{name} is undefined: {str(metric.reason).rstrip('.')}."


def _titled(name: str, metric: Metric) -> str:
    return f"{name} ({metric.subject})" if metric.subject else name


def _deciding(
    difference: Difference, allowance: Allowance, loss: Callable[[Estimate], Estimate]
) -> tuple[Difference, str]:
    """Every group must meet an allowance. Returns the one that is farthest from it, and words that introduce it."""
    if allowance.is_gain and difference.whole:
        return difference.whole, ""

    def standing(group: Difference) -> tuple[int, float]:
        worse, limit = loss(group.estimate), allowance.limit_on_loss(group.baseline or 0)
        status = _status(worse, limit)
        return _WORST_FIRST.index(status), limit.bound - (worse.value if status == "failed" else worse.high)

    groups = list(difference.groups.values())
    worst = min(groups, key=standing)
    rank = standing(worst)[0]
    alike = sum(standing(each)[0] == rank for each in groups)
    verb = ("lost too much", "may have lost too much", "held")[rank]
    return worst, f"{alike:,} of {count(len(groups), 'group')} {verb}. " + "Nearest to the limit, " * (rank == 2)


def _least_sure(metric: Metric, threshold: Threshold) -> tuple[str, Metric] | None:
    """The group whose interval reaches farthest past a threshold that all groups must meet."""
    if not metric.groups or threshold.comparison[0] != (">" if metric.better == "higher" else "<"):
        return None
    return max(
        metric.groups.items(),
        key=lambda each: -each[1].estimate().low if metric.better == "higher" else each[1].estimate().high,
    )


def _with_unscored(metric: Metric, threshold: Threshold) -> Estimate:
    """Each unscored item takes the score that is worst for this rule."""
    estimate = metric.estimate()
    if not metric.unscored:
        return estimate
    scored, gaps = list((metric.items or {}).values()), len(metric.unscored)
    least, most = metric.known_range() or (-math.inf, math.inf)
    farthest = max(least, most, key=lambda end: abs(end - threshold.bound))
    worst = {">": least, "<": most, "=": farthest}[threshold.comparison[0]]
    value = (math.fsum(scored) + gaps * worst) / (len(scored) + gaps)
    return replace(estimate, value=value, low=min(estimate.low, value), high=max(estimate.high, value))


def _is_idle(allowance: Allowance, known: tuple[float, float], better: str) -> bool:
    if allowance.relative:
        return better == "higher" and known[0] >= 0 and allowance.amount >= 1
    return allowance.amount >= known[1] - known[0]


def _negated(estimate: Estimate) -> Estimate:
    return Estimate(-estimate.value, -estimate.high, -estimate.low, estimate.interval, estimate.n)


def _status(estimate: Estimate, threshold: Threshold) -> GateStatus:
    if not threshold.holds(estimate.value):
        return "failed"
    return "passed" if threshold.holds_throughout(estimate) else "uncertain"
