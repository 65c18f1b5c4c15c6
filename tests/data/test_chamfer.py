import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from seatrial.core.errors import InputError
from seatrial.data.chamfer import chamfer, chamfer_stream
from seatrial.data.chamfer.search import KdSearch, Settings, may_prune, probed_search

METRICS = ["l1", "l1.3", "l1.5", "l2", "angular"]


def mixture(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    return 2 * rng.normal(size=(20, columns))[rng.integers(20, size=(2, rows))] + rng.normal(size=(2, rows, columns))


def nearest(a, b, metric="l2"):
    if metric == "angular":
        return np.arccos(np.clip(1 - cdist(a, b, "cosine").min(axis=1), -1, 1))
    if a.shape[1] <= 7:
        return KDTree(b).query(a, p=float(metric[1:]))[0]
    return cdist(a, b, "minkowski", p=float(metric[1:])).min(axis=1)


def in_blocks(points, rows=700):
    return lambda: (points[start : start + rows] for start in range(0, len(points), rows))


def assert_estimates(found, truth, eps=0.01):
    assert found.interval == "confidence"
    assert found.low <= truth <= found.high
    assert found.value == pytest.approx(truth, rel=eps)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("sketch", [None, "gaussian"])
def test_exact_equals_brute_force(metric, sketch):
    a, b = mixture(700, 18)
    found = chamfer(a[:150], b, metric=metric, exact=True, sketch=sketch)
    np.testing.assert_allclose(found.forward.distances, nearest(a[:150], b, metric), rtol=1e-10)
    assert found.distance.interval == "exact"
    assert found.mean.value == pytest.approx(found.distance.value / 150)


def test_neighbours_are_found_across_blocks_and_threads():
    a, b = mixture(9000, 64)
    found = chamfer(a[:100], b, exact=True, jobs=3).forward
    assert found.neighbours.tolist() == cdist(a[:100], b).argmin(axis=1).tolist()


@given(
    st.integers(1, 9).flatmap(
        lambda columns: st.tuples(
            *[arrays(float, st.tuples(st.integers(1, 40), st.just(columns)), elements=st.integers(-3, 3))] * 2
        )
    ),
    st.sampled_from(METRICS[:-1]),
    st.sampled_from([1e-40, 1e-3, 1.0, 1e25, 1e60]),
    st.sampled_from([None, "gaussian"]),
)
def test_ties_and_any_scale_are_exact(pair, metric, scale, sketch):
    a, b = pair
    found = chamfer(a * scale, b * scale, point_per="row", metric=metric, exact=True, sketch=sketch)
    np.testing.assert_allclose(found.forward.distances / scale, nearest(a, b, metric), rtol=1e-10)


def test_sets_that_may_be_transposed_are_refused_until_their_layout_is_stated():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 50))
    with pytest.raises(InputError, match="3 points in 50 dimensions, or 50 points in 3"):
        chamfer(a, b)
    assert chamfer(a, b, point_per="column").distance.value == pytest.approx(cdist(a.T, b.T).min(axis=1).sum())


def test_data_frames_of_other_column_names_are_not_paired_by_position():
    with pytest.raises(InputError, match="The columns differ"):
        chamfer(pd.DataFrame({"lat": [1], "lon": [2]}), pd.DataFrame({"longitude": [2], "latitude": [1]}))


def awkward(kind, rows, columns):
    a, b = mixture(rows, columns)
    if kind == "far clusters":
        a[::2] += 1e7
        b[::2] += 1e7
    elif kind == "copies":
        b[20:] = b[0]
    elif kind == "near copies":
        b[1::2] = b[::2] + 1e-5 * a[::2]
        a = b[::-1] + 1e-6 * a
    elif kind == "placeholder":
        b[0] = 1e30
    return a, b


AWKWARD = ["far clusters", "copies", "near copies", "placeholder"]


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("metric", ["l2", "l1"])
def test_the_scan_loses_nothing_to_float32(kind, metric):
    a, b = awkward(kind, 800, 12)
    truth = nearest(a, b, metric)
    found = chamfer(a, b, metric=metric, exact=True, sketch="gaussian")
    np.testing.assert_allclose(found.forward.distances, truth, rtol=1e-10)
    estimate = chamfer(a, b, metric=metric, eps=0.05, sketch="gaussian").distance
    assert estimate.value == pytest.approx(truth.sum(), rel=0.05)


