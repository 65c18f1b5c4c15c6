import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seatrial.core.intervals import mean_interval, median_interval, paired_difference, share_interval
from seatrial.core.means import mean_metric

ratings = st.lists(st.floats(1, 5) | st.integers(1, 5), min_size=1, max_size=30)


def ends(estimate):
    return estimate.low, estimate.high


@given(st.integers(1, 500).flatmap(lambda trials: st.tuples(st.integers(0, trials), st.just(trials))))
def test_pass_fail_scores_get_scipys_exact_interval_on_either_scale(counts):
    right, trials = counts
    scores, expected = np.arange(trials) < right, np.array(stats.binomtest(*counts).proportion_ci())
    assert ends(share_interval(*counts)) == pytest.approx(expected, abs=1e-9)
    assert ends(mean_interval(scores)) == pytest.approx(expected, abs=1e-9)
    if right:
        assert ends(mean_interval(100 * scores)) == pytest.approx(100 * expected, abs=1e-7)


@pytest.mark.parametrize("sizes", [[1] * 8, [1, 9, 2, 2, 5, 1, 1, 3]])
def test_bounded_scores_get_the_quantiles_that_dirichlet_draws_give(sizes):
    means, clusters = np.array([1, 2, 5, 5, 5, 4, 4.5, 5]), np.repeat(np.arange(8), sizes)
    weights = np.random.default_rng(0).exponential(size=(200_000, 9)) * [*sizes, max(sizes)]
    drawn = [np.quantile(weights @ [*means, end] / weights.sum(1), tail) for end, tail in [(1, 0.025), (5, 0.975)]]
    # The saddlepoint's error and the draws' are each about 0.005.
    assert ends(mean_interval(means[clusters], score_range=(1, 5), clusters=clusters)) == pytest.approx(drawn, abs=0.02)


def test_without_a_range_symmetric_scores_get_students_interval_and_skew_widens_its_own_side():
    half = np.random.default_rng(0).lognormal(size=17)
    for scores, widens in ((np.append(half, -half), False), (half, True)):
        ours, student = mean_interval(scores), stats.ttest_1samp(scores, 0).confidence_interval()
        assert (ours.low == pytest.approx(student.low), ours.high > student.high + 1e-9) == (True, widens)


@pytest.mark.parametrize("scores", [[0.4], [5] * 30])
def test_equal_scores_bound_nothing_without_a_range(scores):
    assert ends(mean_interval(scores)) == (-np.inf, np.inf)
    assert mean_interval(scores, score_range=(0, 5)).low == pytest.approx(scores[0] * 0.025 ** (1 / len(scores)))


def test_equal_differences_have_some_width():
    scores = np.random.default_rng(0).normal(size=50)
    assert paired_difference(scores + 0.1, scores).low < 0


@pytest.mark.parametrize("count", [6, 11, 200])
def test_a_median_gets_scipys_order_statistics(count):
    scores = np.random.default_rng(0).lognormal(size=count)
    assert ends(median_interval(scores)) == tuple(stats.quantile_test(scores).confidence_interval())
    assert ends(median_interval(scores[:5])) == (-np.inf, np.inf)


def test_repeats_add_no_certainty():
    scores = np.array([1] * 16 + [0] * 4)
    assert mean_interval(scores.repeat(10), clusters=np.arange(20).repeat(10)) == mean_interval(scores)


@given(ratings, st.data())
def test_losing_a_score_never_narrows_the_interval(scores, data):
    lost = data.draw(st.integers(0, len(scores) - 1))
    whole, gapped = (
        mean_metric(dict(enumerate(scores)) | gap, better="higher", score_range=(1, 5)) for gap in ({}, {lost: None})
    )
    assert gapped.value <= whole.value + 1e-12
    assert gapped.low - 0.01 <= whole.low <= whole.value <= whole.high <= gapped.high + 0.01


def test_an_unscored_item_with_no_worst_score_leaves_the_mean_undefined():
    items = {"a": 3, "b": 4, "c": None}
    assert mean_metric(items, better="lower", score_range=(0, np.inf)).value is None
    assert mean_metric(items, better="higher").value is None
    at_worst = mean_metric(items, better="higher", score_range=(0, np.inf))
    assert (at_worst.value, at_worst.high, at_worst.unscored) == (pytest.approx(7 / 3), None, ["c"])


@pytest.mark.parametrize("count", [5, 10, 20])
def test_paired_pass_fail_scores_pass_falsely_at_most_35_times_in_1000(count):
    """Exact, by summing over every outcome."""
    outcomes = np.array([(up, down, count - up - down) for up in range(count + 1) for down in range(count + 1 - up)])
    lows = np.array(
        [paired_difference(np.repeat([1, 0, 0], each), np.repeat([0, 1, 0], each)).low for each in outcomes]
    )
    for gained in (0, 0.01, 0.05, 0.2, 0.45):
        for lost in np.linspace(0.005, 0.54, 60):
            probabilities = stats.multinomial.pmf(outcomes, count, [gained, lost, 1 - gained - lost])
            assert probabilities[lows > gained - lost].sum() <= 0.035


def test_log_normal_scores_seldom_pass_falsely():
    samples = np.random.default_rng(1).lognormal(0, 1.5, (1000, 200))
    assert np.mean([mean_interval(each).high < np.exp(1.125) for each in samples]) <= 0.05
