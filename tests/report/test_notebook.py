import io
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure as Canvas

from seatrial.core import progress
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Picture, Series
from seatrial.core.result import Line, Metric, Result, Table, Transcript
from seatrial.core.verdict import SuiteOutcome
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import Threshold

AWKWARD = "<script>$x^$"
STYLE = {"title": AWKWARD, "x_label": AWKWARD, "y_label": AWKWARD}
TWO = [Series(label=AWKWARD, x=[1, 2], y=[3, 4], names=[AWKWARD, ""]), Series(label="b", x=[1, 2], y=[5, 6])]
NAMED = [Series(label=AWKWARD, x=[AWKWARD, "b"], y=[-1, 2])]
FIGURES = [
    Figure(kind="line", series=TWO, **STYLE),
    Figure(kind="line", series=NAMED, **STYLE),
    Figure(kind="scatter", series=TWO, **STYLE),
    Figure(kind="bar", series=NAMED, **STYLE),
    Figure(kind="histogram", series=[Series(x=[0, 1, 2], y=[3, 1])], **STYLE),
    Figure(kind="heatmap", series=NAMED, **STYLE),
    Figure(kind="network", series=TWO, links=[(0, 3, 1)], **STYLE),
    Figure(kind="pictures", pictures=[Picture.of(np.zeros((4, 4), np.uint8), AWKWARD)] * 3, **STYLE),
]
RESULT = Result(
    headline=AWKWARD,
    metrics={"share": Metric.of(Estimate(0.5, 0.25, 0.75))},
    tables={"rows": Table.of(name=[AWKWARD] * 30, reply=["its reply"] * 30).withholding("reply")},
    figures=FIGURES[:1],
    transcripts=[Transcript(title="one", lines=[Line(label="1", reply="its reply")])],
)


@pytest.mark.parametrize("figure", FIGURES, ids=lambda figure: figure.kind)
def test_every_kind_of_figure_is_drawn_on_the_callers_axes_with_text_as_text(figure):
    canvas = Canvas()
    axes = canvas.add_subplot()
    assert figure.plot(axes) is axes
    assert axes.get_title() == AWKWARD
    assert axes.has_data() or axes.child_axes
    canvas.savefig(io.BytesIO())  # Read as a formula, the text would raise here.


def test_a_plot_holds_the_series_and_makes_its_own_axes():
    from matplotlib import pyplot

    axes = FIGURES[0].plot()
    assert [line.get_ydata().tolist() for line in axes.lines] == [[3, 4], [5, 6]]
    pyplot.close(axes.figure)


def test_a_frame_has_every_row_and_the_withheld_columns():
    frame = RESULT.tables["rows"].to_frame()
    assert frame.to_dict("list") == {"name": [AWKWARD] * 30, "reply": ["its reply"] * 30}


def test_all_that_shows_itself_keeps_text_as_text_and_names_no_file():
    check = judge("one", "One", None, RESULT, [Threshold("share", ">", 0.9)])
    suite = SuiteOutcome(name="All", passed=False, exit_status=1, checks=[check])
    for shown in (RESULT, check.judged_result(), RESULT.tables["rows"], FIGURES[0], suite):
        page = shown._repr_html_()
        assert "&lt;script&gt;" in page
        assert not any(text in page for text in ("<script", "its reply", ":root", "body {", "<html"))
        assert "& {\n  --page" in page  # The colours, nested under the output's own class.
        assert shown is suite or "rows.csv" not in page
        assert len(repr(shown)) < 80
    assert "must be &gt; 0.9" in check.judged_result()._repr_html_()
    assert repr(RESULT.metrics) == "{'share': Metric(0.5 [0.25, 0.75])}"


@pytest.mark.parametrize(("in_notebook", "quiet_seconds", "is_shown"), [(1, 0, True), (1, 60, False), (0, 0, False)])
def test_only_long_work_shows_a_bar_and_never_in_a_log(in_notebook, quiet_seconds, is_shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if not in_notebook:
        del sys.modules["ipykernel"]
    assert list(progress.track(range(3), "Counting")) == [0, 1, 2]
    assert ("Counting" in capsys.readouterr().err) == is_shown
