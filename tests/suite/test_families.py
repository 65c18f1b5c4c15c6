from seatrial.commands.shap import COMMAND
from seatrial.core.estimate import SHARE
from seatrial.core.result import Metric, Result
from seatrial.core.verdict import SuiteOutcome
from seatrial.suite.baseline import compare
from seatrial.suite.gate import judge
from seatrial.suite.thresholds import parse_allowance


def outcome(shares, rules, before=None):
    metrics = {name: Metric.of(share, better="lower", range=SHARE) for name, share in shares.items()}
    result, allowances = Result(headline="", metrics=metrics), [parse_allowance(*rule) for rule in rules.items()]
    comparison = before and compare("id", result, SuiteOutcome.model_construct(checks=[before]), COMMAND)
    return judge("id", "", COMMAND, result, [], allowances, comparison)


def statuses(now, rules, then):
    return {gate.metric: gate.status for gate in outcome(now, rules, outcome(then, rules)).gates}


def test_a_new_member_rises_from_zero_and_a_lost_one_is_no_lost_rule():
    found = statuses(
        {"share.a": 0.5, "share.b": 0.04, "share.c": 0.3}, {"share.*": 0.05}, {"share.a": 0.5, "share.d": 0.5}
    )
    assert found == {"share.a": "passed", "share.b": "passed", "share.c": "failed"}


def test_a_members_own_rule_comes_first():
    found = statuses({"share.a": 0.3, "share.b": 0.3}, {"share.*": 0.05, "share.b": 0.4}, {"share.a": 0.1})
    assert found == {"share.a": "failed", "share.b": "passed"}


def test_a_family_that_either_run_lacks_does_not_pass():
    assert statuses({"share.a": 0.01}, {"share.*": 0.05}, {"rbo": 0.5}) == {"share.a": "failed"}
    assert statuses({"rbo": 0.5}, {"share.*": 0.05}, {"share.a": 0.01}) == {"share.*": "failed"}
