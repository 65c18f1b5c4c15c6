"""What the gate decided, for one check and a whole suite."""

from collections import Counter
from typing import Literal

from seatrial.core.gates import Status, Verdict
from seatrial.core.record import Displayed, Number, Record, Text
from seatrial.core.result import Result


class Change(Record):
    """How a metric moved since the baseline: this run minus that one."""

    baseline: float
    difference: Number
    low: Number = None
    high: Number = None
    paired_items: int | None = None
    """How many items were compared in pairs. `None`: the two values were compared whole."""
    group: Text | None = None
    """For the figure of the worst group: the group that lost most, whose change this is."""


class CheckOutcome(Verdict):
    id: str
    command: str
    changes: dict[Text, Change] = {}
    error: Text | None = None
    cached: bool = False
    result: Result | None = None

    def judged_result(self) -> Result:
        """The result with this verdict in it, as `result.json` holds it."""
        assert self.result is not None
        verdict = Verdict(**{name: getattr(self, name) for name in Verdict.model_fields})
        return self.result.model_copy(update={"verdict": verdict})


class SuiteOutcome(Displayed):
    """What `seatrial check` found. It is stored as `results.json`."""

    format: Literal["seatrial.suite/1"] = "seatrial.suite/1"
    name: Text
    passed: bool
    exit_status: int
    checks: list[CheckOutcome]
    strict: bool = False
    left_out: list[str] = []
    """The ids of the checks that `--only` did not select."""
    baseline: Text | None = None
    first_release: bool = False
    acknowledged: list[str] = []
    """The ids of the checks that the user said were added, removed or changed since the baseline."""
    version: str = ""
    started: str = ""
    seconds: float = 0.0

    def __getitem__(self, check_id: str) -> CheckOutcome:
        return {check.id: check for check in self.checks}[check_id]

    def __bool__(self) -> bool:
        """So that `assert seatrial.check(...)` is a gate, and not a line that always passes."""
        return self.passed

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts().items())
        return f"SuiteOutcome({self.name!r}, passed={self.passed}: {counts})"

    def counts(self) -> Counter[Status]:
        return Counter(check.status for check in self.checks)
