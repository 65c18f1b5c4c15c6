"""What the gate decided, for one threshold, one check and a whole suite."""

from collections import Counter
from typing import Literal

from seatrial.core.record import Number, Record, Text
from seatrial.core.result import Result

GateStatus = Literal["passed", "uncertain", "failed"]
Status = Literal["passed", "measured", "uncertain", "failed", "error", "skipped"]
"""`measured` had no threshold, `error` did not finish, and `skipped` never started."""


class Gate(Record):
    """One threshold, judged."""

    metric: Text
    kind: Literal["require", "regress"]
    rule: str
    status: GateStatus
    message: Text


class Change(Record):
    """How a metric moved since the baseline: this run minus that one."""

    baseline: float
    difference: Number
    low: Number = None
    high: Number = None
    paired_items: int | None = None
    """How many items were compared in pairs. `None`: the two values were compared whole."""


class CheckOutcome(Record):
    id: str
    name: Text
    command: str
    status: Status
    exit_status: int
    gates: list[Gate] = []
    changes: dict[Text, Change] = {}
    notes: list[Text] = []
    """What to know about the comparison with the baseline."""
    error: Text | None = None
    cached: bool = False
    result: Result | None = None


class SuiteOutcome(Record):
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
    version: str = ""
    started: str = ""
    seconds: float = 0.0

    def __getitem__(self, check_id: str) -> CheckOutcome:
        return {check.id: check for check in self.checks}[check_id]

    def __bool__(self) -> bool:
        """So that `assert seatrial.check(...)` is a gate, and not a line that always passes."""
        return self.passed

    def counts(self) -> Counter[Status]:
        return Counter(check.status for check in self.checks)
