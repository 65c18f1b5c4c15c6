import math
import re

import numpy as np
import pytest

from seatrial.commands import Options
from seatrial.commands.contract import Command
from seatrial.core.estimate import PERCENTAGE, SHARE, Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.means import mean_metric
from seatrial.core.result import ORDER_STATED, ORDER_UNKNOWN, Input, Metric, Provenance, Result
from seatrial.core.sharing import shareable
from seatrial.core.verdict import SuiteOutcome
from seatrial.suite.baseline import Comparison, compare
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import parse_allowance, parse_threshold


def result_of(metric, command="probe", content=None, **options):
    inputs = {"data": Input(path="data", sha256=content)} if content else {}
    return Result(
        command=command, headline="", metrics={"score": metric}, provenance=Provenance(options=options, inputs=inputs)
    )


def scored(scores, first_id=0):
    return Metric.of(mean_interval(scores), better="higher", items=dict(enumerate(scores, first_id)))


class ProbeOptions(Options):
    reasoning: list[str] = []


OURS = Command(options=ProbeOptions, run=print, metrics={}, comparable_on=("k", "reasoning"))
THEIRS = Command(options=ProbeOptions, run=print, metrics={}, comparable_on=("k",), own_metrics=list)


def regress(new, old, allowed, old_id="check", *, command=OURS, rules=(), strict=False, acknowledged=False):
    """Not strict unless asked, so that `uncertain` can be told from `failed`."""
    comparison = Comparison()
    if old:
        checks = [judge(old_id, "", None, shareable(old), [])]
        baseline = SuiteOutcome(name="", passed=True, exit_status=0, checks=checks)
        comparison = compare("check", new, baseline, command, acknowledged=acknowledged)
    thresholds = [parse_threshold("score", rule) for rule in rules]
    allowances = [] if allowed is None else [parse_allowance("score", allowed)]
    return judge("check", "", command, new, thresholds, allowances, comparison, strict=strict)


def require(metric, *rules, command=THEIRS):
    return judge("id", "", command, result_of(metric), [parse_threshold("score", rule) for rule in rules])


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
    relaxed = judge(*arguments, strict=False)
    assert (relaxed.status, relaxed.exit_status) == (status, int(status == "failed"))
    expected = ("passed", 0) if status == "passed" else ("failed", 1)
    assert (judge(*arguments).status, judge(*arguments).exit_status) == expected


def test_a_metric_that_is_absent_fails():
    assert judge("id", "", None, result_of(Metric.of(1)), [parse_threshold("other", "> 0")]).status == "failed"


