"""A saved model gets the columns, order, types and gaps that it was trained on, however the table comes."""

from importlib import import_module

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.models.shap import audit, settle

RANDOM = np.random.default_rng(0)
WRITTEN = pd.DataFrame(
    {
        "my age": RANDOM.normal(size=120).round(2),
        "plan": np.resize(["NA", "gold", "basic"], 120),
        "zone": RANDOM.choice([3, 10, 7], 120),
        "job": RANDOM.choice([" clerk", " smith"], 120),
    }
)
PANDAS = WRITTEN.assign(plan=WRITTEN["plan"].replace("NA", np.nan))


def effects(table, absent="NA"):
    """An additive model, whose Shapley values are these less their means."""
    plan = table["plan"].isna() if absent is None else table["plan"] == absent
    return np.column_stack([table["my age"], 9 * plan, 4 * (table["zone"] == 7), 2 * (table["job"] == " smith")])


TARGET = effects(WRITTEN).sum(axis=1)
TRUTH = pd.DataFrame(effects(WRITTEN) - effects(WRITTEN).mean(axis=0), columns=WRITTEN.columns)[:3]


class Opaque(BaseEstimator):
    """As a CatBoost model: it lists no categories, and takes any text."""

    feature_names_in_ = WRITTEN.columns

    def predict(self, table):
        return effects(table).sum(axis=1)


def encoded(table, *before, last=None):
    encoder = make_pipeline(*before, OneHotEncoder(handle_unknown="ignore", sparse_output=False))
    columns = make_column_transformer((encoder, ["job", "zone", "plan"]), remainder="passthrough")
    return make_pipeline(columns, last or LinearRegression()).fit(table, TARGET > 5 if last else TARGET)


MODELS = {
    "gaps": lambda: encoded(PANDAS),
    "text": lambda: encoded(WRITTEN),
    "none": lambda: encoded(WRITTEN.astype({"plan": object}).replace({"NA": None})),
    "imputed": lambda: encoded(PANDAS, SimpleImputer(strategy="constant", fill_value="missing")),
    "opaque": Opaque,
}


def fitted(kind):
    return MODELS[kind]() if kind in MODELS else boosted(kind)


def assert_true(reasons):
    truth = [TRUTH.loc[row, name.replace("_", " ")] for row, name in reasons[["row", "feature"]].values]
    # Sampling takes two rows from each of 32 slices, so an effect of 9 can be off by 9 / 32.
    assert reasons["shap"].tolist() == pytest.approx(truth, abs=0.3)
    assert set(reasons.query("rank == 1")["feature"]) == {"plan"}


@pytest.mark.parametrize("kind", MODELS)
def test_python_gives_the_true_reasons_in_any_order_of_columns(kind):
    model, table = fitted(kind), WRITTEN.iloc[:, ::-1]
    found = settle(model, table, table[:3], k=1, budget=2000)
    assert_true(found.reasons)
    assert found.values == pytest.approx(TRUTH.iloc[:, ::-1].to_numpy(), abs=0.3)
    assert found.unseen.empty
    assert np.array_equal(
        settle(model.predict, table, table[:3], k=1, budget=2000).values.round(6), found.values.round(6)
    )


@pytest.fixture
def reasons_of(cli, monkeypatch, tmp_path):
    WRITTEN.iloc[:, ::-1].to_csv(tmp_path / "train.csv", index=False)
    WRITTEN[:3].to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "model.pkl").write_bytes(b"a stand-in cannot be pickled")

    def run(model, *words, data="train.csv", explain="rows.csv", table="reasons"):
        monkeypatch.setattr(joblib, "load", lambda _: model)
        fast = ("--seeds", 2, "--settle-budget", 2000, "--explainer", "replay", "--background-size", 5)
        done = cli(
            "shap", data, "--model", "model.pkl", "--allow-pickle", "--explain", explain, *fast, *words, "--json"
        )
        if done.status:
            return " ".join(done.err.split())
        return pd.DataFrame(done.json["tables"][table]["rows"], columns=done.json["tables"][table]["columns"])

    return run


@pytest.mark.parametrize("kind", ["gaps", "text"])
def test_the_command_reads_a_file_as_the_model_knows_it(reasons_of, kind):
    assert_true(reasons_of(fitted(kind)))


def test_the_command_asks_where_the_model_does_not_say(reasons_of):
    assert "--na gap" in reasons_of(Opaque())
    assert "--spaces keep" in reasons_of(Opaque(), "--na", "text")
    assert_true(reasons_of(Opaque(), "--na", "text", "--spaces", "keep"))
    own = make_pipeline(FunctionTransformer(effects, kw_args={"absent": None}), LinearRegression()).fit(PANDAS, TARGET)
    assert_true(reasons_of(own, "--na", "gap", "--spaces", "keep"))
    WRITTEN.to_parquet("train.parquet")
    WRITTEN[:3].to_parquet("rows.parquet")
    assert_true(reasons_of(Opaque(), data="train.parquet", explain="rows.parquet"))


