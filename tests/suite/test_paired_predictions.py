"""A second version beside the first's results.json."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from seatrial.commands import registry
from seatrial.commands.metrics import COMMAND, MetricsOptions
from seatrial.core.verdict import SuiteOutcome
from seatrial.models.metrics import rows as row_sets
from seatrial.suite.baseline import compare
from seatrial.suite.differences import two_samples
from seatrial.suite.execute import execute
from seatrial.suite.gate import judge
from seatrial.suite.shared import shared_check
from seatrial.suite.thresholds import parse_allowance

ROWS = 2000


def version(seed):
    """The same rows each time. The north is easy and the south hard."""
    rng = np.random.default_rng(0)
    region, labels = np.repeat(["north", "south", "west"], [400, 800, 800]), rng.integers(2, size=ROWS)
    margin = np.select([region == "north", region == "south"], [2, 0.5], 1) * (2 * labels - 1) + rng.normal(size=ROWS)
    score = expit(margin + 0.05 * np.random.default_rng(seed).normal(size=ROWS))
    ids = [f"person-{row}" for row in range(ROWS)]
    return pd.DataFrame({"id": ids, "income": rng.permutation(ROWS) * 1.5, "region": region, "y": labels, "p": score})


def spoilt(table, rows=60):
    table = table.copy()
    table.loc[: rows - 1, "p"] = 1 - table.p[:rows]
    return table


@pytest.fixture
def gate(tmp_path):
    def measured(table, options):
        table.to_csv(tmp_path / "rows.csv", index=False)
        outputs = {"label": "y", "score": ["p"]} if "p" in table else {}
        return execute(registry.find("metrics"), MetricsOptions(file=tmp_path / "rows.csv", **outputs | options))

    def run(then, now, rules, *, acknowledged=False, is_gain=False, later=None, **options):
        allowances = [parse_allowance(name, rule, is_gain=is_gain) for name, rule in rules.items()]
        first = shared_check(judge("q", "", COMMAND, measured(then, options), [], allowances))
        run.stored = SuiteOutcome(name="", passed=True, exit_status=0, checks=[first]).model_dump_json()
        result, baseline = measured(now, options | (later or {})), SuiteOutcome.model_validate_json(run.stored)
        comparison = compare("q", result, baseline, COMMAND, acknowledged=acknowledged)
        run.baseline = first.result
        return judge("q", "", COMMAND, result, [], allowances, comparison)

    return run


def width(change):
    return change.high - change.low


@pytest.mark.parametrize("columns", [["id", "y", "p"], ["income", "y", "p"]])
def test_rows_pair_in_any_order_by_id_or_by_content_and_far_narrower_than_two_samples(gate, columns):
    then, now = version(1)[columns], version(2)[columns]
    plain, shuffled = (gate(then, each, {"roc_auc": 0.01}) for each in (now, now.sample(frac=1, random_state=0)))
    assert (shuffled.status, shuffled.changes) == ("passed", plain.changes)
    for name in ("roc_auc", "f1", "log_loss"):
        assert width(plain.changes[name]) < 0.3 * width(
            two_samples(plain.result.metrics[name], gate.baseline.metrics[name])
        )


def test_rows_in_the_same_order_pair_though_a_column_is_new_or_changes_with_the_model(gate):
    then, now = (version(seed).drop(columns="id") for seed in (1, 2))
    expected = gate(then, now, {}).changes
    assert gate(then, now.assign(age=np.arange(ROWS) % 70), {}).changes == expected
    assert (
        gate(then.assign(band=then.p * 9 // 1), now.assign(band=now.p * 9 // 1), {}).changes["f1"].paired_items == ROWS
    )
    assert gate(then[["y", "p"]], now[["y", "p"]], {}).changes["f1"].paired_items == ROWS


@pytest.mark.parametrize("order", [["y", "p"], ["region", "y", "p"], ["p"]])
def test_rows_that_were_sorted_by_their_scores_are_two_samples(gate, order):
    then, now = (version(seed).assign(region=np.arange(ROWS) % 40).sort_values(order)[["y", "p"]] for seed in (1, 2))
    outcome = gate(then, now, {"roc_auc": 0.01})
    assert (outcome.status, outcome.changes["roc_auc"].paired_items) == ("failed", None)
    assert "two samples" in outcome.notes[0]


def test_easy_new_rows_hide_no_loss(gate):
    easy = version(1).assign(id=lambda table: table.id + "b", p=lambda table: table.y)
    now = spoilt(version(2), 150)
    outcome = gate(version(1), pd.concat([easy, now]), {"accuracy": 0.02}, group=["region"])
    assert outcome.result.metrics["accuracy"].value > gate.baseline.metrics["accuracy"].value
    assert outcome.status == "failed"
    assert outcome.changes == gate(version(1), now, {}, group=["region"]).changes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[5:], "lacks 5 of the baseline's 2,000 rows"),
        (lambda table: table.assign(y=np.where(table.index == 7, 1 - table.y, table.y)), "another label"),
        (lambda table: table.drop(columns="id").sample(frac=1, random_state=0), "not known to be the baseline's"),
        (lambda table: pd.concat([table, table[:1].assign(id="new", p=np.nan)]), "no prediction for 1 new row"),
    ],
)
def test_other_rows_are_not_compared_unless_acknowledged(gate, change, message):
    outcome = gate(version(1), change(version(2)), {"f1": 0.1})
    assert outcome.status == "failed"
    assert message in outcome.gates[0].message
    assert gate(version(1), change(version(2)), {"f1": 0.1}, acknowledged=True).status == "passed"


def test_a_baseline_without_some_predictions_hides_no_loss(gate):
    then = version(1).assign(p=lambda table: table.p.mask(table.index < 200))
    outcome = gate(then, spoilt(version(2), 200), {"accuracy": 0.03})
    assert outcome.status == "failed"
    assert "200 rows without a prediction may have been its best" in outcome.gates[0].message


def as_scores(table):
    return table[["id", "region"]].assign(accuracy=(table.p > 0.5) == table.y)


@pytest.mark.parametrize("form", [lambda table: table, as_scores])
def test_a_loss_in_a_group_that_is_not_the_worst_fails_and_is_named(gate, form):
    then, rule = form(version(1)), {"worst_group_accuracy": 0.05}
    assert gate(then, form(version(2)), rule, group=["region"]).status == "passed"
    outcome = gate(then, form(spoilt(version(2))), rule, group=["region"])
    before, now = (each.metrics["worst_group_accuracy"] for each in (gate.baseline, outcome.result))
    assert (outcome.status, now.subject, before.subject) == ("failed", "region=south", "region=south")
    ends = " to ".join(f"{each.groups['region=north'].value:.4g}" for each in (before, now))
    assert f"1 of 3 groups lost too much. region=north went from {ends}" in outcome.gates[0].message
    assert outcome.result.tables["worse_groups"].rows[0][0] == "region=north"
    worse = outcome.result.tables["worse_items"]
    was_right, is_right = (as_scores(each).accuracy for each in (version(1), spoilt(version(2))))
    assert set(worse.column("item")) == set(then.id[was_right & ~is_right])
    assert "person-" not in shared_check(outcome).model_dump_json()


def test_a_percentage_is_of_each_groups_own_baseline(gate):
    now = version(2).assign(p=lambda table: table.p.where(table.region != "north", 0.1 + 0.8 * table.p))
    assert gate(version(1), now, {"worst_group_brier": 0.03}, group=["region"]).status == "passed"
    assert gate(version(1), now, {"worst_group_brier": "20%"}, group=["region"]).status == "failed"


def test_a_gain_is_asked_of_the_worst_group_and_not_of_all(gate):
    now = version(2).assign(p=lambda table: table.p.where(table.region != "south", table.y))
    assert gate(version(1), now, {"worst_group_accuracy": 0.05}, is_gain=True, group=["region"]).status == "passed"
    assert gate(version(1), version(2), {"worst_group_accuracy": 0}, is_gain=True, group=["region"]).status == "failed"


@pytest.mark.parametrize("form", [lambda table: table, as_scores])
def test_a_group_that_vanished_shrank_or_no_longer_counts_is_lost_evidence(gate, form):
    then, now, rule = form(version(1)), form(version(2)), {"worst_group_accuracy": 0.2}
    for table, later, message in [
        (now.replace("north", "west"), {}, 'lacks 1 group that the baseline counted: "region=north"'),
        (now, {"min_group_size": 500}, "lacks 1 group"),
        (now.assign(region=now.region.mask(now.index < 50, "west")), {}, "fewer rows than the baseline"),
    ]:
        outcome = gate(then, table, rule, later=later, group=["region"])
        assert outcome.status == "failed"
        assert message in outcome.gates[0].message


def test_clusters_widen_the_paired_interval(gate):
    then, now = (version(seed)[400:800].drop(columns="income") for seed in (1, 2))
    once = gate(then, now, {}).changes["log_loss"]
    repeated = gate(pd.concat([then] * 4), pd.concat([now] * 4), {}, cluster="id").changes["log_loss"]
    assert width(repeated) == pytest.approx(width(once), rel=0.2)


def test_regression_pairs_and_lists_the_errors_that_grew(gate):
    then = version(1).assign(guess=lambda table: table.income + table.p)[["id", "income", "guess"]]
    now = then.assign(guess=then.guess + 0.02 + 5 * (then.index == 9))
    outcome = gate(then, now, {"mae": 0.01}, label="income", prediction="guess")
    assert outcome.status == "failed"
    assert outcome.changes["mae"].low > 0.01
    assert outcome.result.tables["worse_items"].column("item")[0] == "person-9"


def test_percentiles_pair_overall_and_by_group(gate):
    then, now = (version(seed).assign(latency=lambda t: 100 * t.p)[["id", "region", "latency"]] for seed in (1, 2))
    options = {"percentile": [50], "group": ["region"]}
    outcome = gate(then, now, {"latency_p50": 2}, **options)
    apart = two_samples(outcome.result.metrics["latency_p50"], gate.baseline.metrics["latency_p50"])
    assert outcome.status == "passed"
    assert width(outcome.changes["latency_p50"]) < 0.4 * width(apart)
    slower = now.assign(latency=now.latency + 20 * (now.region == "west"))
    assert "region=west went" in gate(then, slower, {"worst_group_latency_p50": 15}, **options).gates[0].message


def test_the_shared_file_holds_no_row_and_past_the_limit_nothing_for_each(gate, monkeypatch):
    monkeypatch.setattr(row_sets, "MOST_LISTED", 100)
    assert gate(version(1), version(2)[::-1], {"roc_auc": 0.01}).status == "passed"
    result = json.loads(gate.stored)["checks"][0]["result"]
    assert "predictions" not in result
    assert [result["roster"][key] for key in ("ids", "places", "errors")] == [None] * 3
    assert "person-" not in gate.stored
    assert len(json.dumps(result["metrics"])) < 15_000


def test_a_suite_needs_only_results_json_and_writes_what_got_worse(cli):
    Path("seatrial.toml").write_text(
        '[[check]]\nid = "q"\ncommand = "metrics"\nfile = "rows.csv"\nlabel = "y"\nscore = "p"\npositive = 1\n'
        'group = "region"\nregress = { worst_group_f1 = 0.05 }\n'
    )
    version(1).to_csv("rows.csv", index=False)
    assert cli("check", "--out", "old", "--first-release").status == 0
    Path("old/results.json").rename("kept.json")
    spoilt(version(2)).to_csv("rows.csv", index=False)
    assert cli("check", "--out", "new", "--baseline", "kept.json").status == 1
    assert "person-3," in Path("new/checks/q/worse_items.csv").read_text()
    page = Path("new/report.html").read_text()
    assert "region=north went from" in page
    assert "person-" not in page
