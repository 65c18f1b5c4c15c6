"""Judging a result against its thresholds. Whatever cannot be judged does not pass."""

import math
from collections.abc import Sequence
from typing import Any

from seatrial.commands.contract import Command
from seatrial.core.errors import suggestion
from seatrial.core.estimate import Estimate
from seatrial.core.exits import FAILED, PASSED
from seatrial.core.result import Result
from seatrial.core.verdict import CheckOutcome, Gate, GateStatus, Status
from seatrial.core.wording import number
from seatrial.suite.baseline import Comparison
from seatrial.suite.thresholds import Allowance, Threshold

_WORST_FIRST: tuple[GateStatus, ...] = ("failed", "uncertain", "passed")


def judge(
    check_id: str,
    name: str,
    command: Command[Any] | None,
    result: Result,
    thresholds: Sequence[Threshold],
    allowances: Sequence[Allowance] = (),
    comparison: Comparison | None = None,
    *,
    strict: bool = False,
) -> CheckOutcome:
    budget, comparison = command.budget if command else None, comparison or Comparison()
    gates = [_require(result, threshold, budget) for threshold in thresholds]
    gates += [_regress(result, allowance, comparison, budget) for allowance in allowances]
    gates.sort(key=lambda gate: _WORST_FIRST.index(gate.status))
    status: Status = gates[0].status if gates else "measured"
    if strict and status == "uncertain":
        status = "failed"
    return CheckOutcome(
        id=check_id,
        name=name,
        command=result.command,
        status=status,
        exit_status=FAILED if status == "failed" else PASSED,
        gates=gates,
        changes=comparison.changes,
        notes=comparison.notes,
        result=result,
    )


def _undefined(result: Result, name: str) -> str | None:
    if name not in result.metrics:
        return f"{name} was not measured in this run. {suggestion(name, result.metrics)}"
    reason = result.metrics[name].reason
    return None if result.metrics[name].value is not None else f"{name} is undefined: {str(reason).rstrip('.')}."


def _require(result: Result, threshold: Threshold, budget: str | None) -> Gate:
    def gate(status: GateStatus, message: str) -> Gate:
        return Gate(metric=threshold.metric, kind="require", rule=str(threshold), status=status, message=message)

    if problem := _undefined(result, threshold.metric):
        return gate("failed", problem)
    estimate = result.metrics[threshold.metric].estimate()
    status = _status(estimate, threshold)
    stated = f"{threshold.metric} is {_told_apart(estimate.value, threshold.bound)}"
    if status == "uncertain":
        return gate(status, f"{stated} and meets {threshold}, but {_doubt(estimate, threshold, budget)}")
    return gate(status, f"{stated} and {'meets' if status == 'passed' else 'misses'} {threshold}.")


def _regress(result: Result, allowance: Allowance, comparison: Comparison, budget: str | None) -> Gate:
    name = allowance.metric

    def gate(status: GateStatus, message: str) -> Gate:
        return Gate(metric=name, kind="regress", rule=str(allowance), status=status, message=message)

    if problem := _undefined(result, name):
        return gate("failed", problem)
    better = allowance.better or result.metrics[name].better
    if better is None:
        example = f'{name} = {{ by = {allowance.amount:g}, better = "higher" }}'
        return gate("failed", f"{name} does not say which way is better. State it under regress: {example}.")
    if name not in comparison.differences:
        return gate("uncertain", f"{name} was not compared: {comparison.why_not(name)}.")

    change, moved = comparison.changes[name], comparison.differences[name]
    worse = moved if better == "lower" else Estimate(-moved.value, -moved.high, -moved.low, moved.interval, moved.n)
    limit = Threshold(name, "<=", allowance.amount * (abs(change.baseline) if allowance.relative else 1))
    status = _status(worse, limit)
    size = f"{_told_apart(abs(worse.value), limit.bound)} {'worse' if worse.value > 0 else 'better'} than"
    paired = f", on {change.paired_items:,} paired items" if change.paired_items else ""
    stated = f"{name} is {size if worse.value else 'the same as'} the baseline's {number(change.baseline)}{paired}"
    if status == "uncertain":
        return gate(
            status, f"{stated}. It may be {number(limit.bound)} worse, and {_doubt(worse, limit, budget, 'the loss')}"
        )
    return gate(
        status, f"{stated}; {'up to' if status == 'passed' else 'only'} {number(limit.bound)} worse is allowed."
    )


def _status(estimate: Estimate, threshold: Threshold) -> GateStatus:
    if not threshold.holds(estimate.value):
        return "failed"
    return "passed" if threshold.holds(estimate.low) and threshold.holds(estimate.high) else "uncertain"


def _doubt(estimate: Estimate, threshold: Threshold, budget: str | None, subject: str = "it") -> str:
    """Why a value that meets its threshold is not yet sure, and the budget that would settle it."""
    far = estimate.high if threshold.holds(estimate.low) else estimate.low
    doubt = f"{subject} could be as {'high' if far > estimate.value else 'low'} as {_told_apart(far, threshold.bound)}."
    margin, reach = abs(estimate.value - threshold.bound), abs(far - estimate.value)
    how = f": {budget}" if budget else ""
    if estimate.interval != "confidence" or math.isinf(reach):
        return f"{doubt} A tighter interval would settle it{how}."
    # An interval narrows with the square root of the sample.
    if reach > 30 * margin:
        return f"{doubt} The value is too close to the threshold for any likely budget to settle it."
    times = (reach / margin) ** 2
    need = (
        f"{_rounded_up(times * estimate.n):,} samples instead of {estimate.n:,}"
        if estimate.n
        else f"{number(times, 2)} times the sample"
    )
    return f"{doubt} If the value holds, about {need} would settle it{how}."


def _rounded_up(samples: float) -> int:
    """To two significant figures, which is all that a forecast deserves."""
    step = 10 ** max(0, int(math.log10(samples)) - 1)
    return math.ceil(samples / step) * step


def _told_apart(value: float, bound: float) -> str:
    """Enough digits that a near miss does not print as its threshold."""
    return next(
        (number(value, digits) for digits in range(4, 13) if number(value, digits) != number(bound, digits)),
        number(value),
    )
