import pickle
import zipfile

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn import calibration, compose, ensemble, feature_selection, impute, model_selection, preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.io import containers
from seatrial.io.estimators import read_estimator

NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
MIXED = NUMBERS.assign(kind=pd.Categorical(list("xyz") * 20))
LABELS = (NUMBERS["a"] > 0).to_numpy() ^ (np.arange(60) % 3 == 0)
ENCODER = compose.make_column_transformer(
    (preprocessing.OneHotEncoder(), compose.make_column_selector(dtype_exclude="number")),
    remainder=make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()),
)
ORDINARY = {
    "pipeline": (make_pipeline(ENCODER, feature_selection.SelectKBest(k=3), LogisticRegression()), MIXED),
    "forest": (ensemble.RandomForestClassifier(3), NUMBERS),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=3), NUMBERS),
    "histogram": (ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2), MIXED),
    "bagging": (ensemble.BaggingClassifier(n_estimators=2, max_features=2), NUMBERS),
    "voting": (ensemble.VotingClassifier([("tree", DecisionTreeClassifier())], voting="soft"), NUMBERS),
    "calibrated": (calibration.CalibratedClassifierCV(LogisticRegression(), cv=2), NUMBERS),
    "search": (model_selection.GridSearchCV(LogisticRegression(), {"C": [1]}, scoring="roc_auc", cv=2), NUMBERS),
    "network": (MLPClassifier((3,), tol=1), NUMBERS),
}


def saved(model, folder):
    skops.io.dump(model, folder / "model.skops")
    return folder / "model.skops"


@pytest.fixture
def linear():
    return LogisticRegression().fit(NUMBERS, LABELS)


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_models_open_without_flags_and_predict_the_same(kind, tmp_path):
    model, table = ORDINARY[kind]
    opened = read_estimator(saved(model.fit(table, LABELS), tmp_path))
    assert np.array_equal(opened.predict_proba(table), model.predict_proba(table))


def test_another_type_opens_only_when_trusted_by_name(tmp_path):
    path = saved(preprocessing.FunctionTransformer(np.sort), tmp_path)
    with pytest.raises(InputError, match=r"give --trust numpy\.sort"):
        read_estimator(path, allow_pickle=True)
    assert read_estimator(path, trust=["numpy.sort"]).func is np.sort


def test_a_pickle_is_not_touched_without_the_flag(linear, tmp_path, monkeypatch):
    joblib.dump(linear, path := tmp_path / "model.skops", compress=3)
    assert np.array_equal(read_estimator(path, allow_pickle=True).coef_, linear.coef_)
    monkeypatch.setattr(joblib, "load", lambda _: pytest.fail("unpickled"))
    with pytest.raises(InputError, match="--allow-pickle"):
        read_estimator(path)


def test_another_version_of_scikit_learn_is_refused_until_it_is_trusted(linear, tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("sklearn.base.__version__", "1.0.2")
        (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(make_pipeline(linear)))
    with pytest.raises(InputError, match=r"--trust scikit-learn==1\.0\.2"):
        read_estimator(path, allow_pickle=True)
    with pytest.warns(SeatrialWarning, match=r"scikit-learn 1\.0\.2") as caught:
        read_estimator(path, allow_pickle=True, trust=["scikit-learn==1.0.2"])
    assert len(caught) == 1


def test_broken_files_are_named(linear, tmp_path):
    path = saved(linear, tmp_path)
    for content, message in [(path.read_bytes()[:200], "cut short"), (b"", "is empty"), (b"a,b\n", "unpickled")]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_estimator(path, allow_pickle=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "no model")
    with pytest.raises(InputError, match="not a skops model"):
        read_estimator(path)
    with pytest.raises(InputError, match="is a folder"):
        read_estimator(tmp_path)


def test_a_file_past_the_limit_is_refused(linear, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        read_estimator(saved(linear, tmp_path))


@pytest.mark.parametrize(("part", "value"), [("children_left", 0), ("children_right", 999), ("feature", 3)])
def test_a_damaged_tree_is_refused(part, value, tmp_path):
    model = make_pipeline(ensemble.RandomForestClassifier(2)).fit(NUMBERS, LABELS)
    getattr(model[0].estimators_[1].tree_, part)[0] = value
    with pytest.raises(InputError, match="damaged"):
        read_estimator(saved(model, tmp_path))


def test_a_damaged_histogram_tree_is_refused(tmp_path):
    model = ensemble.HistGradientBoostingClassifier(max_iter=2).fit(NUMBERS, LABELS)
    model._predictors[0][0].nodes["left"][0] = 999
    with pytest.raises(InputError, match="damaged"):
        read_estimator(saved(model, tmp_path))
