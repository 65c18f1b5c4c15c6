"""`report.html`, and results in a notebook. Neither has a script or a request, so they run nothing."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from seatrial.core.errors import clipped
from seatrial.core.figures import Figure
from seatrial.core.gates import Gate
from seatrial.core.record import Displayed
from seatrial.core.result import Line, Metric, Result, Transcript
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.core.wording import count, number
from seatrial.report import text as words

HEAD_ROWS, HEAD_COLUMNS = 20, 16
MOST_LINES, MOST_CHARACTERS = 4_000, 600_000
"""Of all the transcripts of one result."""
_WORST_FIRST = ("error", "failed", "skipped", "warned", "uncertain", "passed", "measured")


def suite_page(outcome: SuiteOutcome, frame: str = "page.html") -> str:
    status, word = words.verdict(outcome)
    checks = sorted(outcome.checks, key=lambda check: _WORST_FIRST.index(check.status))
    return _render("suite.html", frame=frame, suite=outcome, checks=checks, status=status, word=word)


def check_page(check: CheckOutcome) -> str:
    return _render("single.html", frame="page.html", check=check, folder="")


def display(shown: Displayed, frame: str = "notebook.html") -> str:
    """The report's own card, with its style kept from the notebook around it."""
    if isinstance(shown, SuiteOutcome):
        return suite_page(shown, frame)
    if not isinstance(shown, Result):
        return _render("part.html", frame=frame, **{type(shown).__name__.lower(): shown})
    verdict = dict(shown.verdict) if shown.verdict else {"name": "", "status": "measured", "exit_status": 0}
    check = CheckOutcome.model_validate(verdict | {"id": "", "command": shown.command, "result": shown})
    return _render("single.html", frame=frame, check=check, folder=None)


def _render(template: str, **values: Any) -> str:
    return words.printable(_templates().get_template(template).render(**values))


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("seatrial.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"words": words, "count": count, "head_rows": HEAD_ROWS, "head_columns": HEAD_COLUMNS}
    templates.filters |= {"svg": _svg, "with_code": _with_code, "gauge": _gauge, "clipped": clipped, "number": number}
    templates.filters["readable"] = _readable
    return templates


def _svg(figure: Figure, salt: str) -> Markup:
    from seatrial.report.svg import draw

    if figure.is_empty:
        return Markup('<p class="soft">Nothing to draw.</p>')
    return Markup(draw(figure, salt))


def _readable(transcripts: list[Transcript]) -> list[tuple[Transcript, list[Line]]]:
    """The first transcripts, whole, and as the page shows their lines. Only one that is too long alone is cut."""
    kept: list[tuple[Transcript, list[Line]]] = []
    lines_left, characters_left = MOST_LINES, MOST_CHARACTERS
    for transcript in transcripts:
        lines: list[Line] = []
        lines_left -= 1
        for line in transcript.lines:
            texts = {name: clipped(getattr(line, name), 500) for name in ("label", "text", "note")}
            # A reply ends with its answer, so its middle goes.
            reply = line.reply if len(line.reply) <= 2000 else f"{line.reply[:1000]} […] {line.reply[-1000:]}"
            texts["reply"] = "" if transcript.withheld else reply
            lines_left, characters_left = lines_left - 1, characters_left - sum(map(len, texts.values()))
            if min(lines_left, characters_left) < 0:
                break
            lines.append(line.model_copy(update=texts))
        if min(lines_left, characters_left) < 0:
            return kept or [(transcript, lines)]
        kept.append((transcript, lines))
    return kept


def _with_code(text: str) -> Markup:
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def _gauge(metric: Metric, gates: list[Gate]) -> dict[str, Any] | None:
    """Where the value, its interval and the range that its thresholds allow lie along a bar, in percent."""
    rules = [gate.rule.split() for gate in gates if gate.kind == "require"]
    if metric.value is None or not rules:
        return None
    estimate, bounds = metric.estimate(), [float(bound) for _, bound in rules]
    known = [point for point in (metric.value, metric.low, metric.high, *bounds) if point is not None]
    if estimate.low == estimate.high:
        known.append(0.0)  # Two points alone would sit at the two ends, however near they are.
    span = max(known) - min(known) or 1.0

    def place(point: float) -> float:
        return round(min(100.0, max(0.0, 12 + 76 * (point - min(known)) / span)), 1)

    return {
        "value": place(estimate.value),
        "interval": (place(estimate.low), place(estimate.high)),
        "allowed": (
            max((place(float(bound)) for sign, bound in rules if sign[0] != "<"), default=0),
            min((place(float(bound)) for sign, bound in rules if sign[0] != ">"), default=100),
        ),
        "bounds": [place(bound) for bound in bounds],
    }
