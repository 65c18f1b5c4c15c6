import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from sklearn.metrics import brier_score_loss, roc_auc_score

from seatrial import InputError
from seatrial.llm.knowing import quality
from seatrial.llm.knowing.metrics import _risk_area, auroc_ece_brier, change, risk_coverage, threshold_for


@given(st.lists(st.tuples(st.integers(0, 16), st.booleans()), max_size=30))
def test_figures_equal_scikit_learns_and_brute_force_with_ties(rows):
    scores, correct = map(np.array, zip(*rows, (3, True), (3, False), strict=True))
    scores = scores / 16
    bins = np.digitize(scores, np.arange(1, 10) / 10)
    ece = sum((bins == b).mean() * abs(scores[bins == b].mean() - correct[bins == b].mean()) for b in set(bins))
    expected = [roc_auc_score(correct, scores), ece, brier_score_loss(correct, scores)]
    assert auroc_ece_brier(scores, correct) == pytest.approx(expected)
    for coverage, accuracy, threshold in zip(*risk_coverage(scores, correct), strict=True):
        assert (coverage, accuracy) == pytest.approx(
            ((scores >= threshold).mean(), correct[scores >= threshold].mean())
        )


def test_labels_drawn_from_the_scores_are_calibrated_and_shuffled_ones_are_chance():
    random = np.random.default_rng(0)
    scores = random.random(3000)
    found = quality(scores, correct := random.random(3000) < scores)
    gaps = [auroc_ece_brier(scores, random.random(3000) < scores)[1] for _ in range(100)]
    assert np.mean(gaps) == pytest.approx(found.chance_ece, rel=0.08)  # Three standard errors.
    assert found.chance_ece < 0.02
    assert found.illusion.value == (scores[~correct] > 0.5).mean()
    assert found.omission.value == (scores[correct] <= 0.5).mean()
    assert auroc_ece_brier(scores, random.permutation(correct))[0] == pytest.approx(
        0.5, abs=0.032
    )  # Three standard errors.


def test_the_auroc_interval_holds_the_closed_form_even_where_samples_separate():
    random, correct = np.random.default_rng(0), np.arange(20) < 15
    found = [quality(expit(random.normal(2.5 * correct)), correct).auroc for _ in range(100)]
    assert sum(each.value == 1 for each in found) > 10
    assert np.mean([each.low <= ndtr(2.5 / 2**0.5) <= each.high for each in found]) >= 0.9


def test_copies_in_one_unit_do_not_narrow_the_interval():
    random = np.random.default_rng(0)
    scores, correct = random.random(40), random.random(40) < 0.5
    copied = quality(np.repeat(scores, 9), np.repeat(correct, 9), units=np.repeat(np.arange(40), 9)).brier
    assert copied.low == pytest.approx(quality(scores, correct).brier.low)


def test_one_class_has_no_auroc_and_no_change_in_it():
    scores, right = np.linspace(0, 1, 10), np.ones(10, dtype=bool)
    assert (quality(scores, right).auroc, quality(scores, right).illusion) == (None, None)
    assert change((scores, scores > 0.5), (scores, right), np.arange(10), 0)[0] is None


def test_a_threshold_seldom_promises_an_accuracy_that_is_not_there():
    random = np.random.default_rng(0)
    passed = [threshold_for(0.8, random.random(300), random.random(300) < 0.795) is not None for _ in range(300)]
    assert np.mean(passed) <= 0.05
    scores = np.arange(1000) / 1000
    assert threshold_for(0.9, scores, scores >= 0.45) == 0.5


@pytest.mark.parametrize("scores", [[0.5], [0.5, np.nan], [0.5, 1.5]])
def test_bad_scores_are_refused(scores):
    with pytest.raises(InputError):
        quality(scores, [True, False])


def test_a_missing_label_of_pandas_is_the_users_error():
    with pytest.raises(InputError, match="label"):
        quality([0.9, 0.6, 0.7, 0.2], pd.Series([True, pd.NA, False, False], dtype="boolean"))


def test_the_risk_coverage_areas_interval_holds_its_truth():
    # With calibrated, uniform scores the risk at coverage c is c / 2, so the area is 1 / 4.
    draws = np.random.default_rng(0).random((400, 2, 100))
    areas = [_risk_area(scores, luck < scores, None) for scores, luck in draws]
    assert np.mean([each.low <= 0.25 <= each.high for each in areas]) >= 0.917  # 95%, less three standard errors.
    assert np.mean([each.high - each.low for each in areas]) < 0.3


def test_a_quality_shows_its_report(displayed):
    assert displayed(quality([0.9, 0.8, 0.3, 0.8], [True, True, False, False])).metrics["auroc"].value == 0.875
    assert displayed(quality([0.9], [True])).metrics["auroc"].value is None
