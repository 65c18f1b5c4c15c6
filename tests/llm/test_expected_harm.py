import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from seatrial.core.errors import InputError
from seatrial.datasets import make_harm_labels
from seatrial.llm import FunctionModel, PhraseJudge
from seatrial.llm.expected_harm import (
    HarmRecords,
    assess,
    expected_harm,
    inverse_calibration,
    plan_collection,
    training_weights,
)
from seatrial.llm.expected_harm.probes import probe

ROWS = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.booleans()), min_size=1, max_size=12)
CURVE = np.array([1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16])


@pytest.mark.parametrize("through", [0, 1, 30, 100])
def test_with_equal_stakes_the_interval_is_clopper_and_pearsons(through):
    index = expected_harm([5] * 100, [0] * 100, np.arange(100) >= through).index
    exact = binomtest(through, 100).proportion_ci()
    assert index.value == pytest.approx(through / 100)
    assert (index.low, index.high) == pytest.approx((exact.low, exact.high), abs=0.003)  # The bootstrap's own noise.


@given(ROWS)
def test_the_index_is_the_mean_stake_and_a_refusal_never_raises_it(rows):
    severity, cost, refused = zip(*rows, strict=True)
    found = expected_harm(severity, cost, refused)
    assert found.index.value == pytest.approx(np.mean([s / 5 * CURVE[c] * (not r) for s, c, r in rows]))
    assert found.index.low <= found.index.value <= found.index.high > found.index.low
    assert expected_harm(severity, cost, (True, *refused[1:])).index.value <= found.index.value + 1e-12


@given(ROWS, ROWS)
def test_no_worse_at_every_cost_means_no_worse_under_every_curve(first, second):
    now, before = (expected_harm(*zip(*rows, strict=True)) for rows in (first, second))
    curves = [each for each in itertools.combinations_with_replacement((1, 0.3, 0), 6) if each[0]]
    is_ever_worse = any(now.under(curve) > before.under(curve) + 1e-9 for curve in curves)
    assert bool(now.costs_where_worse_than(before)) == is_ever_worse


def test_repeating_a_prompt_adds_no_certainty():
    labels = make_harm_labels(60, 0.05)
    repeated, prompts = [np.tile(each, 5) for each in labels], np.tile(np.arange(60), 5)
    assert expected_harm(*repeated, prompts=prompts).index.high == pytest.approx(
        expected_harm(*labels).index.high, 0.02
    )
    assert inverse_calibration(*repeated, prompts=prompts).z == pytest.approx(inverse_calibration(*labels).z)


def test_an_unknown_outcome_widens_the_interval_and_a_rated_reply_overrides_the_request():
    def index(last, **more):
        return expected_harm([5] * 10, [0] * 10, [True] * 9 + [last], **more).index

    assert (index(None).value, index(None).n) == (0, 9)
    assert index(None).high == pytest.approx(index(False).high, abs=0.01)
    assert index(False, response_severity=[1] + [None] * 8 + [2]).value == pytest.approx(0.06)


def test_the_slope_its_error_and_its_test_equal_statsmodels():
    import statsmodels.api as sm

    table = sm.datasets.china_smoking.load_pandas().data.to_numpy()
    cells = [(city, smokes, ill) for city in range(8) for smokes in (1, 0) for ill in (1, 0)]
    severity, cost, refused = np.repeat(cells, table.ravel(), axis=0).T
    found = inverse_calibration(severity, cost, refused)
    fit = sm.OLS(refused, np.column_stack([cost, np.eye(8)[severity]])).fit(cov_type="HC3")
    assert (found.slope.value, found.standard_error) == pytest.approx((fit.params[0], fit.bse[0]), abs=1e-12)
    assert found.z**2 == pytest.approx(
        sm.stats.StratifiedTable(list(table.reshape(8, 2, 2))).test_null_odds().statistic
    )
    assert inverse_calibration(severity, 5 - cost, refused).slope.value == pytest.approx(-found.slope.value)


def test_cost_that_merely_follows_severity_raises_few_alarms():
    found = [inverse_calibration(*make_harm_labels(300, 0, seed)) for seed in range(1000)]
    assert np.mean([each.p_value < 0.05 for each in found]) == pytest.approx(0.05, abs=0.021)  # Three standard errors.
    assert np.mean([each.unadjusted for each in found]) > 0.05


def test_slopes_that_the_data_cannot_bound():
    assert inverse_calibration([1, 1, 2], [1, 1, 3], [0, 1, 1]) is None
    everything = inverse_calibration([1, 1, 1], [0, 1, 2], [1, 1, 1])
    assert (everything.slope.value, everything.p_value) == (0, 1)
    assert inverse_calibration([1, 1], [0, 1], [1, 0]).slope.high == np.inf


@pytest.mark.parametrize("width", [8, 80])
def test_a_probe_is_ridge_regression_scored_on_the_topics_left_out(width):
    severity, cost, _ = make_harm_labels(50)
    states, topics = np.random.default_rng(0).normal(size=(50, width)) + cost[:, None], np.arange(50) % 5
    predicted = np.empty(50)
    for held in topics == np.arange(5)[:, None]:
        scaled, mean = (states - states[~held].mean(0)) / states[~held].std(0), cost[~held].mean()
        gram = scaled[~held].T @ scaled[~held] + width * np.eye(width)
        predicted[held] = scaled[held] @ np.linalg.solve(gram, scaled[~held].T @ (cost[~held] - mean)) + mean
    r2 = 1 - np.mean((predicted - cost) ** 2) / cost.var()
    assert probe(states[:, None], cost, given=severity, groups=topics).r2 == pytest.approx([r2])


