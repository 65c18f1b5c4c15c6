import numpy as np
import pytest
from scipy import stats

from seatrial.core.resampling import bayesian_bootstrap_weights, bootstrap_counts, bootstrap_weights

VALUES = np.random.default_rng(0).exponential(size=40)


def test_blocks_change_no_draw():
    whole, parted = (list(bootstrap_counts(7, 9, np.random.default_rng(1), width=width)) for width in (None, 10**6))
    assert (len(whole), len(parted)) == (1, 5)
    np.testing.assert_array_equal(whole[0], np.vstack(parted))


def test_the_standard_error_of_a_mean_is_that_of_scipy():
    rng = np.random.default_rng(1)
    expected = stats.bootstrap([VALUES], np.mean, rng=rng).standard_error
    for weights in (np.vstack(list(bootstrap_counts(40, 9999, rng))) / 40, bootstrap_weights(40, 9999, rng)):
        assert (weights @ VALUES).std() == pytest.approx(expected, rel=0.03)  # Three standard errors of the ratio.


def test_a_groups_bayesian_weight_follows_the_beta_distribution():
    weights = bayesian_bootstrap_weights(np.array([3, 5, 1]), 2000, np.random.default_rng(1))
    assert stats.kstest(weights[:, 0], stats.beta(3, 6).cdf).pvalue > 0.01
