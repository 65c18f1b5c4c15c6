import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import datasets
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.models.margin import Checkpoints, descend, max_margin, measure_margin
from seatrial.models.margin.schemes import Nearby


def task(name):
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    if name == "digits":
        features, labels = features[np.isin(labels, (3, 8))], labels[np.isin(labels, (3, 8))] == 3
    return StandardScaler().fit_transform(features[:, features.std(axis=0) > 0]), labels == 0


def signed(features, labels):
    return np.column_stack([features, np.ones(len(features))]) * np.where(labels, 1, -1)[:, None]


def textbook_descent(rows, rate, steps, loss="logistic", start=None):
    path = [np.zeros(rows.shape[1]) if start is None else start]
    for _ in range(steps):
        margins = rows @ path[-1]
        path.append(path[-1] + rate * (expit(-margins) if loss == "logistic" else np.exp(-margins)) @ rows / len(rows))
    return np.array(path)


def cosine(path, direction):
    return path @ direction / np.linalg.norm(path, axis=-1)


def partly_separable():
    generator = np.random.default_rng(0)
    features, labels = generator.normal(size=(60, 5)), generator.random(60) < 0.5
    features[:, 3:] = 0
    features[:3, 3], features[2:6, 4], labels[:6] = [1, 2, 0.5], [1, 3, 2, 1], True
    return features, labels


@pytest.mark.parametrize("loss", ["logistic", "exponential"])
@pytest.mark.parametrize(
    "data",
    [task("wine"), task("breast_cancer"), partly_separable(), tuple(part[::30] for part in task("wine"))],
    ids=["wine", "cancer", "partial", "wide"],
)
@pytest.mark.filterwarnings("ignore:With as many columns")
def test_run_and_forecast_match_textbook_descent(data, loss):
    limit = max_margin(*data, scale=False, loss=loss)
    run = descend(limit, steps=1000)
    path = textbook_descent(signed(*data), run.learning_rate, 10_000, loss)
    within = run.steps < 10_000
    real = np.interp(run.steps[within], np.arange(1, 10_001), cosine(path[1:], limit.direction))
    assert (~run.observed[within]).sum() > 10
    assert run.alignment[within] == pytest.approx(real, abs=1e-4)
    assert run.coef[run.observed] == pytest.approx(path[run.steps[run.observed].astype(int), :-1], abs=1e-9)
    assert run.steps[-1] == pytest.approx(1e100)
    assert run.alignment[-1] > 0.999


def test_milestones_are_the_first_steps_that_reach_each_goal():
    data = task("iris")
    limit, rows = max_margin(*data), signed(*data)
    run = descend(limit, steps=300, levels=[0.9, 0.96, 1.0])
    path = textbook_descent(rows, run.learning_rate, 8000)[1:]
    early, late = (1 + np.flatnonzero(cosine(path, limit.direction) >= level)[0] for level in (0.9, 0.96))
    assert (run.milestones[0.9].steps, run.milestones[0.9].observed) == (early, True)
    assert (run.milestones[0.96].steps, run.milestones[0.96].observed) == (pytest.approx(late, rel=0.01), False)
    assert run.milestones[1.0].steps is None
    assert run.no_errors.steps == 1 + ((path @ rows.T).min(axis=1) > 0).argmax()


def test_descent_goes_on_from_given_weights():
    data = task("wine")
    limit, start = max_margin(*data, scale=False), np.linspace(-3, 3, 14)
    run = descend(limit, steps=50, start=(start[:-1], start[-1]), forecast=False)
    assert run.coef[-1] == pytest.approx(textbook_descent(signed(*data), run.learning_rate, 50, start=start)[-1, :-1])


def test_forecast_waits_for_large_weights_to_start_moving():
    # Only the row (1, 0) moves w_0, so exp(w_0) grows from exp(60) by rate / 3 a step.
    limit = max_margin([[1, 0], [0, -1], [5, 5]], [1, 0, 1], scale=False, intercept=False, loss="exponential")
    run = descend(limit, steps=10, learning_rate=0.01, start=([60, 90], 0))
    assert np.exp(run.coef[:, 0]) == pytest.approx(np.exp(60) + run.steps * 0.01 / 3, rel=1e-2)


def test_overlapping_classes_converge_to_the_minimiser():
    features, labels = datasets.load_iris(return_X_y=True)
    limit = max_margin(features[50:], labels[50:], scale=False)
    run = descend(limit, steps=100)
    assert run.coef[-1] == pytest.approx(limit.coef, rel=1e-5)
    assert run.no_errors.steps is None


@pytest.mark.parametrize("name", ["iris", "wine", "digits"])
def test_momentum_aligns_within_a_thousand_steps_and_keeps_its_guarantee(name):
    data = task(name)
    limit, radius = max_margin(*data), np.linalg.norm(signed(*data), axis=1).max()
    run = descend(limit, scheme="momentum", steps=1000)
    assert run.milestones[0.999].observed
    best, later = limit.margin.value / radius, run.steps + 1
    floor = best - 4 * (1 + np.log(len(data[1]))) * (1 + 2 * np.log(later)) / (best * later**2)
    assert floor[-1] > 0
    assert (run.margin / radius >= floor).all()


