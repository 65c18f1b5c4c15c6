import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.ensemble import RandomForestRegressor

ODD = 'post "code" > 1.5'
SUITE = """
[[check]]
id = "reasons"
command = "shap"
data = "loans.csv"
model = "model.skops"
target = "risk"
shares = true
regress = { "share.*" = 0.08 }
"""


@pytest.fixture
def loans(cli):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)).round(2), columns=["pay", "debt", "sex", ODD])
    table["risk"] = table["debt"] - table["pay"]
    table.to_csv("loans.csv", index=False)
    return table


def save(table, columns, leaning=None, seed=0, name="model.skops"):
    target = table["risk"] + (table[leaning] if leaning else 0)
    skops.io.dump(RandomForestRegressor(5, max_depth=5, random_state=seed).fit(table[columns], target), name)


def test_against_names_the_feature_that_gained(cli, loans):
    save(loans, ["pay", "debt"], name="old.skops")
    save(loans, ["debt", "pay", "sex"], "sex")
    words = "shap", "loans.csv", "--model", "model.skops", "--against", "old.skops", "--k", 2, "--json"
    run = cli(*words, "--require", "largest_gain <= 0.05", "--require", f"gain.{ODD} <= 0.01")
    assert run.status == 1
    failed, passed = run.json["verdict"]["gates"]
    assert failed["message"].startswith("largest_gain (sex) is 0.")
    assert passed["status"] == "passed"
    assert run.value("gain.sex") == pytest.approx(run.value("share.sex"))
    assert "has no use for --group" in cli(*words, "--group", "sex").err
    assert "saved model" in cli("shap", "loans.csv", "--shares").err


@pytest.mark.slow
def test_a_baseline_gates_every_share_with_no_old_model(cli, loans):
    def failures():
        run = cli("check", "suite.toml", "--baseline", "first", "--out", "second")
        gates = json.loads(Path("second/results.json").read_text())["checks"][0]["gates"]
        failed = [gate["message"] for gate in gates if gate["status"] != "passed"]
        assert run.status == bool(failed)
        return failed

    Path("suite.toml").write_text(SUITE)
    save(loans, ["pay", "debt"])
    assert cli("check", "suite.toml", "--first-release", "--out", "first").status == 0

    save(loans, ["pay", "debt", ODD], ODD)
    assert [message.startswith(f"share.{ODD} is 0.") for message in failures()] == [True]

    # The table loses a column, and gains one that the baseline never had.
    loans = loans.rename(columns={"sex": "gender"})
    loans.to_csv("loans.csv", index=False)
    save(loans, ["pay", "debt", "gender"], seed=1)
    assert failures() == []
    save(loans, ["pay", "debt", "gender"], "gender")
    assert [message.startswith("share.gender is 0.") for message in failures()] == [True]

    Path("suite.toml").write_text(SUITE.replace("0.08 }", "0.08, share.gender = 0.6 }"))
    assert failures() == []
    loans[:200].to_csv("loans.csv", index=False)
    assert "not compared" in failures()[0]
