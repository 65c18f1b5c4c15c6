from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import metrics as reference
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from seatrial.io.predictions import evaluate_file
from seatrial.io.tables import TableFormat


@pytest.fixture
def table(cli):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=200), "item": rng.choice(["tea", "jam"], 200)})
    table["spend"] = table.age + (table.item == "tea") + rng.normal(size=200)
    table["churn"] = np.where(table.spend > 1, "left", "stayed")
    table.to_csv("rows.csv", index=False)
    return table


def fitted(learner, table, labels):
    encoder = make_column_transformer((OneHotEncoder(), ["item"]), remainder="passthrough")
    model = make_pipeline(encoder, learner).fit(table[["age", "item"]], labels)
    skops.io.dump(model, "model.skops")
    return model


def values(ran):
    return {name: each["value"] for name, each in ran.json["metrics"].items()}


RUN = ("metrics", "rows.csv", "--model", "model.skops", "--json", "--label")


def test_a_model_that_names_its_classes_is_read_by_name_with_its_own_threshold(cli, table):
    model = fitted(FixedThresholdClassifier(LogisticRegression(), threshold=0.8), table, table.churn)
    found, rows = values(cli(*RUN, "churn", "--positive", "left")), table[["age", "item"]]
    assert found["f1"] == pytest.approx(reference.f1_score(table.churn, model.predict(rows), pos_label="left"))
    assert found["roc_auc"] == pytest.approx(
        reference.roc_auc_score(table.churn == "left", model.predict_proba(rows)[:, 0])
    )
    assert values(cli(*RUN, "churn", "--positive", "left", "--threshold", "0"))["recall"] == 1


def test_numbered_classes_are_matched_to_text_labels_only_as_stated(cli, table):
    model = fitted(LogisticRegression(), table, (table.churn == "left") * 1)
    predicted = np.array(["stayed", "left"])[model.predict(table[["age", "item"]])]
    assert "Name it with --positive" in cli(*RUN, "churn").err
    assert "may be for the other class" in cli(*RUN, "churn", "--positive", "stayed").err
    for positive, flags in {"left": (), "stayed": ("--classes", "stayed", "--classes", "left")}.items():
        found = values(cli(*RUN, "churn", "--positive", positive, *flags))
        assert found["f1"] == pytest.approx(reference.f1_score(table.churn, predicted, pos_label=positive))


def test_three_numbered_classes_need_their_labels(cli, table):
    codes = np.digitize(table.spend, [0, 1])
    model = fitted(LogisticRegression(), table, codes)
    table.assign(band=codes + 1).to_csv("rows.csv", index=False)
    assert "Name the label of each, in that order, with --classes" in cli(*RUN, "band").err
    found = values(cli(*RUN, "band", "--classes", "1", "--classes", "2", "--classes", "3"))
    assert found["accuracy"] == model.score(table[["age", "item"]], codes)


def test_a_regressor_gives_errors_and_a_model_of_labels_alone_no_auc(cli, table):
    model = fitted(LinearRegression(), table, table.spend)
    assert values(cli(*RUN, "spend"))["r2"] == pytest.approx(model.score(table[["age", "item"]], table.spend))
    model = fitted(OutputCodeClassifier(LogisticRegression(), code_size=4, random_state=0), table, table.churn)
    found = evaluate_file(Path("rows.csv"), TableFormat(), label="churn", positive="left", model=model).metrics
    assert (found["roc_auc"].value, found["accuracy"].value) == (None, model.score(table[["age", "item"]], table.churn))


def test_a_regressor_of_two_labels_is_read_only_as_stated(cli, table):
    table.assign(left=(left := (table.churn == "left") * 1)).to_csv("rows.csv", index=False)
    scores = fitted(LinearRegression(), table, left).predict(table[["age", "item"]])
    assert "--task classification" in cli(*RUN, "left").err
    found = values(cli(*RUN, "left", "--task", "classification"))
    assert found["roc_auc"] == pytest.approx(reference.roc_auc_score(left, scores))


def test_a_word_among_scores_is_a_wrong_row_and_repeated_customers_are_clusters(cli):
    Path("rows.csv").write_text("customer_id;y;p\n1;TRUE;0,9\n1;TRUE;0,8\n2;FALSE;timeout\n3;FALSE;0,1\n")
    accuracy = cli("metrics", "rows.csv", "--label", "y", "--score", "p", "--json").json["metrics"]["accuracy"]
    assert (accuracy["value"], accuracy["n"]) == (0.75, 3)


def test_a_score_of_unknown_direction_has_a_worst_group_once_that_is_stated(cli):
    Path("rows.csv").write_text("lang,rating\nfr,2\nfr,3\nen,5\n,4\n")
    run = ("metrics", "rows.csv", "--group", "lang", "--range", "1:5", "--json")
    assert "--better" in cli(*run).json["metrics"]["worst_group_rating"]["reason"]
    worst = cli(*run, "--better", "higher").json["metrics"]["worst_group_rating"]
    assert (worst["value"], set(worst["groups"])) == (2.5, {"lang=fr", "lang=en", "lang=(empty)"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--score age", "--score needs --label"),
        ("--label churn", "give --score, --prediction or --model"),
        ("--label churn --score age --percentile 95", "is for a file of scores"),
        ("--label churn --score churn", "given twice"),
        ("--label churn --score item", "holds no numbers"),
        ("--label churn --prediction item --positive left", '(line 2), column "item": the prediction'),
        ("--label churn --score age --positive lefty --drop item", 'Did you mean "left"'),
        ("--min-group-size 5", "needs --group"),
    ],
)
def test_mistakes_name_the_remedy(cli, table, flags, message):
    ran = cli("metrics", "rows.csv", "--drop", "item", *flags.split())
    assert ran.status == 2
    assert message in " ".join(ran.err.split())
