"""Results in a notebook: the report's own card, with its style kept from the page around it."""

from seatrial.core.record import Displayed
from seatrial.core.result import Result
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.report.html import render, suite_page

_FRAME = "notebook.html"


def display(shown: Displayed) -> str:
    if isinstance(shown, SuiteOutcome):
        return suite_page(shown, _FRAME)
    if not isinstance(shown, Result):
        return render("part.html", frame=_FRAME, **{type(shown).__name__.lower(): shown})
    verdict = dict(shown.verdict) if shown.verdict else {"name": "", "status": "measured", "exit_status": 0}
    check = CheckOutcome.model_validate(verdict | {"id": "", "command": shown.command, "result": shown})
    return render("single.html", frame=_FRAME, check=check, folder=None)
