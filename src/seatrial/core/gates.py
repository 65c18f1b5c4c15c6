"""What the gate decided about one result."""

from typing import Literal

from seatrial.core.record import Record, Text

GateStatus = Literal["passed", "uncertain", "failed"]
Status = Literal["passed", "measured", "uncertain", "warned", "failed", "error", "skipped"]
"""`measured` had no threshold, `warned` missed an advisory one, `error` did not finish and `skipped` never started."""


class Gate(Record):
    """One threshold, judged."""

    metric: Text
    kind: Literal["require", "regress"]
    """`regress` is any comparison with the baseline."""
    rule: str
    status: GateStatus
    message: Text
    remedy: Text | None = None
    """What to do, where the fault is in the rule or the evidence and not in the model."""


class Verdict(Record):
    name: Text
    status: Status
    exit_status: int
    gates: list[Gate] = []
    strict: bool = False
    """Whether an uncertain gate fails the check."""
    advisory: bool = False
    """Whether the check only warns of a rule that it misses."""
    notes: list[Text] = []
    """What to know about the comparison with the baseline."""
