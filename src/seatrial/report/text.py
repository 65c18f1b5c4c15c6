"""The words and numbers that every report shares, so that they say the same thing in the same way."""

import math
import re
from typing import Any, NamedTuple

from seatrial.core.errors import INTERRUPTED
from seatrial.core.gates import Gate, Status
from seatrial.core.result import Metric
from seatrial.core.verdict import Change, CheckOutcome, SuiteOutcome
from seatrial.core.wording import count, number, outward

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff\u202a-\u202e\u2066-\u2069]")
NOT_STRICT = "Under --no-strict, an uncertain check passes."
_MEND = "Mend the model or its data and run the check again, or change the threshold if this figure is acceptable."


class Look(NamedTuple):
    symbol: str
    emoji: str
    colour: str
    tally: str


LOOKS: dict[Status, Look] = {
    "failed": Look("✗", "❌", "red", "failed"),
    "error": Look("!", "🛑", "red", "did not finish"),
    "skipped": Look("-", "⏭️", "dim", "not run"),
    "warned": Look("!", "⚠️", "yellow", "warned"),
    "uncertain": Look("?", "⚠️", "yellow", "uncertain"),
    "passed": Look("✓", "✅", "green", "passed"),
    "measured": Look("•", "📏", "blue", "measured without a threshold"),
}


def printable(text: str) -> str:
    """Without the control characters that steer a terminal, reorder text or break XML."""
    return _UNPRINTABLE.sub("", text)


def verdict(outcome: SuiteOutcome) -> tuple[Status, str]:
    """The suite's colour and its word."""
    counts = outcome.counts()
    if outcome.exit_status == INTERRUPTED:
        return "error", "Interrupted"
    if not outcome.passed:
        return "failed", "Failed"
    if counts["warned"]:
        return "warned", "Passed, with warnings"
    binding = {check.status for check in outcome.checks if not check.advisory}
    if "uncertain" in binding:
        return "uncertain", "Passed, with doubts"
    return ("passed", "Passed") if "passed" in binding else ("measured", "Measured")


def tally(outcome: SuiteOutcome) -> str:
    counts = outcome.counts()
    parts = ", ".join(f"{counts[status]} {look.tally}" for status, look in LOOKS.items() if counts[status])
    left_out = f" {count(len(outcome.left_out), 'other')} left out by --only." if outcome.left_out else ""
    return " ".join([f"{count(len(outcome.checks), 'check')}: {parts}.{left_out}", *relaxations(outcome)])


def relaxations(outcome: SuiteOutcome) -> list[str]:
    """The ways in which the user eased the gate."""
    advisory = [check.id for check in outcome.checks if check.advisory]
    eased = {
        f"Advisory, and so no part of the verdict: {', '.join(advisory)}.": advisory,
        NOT_STRICT: not outcome.strict,
        "Under --first-release, nothing was compared with a baseline.": outcome.first_release,
        f"Changes since the baseline were acknowledged: {', '.join(outcome.acknowledged)}.": outcome.acknowledged,
    }
    return [words for words, applies in eased.items() if applies]


def gate_status(gate: Gate, check: CheckOutcome) -> Status:
    """What a gate meant for its check."""
    if check.advisory:
        return "warned" if (gate.status, check.status) == ("failed", "warned") else gate.status
    return "failed" if check.strict and gate.status == "uncertain" else gate.status


def rule_figure(gate: Gate, check: CheckOutcome) -> str:
    """The figure that a rule was held against."""
    if gate.kind == "regress":
        return change_text(check.changes[gate.metric]) if gate.metric in check.changes else "not compared"
    metric = check.result.metrics.get(gate.metric) if check.result else None
    return value_text(metric) if metric else "missing"


def rule_text(gate: Gate) -> str:
    return gate.rule.replace(">=", "≥").replace("<=", "≤")


def problems(check: CheckOutcome) -> list[str]:
    """Why a check did not plainly pass."""
    return [check.error] if check.error else [gate.message for gate in check.gates if gate.status != "passed"]


def next_step(check: CheckOutcome) -> str | None:
    if check.result is None:
        return None
    failed = [gate for gate in check.gates if gate.status == "failed"]
    steps = [gate.remedy or check.result.remedy or _MEND for gate in failed]
    return " ".join(dict.fromkeys(steps)) or check.result.remedy


def value_text(metric: Metric) -> str:
    if metric.value is None:
        return "undefined"
    return f"{_rounded(metric, metric.value)} {metric.unit or ''}".strip()


def interval_text(metric: Metric) -> str:
    if metric.value is None:
        return metric.reason or ""
    if metric.interval in (None, "exact"):
        return metric.interval or ""
    estimate = metric.estimate()
    kind = "95%" if metric.interval == "confidence" else "certified"
    return f"{_rounded(metric, estimate.low)} to {_rounded(metric, estimate.high)} ({kind})"


def _rounded(metric: Metric, figure: float) -> str:
    """A certified end is rounded outward, so that it is still a bound as printed."""
    digits = _digits(metric)
    if metric.interval == "certified" and metric.low != metric.high and figure in (metric.low, metric.high):
        return outward(figure, upper=figure == metric.high, digits=digits)
    return number(figure, digits)


def _digits(metric: Metric) -> int:
    """More for a narrow interval, so that its ends differ."""
    if not (metric.value and metric.low is not None and metric.high is not None and metric.high > metric.low):
        return 4
    return min(6, max(4, math.ceil(math.log10(abs(metric.value)) - math.log10(metric.high - metric.low)) + 1))


def change_text(change: Change) -> str:
    if not change.difference:
        return "no change"
    moved = f"{'+' if change.difference > 0 else ''}{number(change.difference, 3)} from {number(change.baseline)}"
    return f"{change.group}: {moved}" if change.group else moved


def cell_text(cell: Any) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return "" if cell is None else number(cell) if isinstance(cell, float) else str(cell)


def seconds_text(seconds: float) -> str:
    return f"{number(seconds, 2)} s" if seconds < 99 else f"{number(seconds / 60, 3)} min"