@pytest.mark.parametrize(
    ("scores", "score_range", "rule"),
    [
        ([1] * 94 + [0] * 6, SHARE, ">= 0.9"),
        ([1] * 3, SHARE, ">= 0.99"),
        ([5] * 8 + [4, 3], (1, 5), ">= 4.6"),
        (np.random.default_rng(0).lognormal(size=20).round(2).tolist(), None, "<= 1.4"),
    ],
)
def test_the_sample_that_is_named_settles_it_and_half_as_much_does_not(scores, score_range, rule):
    def outcome(copies):
        return require(mean_metric(dict(enumerate(scores * copies)), score_range=score_range), rule)

    needed = int(re.search(r"about ([\d,]+) samples", outcome(1).gates[0].message)[1].replace(",", ""))
    copies = math.ceil(needed / len(scores))
    assert (outcome(copies).status, outcome(copies // 2).status) == ("passed", "failed")


def test_equal_scores_of_unknown_range_ask_for_it():
    outcome = require(mean_metric(dict.fromkeys("abcde", 5)), ">= 4.99")
    assert (outcome.status, "--range" in outcome.gates[0].message) == ("failed", True)


@pytest.mark.parametrize(
    ("metric", "rules", "status"),
    [
        (Metric.of(45), [">= 90%"], "failed"),
        (Metric.of(45), [">= 0.9"], "failed"),
        (Metric.of(8), [">= 0.9"], "failed"),
        (Metric.of(1.3), [">= 0.9"], "passed"),
        (Metric.of(45), [">= 40"], "passed"),
        (Metric.of(45, range=(0, math.inf)), [">= 0.9"], "passed"),
        (Metric.of(45, range=PERCENTAGE), [">= 90%"], "failed"),
        (Metric.of(45, range=PERCENTAGE), [">= 0.9"], "failed"),
        (Metric.of(95, range=PERCENTAGE), [">= 90%"], "passed"),
        (Metric.of(0.95, range=PERCENTAGE), [">= 90%"], "failed"),
        (Metric.of(3, unit="%"), ["<= 5%"], "passed"),
        (Metric.of(0.95, unit="ms"), [">= 90%"], "failed"),
        (Metric.of(4, range=(1, 5)), [">= 70%"], "failed"),
        (Metric.of(0.95, items={"a": 0, "b": 1.9}), [">= 90%"], "failed"),
        (Metric.of(0.95), [">= 90%"], "passed"),
        (Metric.of(1.05), ["<= 110%"], "passed"),
        (Metric.of(0.4, range=SHARE), ["<= 5"], "failed"),
        (Metric.of(0.4, range=SHARE), [">= 0"], "failed"),
        (Metric.of(2, range=(1, 5)), [">= 0.9"], "failed"),
        (Metric.of(0.95, range=SHARE), [">= 0.9", "<= 1"], "passed"),
        (Metric.of(1, range=SHARE), [">= 1"], "passed"),
    ],
)
def test_a_threshold_must_be_on_the_metrics_scale_and_able_to_fail(metric, rules, status):
    assert require(metric, *rules).status == status


@pytest.mark.parametrize(
    ("new", "old", "allowed", "reason"),
    [
        (Metric.of(45), Metric.of(0.95), 0.02, "another scale"),
        (Metric.of(45, range=PERCENTAGE), Metric.of(0.95, range=SHARE), 0.02, "range was 0 to 1"),
        (Metric.of(5, range=PERCENTAGE), Metric.of(0.95), 0.02, "another scale"),
        (Metric.of(0.1, range=SHARE), Metric.of(0.95, range=SHARE), 2, "every outcome"),
        (Metric.of(0.1, range=SHARE), Metric.of(0.95, range=SHARE), "100%", "every outcome"),
    ],
)
def test_a_baseline_and_an_allowance_must_be_on_the_metrics_scale(new, old, allowed, reason):
    outcome = regress(result_of(new), result_of(old), {"by": allowed, "better": "higher"}, command=THEIRS)
    assert (outcome.status, reason in outcome.gates[0].message) == ("failed", True)


@pytest.mark.parametrize("better", ["higher", "lower", None])
def test_an_unscored_item_takes_the_score_that_is_worst_for_each_rule(better):
    metric = mean_metric(dict(enumerate([1, 0] * 4000 + [None] * 2000)), better=better, score_range=SHARE)
    assert "score is 0.4 with its 2,000 unscored items" in require(metric, ">= 0.45").gates[0].message
    assert [require(metric, rule).gates[0].status for rule in (">= 0.45", "<= 0.55", ">= 0.38", "<= 0.62")] == [
        "failed",
        "failed",
        "passed",
        "passed",
    ]


def test_an_item_that_the_baseline_did_not_score_may_have_been_its_best():
    def metric(last):
        return result_of(mean_metric(dict(enumerate([1] * 900 + [last] * 100)), better="higher", score_range=SHARE))

    assert [regress(metric(new), metric(old), 0.02).status for new, old in [(0, None), (None, 1), (1, None)]] == [
        "uncertain",
        "failed",
        "passed",
    ]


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
    assert regress(result_of(new), result_of(old), 0.1).status == "passed"


@pytest.mark.parametrize(
    ("new_order", "old_order", "pairs", "status"),
    [
        ("abc", "abc", 400, "passed"),
        (ORDER_STATED, None, 400, "passed"),
        (ORDER_STATED, ORDER_UNKNOWN, 400, "passed"),
        (ORDER_UNKNOWN, ORDER_UNKNOWN, None, "uncertain"),
        (ORDER_UNKNOWN, ORDER_STATED, None, "uncertain"),
        ("abc", None, None, "uncertain"),
        ("abc", "def", None, "failed"),
    ],
)
def test_items_are_paired_by_position_only_if_their_order_is_known(new_order, old_order, pairs, status):
    new, old = (scored([1, 0] * 200).model_copy(update={"order": order}) for order in (new_order, old_order))
    outcome = regress(result_of(new), result_of(old), 0.02)
    assert (outcome.status, outcome.changes["score"].paired_items if outcome.changes else None) == (status, pairs)
    assert ("paired by position" in " ".join(outcome.notes)) == bool(pairs)


def test_repeats_of_an_item_are_one_pair():
    def metric(clusters):
        return result_of(mean_metric(dict.fromkeys(range(500), 1), better="higher", clusters=clusters))

    repeats = {item: item // 100 for item in range(500)}
    assert [regress(metric(each), metric(each), 0.02).status for each in (None, repeats)] == ["passed", "uncertain"]


@pytest.mark.parametrize(("first_id", "pairs"), [(1, 499), (450, 50), (500, None)])
def test_other_items_are_not_compared_until_acknowledged(first_id, pairs):
    new, old = result_of(scored([1] * 500, first_id)), result_of(scored([1] * 500))
    assert f"lacks {first_id} of the baseline's 500 items" in regress(new, old, 0.1).gates[0].message
    assert regress(new, old, 0.1).status == "failed"
    outcome = regress(new, old, 0.1, acknowledged=True)
    assert (outcome.status, "--acknowledge check" in " ".join(outcome.notes)) == (
        "passed" if pairs else "measured",
        True,
    )
    assert (outcome.changes["score"].paired_items if outcome.changes else None) == pairs


def test_an_item_with_other_content_under_its_old_name_is_not_compared():
    def metric(first):
        hashes = {item: f"h{item}" for item in range(500)} | {0: first}
        return result_of(mean_metric(dict.fromkeys(range(500), 1), better="higher", clusters=hashes))

    assert [regress(metric(first), metric("a"), 0.02).status for first in "ab"] == ["passed", "failed"]


def test_ids_that_became_floats_still_pair_and_a_smaller_sample_under_other_names_is_a_loss():
    def metric(name, size):
        return result_of(mean_metric({name.format(item): 1 for item in range(size)}, better="higher"))

    assert regress(metric("{}.0", 500), metric("{}", 500), 0.02).status == "passed"
    assert regress(metric("q{}", 300), metric("{}", 500), None, rules=[">= 0.9"]).status == "failed"


def test_unscored_items_count_in_a_comparison_though_new_and_the_baselines_can_be_acknowledged():
    def metric(*scores):
        return result_of(mean_metric(dict(enumerate([1] * 500 + [*scores])), better="higher", score_range=SHARE))

    assert regress(metric(*[None] * 100), metric(), 0.02, strict=True).status == "failed"
    new, old = metric(*[0] * 50), metric(*[None] * 50)
    assert "--acknowledge" in regress(new, old, 0.02).gates[0].message
    assert regress(new, old, 0.02, acknowledged=True).status == "passed"


def test_an_undefined_baseline_still_shows_which_items_existed():
    latencies = dict(enumerate(np.linspace(90, 110, 50)))
    old, new = result_of(mean_metric(latencies | {"lost": None})), result_of(mean_metric(latencies))
    assert "lacks 1 of" in regress(new, old, None, rules=["<= 200"]).gates[0].message


def test_a_rule_that_the_check_has_lost_fails_until_acknowledged():
    result = result_of(Metric.of(1))
    old = judge("check", "", None, result, [parse_threshold("score", "> 0")])
    baseline = SuiteOutcome(name="", passed=True, exit_status=0, checks=[old])
    comparisons = [compare("check", result, baseline, None, acknowledged=each) for each in (False, True)]
    assert [judge("check", "", None, result, [], [], each).status for each in comparisons] == ["failed", "measured"]


def test_a_large_regression_is_not_excused_as_a_change_of_scale():
    new, old = (result_of(Metric.of(value, better="lower")) for value in (3, 0.2))
    assert "2.8 worse" in regress(new, old, 0.1, command=THEIRS, acknowledged=True).gates[0].message


def test_the_positions_of_an_unmarked_baseline_are_not_taken_for_ids():
    stored = scored([1, 0] * 200).model_dump(exclude={"range", "order"})
    outcome = regress(result_of(scored([1, 0] * 200, 1)), result_of(Metric.model_validate(stored)), 0.2)
    assert (outcome.status, outcome.changes["score"].paired_items) == ("passed", None)


def test_an_option_that_the_baseline_predates_had_its_default():
    metric = Metric.of(1, better="higher")
    statuses = [regress(result_of(metric, reasoning=value), result_of(metric), 0.1).status for value in ([], ["off"])]
    assert statuses == ["passed", "failed"]


def test_acknowledging_does_not_switch_off_a_comparison_that_can_be_made():
    new, old = result_of(scored([0] * 400)), result_of(scored([1] * 500))
    assert regress(new, old, 0.1, acknowledged=True).status == "failed"


def test_a_threshold_is_not_met_by_deleting_items_that_the_baseline_has():
    old, rule = result_of(scored([1] * 500 + [0] * 500)), {"rules": [">= 0.9"]}
    assert regress(result_of(scored([1] * 500)), old, None, **rule).status == "failed"
    assert regress(result_of(scored([1] * 1000, 1000)), old, None, **rule).status == "passed"
    few, many = (result_of(Metric.of(Estimate(1, 0.95, 1, n=n))) for n in (100, 1000))
    assert regress(few, many, None, command=THEIRS, **rule).status == "failed"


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


def test_the_same_file_of_a_few_scores_does_not_prove_the_same_model():
    few, many = (result_of(scored(scores), content="a") for scores in ([1, 1, 1], np.linspace(2, 3, 50)))
    assert [regress(each, each, 0.001, command=THEIRS).status for each in (few, many)] == ["uncertain", "passed"]


@pytest.mark.parametrize(
    ("old", "old_id", "reason"),
    [
        (None, "check", "no --baseline"),
        (result_of(Metric.of(1), k=3), "renamed", "no result for the check"),
        (result_of(Metric.of(1), command="other"), "check", 'ran "other"'),
        (result_of(Metric.of(1), k=5), "check", "k was 5 and is 3"),
        (result_of(Metric.of(1, unit="ms"), k=3), "check", "unit was ms"),
        (result_of(Metric.undefined("lost"), k=3), "check", "no value of it"),
    ],
)
def test_a_missing_or_incomparable_baseline_fails(old, old_id, reason):
    outcome = regress(result_of(Metric.of(1, better="higher"), k=3), old, 0.1, old_id)
    assert outcome.status == "failed"
    assert reason in outcome.gates[0].message


def test_items_that_were_only_added_leave_the_rest_paired():
    outcome = regress(result_of(scored([1] * 500 + [0] * 100)), result_of(scored([1] * 500)), 0.02)
    assert (outcome.status, outcome.changes["score"].paired_items) == ("passed", 500)
    assert "Over its 100 new items it is 0." in outcome.notes[0]
    assert regress(result_of(scored([0] * 20 + [1] * 9000)), result_of(scored([1] * 500)), 0.02).status == "failed"
