import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from seatrial.core.errors import InputError
from seatrial.models.fare import conformal


@given(st.lists(st.integers(0, 30), min_size=19, max_size=60), st.sampled_from([0.05, 0.1, 0.29, 0.5]))
def test_the_threshold_rejects_exactly_the_counted_p_values_within_alpha(values, alpha):
    calibration, scores = np.sort(values).astype(float), np.arange(-1, 32, 0.5)
    counted = np.array([(1 + (calibration >= score).sum()) / (len(values) + 1) for score in scores])
    assert conformal.p_values(calibration, scores) == pytest.approx(counted)
    assert np.array_equal(scores > conformal.threshold(calibration, alpha), counted <= alpha)


def test_the_false_alarm_interval_holds_the_realised_rate_95_times_in_100():
    draws = np.sort(np.random.default_rng(0).random((2000, 250)))
    rates = np.array([1 - conformal.threshold(each, 0.01) for each in draws])
    stated = conformal.false_alarm_rate(250, 0.01)
    assert rates.mean() == pytest.approx(stated.value, abs=4e-4)  # Three standard errors, here and below.
    assert np.mean((stated.low <= rates) & (rates <= stated.high)) == pytest.approx(0.95, abs=0.015)


@given(st.integers(1, 5000))
def test_the_alpha_that_a_refusal_offers_is_then_accepted(count):
    calibration, offered = np.arange(float(count)), conformal.reachable_alpha(count)
    with pytest.raises(InputError, match=f"Raise alpha to {offered:g}"):
        conformal.threshold(calibration, 1 / (count + 1.5))
    assert conformal.threshold(calibration, offered) == count - 1


def test_ranks_are_uniform_though_most_scores_tie():
    scores = np.random.default_rng(0).integers(3, size=4020).astype(float)
    assert kstest(conformal.running_ranks(np.sort(scores[:20]), scores[20:], 1), "uniform").pvalue > 0.01


def test_the_evidence_is_a_fair_bet_whatever_came_before(monkeypatch):
    past, calibration = [0.001, 0.3, 0.02, 0.9], np.arange(45.0)

    def wealth(ranks):
        monkeypatch.setattr(conformal, "running_ranks", lambda *_: np.array(ranks))
        return np.exp(conformal.log_evidence(calibration, None, 0)[-1])

    # Bets change only at multiples of 1 / 50, and u = x^10 takes the pole out of the integral.
    edges, (nodes, weights) = (np.arange(51) / 50) ** 0.1, np.polynomial.legendre.leggauss(10)
    halves = np.diff(edges)[:, None] / 2
    points = edges[:-1, None] + halves * (1 + nodes)
    values = np.array([[wealth([*past, x**10]) * 10 * x**9 for x in row] for row in points])
    assert (values * weights * halves).sum() == pytest.approx(wealth(past), rel=1e-4)


def test_honest_streams_rarely_alarm_however_often_they_are_read():
    def lowest_p(seed):
        scores = np.random.default_rng([seed, 1]).normal(size=320).round(1)
        return conformal.stream_p_value(conformal.log_evidence(np.sort(scores[:20]), scores[20:], seed))

    assert np.mean([lowest_p(seed) <= 0.1 for seed in range(300)]) <= 0.1


@pytest.mark.parametrize("swapped", [slice(0, None, 10), slice(985, None)], ids=["a tenth", "late"])
def test_a_partial_or_late_swap_is_caught(swapped):
    scores = np.random.default_rng(0).normal(size=1200)
    scores[200:][swapped] += 10
    assert conformal.stream_p_value(conformal.log_evidence(np.sort(scores[:200]), scores[200:], 0)) < 1e-4


@pytest.mark.parametrize(("shift", "test"), [([1.5, 0], 0), ([0, -1.5], 1), ([0, 1.5], 2)])
def test_each_kind_of_shift_alarms_its_own_test_alone(shift, test):
    reference, measures = np.random.default_rng(0).normal(size=(2, 100, 2))
    p_values = [conformal.stream_p_value(each) for each in conformal.stream_evidence(reference, measures + shift, 0)]
    assert np.flatnonzero(np.array(p_values) <= 0.01).tolist() == [test]


def test_the_bound_on_the_swapped_share_is_below_the_truth_and_near_it():
    rng, rate = np.random.default_rng(0), conformal.false_alarm_rate(500, 0.01)
    counts = rng.binomial(1000, 0.2 + 0.8 * rng.beta(5, 496, 300))
    bounds = np.array([conformal.least_swapped_share(count, 1000, rate) for count in counts])
    assert np.mean(bounds <= 0.2) >= 0.95
    assert bounds.mean() > 0.15
