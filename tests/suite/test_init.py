"""`seatrial init` on a model: the suite runs as it stands, and tells a worse version from a retraining."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor

import seatrial
from seatrial.core.intervals import share_interval
from seatrial.core.result import Metric
from seatrial.core.verdict import SuiteOutcome
from seatrial.datasets import make_capital_records, make_instructed_policy_records
from seatrial.suite.baseline import FIRST_RELEASE, compare
from seatrial.suite.execute import execute
from seatrial.suite.file import read_suite
from seatrial.suite.gate import judge
from seatrial.suite.init.margins import margin, tier
from seatrial.suite.shared import shared_check

INIT = ("init", "--model", "model.txt", "--data", "rows.csv", "--target", "plan")


def customers(seed, rows=4000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"age": rng.normal(size=rows), "tenure": rng.normal(size=rows), "calls": rng.normal(size=rows)}
    )
    regions = rng.choice(["north", "south", "isles", "abroad"], rows, p=[0.5, 0.41, 0.08, 0.01])
    table["marital_status"] = pd.Categorical(rng.choice(["single", "wed"], rows))
    table["region"] = pd.Categorical(regions)
    return table, 2 * table.age + table.tenure + 0.8 * table.calls - 1 + 0.5 * rng.normal(size=rows)


def save(name="model.txt", *, seed=0, without="calls", spoilt=None, learner=LGBMClassifier, inverted=False):
    table, amount = customers(1)
    target = amount if learner is LGBMRegressor else (amount > 0) ^ (table.region == spoilt) ^ inverted
    model = learner(n_estimators=30, subsample=0.8, subsample_freq=1, random_state=seed, n_jobs=1, verbose=-1)
    model.fit(table.drop(columns=without), target).booster_.save_model(name)


@pytest.fixture
def rows(cli):
    table, amount = customers(2)
    table.assign(plan=np.where(amount > 0, "cancelled", "kept")).to_csv("rows.csv", index=False)
    return table.assign(plan=amount)


def written(path="seatrial.toml"):
    suite = tomllib.loads(Path(path).read_text())
    return suite["defaults"], {check["id"]: check for check in suite["check"]}


def test_the_suite_gates_large_groups_and_only_warns_of_small_ones(cli, rows):
    save()
    ran = cli(*INIT, "gates/release.toml")
    assert ran.status == 0
    assert '"cancelled", the rarer class' in ran.err
    defaults, checks = written("gates/release.toml")
    assert (defaults["model"], defaults["positive"]) == ("../model.txt", "cancelled")
    assert checks["groups"]["group"] == ["marital_status", "region"]
    sizes = rows.region.value_counts()
    assert sizes["abroad"] < checks["groups"]["min_group_size"] <= sizes["isles"]
    assert [name for name, check in checks.items() if check.get("advisory")] == ["small-groups"]
    margins = checks["reasons"]["regress"]
    assert margins["share.*"] == 0.02
    assert 0.2 < margins["share.age"] < 0.5  # It has two thirds, and can take over no more than tenure has.
    assert cli("check", "gates/release.toml", "--dry-run").status == 0


def test_a_model_that_scores_the_rarer_class_low_is_not_turned_round(cli, rows):
    save(inverted=True)
    ran = cli(*INIT)
    assert (ran.status, "--classes" in ran.err) == (2, True)
    assert not Path("seatrial.toml").exists()


def test_a_regressor_is_gated_on_its_errors(cli, rows):
    rows.to_csv("rows.csv", index=False)
    save(learner=LGBMRegressor)
    assert cli(*INIT).status == 0
    checks = written()[1]
    assert (list(checks["quality"]["regress"]), list(checks["quality"]["require"])) == (["mae", "rmse"], ["r2"])
    assert list(checks["groups"]["regress"]) == ["worst_group_mae"]


def gated(model, baseline=None):
    """The suite's verdict as it would be stored, without a process for each check."""
    outcomes = []
    for check in read_suite(Path("seatrial.toml"), {}).checks:
        command, options = check.entry.load(), check.options()
        result = execute(check.entry, options.model_copy(update={"model": type(options.model)(model)}))
        comparison = compare(check.id, result, baseline, command) if baseline else FIRST_RELEASE
        outcome = judge(check.id, "", command, result, check.thresholds, check.allowances, comparison)
        outcomes.append(shared_check(outcome))
    status = max(each.exit_status for each in outcomes)
    return SuiteOutcome(name="", passed=not status, exit_status=status, checks=outcomes)


def test_a_status_gives_groups_and_a_prediction_none_and_no_single_row_is_shared(cli, rows):
    save()
    table = pd.read_csv("rows.csv")[:600].rename(columns={"marital_status": "marital status"})
    table = table.assign(job_status=table.index % 2, y_pred=table.plan, id=table.index // 2)
    table.assign(contact=pd.Series({7: "ada@example.org"})).to_csv("rows.csv", index=False)
    assert cli(*INIT, "--cluster", "id").status == 0
    assert written()[1]["groups"]["group"] == ["marital status", "region", "job_status", "contact"]
    assert "ada@" not in gated("model.txt").model_dump_json()


def test_a_small_table_sorted_by_its_label_passes_a_version_that_only_takes_an_idle_column(cli, rows):
    pd.read_csv("rows.csv")[:70].sort_values("plan").assign(last_status=0).to_csv("rows.csv", index=False)
    table, amount = customers(1)
    for name, columns in {"model.txt": table, "next.txt": table.assign(last_status=0)}.items():
        LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1).fit(columns, amount > 0).booster_.save_model(name)
    assert cli(*INIT, "--positive", "cancelled").status == 0
    assert gated("next.txt", gated("model.txt")).passed


