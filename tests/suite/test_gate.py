import numpy as np
import pytest

from seatrial.core.estimate import Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Input, Metric, Provenance, Result
from seatrial.core.verdict import SuiteOutcome
from seatrial.suite.baseline import compare
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import parse_allowance, parse_threshold


def result_of(metric, command="probe", content=None, **options):
    inputs = {"data": Input(path="data", sha256=content)} if content else {}
    return Result(
        command=command, headline="", metrics={"score": metric}, provenance=Provenance(options=options, inputs=inputs)
    )


def scored(scores, first_id=0):
    return Metric.of(mean_interval(scores), better="higher", items=dict(enumerate(scores, first_id)))


def regress(new, old, allowed, old_id="check"):
    baseline = old and SuiteOutcome(name="", passed=True, exit_status=0, checks=[judge(old_id, "", None, old, [])])
    comparison = compare("check", new, baseline, ["k"])
    return judge("check", "", None, new, [], [parse_allowance("score", allowed)], comparison)


@pytest.mark.parametrize(
    ("metric", "rule", "status"),
    [
        (Metric.of(0.9), ">= 0.9", "passed"),
        (Metric.of(0.9), "> 0.9", "failed"),
        (Metric.of(0.1 + 0.2), "<= 30%", "passed"),
        (Metric.of(3), "== 3", "passed"),
        (Metric.of(Estimate(0.95, 0.91, 0.99)), ">= 0.9", "passed"),
        (Metric.of(Estimate(0.95, 0.89, 0.99)), ">= 0.9", "uncertain"),
        (Metric.of(Estimate(0.89, 0.85, 0.99)), ">= 0.9", "failed"),
        (Metric.of(Estimate(1, 0, np.inf)), "< 1e9", "uncertain"),
        (Metric.of(Estimate(2, 1, 4, "certified")), "< 3", "uncertain"),
        (Metric.of(np.nan), "< 1", "failed"),
        (Metric.of(np.inf), "> 1", "failed"),
    ],
)
def test_a_threshold_is_judged_on_the_value_then_on_the_interval(metric, rule, status):
    arguments = "id", "", None, result_of(metric), [parse_threshold("score", rule)]
    assert (judge(*arguments).status, judge(*arguments).exit_status) == (status, int(status == "failed"))
    assert judge(*arguments, strict=True).exit_status == int(status != "passed")


def test_a_metric_that_is_absent_fails():
    assert judge("id", "", None, result_of(Metric.of(1)), [parse_threshold("other", "> 0")]).status == "failed"


def test_the_budget_that_is_named_does_settle_it():
    rule = [parse_threshold("score", ">= 0.9")]
    doubtful = judge("id", "", None, result_of(scored([1] * 94 + [0] * 6)), rule)
    assert "about 270 samples instead of 100" in doubtful.gates[0].message
    assert judge("id", "", None, result_of(scored([1] * 254 + [0] * 16)), rule).status == "passed"


def test_a_near_miss_is_not_printed_as_its_threshold():
    outcome = judge("id", "", None, result_of(Metric.of(0.8999996)), [parse_threshold("score", ">= 0.9")])
    assert outcome.gates[0].message == "score is 0.8999996 and misses >= 0.9."


def test_pairing_sees_a_drop_that_overlapping_intervals_hide():
    before = np.array([1] * 160 + [0] * 40)
    after = np.array([0] * 10 + [1] * 150 + [0] * 40)
    old, new = scored(before), scored(after)
    assert new.high > old.low
    outcome = regress(result_of(new), result_of(old), 0.02)
    change = outcome.changes["score"]
    assert (outcome.status, change.paired_items, change.difference) == ("failed", 200, pytest.approx(-0.05))
    assert change.high < 0


def test_items_are_paired_by_name_not_by_position():
    scores = np.random.default_rng(0).random(50)
    old = scored(scores)
    new = old.model_copy(update={"items": dict(reversed(old.items.items()))})
    assert regress(result_of(new), result_of(old), 0).status == "passed"


@pytest.mark.parametrize(("first_id", "pairs", "note"), [(10, 40, "40 of 50 items"), (45, None, "compared whole")])
def test_a_change_of_items_is_reported(first_id, pairs, note):
    scores = np.linspace(0.1, 0.9, 50)
    outcome = regress(result_of(scored(scores, first_id)), result_of(scored(scores)), 0.5)
    assert outcome.changes["score"].paired_items == pairs
    assert note in outcome.notes[0]


@pytest.mark.parametrize(
    ("value", "better", "allowed", "status"),
    [
        (9, "higher", 1, "passed"),
        (8.9, "higher", 1, "failed"),
        (11.5, "higher", 0, "passed"),
        (11.5, "lower", "20%", "passed"),
        (11.5, "lower", "10%", "failed"),
        (10, None, 1, "failed"),
        (12, None, {"by": 1, "better": "higher"}, "passed"),
    ],
)
def test_a_regression_is_measured_in_the_metrics_bad_direction(value, better, allowed, status):
    assert regress(result_of(Metric.of(value, better=better)), result_of(Metric.of(10)), allowed).status == status


def test_equal_sampled_figures_are_certain_only_from_equal_inputs():
    metric = Metric.of(Estimate(0.8, 0.7, 0.9), better="higher")
    assert regress(result_of(metric, content="a"), result_of(metric, content="a"), 0.01).status == "passed"
    assert regress(result_of(metric, content="b"), result_of(metric, content="a"), 0.01).status == "uncertain"


@pytest.mark.parametrize(
    ("old", "old_id", "reason"),
    [
        (None, "check", "no --baseline"),
        (result_of(Metric.of(1), k=3), "renamed", "no result for the check"),
        (result_of(Metric.of(1), command="other"), "check", 'ran "other"'),
        (result_of(Metric.of(1), k=5), "check", "k was 5 and is 3"),
        (result_of(Metric.of(1, unit="ms"), k=3), "check", "no comparable value"),
        (result_of(Metric.undefined("lost"), k=3), "check", "no comparable value"),
    ],
)
def test_a_missing_or_incomparable_baseline_is_no_plain_pass(old, old_id, reason):
    outcome = regress(result_of(Metric.of(1, better="higher"), k=3), old, 0.1, old_id)
    assert outcome.status == "uncertain"
    assert reason in outcome.gates[0].message


def test_a_loss_among_the_items_that_only_this_run_has_is_no_plain_pass():
    outcome = regress(result_of(scored([1] * 500 + [0] * 500)), result_of(scored([1] * 500)), 0.02)
    assert (outcome.status, outcome.changes["score"].low) == ("uncertain", -0.5)
