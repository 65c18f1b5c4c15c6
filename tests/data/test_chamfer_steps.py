"""The parts of the estimate, each against what it promises."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.linalg import circulant
from scipy.spatial.distance import cdist
from scipy.stats import chisquare, ks_2samp

from seatrial.data.chamfer.cells import stable_matrix, toeplitz_map
from seatrial.data.chamfer.metric import Norm
from seatrial.data.chamfer.sampling import Bets, Sampler, Urn, heaviest
from seatrial.data.chamfer.scan import Nearest
from seatrial.data.chamfer.screens import PowerScreen
from seatrial.data.chamfer.search import Settings, search_for


class Stored:
    """A search that looks its answers up, so that 200 runs are quick."""

    query_cost, batch_cost, tighten_cost = 1e5, 0.0, np.inf

    def __init__(self, exact, bounds):
        self.count, self._exact, self._bounds = len(exact), exact, bounds

    def bounds(self):
        return self._bounds.copy()

    def solve(self, rows):
        return Nearest(self._exact[rows].copy(), np.zeros(self.count, int)[rows])

    def original(self, rows):
        return rows


def scenario(kind):
    rng = np.random.default_rng(0)
    a, b = 2 * rng.normal(size=(20, 16))[rng.integers(20, size=(2, 4000))] + rng.normal(size=(2, 4000, 16))
    if kind == "outliers":
        a[:10] *= 200
    if kind == "near copies":
        a[50:] = b[50:] + 1e-3 * rng.normal(size=(3950, 16))
    exact = cdist(a, b).min(axis=1)
    if kind == "useless bounds":
        return exact, np.linalg.norm(a - b, axis=1)
    if kind == "rarely loose bounds":
        return exact, exact * np.where(np.arange(4000) % 400, 1, 14)
    return exact, search_for(a, b, Settings(2.0, "gaussian", rng, 1)).bounds()


@pytest.mark.parametrize("kind", ["tame", "outliers", "near copies", "useless bounds", "rarely loose bounds"])
def test_the_interval_holds_the_truth_95_times_in_100(kind):
    exact, bounds = scenario(kind)
    runs = [
        Sampler(Stored(exact, bounds), Norm(2.0), 0.03, 0.05, np.random.default_rng(seed)).run().distance
        for seed in range(200)
    ]
    assert all(run.interval == "confidence" for run in runs)
    # The slack is for sums taken in another order.
    assert np.mean([run.low <= exact.sum() <= run.high * (1 + 1e-12) for run in runs]) >= 0.95
    assert np.mean([abs(run.value / exact.sum() - 1) <= 0.03 for run in runs]) >= 0.95


def test_draws_that_all_agree_give_the_closed_form():
    bets = Bets(0.05)
    bets.record(np.ones(100), stake=1e9)
    # Each draw multiplies the fortune by 0.1 + 0.9 / m, and it has to reach 40.
    assert bets.interval() == pytest.approx((0.9 / (40**0.01 - 0.1), 1), abs=4e-4)


@pytest.mark.parametrize(
    ("rows", "columns", "p", "sketch"),
    [(1500, 40, 2.0, "gaussian"), (1500, 40, 2.0, "toeplitz"), (1500, 40, 1.0, "stable"), (10_000, 3, 2.0, None)],
)
def test_bounds_are_never_too_small_and_tightening_lowers_them(rows, columns, p, sketch):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, rows, columns))
    search = search_for(a, b, Settings(p, sketch, rng, 2))
    bounds = search.bounds()
    before = bounds.sum()
    search.tighten(bounds)
    assert bounds.sum() < before
    exact = cdist(a[search.original(np.arange(0, rows, 10))], b, "minkowski", p=p).min(axis=1)
    assert (bounds[::10] >= exact * (1 - 1e-12)).all()
    assert bounds[::10].sum() < 1.6 * exact.sum()


@pytest.mark.parametrize("p", [1.0, 1.01, 1.3, 1.5, 1.99])
def test_rough_powers_stay_within_their_limits(p):
    gaps = np.geomspace(1e-12, 1e12, 5000)
    screen = PowerScreen(np.zeros((1, 1)), p)
    scores, centred = screen.scores(gaps[:, None])
    assert (scores[:, 0] <= screen.limits(centred, gaps)).all()
    assert (scores[:, 0] >= 0.88 * gaps**p).all()


def test_the_toeplitz_map_is_a_signed_circulant():
    rng = np.random.default_rng(3)
    signs, column = rng.choice([-1, 1], size=50), rng.normal(size=64) / np.sqrt(32)
    matrix = toeplitz_map(50, 32, np.random.default_rng(3))(np.eye(50, dtype=np.float32)).T
    np.testing.assert_allclose(matrix, circulant(column)[:32, :50] * signs, atol=1e-6)


@pytest.mark.parametrize("vector", [np.ones(512), np.eye(512)[7]], ids=["flat", "spike"])
def test_the_toeplitz_map_keeps_lengths(vector):
    unit = (vector / np.linalg.norm(vector)).astype(np.float32)[None]
    squares = [(toeplitz_map(512, 128, np.random.default_rng(seed))(unit) ** 2).sum() for seed in range(300)]
    # A dense Gaussian map has a standard deviation of sqrt(2 / 128) = 0.125.
    assert np.mean(squares) == pytest.approx(1, abs=0.03)
    assert np.std(squares) < 0.16


@pytest.mark.parametrize("p", [1.0, 1.2, 1.5, 1.8])
def test_the_stable_embedding_sees_only_the_lp_length_and_is_lopsided(p):
    matrix = stable_matrix(16, 32 * 1000, p, np.random.default_rng(0))
    spike, flat = matrix[0], matrix.sum(axis=0) / 16 ** (1 / p)
    assert ks_2samp(spike, flat).pvalue > 0.001
    lengths = np.abs(flat).reshape(1000, 32).sum(axis=1)
    assert lengths.min() > np.median(lengths) / 5
    assert lengths.max() / np.median(lengths) > np.median(lengths) / lengths.min()


@given(arrays(float, st.integers(1, 400), elements=st.integers(0, 50)), st.integers(1, 20))
def test_heaviest_equals_a_full_sort(weights, count):
    rows = heaviest(weights, count)
    assert len(set(rows)) == len(rows)
    assert weights[rows].tolist() == sorted(weights, reverse=True)[:count]


def test_the_urn_draws_by_weight():
    weights = np.arange(75.0) % 7 * (np.arange(75) >= 33)
    counts = np.bincount(Urn(weights).draw(50_000, np.random.default_rng(0)), minlength=75)
    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], 50_000 * weights[weights > 0] / weights.sum()).pvalue > 0.001
