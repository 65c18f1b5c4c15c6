import numpy as np
import pytest
from scipy import stats

from seatrial.core.harm import fell


def test_a_fall_is_scipys_one_sided_paired_test():
    for before, after in np.random.default_rng(0).normal(size=(200, 2, 20)):
        assert fell(before, after - 0.8) == (stats.ttest_rel(before, after - 0.8, alternative="greater").pvalue < 0.025)


@pytest.mark.parametrize("size", [20, 30, 200])
def test_noise_alone_seldom_counts_as_a_fall(size):
    draws = np.random.default_rng(size).random((1000, 2, size)) < 0.5
    assert np.mean([fell(*each) for each in draws]) < 0.04  # 2.5%, and three standard errors.


def test_a_sure_fall_within_the_tolerance_is_none_and_a_plain_one_needs_no_test():
    assert (fell([1] * 9, [0.99] * 9), fell([1] * 9, [0.99] * 9, tolerance=0.02)) == (True, False)
    before, after = [1] * 20, [-9] + [1] * 19
    assert (fell(before, after), fell(before, after, plain=0.5)) == (False, True)


@pytest.mark.parametrize("size", [1, 2, 3, 19])
def test_on_too_few_items_to_test_any_fall_past_the_tolerance_counts(size):
    before, after = [1] * size, [0] + [1] * (size - 1)
    assert (fell(before, after, tolerance=0.02), fell(before, after, tolerance=1 / size)) == (True, False)
