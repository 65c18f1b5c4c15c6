import csv
import io
import re
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Provenance, Result, Table
from seatrial.core.verdict import SuiteOutcome
from seatrial.io.results import write_table
from seatrial.report import terminal
from seatrial.report.ci import junit, summary
from seatrial.report.html import check_page, suite_page
from seatrial.report.svg import draw
from seatrial.report.text import interval_text, value_text
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import Threshold

AWKWARD = '<b>$x^$|[/red]\x1b"&*[a](b)`'


def figures(text):
    two = {"y": [1, 20], "low": [0.5, None], "high": [2, 30]}
    style = {"title": text, "caption": text, "x_label": text, "y_label": text}
    guide = [Guide(axis="y", value=2, label=text)]
    return [
        Figure(kind="line", series=[Series(label=text, x=[1, 2], **two)], guides=guide, y_scale="log", **style),
        Figure(kind="scatter", series=[Series(x=[1, 2], names=[text, ""], **two)], equal_axes=True, **style),
        Figure(kind="bar", series=[Series(x=[text, "b"], **two)], **style),
        Figure(kind="histogram", series=[Series(x=[0, 1, 2], y=[3, None])], **style),
        Figure(kind="heatmap", series=[Series(label=text, x=[text, "b"], y=[-1, None])], **style),
        Figure(kind="network", series=[Series(x=[0, 1], y=[0, 1], names=[text, "b"])], links=[(0, 1, -1)], **style),
    ]


def outcome_with(text, drawn=()):
    result = Result(
        command="probe",
        headline=text,
        metrics={text: Metric.of(Estimate(1, 0, 2), unit=text), "lost": Metric.undefined(text)},
        tables={"rows": Table.of(**{text: [text] * 30})},
        figures=list(drawn),
        warnings=[text],
        remedy=text,
        provenance=Provenance(options={"data": text}),
    )
    checks = [
        judge("fine", "A fine check", None, result.model_copy(update={"figures": []}), []),
        judge("bad", text, None, result, [Threshold(text, ">", 5)]),
    ]
    return SuiteOutcome(name=text, passed=False, exit_status=1, checks=checks, baseline=text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_is_offline_puts_failures_first_and_keeps_text_as_text():
    outcome = outcome_with(AWKWARD, figures(AWKWARD))
    html = suite_page(outcome)
    page = Page(html)
    assert not page.tags & {"b", "script", "img", "iframe"}
    assert html.count('role="img"') == 6
    assert AWKWARD.replace("\x1b", "") in page.text
    assert "\x1b" not in html
    ids = [value for key, value in page.attributes if key == "id"]
    targets = {value for key, value in page.attributes if key in ("href", "src", "xlink:href")}
    assert len(ids) == len(set(ids))
    assert targets <= {f"#{name}" for name in ids} | {"data:,"}
    assert html.index("<h1>Failed") < html.index('id="check-bad"') < html.index('id="check-fine"')
    assert "checks/bad/rows.csv" in page.text


def test_a_single_commands_page_keeps_text_as_text():
    assert "b" not in Page(check_page(outcome_with(AWKWARD).checks[1])).tags


@pytest.mark.parametrize("figure", figures("label"), ids=lambda figure: figure.kind)
def test_a_figure_takes_every_colour_from_the_page(figure):
    svg = draw(figure, "salt")
    assert "var(--c" in svg
    assert re.findall(r"(?:fill|stroke): #\w+", svg) == []


def test_markdown_keeps_text_as_text():
    rendered = Page(MarkdownIt("commonmark").enable("table").render(summary(outcome_with(AWKWARD + " @team #1"))))
    assert not rendered.tags & {"a", "b", "em", "code"}
    assert rendered.text.count(AWKWARD.replace("\x1b", "")) >= 5
    assert "@team" not in rendered.text


def test_junit_is_well_formed_and_names_the_failure():
    cases = ElementTree.fromstring(junit(outcome_with(AWKWARD + "\x00\uffff"))).findall("testsuite/testcase")
    assert [case.find("failure") is not None for case in cases] == [False, True]
    assert "misses > 5" in cases[1].find("failure").get("message")


def test_the_terminal_gets_neither_markup_nor_control_codes(capsys):
    terminal.show_result(outcome_with(AWKWARD).checks[1], None)
    shown = capsys.readouterr().out
    assert "[/red]" in shown
    assert "\x1b" not in shown


def test_a_certified_bound_is_still_one_as_printed():
    bound = Metric.of(Estimate(40.3149, 38.4399, 40.3149, "certified"))
    assert (value_text(bound), interval_text(bound)) == ("40.32", "38.43 to 40.32 (certified)")


def test_a_spreadsheet_runs_no_cell_of_a_table(tmp_path):
    write_table(Table.of(**{"=head": ["=1+1", " @SUM(A1)", "-2+3", "-2.5", "-", -4, "a,\nb"]}), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as stream:
        cells = [row[0] for row in csv.reader(stream)]
    assert cells == ["'=head", "'=1+1", "' @SUM(A1)", "'-2+3", "-2.5", "-", "-4", "a,\nb"]


def test_a_finished_check_clears_the_progress_bar_before_it_is_printed(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, screen)
    with terminal.progress(quiet=False):
        terminal.show_check(outcome_with("text").checks[0])
    assert "\x1b[2K" in screen.getvalue().partition("A fine check")[0].rpartition("working")[2]
