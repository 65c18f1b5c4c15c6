"""The metrics and their chance levels, against their definitions."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.models.shap import audit_attributions, ranking


def jaccard(first, second, k):
    return len(set(first[:k]) & set(second[:k])) / len(set(first[:k]) | set(second[:k]))


def rbo(first, second):
    width = len(first)
    p = 1 - 1 / width
    return p**width + (1 - p) * sum(
        p**t * len(set(first[: t + 1]) & set(second[: t + 1])) / (t + 1) for t in range(width)
    )


@given(seed=st.integers(0, 1000), width=st.integers(4, 9), k=st.integers(1, 3))
def test_metrics_follow_their_definitions(seed, width, k):
    runs = np.random.default_rng(seed).choice([-3.0, -1.0, 1.0, 2.0, 3.0], size=(2, 4, 3, width))
    found = audit_attributions(runs, k=k)
    pairs = [pair for model in runs for row in model.swapaxes(0, 1) for pair in itertools.combinations(row, 2)]
    orders = [[sorted(range(width), key=lambda j, run=run: -abs(run[j])) for run in pair] for pair in pairs]
    assert found.top_k_jaccard.value == pytest.approx(np.mean([jaccard(*pair, k) for pair in orders]))
    assert found.top_k_changed.value == pytest.approx(np.mean([jaccard(*pair, k) < 1 for pair in orders]))
    assert found.first_changed.value == pytest.approx(np.mean([one[0] != other[0] for one, other in orders]))
    assert found.rbo.value == pytest.approx(np.mean([rbo(*pair) for pair in orders]))
    assert found.l2_distance.value**2 == pytest.approx(np.mean([((one - other) ** 2).sum() for one, other in pairs]))


def test_identical_runs_agree_exactly_but_prove_no_certainty():
    found = audit_attributions(np.tile(np.random.default_rng(0).normal(size=(10, 7)), (2, 4, 1, 1)))
    assert (found.top_k_jaccard.value, found.rbo.value, found.explainer_share) == (1, 1, None)
    assert found.top_k_jaccard.low < 0.9


def test_planted_variances_are_recovered():
    normal = np.random.default_rng(0).normal
    runs = normal(0, 2, (5, 1, 200, 10)) + normal(0, 1, (1, 6, 200, 10)) + normal(0, 0.5, (5, 6, 200, 10))
    share = audit_attributions(runs).explainer_share
    assert share.low < 1.25 / 5.25 < share.high
    assert share.high - share.low < 0.04


@pytest.mark.slow
def test_the_interval_holds_the_true_jaccard_when_rows_share_their_seeds():
    generator = np.random.default_rng(0)

    def runs(seeds, rows):
        return generator.normal(size=(rows, 6)) + generator.normal(0, 0.15, size=(seeds, 1, 6))

    truth = audit_attributions(runs(200, 600)).top_k_jaccard.value
    found = [audit_attributions(runs(8, 30)).top_k_jaccard for _ in range(150)]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.9  # Three standard errors under 0.95.


@pytest.mark.parametrize(("width", "k", "q"), [(4, 1, 0.3), (5, 3, 0.5), (4, 3, 0.4)])
def test_mallows_levels_match_every_pair_of_permutations(width, k, q):
    orders = list(itertools.permutations(range(width)))
    law = np.array([q ** sum(a > b for a, b in itertools.combinations(order, 2)) for order in orders])
    law /= law.sum()
    sets, ranks = np.array([[(jaccard(a, b, k), rbo(a, b)) for a in orders] for b in orders]).T
    assert ranking.mallows_jaccard_distance(width, k, q) == pytest.approx(1 - law @ sets @ law)
    assert ranking.mallows_rbo_distance(width, q) == pytest.approx(1 - law @ ranks @ law)


def test_mallows_levels_match_the_papers_simulation():
    assert ranking.mallows_jaccard_distance(16, 3, 0.3) == pytest.approx(0.298, abs=0.003)
    assert ranking.mallows_rbo_distance(16, 0.3) == pytest.approx(0.0948, abs=0.0005)


def test_the_dirichlet_level_matches_a_simulation():
    first, second = 0.4 * np.random.default_rng(0).dirichlet([7 / 3] * 3 + [3 / 5] * 5, size=(2, 50_000))
    simulated = np.sqrt(((first - second) ** 2).sum(axis=1).mean())
    assert ranking.dirichlet_l2(0.4, 8, 3, 0.7, 10) == pytest.approx(simulated, rel=0.01)


def test_a_top_set_that_cannot_change_is_flagged():
    with pytest.warns(SeatrialWarning, match="top 2 are compared"):
        assert audit_attributions(np.ones((2, 1, 3))).k == 2
    with pytest.warns(SeatrialWarning, match="fewer than 3 features have any effect"):
        audit_attributions(np.ones((2, 1, 1)) * [1, 2, 0, 1e-17, 0])


def test_features_without_effect_do_not_make_two_runs_agree():
    with pytest.warns(SeatrialWarning, match="only those are compared"):
        found = audit_attributions([[[0, 0, 0, 1.0, 0]], [[0, 0, 0, 0, 1.0]]])
    assert found.top_k_jaccard.value == 0


@pytest.mark.parametrize(
    "runs", [np.zeros((2, 2, 5)), np.ones((1, 5, 5)), np.ones((5, 5)), np.full((2, 2, 5), np.nan), [["a"]]]
)
def test_unusable_attributions_are_refused(runs):
    with pytest.raises(InputError, match="attributions"):
        audit_attributions(runs)
