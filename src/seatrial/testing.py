"""A suite as a test, for pytest or unittest."""

from pathlib import Path
from typing import Any

from seatrial.core.files import shown
from seatrial.core.verdict import SuiteOutcome
from seatrial.report import text as words
from seatrial.suite.out_folder import REPORT_FILE
from seatrial.suite.runner import Place, check

__all__ = ["assert_suite"]


def assert_suite(suite: Place, *, out: Place = "seatrial-report", **settings: Any) -> SuiteOutcome:
    """Run `seatrial.check` on `suite`, with `out` and other `settings`. If the gate fails, say why and what next."""
    __tracebackhide__ = True
    outcome = check(suite, out=out, **settings)
    if outcome:
        return outcome
    lines = [f"{outcome.name}: {words.tally(outcome)}"]
    for each in (each for each in outcome.checks if each.exit_status):
        lines += [f"{each.status}: {each.name} ({each.id})", *(f"  {problem}" for problem in words.problems(each))]
        lines += [f"  Next: {step}"] if (step := words.next_step(each)) else []
    raise AssertionError(words.printable("\n".join([*lines, f"Report: {shown(Path(out) / REPORT_FILE)}"])))