def test_exact_values_of_a_tree_follow_the_names():
    table = pd.DataFrame(RANDOM.normal(size=(60, 3)), columns=list("abc"))
    tree = DecisionTreeRegressor(max_depth=3, random_state=0).fit(table, table @ [1, 3, 9])
    other = table.assign(spare=1.0)[["c", "spare", "a", "b"]]
    plain, moved = settle(tree, table, table[:2], k=1), settle(tree, other, other[:2], k=1)
    assert not moved.margin.any()
    assert moved.values[:, [2, 3, 0]] == pytest.approx(plain.values)
    with pytest.raises(InputError, match='no column "b"'):
        settle(tree, other.drop(columns="b"), other[:2], k=1)


def test_categories_are_found_inside_wrappers_and_histogram_boosting():
    calibrated = CalibratedClassifierCV(encoded(PANDAS, last=LogisticRegression()), cv=2).fit(PANDAS, TARGET > 5)
    typed = PANDAS.astype(dict.fromkeys(["plan", "zone", "job"], "category"))
    for model in (calibrated, HistGradientBoostingRegressor(max_iter=3).fit(typed, TARGET)):
        trimmed = WRITTEN.assign(job=WRITTEN["job"].str.strip())
        ours, theirs = (settle(model, table, table[:2], k=1, budget=1100).values for table in (trimmed, PANDAS))
        assert ours == pytest.approx(theirs)


def test_a_function_keeps_the_order_of_categories_when_a_new_one_comes():
    table = pd.DataFrame({"size": pd.Categorical(["small", "large"] * 10, ["small", "large"]), "other": 1.0})
    rows = pd.DataFrame({"size": ["large", "huge"], "other": 1.0})
    with pytest.warns(SeatrialWarning, match='explain, column "size"'):
        found = settle(lambda rows: rows["size"].cat.codes, table, rows, k=1)
    assert found.values[0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("kind", ["text", "xgboost", "catboost"])
def test_a_value_that_the_model_never_saw_is_named_but_not_in_the_warning(kind):
    with pytest.warns(
        SeatrialWarning, match='explain, column "plan": the model never saw 1 value, in 2 rows'
    ) as caught:
        found = settle(fitted(kind), WRITTEN, WRITTEN[:2].assign(plan="Gold"), k=1, budget=1100)
    assert found.unseen.values.tolist() == [["explain", "plan", "Gold", 2]]
    assert "Gold" not in str(caught[0].message)


def test_the_command_lists_unseen_values(reasons_of):
    WRITTEN[:1].assign(zone=4).to_csv("rows.csv", index=False)
    assert reasons_of(MODELS["gaps"](), table="unseen").values.tolist() == [["explain", "zone", 4, 1]]


@pytest.mark.parametrize(
    ("kind", "table", "message"),
    [
        ("text", PANDAS, "keep_default_na=False"),
        ("xgboost", PANDAS, "keep_default_na=False"),
        ("gaps", PANDAS.replace("gold", "GOLD"), 'found "GOLD" in 40 rows, which the model never saw'),
    ],
)
def test_a_table_that_the_model_was_not_trained_on_is_refused(kind, table, message):
    with pytest.raises(InputError, match=message):
        audit(fitted(kind), table, rows=2)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeRegressor(),
        RandomForestRegressor(3, random_state=0),
        HistGradientBoostingRegressor(max_iter=3),
        make_pipeline(SimpleImputer(), StandardScaler(), LinearRegression()),
        make_pipeline(MinMaxScaler(), LinearRegression()),
    ],
)
def test_a_table_in_another_order_or_scale_than_in_training_is_refused(model):
    table = pd.DataFrame(np.random.default_rng(0).normal([40, 3000], [10, 500], (120, 2)), columns=["age", "pay"])
    model.fit(table.to_numpy(), table["age"] + table["pay"] / 100)
    assert len(settle(model, table[:30], table[:1], k=1, budget=2000).reasons) >= 1
    for other in (table[["pay", "age"]], (table - table.mean()) / table.std()):
        with pytest.raises(InputError, match="where the model met values around"):
            settle(model, other, other[:1], k=1)


def boosted(library):
    kinds = ["plan", "zone", "job"]
    typed = WRITTEN.astype(dict.fromkeys(kinds, "category"))
    if library == "catboost":
        settings = {"verbose": 0, "allow_writing_files": False, "cat_features": kinds}
        return import_module(library).CatBoostRegressor(20, **settings).fit(WRITTEN, TARGET)
    if library == "lightgbm":
        return import_module(library).LGBMRegressor(n_estimators=20, verbose=-1).fit(typed, TARGET)
    return import_module(library).XGBRegressor(n_estimators=20, enable_categorical=True).fit(typed, TARGET)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_a_booster_refuses_a_column_that_was_shifted_before_training(library):
    table = WRITTEN.assign(**{"my age": WRITTEN["my age"] + 40})
    with pytest.raises(InputError, match='column "my age": found values from'):
        settle(boosted(library), table, table[:1], k=1)
