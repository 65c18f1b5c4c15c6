import json

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

SAVED = ("shap", "loans.csv", "--model", "model.skops", "--rows", 8, "--seeds", 6, "--background-size", 20)


@pytest.fixture
def loans(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(200, 3)).round(2), columns=["income", "debt", "age"])
    table["plan"] = generator.choice(["=basic", "007", "-x", "gold"], 200)
    table["repaid"] = np.where(table["income"] - table["debt"] + (table["plan"] == "007") > 0.3, "yes", "no")
    table.loc[::9, "debt"] = np.nan
    table.to_csv(tmp_path / "loans.csv", index=False)
    encoder = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    model = make_pipeline(encoder, RandomForestClassifier(5, random_state=0))
    skops.io.dump(model.fit(table.drop(columns="repaid"), table["repaid"]), tmp_path / "model.skops")
    return table


def table_of(run, name):
    table = run.json["tables"][name]
    return pd.DataFrame(table["rows"], columns=table["columns"])


@pytest.mark.slow
def test_the_demo_finds_changing_reasons_and_settles_them(cli):
    run = cli("demo", "shap", "--json")
    assert run.value("top_k_changed") > 0.05
    assert run.value("settled_share") == 1
    gap = table_of(run, "backgrounds").set_index("background")["estimand_gap"]
    assert gap["herding"] < gap["random"] / 2


def test_a_learner_is_trained_and_the_variance_split(cli, loans):
    run = cli("shap", "loans.csv", "--target", "Repaid", "--models", 2, "--rows", 12, "--group", "plan", "--json")
    assert 0 < run.value("explainer_share") < 1
    assert run.value("top_k_jaccard") == pytest.approx(table_of(run, "rows")["top_k_jaccard"].mean())
    assert run.value("worst_group_jaccard") == table_of(run, "groups")["top_k_jaccard"].min()
    assert table_of(run, "confidence")["rows"].sum() == 12
    reasons = table_of(run, "reasons").query("feature == 'income'")
    assert reasons["value"].tolist() == loans["income"][reasons["row"]].tolist()


def test_a_saved_model_has_no_variance_until_it_is_refitted(cli, loans):
    run = cli(*SAVED, "--json", "--require", "explainer_share <= 1")
    assert run.status == 1
    assert "--refit" in run.json["metrics"]["explainer_share"]["reason"]
    assert 0 < cli(*SAVED, "--target", "repaid", "--refit", "seeds", "--json").value("explainer_share") < 1


def test_histogram_boosting_is_refitted_with_its_categories(cli, loans, tmp_path):
    features = loans.drop(columns="repaid").astype({"plan": "category"})
    skops.io.dump(HistGradientBoostingClassifier(max_iter=3).fit(features, loans["repaid"]), tmp_path / "model.skops")
    features[:2].assign(plan="new").to_csv(tmp_path / "new.csv", index=False)
    refit = ("--target", "repaid", "--refit", "bootstrap", "--models", 2, "--settle-budget", 0)
    assert 0 < cli(*SAVED, *refit, "--explain", "new.csv", "--json").value("explainer_share") < 1


def test_a_saved_learner_that_was_never_fitted_is_trained(cli, loans, tmp_path):
    skops.io.dump(RandomForestClassifier(3), tmp_path / "model.skops")
    assert 0 < cli(*SAVED, "--target", "repaid", "--drop", "plan", "--k", 1, "--json").value("explainer_share") < 1


def test_rows_to_explain_are_matched_by_name_and_keep_their_text(cli, loans, tmp_path):
    rows = loans[loans["plan"] == "007"][:3]
    rows.to_csv(tmp_path / "plain.csv", index=False)
    rows.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "other.csv", index=False, sep=";", decimal=",")
    plain, other = (cli(*SAVED, "--explain", name, "--json") for name in ("plain.csv", "other.csv"))
    assert plain.json["tables"] == other.json["tables"]
    assert set(table_of(plain, "reasons").query("feature == 'plan'")["value"]) == {"007"}


def test_the_herded_background_holds_training_rows_and_lowers_the_error(cli, loans, tmp_path):
    before = cli(*SAVED, "--out", "first", "--json")
    herded = pd.read_parquet(tmp_path / "first" / "background.parquet")
    assert len(herded.merge(loans)) == 20
    assert herded.attrs == {"format": "seatrial.shap-background/1"}
    after = cli(*SAVED, "--background", "first/background.parquet", "--json")
    assert after.value("top_k_jaccard") == 1 > before.value("top_k_jaccard")
    assert after.value("estimand_gap") < before.value("estimand_gap")
    assert json.loads((tmp_path / "first" / "result.json").read_text())["artifacts"] == {
        "background": "background.parquet"
    }


def test_attributions_from_another_explainer_are_audited(cli, tmp_path):
    lines = ["seed,row,a,b,c", "1,x,3,2,1", "2,y,1,2,3", "1,y,1,2,3", "2,x,3,1,-2"]
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    run = cli("shap", "runs.csv", "--attributions", "--k", 2, "--json")
    assert run.json["metrics"]["top_k_jaccard"]["items"] == pytest.approx({"x": 1 / 3, "y": 1})
    for kept, message in [(lines[:-1], "3 lines for 2 seeds times 2 rows"), ([*lines, lines[1]], "a second line")]:
        (tmp_path / "runs.csv").write_text("\n".join(kept))
        assert message in cli("shap", "runs.csv", "--attributions").err


def test_a_few_whole_numbers_are_not_guessed_to_be_classes(cli, loans):
    loans.assign(repaid=np.arange(200) % 4).to_csv("loans.csv", index=False)
    assert "--task regression" in cli("shap", "loans.csv", "--target", "repaid").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "--target"),
        (("--target", "repayd"), 'Did you mean "repaid"'),
        (("--target", "debt"), 'row 0 (line 2), column "debt"'),
        (("--target", "repaid", "--task", "regression"), "target of numbers"),
        (("--model", "model.skop"), 'Did you mean "model.skops"'),
        (("--model", "loans.csv"), "--allow-pickle"),
        (("--model", "model.skops", "--drop", "age"), 'takes "age"'),
        (("--model", "model.skops", "--explain-class", "Yes"), 'Did you mean "yes"'),
        (("--model", "model.skops", "--refit", "seeds"), "needs the target"),
    ],
)
def test_mistakes_get_a_message(cli, loans, words, message):
    run = cli("shap", "loans.csv", *words)
    assert (run.status, message in " ".join(run.err.split())) == (2, True), run.err


def test_a_model_without_column_names_is_explained_only_once_the_order_is_stated(cli, loans):
    model = RandomForestClassifier(5, random_state=0).fit(loans[["income", "debt", "age"]].to_numpy(), loans["repaid"])
    skops.io.dump(model, "model.skops")
    words = (*SAVED, "--target", "repaid", "--drop", "plan", "--json")
    asked = cli(*words)
    assert (asked.status, "--by-position" in asked.err) == (2, True)
    assert cli(*words, "--by-position").status == 0