@pytest.mark.parametrize("scheme", ["normalised", "momentum"])
def test_remedies_on_many_rows_match_their_formulas(scheme):
    features = np.random.default_rng(0).normal(size=(12_000, 9))
    labels = features[:, 0] > 0
    rows, weights, carried = signed(features, labels), np.zeros(10), np.zeros(10)
    run = descend(max_margin(features, labels, scale=False), scheme=scheme, steps=400)
    for done in range(400):
        pull = softmax(-rows @ weights) @ rows
        carried = done / (done + 1) * (carried + pull) * (scheme == "momentum")
        weights = weights + (carried + pull) / (rows**2).sum(axis=1).max()
    assert run.coef[-1] == pytest.approx(weights[:-1], abs=1e-8)


def test_rows_left_out_never_pull():
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(20_000, 6))
    rows[:, 0] = np.abs(rows[:, 0])
    nearby, sizes = Nearby(rows), []
    for step in range(150):
        weights = 1.08**step * (np.eye(6)[0] + generator.normal(size=6) * generator.choice([1e-4, 0.03]))
        near, margins = nearby.at(weights)
        assert softmax(-margins) @ near == pytest.approx(softmax(-rows @ weights) @ rows, abs=1e-9)
        sizes.append(len(near))
    assert min(sizes) < len(rows) / 10


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.sampled_from(["logistic", "exponential"]))
def test_theorems_and_flows_hold_at_every_step(seed, loss):
    features = np.random.default_rng(seed).normal(size=(40, 3)) * [1, 2, 5]
    labels = features[:, 0] > np.median(features[:, 0])
    limit, rows = max_margin(features, labels, scale=False, loss=loss), signed(features, labels)
    run = descend(limit, steps=20, forecast=False)
    assert (run.alignment >= limit.margin.value / np.linalg.norm(rows, axis=1).max()).all()
    assert (run.alignment >= run.margin / limit.margin.value).all()
    assert run.alignment[0] == pytest.approx(cosine(rows.mean(axis=0), limit.direction))
    assert (np.diff(run.loss) < 0).all()
    path = textbook_descent(rows, run.learning_rate, 21, loss)[1:]
    moves, nudge = np.diff(path, axis=0), 1e-6
    assert run.radial**2 + (run.norm * run.turning) ** 2 == pytest.approx((moves**2).sum(axis=1))
    nudged = path[:-1] + nudge * moves
    assert run.radial == pytest.approx((np.linalg.norm(nudged, axis=1) - run.norm) / nudge, abs=1e-5)
    assert run.alignment_rate == pytest.approx((cosine(nudged, limit.direction) - run.alignment) / nudge, abs=1e-5)


@pytest.mark.filterwarnings("error")
def test_balanced_rows_never_move():
    run = descend(max_margin([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]), steps=5)
    assert np.isnan(run.alignment).all()
    assert run.milestones[0.5].steps is None


def test_bad_choices_are_explained():
    limit = max_margin(*task("breast_cancer"), loss="exponential")
    for choice in ({"steps": 0}, {"steps": 1.5}, {"scheme": "adam"}, {"learning_rate": 0}, {"levels": [99]}):
        with pytest.raises(InputError, match=next(iter(choice)).split("_")[0]):
            descend(limit, **choice)
    with pytest.warns(SeatrialWarning, match="oscillate"), pytest.raises(InputError, match="overflowed"):
        descend(limit, learning_rate=100)


def test_a_limit_a_run_and_a_study_show_their_reports(displayed):
    features, labels = task("iris")
    limit = max_margin(features, labels)
    assert displayed(limit).metrics["max_margin"].value == pytest.approx(0.5312187633)
    assert displayed(descend(limit, scheme="momentum", steps=100)).metrics["steps_to_align"].value == 75
    exact = Checkpoints([*limit.coef, limit.intercept])
    result = displayed(measure_margin(features, labels, weights=exact, test=(features, ~labels), steps=20))
    assert result.metrics["weights_margin_share"].value == pytest.approx(1)
    assert result.metrics["weights_test_error"].value == 1


def test_a_model_and_held_out_rows_are_matched_by_column_name():
    features, labels = datasets.load_iris(return_X_y=True, as_frame=True)
    labels, backwards = labels == 0, features.iloc[:, ::-1]
    model = make_pipeline(StandardScaler(), LinearSVC(C=1e4, tol=1e-9)).fit(features, labels)
    study = measure_margin(backwards, labels, model=model, test=(features, labels), scale=False, steps=10)
    assert study.scores[-1].alignment == pytest.approx(1, abs=1e-5)
    assert study.report().metrics["weights_test_error"].value == 0


def test_weights_may_be_a_plain_array_and_need_a_step_each():
    features, labels = [[-2.0], [-1.0], [1.0], [2.0]], [0, 0, 1, 1]
    assert measure_margin(features, labels, weights=np.array([2.0, 0]), steps=5).scores[0].alignment == pytest.approx(1)
    with pytest.raises(InputError, match="3 steps for 2 checkpoints"):
        measure_margin(features, labels, weights=Checkpoints(np.ones((2, 2)), np.arange(3)))
