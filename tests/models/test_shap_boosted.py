"""Boosted models' Shapley values, against every coalition put to the library's own `predict`."""

import math
from copy import deepcopy
from itertools import product

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import logit
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from seatrial import InputError
from seatrial.models.shap import audit, settle
from seatrial.models.shap.coding import Coding
from seatrial.models.shap.game import Games
from seatrial.models.shap.predictor import as_predictor

RANDOM, ROWS = np.random.default_rng(0), 600
TABLE = pd.DataFrame(
    {
        "age": np.where(RANDOM.random(ROWS) < 0.2, np.nan, RANDOM.integers(-4, 5, ROWS) / 10),
        "plan": pd.Categorical(RANDOM.choice(np.array([*"abcde", None]), ROWS), categories=[*"dbeac"]),
        "zone": pd.Categorical(RANDOM.choice([30, 7, 10, 200], ROWS)),
        "visits": RANDOM.poisson(1, ROWS),
        "new": pd.Categorical(RANDOM.choice(["yes", "no"], ROWS)),
    }
)
# Categories that matter only together, so that CatBoost crosses them.
_CELLS = RANDOM.normal(size=(6, 4, 2, 2))
_AXES = TABLE["plan"].cat.codes, TABLE["zone"].cat.codes, TABLE["new"].cat.codes, 1 * (TABLE["visits"] > 0)
SIGNAL = (
    2 * _CELLS[_AXES]
    + _CELLS[:, :, 0, 0][_AXES[:2]]
    + 4 * TABLE["age"].fillna(0.5).to_numpy()
    + RANDOM.normal(size=ROWS) / 2
)
TWO, THREE, AMOUNT = 1 * (SIGNAL > 0.5), np.digitize(SIGNAL, [-1, 1.5]), np.exp(SIGNAL / 4)
TEXTS = TABLE.astype({"plan": object, "zone": int, "new": object}).fillna({"plan": "none"})
NUMBERS = TABLE.apply(lambda cells: cells.cat.codes if cells.dtype == "category" else cells).astype(float)
XGBOOST = {"n_estimators": 8, "max_depth": 5, "enable_categorical": True, "n_jobs": 1}
LIGHTGBM = {"n_estimators": 8, "min_data_per_group": 5, "min_child_samples": 5, "verbose": -1, "n_jobs": 1}
CATBOOST = {"iterations": 25, "depth": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
CROSSED = CATBOOST | {"cat_features": ["plan", "zone", "new"], "max_ctr_complexity": 4, "model_size_reg": 0}
CTRS = ["Borders:TargetBorderCount=2", "Buckets:TargetBorderCount=2", "BinarizedTargetMeanValue", "Counter"]


def brute_force(predict, rows, background):
    """(rows, features), by the definition."""
    width = rows.shape[1]
    masks = np.array(list(product([False, True], repeat=width)))
    row, mask, other = np.indices((len(rows), len(masks), len(background))).reshape(3, -1)
    both = pd.concat([rows, background], ignore_index=True)
    mixed = {
        name: cells.take(np.where(masks[mask, at], row, len(rows) + other)).reset_index(drop=True)
        for at, (name, cells) in enumerate(both.items())
    }
    worth = np.asarray(predict(pd.DataFrame(mixed)), dtype=float).reshape(len(rows), len(masks), -1).mean(axis=2)
    weights = [
        [(2 * has - 1) / width / math.comb(width - 1, each.sum() - has) for has in each.astype(int)] for each in masks
    ]
    return worth @ np.array(weights)


def assert_exact(model, table, predict, tolerance=2e-6, **asked):
    background, rows = table[:250], table[250:256]
    settled = settle(model, background, rows, jobs=1, **asked)
    assert not settled.margin.any()
    assert settled.values == pytest.approx(brute_force(predict, rows, background), abs=tolerance)


def chance(model, of=1):
    return lambda rows: model.predict_proba(rows)[:, of]


CLASSIFIERS = {
    "xgboost": (xgboost.XGBClassifier(**XGBOOST), TABLE),
    "xgboost dart": (xgboost.XGBClassifier(**XGBOOST, booster="dart", rate_drop=0.4), TABLE),
    "xgboost with 0 for a gap": (
        xgboost.XGBClassifier(**XGBOOST, missing=0, num_parallel_tree=2, gamma=1, tree_method="exact").set_params(
            enable_categorical=False
        ),
        NUMBERS.fillna(0),
    ),
    "lightgbm": (lightgbm.LGBMClassifier(**LIGHTGBM), TABLE),
    "lightgbm with 0 for a gap": (lightgbm.LGBMClassifier(**LIGHTGBM, zero_as_missing=True), TABLE),
    "lightgbm forest": (
        lightgbm.LGBMClassifier(**LIGHTGBM, boosting_type="rf", subsample=0.6, subsample_freq=1, use_missing=False),
        TABLE,
    ),
    "catboost": (catboost.CatBoostClassifier(**CROSSED), TEXTS),
    "catboost one-hot": (catboost.CatBoostClassifier(**CROSSED, one_hot_max_size=9, nan_mode="Max"), TEXTS),
    "catboost by depth": (catboost.CatBoostClassifier(**CROSSED, grow_policy="Depthwise"), TEXTS),
    "pipeline": (
        make_pipeline(
            make_column_transformer((OneHotEncoder(sparse_output=False), ["plan", "new"]), remainder="passthrough"),
            xgboost.XGBClassifier(**XGBOOST),
        ),
        TEXTS,
    ),
    "scikit-learn": (GradientBoostingClassifier(n_estimators=8), NUMBERS.fillna(1)),
    "scikit-learn histograms": (HistGradientBoostingClassifier(max_iter=8), NUMBERS),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize(
    ("target", "of"), [(TWO, 0), pytest.param(THREE, 2, marks=pytest.mark.slow)], ids=["two", "three"]
)
def test_probabilities_and_log_odds_are_exact(kind, target, of):
    model, table = CLASSIFIERS[kind]
    model = deepcopy(model).fit(table, target)
    assert_exact(model, table, chance(model, of), explain_class=of)
    assert_exact(model, table, lambda rows: logit(chance(model, of)(rows)), 1e-5, explain_class=of, output="log-odds")


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (xgboost.XGBRegressor(**XGBOOST), TABLE),
        (xgboost.XGBRegressor(**XGBOOST, objective="count:poisson"), TABLE),
        (lightgbm.LGBMRegressor(**LIGHTGBM, objective="tweedie"), TABLE),
        (lightgbm.LGBMRegressor(**LIGHTGBM, boosting_type="dart"), TABLE),
        (catboost.CatBoostRegressor(**CROSSED, simple_ctr=CTRS, combinations_ctr=CTRS), TEXTS),
        (catboost.CatBoostRegressor(**CATBOOST, loss_function="Poisson"), NUMBERS),
    ],
)
def test_regression_is_exact(model, table):
    assert_exact(model.fit(table, AMOUNT), table, model.predict)


