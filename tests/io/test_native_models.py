"""From a model's file and a CSV to the predictions that its own library gives on the frame of training."""

import json
import sys
from pathlib import Path

import catboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import expit
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC, LinearSVC

from seatrial import InputError
from seatrial.core.arguments import spelled_as_flags
from seatrial.io.estimators import read_estimator
from seatrial.io.model_tables import TableFile, read_features
from seatrial.io.tables import read_table

RANDOM, ROWS = np.random.default_rng(0), 400
PLAIN = pd.DataFrame(
    {
        "my age": np.where(RANDOM.random(ROWS) < 0.1, np.nan, RANDOM.normal(size=ROWS).round(1)),
        "plan": RANDOM.choice(np.array(["gold", "basic", "free", "pro", None]), ROWS),
        "zone": RANDOM.choice([30, 7, 10, 200], ROWS),
        "visits": RANDOM.poisson(1, ROWS),
        "is-new": RANDOM.random(ROWS) < 0.5,
    }
)
SIGNAL = PLAIN["my age"].fillna(2) + 2 * (PLAIN["plan"] == "gold") - 2 * PLAIN["plan"].isna() + (PLAIN["zone"] == 10)
SIGNAL += PLAIN["is-new"] * (PLAIN["visits"] - 1) + RANDOM.normal(size=ROWS)
TWO, THREE, AMOUNT = (SIGNAL > 0.5).astype(int), np.digitize(SIGNAL, [0, 1.5]), np.exp(SIGNAL / 3)
SORTED = PLAIN.astype({"plan": "category", "zone": "category"})
TYPED = PLAIN.astype(
    {"plan": pd.CategoricalDtype(["pro", "gold", "free", "basic"]), "zone": pd.CategoricalDtype([200, 7, 30, 10])}
)
FILLED = PLAIN.fillna({"plan": "missing"})
NUMBERS = PLAIN[["my age", "zone", "visits"]].fillna(0)
XGBOOST = {"n_estimators": 6, "max_depth": 3, "enable_categorical": True, "n_jobs": 1}
LIGHTGBM = {"n_estimators": 6, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}
CATBOOST = {"iterations": 12, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


@pytest.fixture(autouse=True)
def _in_a_folder_under_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with spelled_as_flags({}):
        yield


def opened(path, table=PLAIN, by_position=False, **stated):
    table.to_csv("rows.csv", index=False)
    model, file = read_estimator(path, **stated), TableFile(read_table("rows.csv"), Path("rows.csv"))
    return model, read_features(file, model, [], na=None, spaces=None, by_position=by_position)


def assert_predicts_as(theirs, frame, path, table=PLAIN.iloc[:, ::-1], **stated):
    ours, rows = opened(path, table, **stated)
    assert is_classifier(ours) == (len(getattr(theirs, "classes_", ())) > 0)
    if hasattr(theirs, "predict_proba"):
        assert ours.predict_proba(rows) == pytest.approx(theirs.predict_proba(frame), abs=2e-6)
    if is_classifier(ours):
        assert ours.predict(rows).tolist() == np.ravel(theirs.predict(frame)).tolist()
    else:
        assert ours.predict(rows) == pytest.approx(theirs.predict(frame), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("learner", "target", "settings"),
    [
        (xgboost.XGBClassifier, TWO, {}),
        (xgboost.XGBClassifier, TWO, {"booster": "dart", "rate_drop": 0.5}),
        (xgboost.XGBClassifier, THREE, {}),
        (xgboost.XGBClassifier, THREE, {"objective": "multi:softmax"}),
        (xgboost.XGBRegressor, AMOUNT, {"objective": "count:poisson", "base_score": 2.0}),
        (xgboost.XGBRegressor, AMOUNT, {"objective": "reg:tweedie"}),
        (xgboost.XGBRegressor, TWO, {"objective": "rank:pairwise"}),
    ],
)
def test_xgboost_files_predict_as_xgboost_does(learner, target, settings):
    theirs = learner(**XGBOOST, **settings).fit(TYPED, target)
    for path in ("model.json", "model.ubj"):
        theirs.save_model(path)
        assert_predicts_as(theirs, TYPED, Path(path).rename("model"))


def test_categories_that_xgboost_cuts_short_are_asked_for():
    table = PLAIN.replace({"plan": {"basic": "básico", "free": "無料"}})
    typed = table.astype({"plan": "category"})
    theirs = xgboost.XGBClassifier(**XGBOOST).fit(typed, TWO)
    theirs.save_model("model.ubj")
    with pytest.raises(InputError, match="--categories FILE"):
        opened("model.ubj", table)
    assert_predicts_as(theirs, typed, "model.ubj", table, categories="rows.csv")
    with pytest.raises(InputError, match="not those of training"):
        opened("model.ubj", table[table["plan"] != "gold"], categories="rows.csv")


def test_early_stopping_is_followed_where_the_file_says_and_else_asked_for():
    theirs = xgboost.XGBClassifier(**XGBOOST | {"n_estimators": 50}, learning_rate=1, early_stopping_rounds=3)
    theirs.fit(TYPED[:200], TWO[:200], eval_set=[(TYPED[200:], TWO[200:])], verbose=False).save_model("wrapper.json")
    assert_predicts_as(theirs, TYPED, "wrapper.json")
    theirs.get_booster().save_model("booster.json")
    with pytest.raises(InputError, match="--iterations best"):
        read_estimator("booster.json")
    assert_predicts_as(theirs, TYPED, "booster.json", iterations="best")
    ours, rows = opened("booster.json", iterations="all")
    assert ours.predict_proba(rows)[:, 1] == pytest.approx(theirs.get_booster().inplace_predict(TYPED))


@pytest.mark.parametrize(
    ("training", "path"), [(SORTED, "training.csv"), (TYPED.assign(zone=SORTED["zone"]), "training.parquet")]
)
def test_an_old_xgboost_file_takes_its_categories_from_the_training_table(training, path):
    theirs = xgboost.XGBClassifier(**XGBOOST).fit(training, TWO)
    stored = json.loads(theirs.get_booster().save_raw("json"))
    del stored["learner"]["gradient_booster"]["model"]["cats"]
    Path("old.json").write_text(json.dumps(stored | {"version": [2, 1, 0]}))
    with pytest.raises(InputError, match="--categories FILE"):
        opened("old.json")
    training.to_csv(path, index=False) if path.endswith("csv") else training.to_parquet(path)
    some = (PLAIN["plan"] != "basic") & (PLAIN["zone"] != 7)  # These rows alone would give other codes.
    assert_predicts_as(theirs, training[some], "old.json", PLAIN[some], categories=path)


@pytest.mark.parametrize(
    ("learner", "target", "settings"),
    [
        (lightgbm.LGBMClassifier, TWO, {"sigmoid": 2.0, "zero_as_missing": True}),
        (lightgbm.LGBMClassifier, THREE, {"boosting_type": "dart"}),
        (lightgbm.LGBMClassifier, THREE, {"objective": "multiclassova"}),
        (lightgbm.LGBMRegressor, AMOUNT, {"objective": "tweedie"}),
        (lightgbm.LGBMRegressor, AMOUNT, {"linear_tree": True}),
    ],
)
def test_lightgbm_files_predict_as_lightgbm_does(learner, target, settings):
    theirs = learner(**LIGHTGBM, **settings).fit(TYPED, target)
    theirs.booster_.save_model("model.txt")
    assert_predicts_as(theirs, TYPED, "model.txt")
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + Path("model.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert_predicts_as(theirs, TYPED, "windows.txt")


def test_lightgbm_tells_categories_from_numbers_that_it_split_as_categories():
    frame = TYPED.assign(zone=PLAIN["zone"], plan=TYPED["plan"].cat.as_ordered())
    theirs = lightgbm.LGBMClassifier(**LIGHTGBM).fit(frame, TWO, categorical_feature=["zone"])
    theirs.booster_.save_model("model.txt")
    assert_predicts_as(theirs, frame, "model.txt")


def test_a_stray_word_among_lightgbm_s_numbers_is_named():
    lightgbm.LGBMClassifier(**LIGHTGBM).fit(TYPED, TWO).booster_.save_model("model.txt")
    with pytest.raises(InputError, match=r"visits.*twice"):
        opened("model.txt", PLAIN.assign(visits=["twice", *PLAIN["visits"][1:]]))


def test_classes_that_a_file_only_numbers_can_be_named():
    theirs = lightgbm.LGBMClassifier(**LIGHTGBM).fit(TYPED, np.array(["bad", "fair", "good"])[THREE])
    theirs.booster_.save_model("model.txt")
    assert not read_estimator("model.txt").names_classes
    assert_predicts_as(theirs, TYPED, "model.txt", classes=["bad", "fair", "good"])
    with pytest.raises(InputError, match="has 3 classes"):
        read_estimator("model.txt", classes=["bad", "good"])


@pytest.mark.parametrize(
    ("learner", "target", "settings"),
    [
        (catboost.CatBoostClassifier, np.array(["no", "yes"])[TWO], {}),
        (catboost.CatBoostClassifier, THREE + 1, {}),
        (catboost.CatBoostRegressor, AMOUNT, {"loss_function": "Poisson"}),
        (catboost.CatBoostRegressor, AMOUNT, {"grow_policy": "Lossguide"}),
    ],
)
def test_catboost_files_predict_as_catboost_does(learner, target, settings):
    theirs = learner(**CATBOOST, **settings, cat_features=["plan", "zone"]).fit(FILLED, target)
    theirs.save_model("model.cbm")
    assert_predicts_as(theirs, FILLED, "model.cbm", fill="missing")
    ours, rows = opened("model.cbm")
    with pytest.raises(InputError, match=r'--fill TEXT\. The model knows "missing"'):
        ours.predict(rows)


@pytest.mark.parametrize("spell", ["{:03}".format, lambda zone: str(float(zone)), str])
@pytest.mark.parametrize("flag", [str, bool])
def test_catboost_gets_numbers_in_the_spelling_that_it_hashed(spell, flag):
    frame = FILLED.assign(zone=FILLED["zone"].map(spell), **{"is-new": FILLED["is-new"].map(flag)})
    theirs = catboost.CatBoostClassifier(**CATBOOST, one_hot_max_size=9, cat_features=["plan", "zone", "is-new"])
    theirs.fit(frame, TWO).set_probability_threshold(0.7)
    theirs.save_model("model.cbm")
    assert_predicts_as(theirs, frame, "model.cbm", frame if spell(7) == "007" else FILLED)


def test_a_category_that_training_never_had_is_taken_as_its_library_takes_it():
    table = PLAIN.replace({"plan": {"gold": "platinum"}, "zone": {10: 11}})
    theirs = xgboost.XGBClassifier(**XGBOOST).fit(TYPED, TWO)
    theirs.save_model("model.json")
    # XGBoost refuses a new category, so it is served under the types of training, which make one a gap.
    gaps = TYPED.assign(plan=TYPED["plan"].mask(PLAIN["plan"] == "gold"), zone=TYPED["zone"].mask(PLAIN["zone"] == 10))
    assert_predicts_as(theirs, gaps, "model.json", table)
    theirs = lightgbm.LGBMClassifier(**LIGHTGBM).fit(TYPED, TWO)
    theirs.booster_.save_model("model.txt")
    assert_predicts_as(theirs, table.astype({"plan": "category", "zone": "category"}), "model.txt", table)
    theirs = catboost.CatBoostClassifier(**CATBOOST, cat_features=["plan", "zone"]).fit(FILLED, TWO)
    theirs.save_model("model.cbm")
    assert_predicts_as(theirs, table.fillna({"plan": "missing"}), "model.cbm", table, fill="missing")


def test_lightgbm_and_catboost_stopped_early_through_their_own_interfaces():
    training = lightgbm.Dataset(TYPED[:200], TWO[:200])
    settings = {"objective": "binary", "learning_rate": 1, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}
    held_out, stop = training.create_valid(TYPED[200:], TWO[200:]), lightgbm.early_stopping(3, verbose=False)
    theirs = lightgbm.train(settings, training, 50, [held_out], callbacks=[stop], keep_training_booster=True)
    assert theirs.best_iteration < theirs.num_trees()
    theirs.save_model("model.txt")
    ours, rows = opened("model.txt")
    assert ours.predict_proba(rows)[:, 1] == pytest.approx(theirs.predict(TYPED))

    training, held_out = (
        catboost.Pool(FILLED[part], TWO[part], ["plan", "zone"]) for part in (slice(200), slice(200, None))
    )
    settings = CATBOOST | {"iterations": 50, "learning_rate": 1, "loss_function": "Logloss"}
    theirs = catboost.train(training, settings, eval_set=held_out, early_stopping_rounds=3)
    assert theirs.tree_count_ < 50
    theirs.save_model("model.cbm")
    ours, rows = opened("model.cbm", fill="missing")
    assert ours.predict_proba(rows) == pytest.approx(theirs.predict(FILLED, prediction_type="Probability"))


def test_pickled_wrappers_take_categories_too():
    for theirs, frame, stated in [
        (xgboost.XGBClassifier(**XGBOOST, missing=0), TYPED, {}),
        (lightgbm.LGBMClassifier(**LIGHTGBM), TYPED, {}),
        (catboost.CatBoostClassifier(**CATBOOST, cat_features=["plan", "zone"]), FILLED, {"fill": "missing"}),
    ]:
        joblib.dump(theirs.fit(frame, TWO), "model.joblib")
        assert_predicts_as(theirs, frame, "model.joblib", allow_pickle=True, **stated)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "last", [LogisticRegression(), SVC(), MLPClassifier((3,), solver="lbfgs", tol=1, random_state=0)]
)
def test_an_onnx_pipeline_takes_its_columns_by_name(last, zipmap):
    from skl2onnx import to_onnx

    frame = FILLED.fillna(0).drop(columns="is-new").rename(columns={"visits": "2nd-visits"})
    encoder = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    theirs = make_pipeline(encoder, last).fit(frame, np.array(["no", "yes"])[TWO])
    options = {} if isinstance(last, SVC) else {"zipmap": zipmap}
    Path("model.onnx").write_bytes(
        to_onnx(
            theirs, frame[:1].astype({"my age": "float32", "zone": "float32", "2nd-visits": "float32"}), options=options
        ).SerializeToString()
    )
    assert_predicts_as(theirs, frame, "model.onnx", frame.replace({"missing": None}).iloc[:, ::-1], fill="missing")
    assert hasattr(read_estimator("model.onnx"), "predict_proba") == hasattr(last, "predict_proba")


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_calibrated_margins_in_onnx_are_probabilities(method):
    from skl2onnx import to_onnx

    rows = NUMBERS.to_numpy(np.float32) / 100
    theirs = CalibratedClassifierCV(LinearSVC(), method=method, cv=2).fit(rows, TWO)
    Path("model.onnx").write_bytes(to_onnx(theirs, rows[:1]).SerializeToString())
    assert read_estimator("model.onnx").predict_proba(rows).sum(axis=1) == pytest.approx(np.ones(ROWS), abs=1e-5)


def test_boosters_in_onnx_need_their_order_and_categories_stated():
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    theirs = lightgbm.LGBMClassifier(**LIGHTGBM).fit(SORTED, THREE)
    graph = onnxmltools.convert_lightgbm(theirs, initial_types=[("rows", FloatTensorType([None, 5]))])
    Path("model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(InputError, match="--categories FILE"):
        opened("model.onnx", by_position=True)
    with pytest.raises(InputError, match="--by-position"):
        opened("model.onnx", categories="rows.csv")
    assert_predicts_as(theirs, SORTED, "model.onnx", PLAIN, by_position=True, categories="rows.csv")

    theirs = xgboost.XGBRegressor(**XGBOOST).fit(NUMBERS.to_numpy(), AMOUNT)
    graph = onnxmltools.convert_xgboost(theirs, initial_types=[("rows", FloatTensorType([None, 3]))])
    Path("model.onnx").write_bytes(graph.SerializeToString())
    assert_predicts_as(theirs, NUMBERS.to_numpy(), "model.onnx", NUMBERS, by_position=True)


@pytest.mark.parametrize("target", [TWO, np.array(["bad", "fair", "good"])[THREE]])
def test_catboost_s_own_onnx_export(target):
    theirs = catboost.CatBoostClassifier(**CATBOOST).fit(NUMBERS, target)
    theirs.save_model("model.onnx", format="onnx")
    assert_predicts_as(theirs, NUMBERS, "model.onnx", NUMBERS, by_position=True)


def test_objectives_without_a_link_of_their_own():
    for settings, method, link in [
        ({"objective": "binary:logitraw"}, "predict_proba", expit),
        ({"objective": "binary:hinge"}, "decision_function", np.asarray),
        ({"booster": "gblinear"}, "predict_proba", expit),
    ]:
        theirs = xgboost.XGBClassifier(n_estimators=3, n_jobs=1, **settings).fit(NUMBERS, TWO)
        theirs.save_model("model.json")
        ours, rows = opened("model.json", NUMBERS)
        scores = getattr(ours, method)(rows).reshape(ROWS, -1)[:, -1]
        assert scores == pytest.approx(link(theirs.predict(NUMBERS, output_margin=True)), abs=1e-6)


@pytest.fixture
def saved():
    xgboost.XGBClassifier(**XGBOOST).fit(TYPED, TWO).save_model("xgboost.json")
    lightgbm.LGBMClassifier(**LIGHTGBM).fit(TYPED, TWO).booster_.save_model("lightgbm.txt")
    model = catboost.CatBoostClassifier(**CATBOOST).fit(NUMBERS, TWO)
    model.save_model("catboost.cbm")
    model.save_model("onnxruntime.onnx", format="onnx")
    return [Path(name) for name in ("xgboost.json", "lightgbm.txt", "catboost.cbm", "onnxruntime.onnx")]


def test_a_missing_library_is_named_with_its_install_line(saved, monkeypatch):
    for path in saved:
        monkeypatch.setitem(sys.modules, path.stem, None)
        with pytest.raises(InputError, match=f"Run: pip install {path.stem}$"):
            read_estimator(path)


def test_a_file_that_was_cut_short_is_refused(saved):
    for path in saved:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(InputError, match=f"(?s)^{path.name}.*Save the model again"):
            read_estimator(path)