@pytest.mark.parametrize("kind", ["plain", *AWKWARD])
def test_the_curve_agrees_with_a_kd_tree(kind):
    a, b = awkward(kind, 22_000, 3)
    found = chamfer(a, b, exact=True).forward
    np.testing.assert_allclose(found.distances, nearest(a, np.unique(b, axis=0)), rtol=1e-10)
    np.testing.assert_allclose(np.linalg.norm(a - b[found.neighbours], axis=1), found.distances, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("columns", "metric"), [(1, "l2"), (2, "l1"), (2, "l1.5"), (3, "angular"), (7, "l2")])
def test_the_curve_in_other_dimensions_and_metrics(columns, metric):
    a, b = mixture(100_000, columns).astype(np.float32)
    exact = chamfer(a, b, metric=metric, exact=True)
    truth = nearest(a[:200].astype(float), b.astype(float), metric)
    np.testing.assert_allclose(exact.forward.distances[:200], truth, rtol=1e-9, atol=1e-6 * (metric == "angular"))
    assert_estimates(chamfer(a, b, metric=metric, eps=0.03).distance, exact.distance.value, 0.03)


def hidden(kind, columns):
    """Sets of 10,000 rows whose many columns hide an easy problem."""
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 10_000, 2)) @ rng.normal(size=(2, columns))
    if kind != "plane":
        new, b = mixture(10_000, columns)
        a = rng.permutation(b) + 1e-3 * new
        a[:20] = 3 * new[:20]
    if kind == "copies and a shift":
        b[:3000] = b[0]
        a, b = rng.permutation(b) + 1e6 + (a - a.round(1)) / 100, b + 1e6
    return a, b


def assert_exact_through_a_kd_tree(a, b, metric="l2"):
    p = float(metric[1:])
    assert isinstance(probed_search(a, b, Settings(p, None, np.random.default_rng(0), 1)), KdSearch)
    found = chamfer(a, b, metric=metric, exact=True, jobs=3).forward
    np.testing.assert_allclose(found.distances, KDTree(np.unique(b, axis=0)).query(a, p=p)[0], rtol=1e-10)
    gaps = a.astype(float) - b[found.neighbours]
    np.testing.assert_allclose(np.linalg.norm(gaps, p, axis=1), found.distances, rtol=1e-10)
    assert chamfer(a, b, metric=metric, exact=True, jobs=1).forward.neighbours.tolist() == found.neighbours.tolist()


@pytest.mark.parametrize(("kind", "columns"), [("plane", 40), ("near-copy", 6), ("copies and a shift", 16)])
def test_easy_problems_in_many_columns_are_solved_through_a_kd_tree(kind, columns):
    assert_exact_through_a_kd_tree(*hidden(kind, columns))


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "dtype"), [("l1", float), ("l1.5", float), ("l2", np.float32)])
def test_the_kd_tree_in_other_metrics_and_types(metric, dtype):
    assert_exact_through_a_kd_tree(*(each.astype(dtype) for each in hidden("near-copy", 40)), metric)


@pytest.mark.parametrize("kind", ["plain", *AWKWARD, "ties", "deep"])
def test_the_kd_tree_is_exact_on_data_that_does_not_suit_it(kind):
    a, b = awkward(kind, 600, 9)
    if kind == "ties":
        a, b = a.round() // 3, b.round() // 3
    elif kind == "deep":
        a, b = np.eye(300) + 0.01 * mixture(300, 300)[0], np.eye(300)
    search = KdSearch(a, b, Settings(2.0, None, np.random.default_rng(0), 1))
    for search._budget in (1_000, 10**9):
        found = search.solve(slice(None))
        np.testing.assert_allclose(found.lengths, nearest(a, b), rtol=1e-10)


