import cvxpy as cp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.models.margin import Tracker, max_margin

CANCER = datasets.load_breast_cancer(return_X_y=True)
IRIS = datasets.load_iris(return_X_y=True)
pytestmark = pytest.mark.filterwarnings("ignore:With as many columns")


def signed(features, labels, scale=True, intercept=True):
    points = StandardScaler().fit_transform(features) if scale else np.asarray(features, dtype=float)
    points = np.column_stack([points, np.ones(len(points))]) if intercept else points
    return points * np.where(labels == labels.max(), 1, -1)[:, None]


def solver_margin(rows):
    weights = cp.Variable(rows.shape[1])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(weights)), [rows @ weights >= 1])
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return 1 / np.linalg.norm(weights.value)


def separable_by_linear_program(rows):
    count, width = rows.shape
    gains, bounds = np.r_[np.zeros(width), -np.ones(count)], [(None, None)] * width + [(0, 1)] * count
    return np.flatnonzero(linprog(gains, np.c_[-rows, np.eye(count)], np.zeros(count), bounds=bounds).x[width:] > 0.5)


def planted(count, width, seed=0):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(count, width))
    scores = features @ generator.normal(size=width)
    return features, scores > np.median(scores)


@pytest.mark.parametrize("data", [CANCER, planted(3000, 8), planted(20, 60)], ids=["cancer", "many rows", "wide"])
def test_margin_equals_the_quadratic_programs(data):
    limit, rows = max_margin(*data), signed(*data)
    assert limit.margin.value == pytest.approx(solver_margin(rows), rel=1e-8)
    assert limit.margin.low <= (rows @ limit.direction).min() <= limit.margin.high < limit.margin.low + 1e-11
    assert limit.support_weights @ rows[limit.support] == pytest.approx(limit.margin.value * limit.direction, abs=1e-12)
    scores = (data[0] @ limit.coef + limit.intercept) * np.where(data[1], 1, -1)
    assert scores[limit.support] == pytest.approx(1)


def test_breast_cancer_is_separable_even_in_its_own_units():
    assert max_margin(*CANCER).margin.value == pytest.approx(0.0013925173, abs=1e-10)
    margin = max_margin(*CANCER, scale=False).margin
    assert 4.13706e-5 < margin.low <= margin.high < 4.13708e-5


def test_three_points_by_hand():
    limit = max_margin([[1.5, 2.5], [2.5, 1.5], [2.5, 2.5]], ["in", "in", "out"], positive="in", scale=False)
    assert limit.direction == pytest.approx(np.array([-2, -2, 9]) / 89**0.5)
    assert limit.margin.low <= 89**-0.5 <= limit.margin.high


@given(st.integers(0, 10_000), st.sampled_from([1e-30, 1.0, 1e30]))
def test_margin_ignores_copies_and_rotation_and_follows_the_scale(seed, factor):
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(30, 4))
    labels, rotation = features[:, 0] > 0, np.linalg.qr(generator.normal(size=(4, 4)))[0]
    moved = max_margin(np.tile(features @ rotation * factor, (2, 1)), np.tile(labels, 2), scale=False, intercept=False)
    assert moved.margin.value / factor == pytest.approx(
        max_margin(features, labels, scale=False, intercept=False).margin.value, rel=1e-9
    )


@given(st.integers(0, 10_000), st.sampled_from([0.05, 0.5]), st.booleans(), st.booleans())
def test_separable_rows_are_the_linear_programs_on_degenerate_data(seed, density, scale, intercept):
    generator = np.random.default_rng(seed)
    features = (generator.random((generator.integers(6, 60), generator.integers(2, 14))) < density) * 1.0
    labels = features @ generator.normal(size=features.shape[1]) + generator.normal(size=len(features)) / 2 > 0
    assume(labels.any() and not labels.all() and features.any())
    limit, rows = (
        max_margin(features, labels, scale=scale, intercept=intercept),
        signed(features, labels, scale, intercept),
    )
    assert limit.separable_rows.tolist() == separable_by_linear_program(rows).tolist()
    assert limit.conflict_weights @ rows[limit.conflict] == pytest.approx(0, abs=1e-12)
    assert limit.conflict_weights.sum() == pytest.approx(0 if limit.separability == "complete" else 1)


@pytest.mark.parametrize("loss", ["logistic", "exponential"])
def test_overlapping_classes_get_a_proof_and_the_finite_minimiser(loss):
    features, labels = IRIS[0][50:], IRIS[1][50:]
    limit, rows = max_margin(features, labels, loss=loss), signed(features, labels)
    assert (limit.separability, limit.margin.value, len(limit.conflict)) == ("none", 0, 6)
    assert not len(separable_by_linear_program(rows[limit.conflict]))
    value = (lambda margins: np.logaddexp(0, -margins)) if loss == "logistic" else (lambda margins: np.exp(-margins))
    best = minimize(lambda weights: value(rows @ weights).sum(), np.zeros(5), jac="3-point", tol=1e-10).x
    assert np.abs(features @ limit.coef + limit.intercept) == pytest.approx(np.abs(rows @ best), abs=1e-4)


