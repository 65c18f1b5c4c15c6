"""A suite's outcome as `results.json` and the reports hold it: with no raw row, prompt or reply."""

import re

from seatrial.core.errors import FAILED
from seatrial.core.result import Metric
from seatrial.core.sharing import MOST_UNEXPLAINED, may_be_a_cell, shareable, without_private
from seatrial.core.verdict import CheckOutcome, SuiteOutcome

# A message names its place first. What it found comes after a colon, or in quotes.
_OPENING = re.compile(r"""(?:(?!: | found |(?<!\w)')[^"\n])*""")


def shared_outcome(outcome: SuiteOutcome) -> SuiteOutcome:
    return outcome.model_copy(update={"checks": [shared_check(check) for check in outcome.checks]})


def shared_check(check: CheckOutcome) -> CheckOutcome:
    if check.result is None:
        return check.model_copy(update={"error": _opening(check)}) if check.status == "error" else check
    result, gated = shareable(check.result), {gate.metric for gate in check.gates}
    gated |= {each.source for name, each in result.metrics.items() if name in gated and each.source}
    metrics = {name: each if name in gated or each.better else _bare(each) for name, each in result.metrics.items()}
    if len(unexplained := [name for name, each in metrics.items() if may_be_a_cell(each)]) > MOST_UNEXPLAINED:
        hidden = set(unexplained) - gated
        metrics = {name: each for name, each in metrics.items() if name not in hidden}
        check = check.model_copy(
            update={"changes": {name: check.changes[name] for name in metrics if name in check.changes}}
        )
    gates = [each.model_copy(update={"message": without_private(each.message)}) for each in check.gates]
    return check.model_copy(update={"gates": gates, "result": result.model_copy(update={"metrics": metrics})})


def error_file(check_id: str) -> str:
    return f"checks/{check_id}.error.txt"


def _bare(metric: Metric) -> Metric:
    """A column that no rule names and that has no direction may be a salary, and not a score."""
    return metric.model_copy(update={"items": None, "clusters": None, "unscored": [], "order": None, "groups": None})


def _opening(check: CheckOutcome) -> str:
    whole, pointer = check.error or "", f"The whole message is in the log, and in {error_file(check.id)}."
    if check.exit_status == FAILED or whole.endswith(pointer):  # A timeout's message is all our own words.
        return whole
    opening = _OPENING.match(whole)
    assert opening is not None
    return f"{opening[0].rstrip()} …\n{pointer}"