@pytest.mark.parametrize("columns", [16, 64])
def test_the_probe_turns_down_ordinary_data(columns):
    assert not may_prune(*mixture(10_000, columns), most=300)


@pytest.mark.parametrize("gap", [0, 6])
def test_the_curve_estimates_overlapping_and_distant_sets(gap):
    a, b = mixture(60_000, 3)
    truth = chamfer(a + gap, b, exact=True).forward
    found = chamfer(a + gap, b, eps=0.02)
    assert_estimates(found.distance, truth.distance.value, 0.02)
    np.testing.assert_allclose(found.forward.distances, truth.distances[found.forward.rows])
    assert np.delete(truth.distances, found.forward.rows).max() <= found.forward.ceiling


@pytest.mark.parametrize("sketch", ["gaussian", "toeplitz", "stable"])
@pytest.mark.parametrize("metric", ["l1", "l1.5", "l2", "angular"])
def test_every_sketch_estimates_every_metric(metric, sketch):
    a, b = mixture(2500, 40)
    truth = chamfer(a, b, metric=metric, exact=True).distance.value
    found = chamfer(a, b, metric=metric, sketch=sketch, eps=0.03)
    assert_estimates(found.distance, truth, 0.03)
    assert len(found.forward.rows) < len(a) / 2


def test_symmetric_squared_is_the_convention_of_pytorch3d():
    a, b = mixture(3000, 16)
    squares = cdist(a, b[:2000], "sqeuclidean")
    there, back = squares.min(axis=1), squares.min(axis=0)
    found = chamfer(a, b[:2000], symmetric=True, squared=True, sketch="gaussian", eps=0.04)
    assert_estimates(found.distance, there.sum() + back.sum(), 0.04)
    assert_estimates(found.mean, there.mean() + back.mean(), 0.04)
    assert_estimates(found.backward.distance, back.sum(), 0.04)


@pytest.mark.parametrize(
    ("rows", "columns", "metric"), [(50, 3, "l2"), (60_000, 3, "l2"), *[(3000, 40, m) for m in METRICS]]
)
def test_a_set_is_exactly_zero_from_itself(rows, columns, metric):
    a = mixture(rows, columns)[0] + 100
    found = chamfer(a, a[::-1], metric=metric, sketch="gaussian" if columns > 3 else None).distance
    assert (found.low, found.value, found.high, found.interval) == (0, 0, 0, "exact")


@pytest.mark.parametrize(("rows", "columns"), [(60_000, 3), (10_000, 40)])
def test_neither_a_shift_nor_the_threads_change_the_estimate(rows, columns):
    a, b = mixture(rows, columns)
    found = chamfer(a, b, eps=0.02, jobs=1).distance
    assert found.interval == "confidence"
    assert chamfer(a, b, eps=0.02, jobs=3).distance == found
    assert chamfer(a + 1e6, b + 1e6, eps=0.02).distance.value == pytest.approx(found.value, rel=1e-8)
    assert chamfer(a, b, eps=0.02, seed=1).distance.value != found.value


def test_outliers_are_listed_with_certainty():
    a, b = mixture(5000, 32)
    a[100:110] *= 40
    found = chamfer(a, b, sketch="gaussian").forward
    far = found.farthest()
    assert found.rows[far].tolist() == (100 + np.argsort(-nearest(a[100:110], b))).tolist()
    assert found.distances[far].min() >= found.ceiling
    assert found.carried.sum() == pytest.approx(found.distance.value, rel=0.01)


@pytest.mark.parametrize(("columns", "metric"), [(3, "l2"), (24, "l2"), (24, "l1"), (24, "angular")])
def test_streaming_agrees_with_memory(columns, metric):
    a, b = mixture(4000, columns)
    truth = chamfer(a, b, metric=metric, exact=True).forward
    how = {"metric": metric, "memory_mb": 1}
    streamed = chamfer_stream(in_blocks(a), in_blocks(b, 333), exact=True, **how).forward
    np.testing.assert_allclose(streamed.distances, truth.distances, rtol=1e-12)
    assert streamed.neighbours.tolist() == truth.neighbours.tolist()
    estimate = chamfer_stream(in_blocks(a), in_blocks(b), sketch="gaussian", eps=0.05, **how).distance
    assert_estimates(estimate, truth.distance.value, 0.05)


