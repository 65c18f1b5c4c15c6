"""The explainers, backgrounds and remedy, against Shapley values from enumerating every coalition."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import comb
from sklearn import compose, decomposition, ensemble, impute, preprocessing
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.models.shap import audit, settle
from seatrial.models.shap.backgrounds import Background, Population
from seatrial.models.shap.coding import Coding
from seatrial.models.shap.game import Games
from seatrial.models.shap.predictor import as_predictor
from seatrial.models.shap.reruns import rerun

NORMAL = np.random.default_rng(0).normal(size=(600, 6))
WEIGHTS = np.array([1.0, -1.2, 0.8, 1.1, 0.9, 0.2])


def linear(rows):
    return rows @ WEIGHTS


def tangled(rows):
    return np.tanh(rows @ WEIGHTS / 2) + rows[:, 0] * rows[:, 1] * (rows[:, 2] > 0) / 2


def enumerated(function, row, background, weights=None):
    """The definition. `row` and `background` are arrays, or a one-row frame and a frame."""
    width, size = background.shape[1], len(background)
    sets = np.array(list(itertools.product([False, True], repeat=width)))
    masks, tiled = sets.repeat(size, axis=0), np.tile(np.arange(size), len(sets))
    if isinstance(background, pd.DataFrame):
        both = pd.concat([background, row])
        picks = np.where(masks.T, size, tiled)
        mixed = pd.DataFrame({name: both[name].array[pick] for name, pick in zip(both, picks, strict=True)})
    else:
        mixed = np.where(masks, row, background[tiled])
    worth = np.average(function(mixed).reshape(len(sets), size), axis=1, weights=weights)
    before = sets.sum(axis=1, keepdims=True) - sets
    return worth @ (np.where(sets, 1, -1) / (width * comb(width - 1, before)))


def games_of(model, data, rows, wanted=None):
    coding, (codes,) = Coding.of(data, {})
    predictor = as_predictor(model, coding, codes, 1)
    return Games.of(predictor, codes[rows], predictor.outputs_for(predictor(codes[rows]), wanted)), codes


@pytest.fixture(scope="module")
def loans():
    generator = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "income": np.where(generator.random(120) < 0.2, np.nan, generator.normal(size=120)),
            "job": pd.array(generator.choice(["a", "b", "c", None], 120), dtype="str"),
            "age": generator.integers(20, 70, 120),
            "town": pd.Categorical(generator.choice(["north", "south"], 120)),
            "owner": generator.random(120) < 0.5,
        }
    )
    risk = table["income"].fillna(2) + (table["job"] == "a") * table["age"] / 30 + table["owner"]
    return table, np.array(["low", "middle", "high"])[np.digitize(risk, [0.5, 2])]


def encoded(*steps):
    columns = compose.make_column_transformer((preprocessing.OneHotEncoder(), ["job", "town"]), remainder="passthrough")
    return make_pipeline(columns, *steps)


def test_a_forest_behind_an_encoder_is_solved_exactly(loans):
    table, risk = loans
    model = encoded(ensemble.RandomForestClassifier(4, random_state=0)).fit(table, risk)
    found = settle(model, table, table[:4], k=2)
    for place, predicted in enumerate(model.predict_proba(table[:4]).argmax(axis=1)):
        truth = enumerated(lambda rows, c=predicted: model.predict_proba(rows)[:, c], table[place : place + 1], table)
        assert found.values[place] == pytest.approx(truth, abs=1e-12)
    assert not found.model_rows.any()


@given(seed=st.integers(0, 1000), boosted=st.booleans(), coarse=st.booleans())
def test_tree_kernels_agree_with_enumeration(seed, boosted, coarse):
    generator = np.random.default_rng(seed)
    # Neighbouring float32 values put thresholds where rounding them the wrong way shows.
    data = 1 + generator.integers(5, size=(30, 4)) * (1.0 if coarse else 2.0**-23 * 3)
    if boosted:
        model = ensemble.GradientBoostingRegressor(n_estimators=2, random_state=seed)
    else:
        data[generator.random(data.shape) < 0.15] = np.nan
        model = DecisionTreeRegressor(random_state=seed)
    games, codes = games_of(model.fit(data, generator.normal(size=30)), data, [0])
    assert games.model.trees is not None
    truth, weights = enumerated(model.predict, data[0], data), generator.dirichlet(np.ones(30))
    assert games.exact_values(codes)[0] == pytest.approx(truth, abs=1e-12)
    weighted = enumerated(model.predict, data[0], data, weights)
    assert games.pair_values(codes, generator)[0] @ weights == pytest.approx(weighted, abs=1e-12)
    assert rerun(games, "kernel", Background(codes, weights), 100, 0)[0] == pytest.approx(weighted, abs=1e-9)


def test_paths_too_long_to_tally_give_the_same_values():
    data = np.vstack([np.eye(24), np.zeros(24)])
    games, codes = games_of(DecisionTreeRegressor().fit(data, 1.5 ** -np.arange(25)), data, [3, 24])
    assert games.model.trees.most_slots > 16
    assert games.exact_values(codes) == pytest.approx(games.pair_values(codes, None).mean(axis=2))


@pytest.mark.parametrize("mixing", [decomposition.PCA(4), preprocessing.PolynomialFeatures()], ids=type)
def test_steps_that_mix_columns_stay_inside_the_game(loans, mixing):
    table, risk = loans
    model = encoded(impute.SimpleImputer(), preprocessing.StandardScaler(), mixing, LogisticRegression())
    games, codes = games_of(model.fit(table, risk), table, [0], "low")
    truth = enumerated(lambda rows: model.predict_proba(rows)[:, 1], table[:1], table[:20])
    assert rerun(games, "kernel", Background.even(codes[:20]), 100, 0)[0] == pytest.approx(truth, abs=1e-9)


def test_a_function_gets_the_table_with_its_names_and_types(loans):
    table, seen = loans[0].assign(rooms=pd.array([1, None, 3] * 40, dtype="Int64")), []

    def model(rows):
        seen.append(rows.dtypes)
        return rows["job"].isna() * 5.0 + rows["rooms"].isna() * 3.0 + rows["owner"]

    row = table[table["job"].isna() & table["rooms"].isna()][:1]
    reasons = settle(model, table, row, k=2).reasons
    assert reasons[["row", "feature"]].values.tolist() == [[row.index[0], "job"], [row.index[0], "rooms"]]
    assert all(dtypes.equals(table.dtypes) for dtypes in seen)


@given(seed=st.integers(0, 1000))
def test_walks_add_up_and_are_exact_for_pairwise_interactions(seed):
    generator = np.random.default_rng(seed)
    data, coupling = generator.integers(3, size=(8, 6)).astype(float), generator.normal(size=(6, 6))

    def quadratic(rows):
        return (rows @ coupling * rows).sum(axis=1)

    games, codes = games_of(quadratic, data, [0])
    assert games.pair_values(codes, generator)[0].mean(axis=1) == pytest.approx(enumerated(quadratic, data[0], data))
    walked = games_of(tangled, data, [0])[0].pair_values(codes, generator)[0]
    assert walked.sum(axis=0) == pytest.approx(tangled(data[:1]) - tangled(data))


def test_a_kernel_rerun_is_what_shap_gives_and_leaves_the_global_state_alone():
    import shap

    data = np.random.default_rng(2).normal(size=(20, 13))
    data[:, 4] = 1

    def model(rows):
        return np.tanh(rows.sum(axis=1))

    np.random.seed(7)  # noqa: NPY002
    theirs = shap.KernelExplainer(model, data).shap_values(data[0], nsamples=200, l1_reg=False)
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    games, codes = games_of(model, data, [0, 1])
    assert rerun(games, "kernel", Background.even(codes), 200, 7)[0] == pytest.approx(theirs)
    rerun(games, "kernel", Background.even(codes), 200, 8)
    assert np.array_equal(np.random.get_state()[1], before)  # noqa: NPY002


@pytest.mark.parametrize("kind", [ensemble.RandomForestClassifier, ensemble.GradientBoostingRegressor])
def test_the_tree_explainer_keeps_a_background_of_over_100_rows(kind):
    data = np.rint(NORMAL[:150] * 10)  # shap rounds thresholds to float32, which whole numbers survive.
    model = kind(n_estimators=3, max_depth=3, random_state=0).fit(data, linear(data) > 0)
    games, codes = games_of(model, data, [0, 1])
    assert rerun(games, "tree", Background.even(codes), 0, 0) == pytest.approx(games.exact_values(codes), abs=1e-6)


@pytest.mark.parametrize("settings", [{"loss": "poisson"}, {"categorical_features": [1]}])
def test_the_tree_explainer_is_refused_where_it_would_explain_another_model(settings):
    data = np.column_stack([NORMAL[:, 0], np.arange(600) % 5])
    model = ensemble.HistGradientBoostingRegressor(max_iter=5, **settings).fit(data, 50 + 30 * (data[:, 1] % 2))
    games, codes = games_of(model, data, [0, 1])
    with pytest.raises(InputError, match="does not add up"):
        rerun(games, "tree", Background.even(codes[:20]), 0, 0)


def test_a_tree_that_would_crash_the_tree_explainer_is_refused():
    data = np.arange(34_000.0).reshape(-1, 2)
    games, codes = games_of(DecisionTreeRegressor().fit(data, data[:, 0]), data, [0, 1])
    with pytest.raises(InputError, match="33,999 nodes"):
        rerun(games, "tree", Background.even(codes[-20:]), 0, 0)


@pytest.mark.slow
def test_the_permutation_explainer_gives_a_linear_model_its_closed_form():
    found = audit(linear, NORMAL, explain=NORMAL[:3], background=NORMAL[:9], explainer="permutation", coalitions=26)
    assert found.values[0, 0] == pytest.approx(WEIGHTS * (NORMAL[:3] - NORMAL[:9].mean(axis=0)))


@pytest.mark.parametrize("size", [300, 600], ids=["whole", "herded"])
def test_replay_has_the_spread_of_exact_reruns(size):
    data = NORMAL[:size]
    found = audit(tangled, data, explain=data[:3], background_size=60, seeds=400, settle_budget=0)
    singles = np.array([[enumerated(tangled, row, other[None]) for other in data] for row in data[:3]])
    variance = singles.var(axis=1).sum() / 60 * (1 - 60 / size)
    assert found.explainer == "replay"
    assert found.values[0].var(axis=0).sum() == pytest.approx(variance, rel=0.12)


def test_the_shrinking_removes_the_noise_of_the_walks():
    data = np.random.default_rng(4).choice([-1.0, 1.0], size=(256, 4))
    found = audit(
        lambda rows: rows.prod(axis=1), data, explain=data[:1], k=1, seeds=500, explainer="replay", settle_budget=0
    )
    singles = np.array([enumerated(lambda rows: rows.prod(axis=1), data[0], other[None]) for other in data])
    # Walk noise is twice the true variance here; the tolerance covers estimating it from 64 walks.
    assert found.values[0].var(axis=0).sum() == pytest.approx(
        singles.var(axis=0).sum() * (1 - 100 / 256) / 100, rel=0.5
    )


def test_a_random_background_has_the_textbook_error_on_a_linear_model():
    found = audit(linear, NORMAL, explain=NORMAL[:30], background_size=50, seeds=300, settle_budget=0)
    truth = WEIGHTS * (NORMAL[:30] - NORMAL.mean(axis=0))
    variance = (WEIGHTS**2 * NORMAL.var(axis=0)).sum() / 50 * (1 - 50 / 600)
    assert found.estimand_gap.value == pytest.approx(np.sqrt(variance / (truth**2).sum(axis=1).mean()), rel=0.1)
    assert found.sizes["estimand_gap"][:-1].is_monotonic_decreasing
    assert found.sizes.iloc[-1][["size", "top_k_jaccard"]].tolist() == [600, 1]


def test_herding_and_thinning_beat_a_random_background():
    found = audit(linear, NORMAL, rows=10, background_size=32, seeds=6, compare_backgrounds=True, settle_budget=0)
    gap = found.backgrounds.set_index("background")["estimand_gap"]
    assert max(gap["herding"], gap["cte"]) < gap["random"] / 2
    assert len(np.unique(found.herded, axis=0)) == 32


def test_kmeans_centres_hold_only_values_that_occur(loans):
    coding, (codes,) = Coding.of(loans[0], {})
    centres = Population(coding, codes, codes[:, 2:3]).draw("kmeans", 10, np.random.default_rng(0))
    assert all(cells.isin(loans[0][name]).all() for name, cells in coding.frame(centres.codes).items())
    assert centres.weights.sum() == pytest.approx(1)
    assert centres.weights @ centres.codes[:, 2] == pytest.approx(codes[:, 2].mean(), abs=1)


def test_a_stratified_background_takes_one_row_from_each_slice_of_predictions():
    coding, (codes,) = Coding.of(NORMAL, {})
    drawn = Population(coding, codes, codes[:, :1]).draw("stratified", 60, np.random.default_rng(0))
    assert (np.searchsorted(np.sort(codes[:, 0]), drawn.codes[:, 0]) // 10).tolist() == list(range(60))


def test_a_network_of_64_features_switches_to_real_reruns():
    pixels, digits = load_digits(return_X_y=True)
    model = MLPClassifier((32,), tol=0.05, learning_rate_init=0.02, random_state=0).fit(pixels / 16, digits > 4)
    found = audit(model, pixels[:200] / 16, rows=2, seeds=2, settle_budget=0)
    assert (found.explainer, found.coalition_share > 0.1) == ("kernel", True)


def test_settled_sets_are_right_and_intervals_hold_the_truth():
    rows, calls = NORMAL[:40], []
    found = settle(lambda mixed: calls.append(len(mixed)) or tangled(mixed), NORMAL, rows, budget=20_000)
    truth = np.array([enumerated(tangled, row, NORMAL) for row in rows])
    ours, theirs = (np.sort(np.argsort(-np.abs(each))[:, :3]) for each in (found.values, truth))
    assert (ours == theirs)[found.is_settled].all()
    assert found.share.value > 0.7
    assert (np.abs(found.values - truth) <= found.margin).mean() > 0.98
    assert found.model_rows.max() <= 20_000
    # Beyond the samples, the model sees the data, the rows and 256 mixes that check it.
    assert sum(calls) == found.model_rows.sum() + 600 + 40 + 256


def test_exchangeable_features_are_tied_and_the_rest_is_certain():
    data = np.vstack([NORMAL[:, :4], NORMAL[:, [0, 2, 1, 3]]])
    found = settle(lambda rows: rows @ [9, 2, 2, 0.1], data, [[2, 2, 2, 2]], k=2, budget=10_000)
    assert dict(found.reasons[["feature", "status"]].values) == {0: "certain", 1: "tied", 2: "tied"}
    assert found.share.value == 0


@pytest.mark.parametrize("name", ["forest", "boosting", "mlp", "linear"])
def test_named_learners_take_text_and_gaps_and_hold_the_rows_out(loans, name):
    table, risk = loans
    found = audit(name, table, risk == "high", rows=4, models=2, seeds=4, refit="bootstrap", background_size=10, k=2)
    assert found.values.shape == (2, 4, 4, 5)
    assert 0 < found.stability.explainer_share.value < 1
    rows, rest = table.loc[found.by_row.index], table.drop(found.by_row.index)
    chance = found.models[0].predict_proba(pd.concat([rows, rest]))[:, 1]
    slack = found.settled.margin.sum(axis=1) + 1e-12
    assert (np.abs(found.settled.values.sum(axis=1) - chance[:4] + chance[4:].mean()) <= slack).all()


def test_a_seedless_learner_has_no_model_variance():
    with pytest.warns(SeatrialWarning, match="same model"):
        found = audit("linear", NORMAL, linear(NORMAL), rows=3, models=2, seeds=3, settle_budget=0)
    assert found.stability.explainer_share is None


@pytest.mark.parametrize("model", [ensemble.ExtraTreesRegressor(3, max_depth=4), MLPClassifier((4,), tol=1)], ids=type)
def test_the_result_does_not_depend_on_the_workers(model):
    one, two = (
        audit(model, NORMAL, NORMAL[:, 0] > 0, rows=30, models=2, seeds=4, settle_budget=3000, jobs=n) for n in (1, 2)
    )
    assert np.array_equal(one.values, two.values)
    assert np.array_equal(one.settled.values, two.settled.values)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "forrest", "target": NORMAL[:, 0]}, 'Did you mean "forest"'),
        ({"model": "forest"}, "needs the target"),
        ({"model": "forest", "target": [1, 2]}, "expected 600 values"),
        ({"model": "forest", "target": np.ones(600)}, "in every row"),
        ({"model": 3}, "cannot predict"),
        ({"model": lambda rows: rows[:2, 0]}, "one output a row"),
        ({"model": lambda rows: rows[:, 0] * np.nan}, "NaN"),
        ({"data": NORMAL[:, :1]}, "one feature"),
        ({"data": NORMAL[:5]}, "only 5 rows"),
        ({"data": np.zeros((20, 501))}, "over the limit"),
        ({"data": np.where(NORMAL > 3, np.inf, NORMAL)}, "infinity"),
        ({"explain": NORMAL[:3, :4]}, "no column"),
        ({"background": "herded"}, 'Did you mean "herding"'),
        ({"explainer": "tree"}, "explainer='kernel'"),
        ({"explain_class": "yes"}, "no class"),
        ({"refit": "seeds"}, "can be refitted"),
        ({"rows": NORMAL[:3]}, "whole number"),
        ({"settle_budget": 10}, "1,536 or more"),
        ({"k": 0}, "k must be"),
        ({"background": None}, "unknown background"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        audit(**{"model": linear, "data": NORMAL} | change)


def test_an_audit_its_runs_and_its_settled_reasons_show_their_reports(displayed):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), index=["ada", "bo"] * 30)
    model = lambda rows: rows @ np.array([0.0, 5.0, 0.0])  # noqa: E731
    audited = audit(model, data, groups=data.index, k=1, rows=6, seeds=3, explainer="replay", background_size=60)
    result = displayed(audited)
    assert list(result.metrics["top_k_jaccard"].items.values()) == [1] * 6
    assert sum(result.tables["groups"].column("rows")) == 6
    assert not result.tables["rows"].shareable
    assert displayed(audited.stability).metrics["top_k_changed"].value == 0
    assert displayed(audited.settled).tables["reasons"].column("feature")[0] == 1
