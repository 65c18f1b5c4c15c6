from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from seatrial.core.intervals import mean_interval
from seatrial.core.result import Metric, Result
from seatrial.core.verdict import SuiteOutcome
from seatrial.suite.baseline import compare
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import parse_allowance


def gain(new, old, rule, better="higher"):
    now, then = (
        Result(headline="", metrics={"score": Metric.of(mean_interval(x), better=better, items=dict(enumerate(x)))})
        for x in (new, old)
    )
    baseline = SuiteOutcome(name="", passed=True, exit_status=0, checks=[judge("a", "", None, then, [])])
    rules = [parse_allowance("score", rule, is_gain=True)]
    return judge("a", "", None, now, [], rules, compare("a", now, baseline, None)).gates[0]


@pytest.mark.parametrize(("sign", "better"), [(1, "higher"), (-1, "lower")])
@pytest.mark.parametrize(
    ("moved", "rule", "status", "words"),
    [
        (1.0, 0.5, "passed", "a gain of 0.5 is needed."),
        (1.0, 0, "passed", "a gain is needed."),
        (0.51, 0.5, "uncertain", "the gain could be as low as 0.4"),
        (0.3, 0.5, "failed", "0.3 better than"),
        (-1.0, 0.5, "failed", "1 worse than"),
        (0.9, "10%", "failed", "a gain of 1 is needed."),
        (1.2, "10%", "passed", "a gain of 1 is needed."),
    ],
)
def test_a_demanded_gain_holds_only_with_its_whole_interval(moved, rule, status, words, sign, better):
    old, noise = np.random.default_rng(0).normal(size=(2, 200))
    old += 10 - old.mean()
    gate = gain(old + sign * (moved + 0.3 * (noise - noise.mean())), old, rule, better)
    assert gate.status == status
    assert words in gate.message


def test_the_same_scores_are_no_gain():
    scores = np.random.default_rng(0).normal(size=50)
    assert gain(scores, scores, 0).status == "failed"


def test_an_advisory_check_warns_and_every_report_says_so(cli, suite):
    suite(firm='require = { score = "> 0" }', soft='advisory = true\nrequire = { score = "> 2" }')
    run = cli("check", "--json")
    assert (run.status, [check["status"] for check in run.json["checks"]]) == (0, ["passed", "warned"])
    out = Path("seatrial-report")
    for report in ("report.html", "summary.md"):
        assert "Passed, with warnings" in (out / report).read_text()
    for report in ("report.html", "summary.md", "junit.xml"):
        assert "no part of the verdict: soft" in (out / report).read_text()
    assert ElementTree.parse(out / "junit.xml").find(".//failure") is None


def test_bad_input_and_a_rejected_model_fail_even_an_advisory_check(cli, suite):
    suite(bad='advisory = true\nfate = "refuse"', worse='advisory = true\nrejected = "it got worse"')
    assert [check["exit_status"] for check in cli("check", "--json").json["checks"]] == [2, 1]


def test_a_failing_check_cannot_be_made_advisory_in_silence(cli, suite):
    suite(a='value = 3\nrequire = { score = "> 2" }')
    assert cli("check", "--out", "old").status == 0
    suite(a='advisory = true\nrequire = { score = "> 2" }')
    assert cli("check", "--baseline", "old").status == 1
    assert cli("check", "--baseline", "old", "--acknowledge", "a").status == 0


def test_the_overview_tells_unnamed_checks_apart_and_shows_each_rule_beside_its_figure(cli, suite):
    Path("one.txt").write_text("1")
    rules = 'require = { score = ">= 1.5" }\nimprove = { score = 0.5 }'
    suite(a=f'source = "one.txt"\n{rules}', b='source = "@a/number"')
    cli("check", "--out", "old", "--first-release")
    Path("one.txt").write_text("2")
    run = cli("check", "--baseline", "old", "--json")
    assert run.status == 0
    assert [check["name"] for check in run.json["checks"]] == ["a: probe run on one.txt", "b: probe run on @a/number"]
    overview = Path("seatrial-report/report.html").read_text().partition("<nav")[2].partition("</nav>")[0]
    assert '>3</span> <span class="soft small">must be ≥ 1.5' in overview
    assert '>+1 from 2</span> <span class="soft small">must be at least 0.5 better than the baseline' in overview
