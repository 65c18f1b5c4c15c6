import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from seatrial.data.procrustes import assignment, neighbours
from seatrial.data.procrustes.assignment import assign
from seatrial.data.procrustes.neighbours import Neighbours


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(assignment, "DENSE_PAIRS", 0)
    monkeypatch.setattr(assignment, "_SHORTCUT_PAIRS", 0)
    monkeypatch.setattr(neighbours, "_SMALL_PAIRS", 0)


def assert_optimal(partners, costs):
    assert len(set(partners)) == len(costs)
    assert costs[np.arange(len(costs)), partners].sum() == pytest.approx(costs[linear_sum_assignment(costs)].sum())


@given(
    st.integers(0, 9999),
    st.integers(2, 100),
    st.integers(0, 20),
    st.sampled_from([1, 2, 3, 9]),
    st.sampled_from([np.inf, 0.3]),
    st.booleans(),
)
def test_the_sparse_solver_reaches_the_cost_of_scipy_on_the_whole_matrix(seed, n, spare, d, cutoff, with_ties):
    x, y = np.split(np.random.default_rng(seed).normal(size=(2 * n + spare, d)).round(0 if with_ties else 9), [n])
    partners = assign(x, Neighbours(y, 1), cutoff=cutoff)[0]
    assert_optimal(partners, np.minimum(cdist(x, y, "sqeuclidean"), cutoff))


def test_the_shortcut_spares_most_rows_the_search_and_loses_nothing():
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 16))
    y = random.permutation(x + 0.1 * random.normal(size=x.shape))
    partners, nearest = assign(x, Neighbours(y, 2), obvious=0.3)
    assert 0.9 < (nearest[:, 0] < 0).mean() < 1
    assert_optimal(partners, cdist(x, y, "sqeuclidean"))


@pytest.mark.parametrize("d", [3, 10])
def test_thousands_of_copies_of_a_few_points_are_paired_with_their_like(d):
    random = np.random.default_rng(0)
    x = np.eye(d)[random.integers(3, size=3000)]
    y = random.permutation(x)
    partners = assign(x, Neighbours(y, 1))[0]
    assert len(set(partners)) == len(x)
    np.testing.assert_array_equal(y[partners], x)


@pytest.mark.parametrize("k", [1, 16])
def test_the_tiled_search_finds_the_neighbours_of_brute_force(k):
    queries, points = np.split(np.random.default_rng(0).normal(size=(2100, 11)), [300])
    squared, rows = Neighbours(points, 2).nearest(queries, k)
    truth = cdist(queries, points, "sqeuclidean")
    np.testing.assert_array_equal(rows, truth.argsort(axis=1)[:, :k])
    np.testing.assert_allclose(squared, np.sort(truth, axis=1)[:, :k])