def test_catboost_s_crossings_are_exact_for_unseen_categories_and_in_every_game():
    model = catboost.CatBoostClassifier(**CROSSED).fit(TEXTS, TWO)
    rows, background = TEXTS[:4].assign(plan=["a", "unseen", "b", "unseen"]), TEXTS[10:22]
    coding, (others, codes) = Coding.of(background, {"explain": rows})
    for output, predict in [("probability", chance(model)), ("log-odds", lambda mixed: logit(chance(model)(mixed)))]:
        predictor = as_predictor(model, coding, np.concatenate([others, codes]), 1, output)
        assert max(len(crossing.offsets) for crossing in predictor.ensemble.splitter.crossings) >= 3
        games = Games.of(predictor, codes, np.ones(4, int))
        truth = np.stack([brute_force(predict, rows, background[at : at + 1]) for at in range(12)], axis=2)
        assert games.pair_values(others, None) == pytest.approx(truth, abs=1e-7)
        own = np.array([truth[row, :, 3 * row : 3 * row + 3] for row in range(4)])
        assert games.own_pair_values(others.reshape(4, 3, -1), None) == pytest.approx(own, abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["probability", "log-odds"])
def test_shap_s_kernel_explainer_finds_the_same_values_in_our_game(output):
    model = lightgbm.LGBMClassifier(**LIGHTGBM, sigmoid=0.5).fit(TABLE, TWO)
    asked = {"explain": TABLE[:3], "background": TABLE[10:30], "seeds": 2, "settle_budget": 0, "output": output}
    link = logit if output == "log-odds" else np.asarray
    truth = brute_force(lambda rows: link(chance(model)(rows)), TABLE[:3], TABLE[10:30])
    for explainer in ("kernel", "replay"):
        audited = audit(model.booster_, TABLE, explainer=explainer, **asked)
        assert audited.values[0, 0] == pytest.approx(truth, abs=1e-8)
    assert audited.by_row["confidence"].to_numpy() == pytest.approx(model.predict_proba(TABLE[:3]).max(axis=1))