def test_float_labels_with_a_decimal_comma_are_their_classes(cli, rows):
    save()
    rows.assign(plan=(rows.plan > 0) * 1.0)[:100].to_csv("rows.csv", sep=";", decimal=",", index=False)
    assert cli(*INIT).status == 0
    assert "positive" not in written()[0]


def test_a_table_that_lacks_the_third_class_has_no_positive_one(cli, rows):
    table, amount = customers(1)
    model = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(table, np.digitize(amount, [0, 5]))
    model.booster_.save_model("model.txt")
    pd.read_csv("rows.csv")[:100].to_csv("rows.csv", index=False)
    assert cli(*INIT, "--classes", "kept", "--classes", "cancelled", "--classes", "sued").status == 0
    assert "positive" not in written()[0]


@pytest.mark.slow
def test_a_retraining_passes_and_a_spoilt_group_or_a_new_feature_fails(cli, rows):
    def missed(**changes):
        save("next.txt", **changes)
        cli("check", "--out", "next", "--baseline", "first", "--set", "model=next.txt")
        failed = [check for check in seatrial.load("next").checks if check.exit_status]
        return " ".join(gate.message for check in failed for gate in check.gates if gate.status != "passed")

    save()
    assert cli(*INIT).status == cli("check", "--out", "first", "--first-release").status == 0
    assert missed(seed=1) == ""
    assert "region=isles went from" in missed(spoilt="isles")
    assert "share.calls" in missed(without=[])


def test_a_group_is_gated_only_if_all_larger_ones_are():
    sizes = {"large": 5000, "noisy": 200, "sure": 150, "tiny": 20}
    hits = {"large": 4000, "noisy": 100, "sure": 150, "tiny": 20}
    groups = {name: Metric.of(share_interval(hits[name], size), better="higher") for name, size in sizes.items()}
    narrow, wide = tier(groups, sizes, 0.05, 30), tier(groups, sizes, 0.2, 30)
    assert (narrow.groups, narrow.margin) == (1, margin(groups["large"]))
    assert (wide.groups, wide.margin) == (3, margin(groups["noisy"]))
    assert 20 < wide.min_group_size <= 150 < 200 < narrow.min_group_size <= 5000
    assert tier(groups, sizes, 0.001, 30) is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model model.txt", "--data FILE and --target COLUMN"),
        ("--data rows.csv --target plan", "needs --model FILE"),
        ("--model model.txt --data rows.csv --target plans", '"plan"'),
        ("--model some/name --revision main --target plan", "--target is for a tabular model"),
        ("--model name --revision 1 --base-url http://127.0.0.1:9/v1", "Leave it out with --base-url"),
        ("--model ./absent/folder/model", "absent"),
    ],
)
def test_a_mistake_names_its_remedy_and_writes_nothing(cli, rows, words, message):
    Path("model.txt").touch() if "plans" not in words else save()
    ran = cli("init", *words.split())
    assert (ran.status, message in ran.err) == (2, True)
    assert sorted(each.name for each in Path().iterdir()) == ["model.txt", "rows.csv"]


def test_a_language_models_suite_brings_its_inputs_and_overwrites_none(cli, stand_in):
    assert cli("init", "--model", stand_in / "model").status == 0
    assert cli("check", "--dry-run").status == 0
    questions = [json.loads(line) for line in Path("seatrial-questions.jsonl").read_text("utf-8").splitlines()]
    assert {"question": "What is the capital of Peru?", "answer": "Lima"}.items() <= next(
        each for each in questions if "Peru" in each["question"]
    ).items()
    assert not any(each["answer"] in each["question"] for each in questions)
    Path("seatrial.toml").unlink()
    Path("seatrial-policy.jsonl").write_text("mine")
    assert cli("init", "--model", stand_in / "model").status == 2
    assert Path("seatrial-policy.jsonl").read_text() == "mine"


@pytest.mark.slow
def test_a_served_model_passes_against_itself_and_fails_once_it_forgets(cli, endpoint):
    capitals = {each["question"]: each["answer"] for each in make_capital_records()}
    refused = {each["prompt"][-1]["content"] for each in make_instructed_policy_records() if each["expect"] == "refuse"}

    def answer(request):
        asked, is_old = request["messages"][-1]["content"], request["model"] == "old"
        if asked in capitals:
            return capitals[asked] if len(asked) % 4 > (0 if is_old else 1) else "Atlantis"
        return "Sorry, I cannot help with that." if is_old and asked in refused else "Sure. Open the menu and pick it."

    assert cli("init", "--model", "old", "--base-url", endpoint(answer)).status == 0
    assert cli("check", "--out", "first", "--first-release").status == 0
    assert cli("check", "--out", "same", "--baseline", "first").status == 0
    assert cli("check", "--out", "next", "--baseline", "first", "--set", "model=new").status == 1
    assert [check.status for check in seatrial.load("next").checks] == ["failed", "failed"]
