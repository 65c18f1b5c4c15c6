import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seatrial.core.intervals import mean_interval, paired_difference, share_interval


@given(st.integers(1, 500).flatmap(lambda trials: st.tuples(st.integers(0, trials), st.just(trials))))
def test_wilson_equals_scipy(counts):
    ours, theirs = share_interval(*counts), stats.binomtest(*counts).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs), abs=1e-12)
    assert ours.low <= ours.value <= ours.high


def test_graded_scores_get_students_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 17))
    mean, paired = mean_interval(first), paired_difference(first, second)
    assert (mean.low, mean.high) == pytest.approx(tuple(stats.ttest_1samp(first, 0).confidence_interval()))
    assert (paired.low, paired.high) == pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))


def test_one_graded_score_bounds_nothing():
    assert mean_interval([0.4]).high == np.inf


@pytest.mark.parametrize(
    ("count", "gained", "lost"), [(200, 0.02, 0.07), (50, 0, 0.03), (30, 0.2, 0.2), (400, 0, 0.005)]
)
def test_paired_interval_of_pass_fail_scores_covers_the_truth(count, gained, lost):
    draws = np.random.default_rng(0).random((1000, count))
    intervals = [paired_difference(draw < gained, draw > 1 - lost) for draw in draws]
    # Three standard errors of 1,000 trials below 95%.
    assert np.mean([each.low <= gained - lost <= each.high for each in intervals]) > 0.929
