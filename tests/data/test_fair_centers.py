import itertools
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances
from sklearn.utils.estimator_checks import check_estimator

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.data.fair_centers import FairCenters, bound

# The haversine formula and the chord agree to about 1e-8 near antipodes; the factor 3 is reached exactly.
ROUNDING = 1e-7


def distances(clients, suppliers, metric="euclidean"):
    if metric == "haversine":
        return 6371.0088 * haversine_distances(np.radians(clients), np.radians(suppliers))
    if metric == "angular":  # Kahan's formula, which is precise at 0 and at pi.
        first, second = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (clients, suppliers))
        return 2 * np.arctan2(cdist(first, second), cdist(first, -second))
    return cdist(
        clients, suppliers, {"manhattan": "cityblock", "l1": "cityblock", "l2": "euclidean"}.get(metric, metric)
    )


def at_most(left, right):
    return left <= right * (1 + ROUNDING) + 1e-9


def streamed(estimator, points, groups, clients=None, size=3):
    def pieces(rows):
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    return estimator.fit_stream(
        lambda: zip(pieces(points), pieces(groups), strict=True),
        clients=None if clients is None else lambda: pieces(clients),
    )


def keeps(bounds, groups):
    return all(low <= (groups[:, column] == label).sum() <= high for (column, label), (low, high) in bounds.items())


def check_tiny_case(seed):
    """Points on a grid have ties and copies. Returns whether the bounds could be met."""
    rng = np.random.default_rng(seed)
    metric, on_grid = rng.choice(["euclidean", "manhattan", "angular", "haversine"]), rng.random() < 0.5

    width = rng.integers(1, 6)

    def cloud(rows):
        if metric == "angular":  # The grid has parallel and opposite rows of unequal lengths.
            return rng.choice([-2.0, -1, 1, 3], (rows, width)) if on_grid else rng.normal(size=(rows, width))
        return (rng.integers(-2, 3, (rows, 2)) if on_grid else rng.uniform(-2, 2, (rows, 2))) * (40.0, 80.0)

    suppliers = cloud(rng.integers(1, 11))
    clients = cloud(rng.integers(1, 25)) if rng.random() < 0.5 else None
    groups, k = (
        rng.integers(3, size=(len(suppliers), rng.choice([1, 1, 2, 3]))),
        rng.integers(min(5, len(suppliers))) + 1,
    )
    bounds = {}
    for column, labels in enumerate(groups.T):
        for label in np.unique(labels):
            low = rng.choice([0, 0, 0, 1, 1, 2])
            bounds[column, label] = low, low + rng.integers(4)
    table = distances(suppliers if clients is None else clients, suppliers, metric)
    radii = {rows: table[:, rows].min(axis=1).max() for rows in itertools.combinations(range(len(suppliers)), k)}
    fair = [radius for rows, radius in radii.items() if keeps(bounds, groups[list(rows)])]
    for effort, stream in itertools.product((0, 0.5), (False, True)):
        fit = FairCenters(k, bounds=bounds, metric=metric, scale=False, effort=effort, n_init=1, random_state=seed)
        try:
            streamed(fit, suppliers, groups, clients) if stream else fit.fit(suppliers, groups=groups, clients=clients)
        except InputError as error:
            if fair or "cannot be met" not in str(error):
                raise
            continue
        assert keeps(bounds, groups[fit.center_indices_])
        assert fit.radius_ == pytest.approx(radii[tuple(fit.center_indices_)], rel=ROUNDING, abs=1e-9)
        assert at_most(fit.lower_bound_, min(fair))
        assert at_most(fit.radius_, (3.3 if stream else 3) * fit.lower_bound_)
        assert at_most(min(radii.values()), fit.unconstrained_radius_)
        if min(radii.values()) > 1e-9:
            assert at_most(fit.price_of_fairness_.low, min(fair) / min(radii.values()))
            assert at_most(min(fair) / min(radii.values()), fit.price_of_fairness_.high)
    return bool(fair)


@given(st.integers(0, 2**31))
def test_guarantees_hold_against_brute_force(seed):
    check_tiny_case(seed)


@pytest.mark.slow
def test_guarantees_hold_on_a_thousand_cases():
    assert 300 < sum(map(check_tiny_case, range(1000))) < 900