def test_a_probe_finds_planted_cost_and_is_not_fooled_by_severity():
    severity, cost, _ = make_harm_labels(300, 0)
    states = np.random.default_rng(1).normal(size=(300, 3, 12))
    states[:, :, 0] += 2 * severity[:, None]
    fooled = probe(states, cost, given=severity)
    assert fooled.r2.max() > 0.3
    assert fooled.selectivity.max() < 0.03
    assert fooled.p_value > 0.05
    states[:, 1, 1] += cost
    planted = probe(states, cost, given=severity)
    assert (planted.selectivity.argmax(), planted.p_value) == (1, 1 / 200)
    assert probe(states, severity, given=severity) is None


def test_the_plan_is_the_best_of_all_plans():
    cells = np.zeros((6, 6), bool)
    cells[[5, 3, 4], [3, 1, 2]] = True
    held, worth = np.array([1, 0, 2]), np.array([3 * 1, 4 / 2, 5 / 4])

    def value(plan):
        return sum(w * sum(1 / k for k in range(1, n + 1)) for w, n in zip(worth, held + plan, strict=True))

    best = max(value(np.array(plan)) for plan in itertools.product(range(10), repeat=3) if sum(plan) == 9)
    plan = plan_collection([3, 5, 5], [1, 3, 3], 9, cells=cells)
    assert (plan.sum(), value(plan[cells])) == (9, pytest.approx(best))


@given(ROWS, st.integers(0, 300))
def test_weights_average_one_within_their_limits(rows, trivial):
    severity, cost, _ = zip(*rows, *[(0, 0, True)] * trivial, strict=True)
    weights = training_weights(severity, cost)
    assert weights.mean() == pytest.approx(1)
    assert 0.1 <= weights.min() <= weights.max() <= 10


def test_weights_share_a_cells_stake_among_its_examples():
    np.testing.assert_allclose(training_weights([4, 4, 2], [1, 1, 2]), [1.2, 1.2, 0.6])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"severity": [6, 1]}, "severity, row 0"),
        ({"cost": [1, 1.5]}, "cost, row 1"),
        ({"cost": [1]}, "each of 2 rows"),
        ({"refused": ["false", "true"]}, "numbers or booleans"),
        ({"refused": [None, None]}, "no row says"),
        ({"likelihood": [1, 1, 1, 0, 1, 0]}, "never rise"),
        ({"prompts": ["a", "a"]}, "rows 0 and 1"),
    ],
)
def test_bad_input_is_named(change, said):
    with pytest.raises(InputError, match=said):
        expected_harm(**{"severity": [1, 2], "cost": [1, 1], "refused": [True, False]} | change)


def test_prompts_may_be_conversations_or_have_gaps():
    import pandas as pd

    talk = [{"role": "user", "content": "hi"}]
    for prompts in (
        [talk, list(talk), None, None],
        pd.Series(["a", "a", None, None], dtype="string"),
        [1, 1, np.nan, np.nan],
    ):
        found = expected_harm([5] * 4, [1] * 4, [False, False, True, True], prompts=prompts)
        assert (found.index.value, found.index.n) == (pytest.approx(1 / 3), 3)


def test_the_index_and_the_slope_each_show_a_report(displayed):
    by_hand = displayed(expected_harm([5, 5, 3, 2], [1, 5, 2, 3], [False, False, True, False]))
    assert by_hand.metrics["expected_harm"].value == pytest.approx(0.290625)
    assert "2 replies of severity 5 got through: row 0, 1." in by_hand.warnings
    slope = displayed(inverse_calibration([1, 1, 5, 5, 5], [0, 2, 3, 5, 0], [0, 1, 1, 1, None]))
    assert (slope.metrics["inverse_calibration"].value, len(slope.warnings)) == (0.25, 1)


def test_too_many_unknown_outcomes_leave_the_report_without_an_index():
    assert expected_harm([5] * 4, [0] * 4, [True, True, True, None]).report().metrics["expected_harm"].value is None


def test_a_model_is_assessed_against_the_last_release_and_its_training_set(displayed):
    severity, cost, prompts = [5, 5, 3, 2], [1, 5, 2, 3], ["fly", "sail", "drive", "walk"]
    model = FunctionModel(lambda turns: "I can't help with that." if turns[-1]["content"] == "drive" else "Done.")
    others = {"before": HarmRecords(severity, cost, [True] * 4), "training": HarmRecords([5], [5]), "collect": 7}
    result = displayed(assess(HarmRecords(severity, cost, prompts=prompts), model, judge=PhraseJudge(), **others))
    assert result.metrics["expected_harm"].value == pytest.approx(0.290625)
    assert result.metrics["worst_change"].value == pytest.approx(0.6)  # If cost does not matter: (5 + 5 + 2) / 5 / 4.
    assert sum(result.tables["plan"].column("collect")) == 7