def test_partial_limit_is_the_max_margin_direction_that_leaves_the_other_rows_on_the_boundary():
    features, digits = datasets.load_digits(return_X_y=True)
    limit = max_margin(features, digits, positive=8)
    assert (limit.separability, len(limit.separable_rows)) == ("partial", 108)
    rows = signed(features[:, features.std(axis=0) > 0], digits == 8)
    others = np.delete(rows, limit.separable_rows, axis=0)
    assert others @ limit.direction == pytest.approx(0, abs=1e-9)
    free = np.linalg.svd(others, full_matrices=False)[2][np.linalg.matrix_rank(others) :]
    split_off = rows[limit.separable_rows]
    assert (split_off @ limit.direction).min() == pytest.approx(solver_margin(split_off @ free.T), rel=1e-7)


def test_a_margin_lost_in_the_units_is_not_called_an_overlap():
    features = [[1e15, 0.001], [-7e14, 0.001], [9e14, -0.001], [-1e15, -0.001]]
    with pytest.raises(InputError, match="Standardise"):
        max_margin(features, [1, 1, 0, 0], scale=False)
    assert max_margin(features, [1, 1, 0, 0]).margin.value == pytest.approx(1)


def test_score_is_the_geometry_of_a_model_trained_on_standardised_columns():
    features, labels = IRIS[0], IRIS[1] == 0
    scaler = StandardScaler().fit(features)
    model = LogisticRegression().fit(scaler.transform(features), labels)
    weights, limit = np.append(model.coef_, model.intercept_), max_margin(features, labels)
    coef = model.coef_[0] / scaler.scale_
    score = limit.score(coef, model.intercept_ - coef @ scaler.mean_)
    assert score.alignment == pytest.approx(weights @ limit.direction / np.linalg.norm(weights))
    assert score.margin == pytest.approx((signed(features, labels) @ weights).min() / np.linalg.norm(weights))
    assert limit.score(limit.coef, limit.intercept).margin_share == pytest.approx(1)


def test_tracker_reads_arrays_and_estimators_whichever_class_is_positive():
    features, labels = IRIS[0], IRIS[1] == 0
    model = LinearSVC(C=1e4, tol=1e-9).fit(
        features, labels
    )  # It penalises the intercept too, so it tends to our limit.
    for positive in (True, False):
        tracker = Tracker(max_margin(features, labels, positive=positive, scale=False))
        assert np.isnan(tracker.update(np.zeros(4)).alignment)
        assert tracker.update(model, step=40).alignment == pytest.approx(1, abs=1e-6)
        assert (list(tracker.history), tracker.steps_to(0.99)) == ([1, 40], 40)
    with pytest.raises(InputError, match="once it is fitted"):
        tracker.update(LinearSVC())


@pytest.mark.slow
def test_tracker_reads_torch_layers_of_one_and_two_outputs():
    torch = pytest.importorskip("torch")
    limit = max_margin(torch.tensor(IRIS[0]), torch.tensor(IRIS[1] == 0))
    for outputs in (1, 2):
        layer = torch.nn.Linear(4, outputs)
        with torch.no_grad():
            layer.weight.fill_(0.5 * (outputs - 1))[-1] += torch.tensor(limit.coef)
            layer.bias.fill_(0.5 * (outputs - 1))[-1] += limit.intercept
        assert Tracker(limit).update(layer).margin_share == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("features", "labels", "choices", "message"),
    [
        ([[1], [2]], [1, 1], {}, "two classes"),
        ([[1], [2], [3]], [0, 1, 2], {}, "Choose `positive`"),
        ([[1], [2]], [0, 1], {"positive": "1"}, "no row is '1'"),
        ([[1], [2]], [0, np.nan], {}, "missing"),
        ([[1], [2]], ["a", None], {}, "missing"),
        ([[1], [2]], [0, 1, 1], {}, "one label for each row"),
        ([[1], [np.nan]], [0, 1], {}, "row 1, column 0"),
        ([[0.1], [0.1], [0.1]], [0, 1, 1], {}, "constant"),
        ([[1e200], [2]], [0, 1], {}, "units"),
        ([[1], [2]], [0, 1], {"loss": "logistc"}, 'Did you mean "logistic"'),
    ],
)
def test_bad_input_is_explained(features, labels, choices, message):
    with pytest.raises(InputError, match=message):
        max_margin(features, labels, **choices)


def test_weights_that_do_not_fit_the_geometry_are_refused():
    limit = max_margin([[1, 0], [-1, 0], [2, 1]], [1, 0, 1], scale=False, intercept=False)
    with pytest.raises(InputError, match="expected 2 coefficients"):
        limit.score([1, 2, 3])
    with pytest.raises(InputError, match="there is an intercept"):
        limit.score([1, 2], 0.5)


def test_wide_data_is_flagged():
    with pytest.warns(SeatrialWarning, match="almost any labels"):
        max_margin(*planted(5, 9))


def test_a_column_too_small_to_square_is_not_taken_for_constant():
    rows, labels = np.array([[1, 1], [1, 3], [2, 1], [2, 3]]), [0, 1, 0, 1]
    assert max_margin(rows * [1, 1e-90], labels).margin.value == pytest.approx(1)
    with pytest.raises(InputError, match=r"column 1 .* less than 1e-100"):
        max_margin(rows * [1, 1e-170], labels)