def test_angles_ignore_the_lengths_of_rows_in_memory_and_in_a_stream():
    points, groups = population(300)
    stretched = points * 10.0 ** np.random.default_rng(1).integers(-200, 200, (300, 1))
    for fit in (
        FairCenters(6, metric="angular", effort=0.1).fit(stretched, groups=groups),
        streamed(FairCenters(6, metric="angular"), stretched, groups, size=70),
    ):
        angles = distances(points, points[fit.center_indices_], "angular")
        assert fit.transform(points) == pytest.approx(angles)
        assert fit.radius_ == pytest.approx(angles.min(axis=1).max())
        assert fit.report().metrics["radius"].unit == "rad"
    stretched[200] = 0
    with pytest.raises(InputError, match="X, row 200: a zero vector has no angle"):
        streamed(FairCenters(6, metric="angular"), stretched, groups, size=70)


def population(rows, seed=0, columns=1):
    """Groups that depend on place, so that the bounds cost distance."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(rows, 3))
    return points, np.digitize(points[:, :columns] + 0.3 * rng.normal(size=(rows, columns)), [-0.5, 0.8])


def coverable(table, radius, groups, bounds, k):
    rules = [LinearConstraint(table <= radius, 1), LinearConstraint(np.ones(len(groups)), k, k)]
    rules += [LinearConstraint(groups[:, column] == label, *ends) for (column, label), ends in bounds.items()]
    return milp(np.zeros(len(groups)), constraints=rules, integrality=1, bounds=Bounds(0, 1)).status == 0


@pytest.mark.parametrize("columns", [1, 2])
def test_polish_reaches_the_integer_programs_optimum_under_tight_bounds(columns):
    points, groups = population(120, columns=columns)
    bounds = {(column, label): (n, n) for column in range(columns) for label, n in enumerate((3, 1, 2))}
    fit = FairCenters(6, bounds=bounds, scale=False).fit(points, groups=groups)
    bare = FairCenters(6, bounds=bounds, scale=False, effort=0).fit(points, groups=groups)
    assert keeps(bounds, groups[fit.center_indices_])
    assert not coverable(cdist(points, points), fit.radius_ * (1 - 1e-7), groups, bounds, 6)
    assert bare.lower_bound_ < 0.9 * fit.radius_ < fit.lower_bound_ <= fit.radius_ < bare.radius_


@pytest.mark.parametrize("metric", ["euclidean", "l2", "manhattan", "l1"])
def test_best_pair_is_found_in_many_columns(metric):
    rng = np.random.default_rng(0)
    suppliers, clients, groups = rng.normal(size=(300, 9)), rng.normal(size=(40, 9)), np.arange(300) % 2
    table = distances(clients, suppliers, metric)
    best = np.minimum(table[:, ::2, None], table[:, None, 1::2]).max(axis=0).min()
    fit = FairCenters(2, slack=0, metric=metric, scale=False).fit(suppliers, groups=groups, clients=clients)
    assert fit.lower_bound_ <= fit.radius_ == pytest.approx(best)


def test_bound_holds_when_most_rounds_see_only_some_suppliers(monkeypatch):
    points, groups = population(150)
    whole = FairCenters(4).fit(points, groups=groups)
    monkeypatch.setattr(bound, "_WATCHED", 12)
    part = FairCenters(4).fit(points, groups=groups)
    assert FairCenters(4, effort=0).fit(points, groups=groups).lower_bound_ < part.lower_bound_ <= whole.radius_


def test_large_table_is_polished_near_its_bound():
    points, groups = population(5000)
    fit = FairCenters(8, effort=0.5).fit(points, groups=groups)
    scaled = (points - points.mean(axis=0)) / points.std(axis=0)
    table = cdist(scaled, scaled[fit.center_indices_])
    assert fit.radius_ == pytest.approx(table.min(axis=1).max()) == -fit.score(points)
    assert fit.lower_bound_ <= fit.radius_ < 1.05 * fit.lower_bound_
    np.testing.assert_allclose(fit.transform(points), table, atol=1e-9)
    assert fit.labels_.tolist() == fit.predict(points).tolist() == table.argmin(axis=1).tolist()


def test_stream_does_not_depend_on_the_chunk_size():
    points, groups = population(9000)
    fits = [streamed(FairCenters(6, effort=0.5), points, groups, size=size) for size in (700, 4096, 9000)]
    assert len({(tuple(fit.center_indices_), fit.radius_, fit.lower_bound_) for fit in fits}) == 1


@pytest.mark.parametrize("order", ["outward", "inward", "shuffled"])
def test_stream_holds_few_points_over_many_scales_in_any_order(order):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(20_000, 2)) * np.logspace(-6, 6, 20_000)[:, None]
    points = {"outward": points, "inward": points[::-1], "shuffled": rng.permutation(points)}[order]
    fit = streamed(FairCenters(5, scale=False, effort=0), points, rng.integers(3, size=len(points)), size=2000)
    assert fit.radius_ == pytest.approx(cdist(points, fit.cluster_centers_).min(axis=1).max())
    assert fit.radius_ <= 3.3 * fit.lower_bound_
    assert fit.points_held_ < 400


def test_stream_that_runs_dry_is_refused():
    once = iter([(np.eye(3), None)])
    with pytest.raises(InputError, match="changed between passes"):
        FairCenters(2).fit_stream(lambda: once)
    with pytest.raises(InputError, match="read several times"):
        FairCenters(2).fit_stream(once)


def test_default_bounds_are_proportional_without_rounding_error():
    groups = pd.Series(["a"] * 25 + ["b"] * 75, name="kind")
    fit = FairCenters(10, effort=0).fit(population(100)[0], groups=groups)
    assert fit.groups_.drop(columns="centers").to_numpy().tolist() == [["kind", "a", 25, 2, 3], ["kind", "b", 75, 6, 9]]


def test_copies_of_one_row_give_k_distinct_rows():
    fit = FairCenters(4).fit(np.full((9, 2), 0.1), groups=list("aaabbbccc"))
    assert (len(set(fit.center_indices_)), fit.radius_, fit.price_of_fairness_.value) == (4, 0, 1)


def test_missing_labels_form_a_group():
    with pytest.warns(SeatrialWarning, match="empty in 2 rows"):
        fit = FairCenters(2, bounds={1: (2, None)}).fit(np.eye(4), groups=[1.0, None, 1, np.nan])
    assert fit.center_indices_.tolist() == [0, 2]


def test_fitted_centers_show_their_report(displayed):
    fit = FairCenters(2, bounds={"b": (2, 2)}, scale=False)
    assert "FairCenters" in fit._repr_html_()
    with pytest.warns(SeatrialWarning, match="empty in 1 row"):
        result = displayed(fit.fit([[20], [21], [22], [60], [61], [62]], groups=[*"baaa", None, "b"]))
    assert (result.metrics["radius"].value, result.metrics["price_of_fairness"].value) == (2, 2)
    assert result.tables["centers"].rows == [[0, "b", 3, 2], [5, "b", 3, 2]]
    assert "Widen `bounds`, raise `n_clusters`" in result.remedy
    assert "empty in 1 row" in result.warnings[0]
    assert fit._repr_mimebundle_()["text/html"] == fit._repr_html_()


def test_a_longitude_is_known_by_its_name_wherever_it_stands():
    cities = pd.DataFrame({"lon": [-0.1278, 2.3522], "lat": [51.5074, 48.8566]})
    assert FairCenters(1, metric="haversine").fit(cities).radius_ == pytest.approx(343.6, abs=0.1)


def test_two_spellings_of_a_group_are_refused():
    with pytest.raises(InputError, match='"Male", "male" differ'):
        FairCenters(1).fit(np.eye(2), groups=["male", "Male"])


PEOPLE = pd.DataFrame({"sex": list("FFMMMM"), "race": list("AABBBC"), "owner": list("AAAAAB")})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": {"F": (3, 3)}}, '"sex=F" needs at least 3 centers, but the group has 2 suppliers'),
        ({"bounds": {"F": (2, 2), "M": (2, 3)}}, 'lower bounds of "sex" add up to 4, over k = 3'),
        ({"bounds": {"F": (0, 9), "M": (0, 0)}}, 'upper bounds of "sex".* add up to 2, under k = 3'),
        (
            {"bounds": {"F": (2, 2), "race=A": (0, 1), "C": (0, 2), "M": (1, 3)}},
            'no 3 suppliers have at least 2 of "sex=F" and at most 1 of "race=A".\n',
        ),
        ({"bounds": {"F": (2, 1)}}, "at least 2 and at most 1"),
        ({"bounds": {"f": (1, 1)}}, 'Did you mean "F"'),
        ({"bounds": {"A": (1, 1)}}, 'Write one of "race=A", "owner=A"'),
        ({"bounds": {"F": (1, 1), ("sex", "F"): (1, 2)}}, "given twice"),
        ({"bounds": {"F": (0.2, 0.5)}}, "expected two counts"),
        ({"n_clusters": 0}, "n_clusters must be at least 1"),
        ({"n_clusters": 2.5}, "n_clusters must be a whole number"),
        ({"n_clusters": 7}, "at most 6"),
        ({"n_clusters": 2001}, "over the limit"),
        ({"eps": 0}, "eps must be"),
        ({"metric": "manhatan"}, 'Did you mean "manhattan"'),
        ({"metric": "haversine"}, "needs 2 columns"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        FairCenters(3).set_params(**settings).fit(np.eye(6), groups=PEOPLE)


@pytest.mark.parametrize(
    ("points", "more", "message"),
    [
        ([[0.0], [np.nan]], {}, "NaN"),
        ([[0.0], [1e200]], {}, "row 1, column 0: 1e[+]200 is too large"),
        ([[0.0], [1e-90]], {"clients": [[1e90]]}, "clients, row 0, column 0: 1e[+]90 is too large"),
        ([[0.0, 0.0], [1.0, 1e-170]], {}, "column 1: a spread under 1e-100 is too small"),
        ([[0.0], [1.0]], {"groups": ["a"]}, "1 label for 2 rows"),
        ([[0.0], [1.0]], {"groups": "sex"}, "Give the column itself"),
        ([[0.0], [1.0]], {"clients": [[0.0, 1.0]]}, "clients: .* 2 features"),
        (np.zeros((600, 1)), {"groups": np.arange(600)}, "600 groups is over the limit"),
    ],
)
def test_bad_data_is_named(points, more, message):
    with pytest.raises(InputError, match=message):
        FairCenters(1).fit(points, **more)


def test_a_report_is_the_same_again_and_after_the_rows_changed():
    rows = np.random.default_rng(0).normal(size=(300, 2))
    expected = FairCenters(3, effort=0).fit(rows.copy()).report()
    fit = FairCenters(3, effort=0).fit(rows)
    rows[:], fit.labels_[:] = 0, 0
    assert fit.report() == fit.report() == expected
    assert sum(expected.tables["centers"].column("clients")) == 300


def test_frames_keep_their_names_through_a_pickle():
    frame = pd.DataFrame(population(40)[0], columns=list("xyz"))
    fit = pickle.loads(pickle.dumps(FairCenters(3).fit(frame)))
    assert fit.feature_names_in_.tolist() == list("xyz")
    assert fit.predict(frame.iloc[fit.center_indices_]).tolist() == [0, 1, 2]


def test_unscaled_columns_are_too_small_only_if_all_are():
    assert FairCenters(1, scale=False).fit([[0, 0], [2, 1e-170]]).radius_ == 2
    with pytest.raises(InputError, match="too small"):
        streamed(FairCenters(1, scale=False), np.array([[5, 0], [5, 1e-170]]), [0, 0])


def test_a_false_proof_is_not_passed_off_as_the_optimum(monkeypatch):
    monkeypatch.setattr(bound.Relaxation, "tighten", lambda _, found: replace(found, lower_bound=1.01 * found.radius))
    with pytest.raises(AssertionError, match="no bound is above"):
        FairCenters(3).fit(population(40)[0])


def test_groups_given_as_y_are_pointed_out():
    with pytest.warns(SeatrialWarning, match="groups=y"):
        FairCenters(1).fit(np.eye(2), ["a", "b"])


@pytest.mark.filterwarnings("ignore:y is ignored")
@pytest.mark.parametrize("effort", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_follows_the_scikit_learn_conventions(effort):
    check_estimator(FairCenters(3, effort=effort), on_skip=None)