def test_a_stream_with_more_bounds_than_fit_is_measured_in_runs():
    a, b = mixture(24_000, 3)
    truth = nearest(a, b[:3000])
    found = chamfer_stream(in_blocks(a), in_blocks(b[:3000]), memory_mb=0.3, sketch="gaussian", eps=0.1).forward
    assert_estimates(found.distance, truth.sum(), 0.1)
    np.testing.assert_allclose(found.distances, truth[found.rows])
    assert found.count == 24_000 > found.rows.max() > 20_000


def test_streaming_finds_copies_in_other_blocks():
    a = mixture(6000, 24)[0]
    found = chamfer_stream(in_blocks(a), in_blocks(a[::-1]), memory_mb=1, sketch="gaussian")
    assert found.distance.high == 0


def test_lists_frames_integers_and_single_rows_are_accepted():
    assert float(chamfer([1, 5], [2])) == 4
    assert float(chamfer(pd.DataFrame({"x": [0, 3], "y": [0, 4]}), np.zeros((1, 2), np.uint8))) == 5
    assert float(chamfer([[1e-200, 0]], [[0, 1e200]], metric="angular")) == pytest.approx(np.pi / 2)


def test_frames_are_paired_by_column_name():
    assert float(chamfer(pd.DataFrame({"x": [3], "y": [14]}), pd.DataFrame({"y": [10], "x": [0]}))) == 5


def test_the_smallest_error_gives_the_exact_answer():
    assert float(chamfer([1, 5], [2], eps=1e-300)) == 4


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ([[1, 2]], [[1, 2, 3]], {}, "2 columns and reference has 3"),
        ([[1, 2], [np.nan, 0]], [[1, 2]], {}, "points, row 1, column 0"),
        ([[1, 2]], np.empty((0, 2)), {}, "reference is empty"),
        ([[1, 2]], [[1, 2], [0, 0]], {"metric": "angular"}, "reference, row 1: a zero vector"),
        ([[1]], [[2]], {"metric": "l3"}, 'unknown metric "l3"'),
        ([[1]], [[2]], {"eps": 0}, "eps must lie"),
        ([[1]], [[2]], {"sketch": "toplitz"}, 'Did you mean "toeplitz"'),
        ([[1e300]], [[-1e300]], {}, "too large"),
        ([[1e-200]], [[3e-200]], {}, "would round to 0"),
    ],
)
def test_bad_input_is_explained(a, b, options, message):
    with pytest.raises(InputError, match=message):
        chamfer(a, b, **options)
    with pytest.raises(InputError, match=message):
        chamfer_stream(in_blocks(a, 1), in_blocks(b, 1), **options)


def test_a_stream_that_cannot_be_read_again_is_refused():
    once = iter([np.ones((3, 2))])
    with pytest.raises(InputError, match="when read again"):
        chamfer_stream(lambda: once, in_blocks(np.ones((3, 2))))
    with pytest.raises(InputError, match="expected a function"):
        chamfer_stream(np.ones((3, 2)), np.ones((3, 2)))


@pytest.mark.parametrize(("name", "scipys"), [("euclidean", "euclidean"), ("manhattan", "cityblock")])
def test_the_norms_have_scikit_learns_names_too(name, scipys):
    a, b = np.random.default_rng(0).normal(size=(2, 20, 3))
    assert chamfer(a, b, metric=name, exact=True).distance.value == pytest.approx(cdist(a, b, scipys).min(1).sum())


def test_a_distance_shows_its_report(displayed):
    result = displayed(chamfer([[0, 0], [3, 4]], [[0, 0], [0, -1]]))
    assert result.metrics["largest"].value == 5
    assert result.tables["farthest"].column("row") == [1, 0]


def test_a_report_of_no_rows_is_refused():
    with pytest.raises(InputError, match="top must be at least 1"):
        chamfer([[0, 0], [3, 4]], [[0, 0], [0, -1]]).report(top=0)