@pytest.mark.parametrize("target", [TWO, THREE], ids=["two", "three"])
def test_the_boosters_onnx_exports_are_exact(target, tmp_path):
    import onnx
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    table, types = NUMBERS.assign(age=NUMBERS["age"] * 10), [("rows", FloatTensorType([None, 5]))]
    model = xgboost.XGBClassifier(**XGBOOST).fit(table.to_numpy(), target)
    assert_exact(onnxmltools.convert_xgboost(model, initial_types=types), table, chance(model), explain_class=1)
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(table, target, categorical_feature=["zone"])
    assert_exact(onnxmltools.convert_lightgbm(model, initial_types=types), table, chance(model), explain_class=1)
    model = catboost.CatBoostClassifier(**CATBOOST).fit(table, target)
    model.save_model(tmp_path / "model.onnx", format="onnx")
    assert_exact(onnx.load(tmp_path / "model.onnx"), table, chance(model), explain_class=1)


@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMRegressor(**LIGHTGBM, linear_tree=True),
        lightgbm.LGBMRegressor(**LIGHTGBM, reg_sqrt=True),
        xgboost.XGBRegressor(n_estimators=5, booster="gblinear", n_jobs=1),
    ],
)
def test_what_is_no_sum_of_constant_leaves_behind_a_known_link_is_sampled(model):
    table = NUMBERS.fillna(1)
    settled = settle(model.fit(table, AMOUNT), table[:60], table[:3], budget=3000)
    assert settled.model_rows.all()
    assert (np.abs(settled.values - brute_force(model.predict, table[:3], table[:60])) <= settled.margin + 1e-6).all()


def test_a_probability_over_many_features_is_sampled_and_its_log_odds_are_solved():
    table = pd.DataFrame(RANDOM.normal(size=(300, 70)))
    model = xgboost.XGBClassifier(n_estimators=30, colsample_bynode=0.1, n_jobs=1).fit(table, table.sum(axis=1) > 0)
    assert settle(model, table, table[:2], budget=18_000).margin.any()
    solved, scores = settle(model, table, table[:2], output="log-odds"), model.predict(table, output_margin=True)
    assert not solved.margin.any()
    assert solved.values.sum(axis=1) == pytest.approx(scores[:2] - scores.mean(), abs=1e-5)


def test_without_the_remedy_the_estimand_gap_is_still_that_from_the_exact_values():
    model = lightgbm.LGBMClassifier(**LIGHTGBM).fit(TABLE, TWO)
    gaps = [
        audit(model, TABLE, rows=5, explainer="replay", settle_budget=budget).estimand_gap.value
        for budget in (0, 100_000)
    ]
    assert gaps[0] == pytest.approx(gaps[1])


def test_log_odds_of_other_models():
    table = NUMBERS.fillna(1)
    model = LogisticRegression().fit(table, TWO)
    model.coef_ *= 1000  # Its probabilities round to 0 and 1.
    audited = audit(model, table, explain=table[:3], background=table[:20], settle_budget=0, output="log-odds")
    assert audited.values[0, 0] == pytest.approx(model.coef_ * (table[:3] - table[:20].mean()).to_numpy())
    with pytest.raises(InputError, match="probability of 0 or 1"):
        settle(RandomForestClassifier(2, random_state=0).fit(table, TWO), table, table[:1], output="log-odds")
    with pytest.raises(InputError, match="no log-odds"):
        settle(xgboost.XGBRegressor(**XGBOOST).fit(table, AMOUNT), table, table[:1], output="log-odds")


def test_a_torch_module_is_explained_without_dropout_and_left_as_it_was():
    torch = pytest.importorskip("torch")
    module, table = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(5, 1)).train(), NUMBERS.fillna(1)
    audited = audit(module, table, explain=table[:3], background=table[:20], settle_budget=0)
    truth = module[1].weight.detach().numpy() * (table[:3] - table[:20].mean()).to_numpy()
    assert audited.values[0, 0] == pytest.approx(truth, abs=1e-5)
    assert module[0].training


def test_the_command_explains_a_booster_s_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = xgboost.XGBClassifier(**XGBOOST).fit(TABLE, TWO)
    model.save_model("model.ubj")
    TABLE.to_csv("train.csv", index=False)
    TABLE[:2].to_csv("rows.csv", index=False)
    cli("shap", "train.csv", "--model", "model.ubj", "--explain", "rows.csv", "--output", "log-odds", "--out", "out")
    reasons, truth = (
        pd.read_csv("out/reasons.csv"),
        brute_force(lambda rows: model.predict(rows, output_margin=True), TABLE[:2], TABLE),
    )
    assert reasons["shap"].tolist() == pytest.approx(
        truth[reasons["row"], TABLE.columns.get_indexer(reasons["feature"])], abs=1e-5
    )
