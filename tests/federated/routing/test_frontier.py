import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.federated.routing import Router, measure_frontier, simulate_clients
from seatrial.federated.routing.frontier import TestSet as Answered
from seatrial.federated.routing.frontier import area, hull
from seatrial.federated.routing.log import as_log
from seatrial.federated.routing.policy import choose, cost_weights
from seatrial.federated.routing.training import trained_alone


@pytest.fixture(scope="module")
def router(logs):
    return Router().fit(logs)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8), st.floats(0, 12))
def test_hull_is_the_best_mix_that_a_linear_program_finds(points, budget):
    cost, quality = np.array(points, float).T
    best = linprog(-quality, A_ub=[cost, np.ones(len(cost))], b_ub=[budget, 1])
    assert np.interp(budget, *hull(cost, quality)) == pytest.approx(-best.fun, abs=1e-6)


@pytest.mark.parametrize("log_cost", [False, True])
def test_area_is_the_mean_height_over_the_models_range(log_cost):
    cost, quality = np.array([2.0, 3, 7, 30]), np.array([0.4, 0.7, 0.6, 0.9])
    grid = (np.geomspace if log_cost else np.linspace)(1, 50, 200_001)
    heights = np.interp(grid, [0, 3, 30], [0, 0.7, 0.9])
    assert area(cost, quality, np.array([1.0, 50]), log_cost=log_cost) == pytest.approx(heights.mean(), abs=1e-5)


@given(st.integers(0, 10_000))
def test_expected_cost_never_rises_with_its_weight_and_ties_go_to_the_cheaper(seed):
    rng = np.random.default_rng(seed)
    quality, cost = rng.integers(3, size=(20, 4)) / 2, rng.exponential(size=(20, 4))
    spent = cost[np.arange(20), choose(quality, cost, cost_weights(cost.mean(axis=0)))]
    assert (np.diff(spent, axis=0) <= 0).all()
    assert (spent[0] == np.where(quality == quality.max(axis=1, keepdims=True), cost, np.inf).min(axis=1)).all()


def test_the_budgets_point_is_what_predict_gets(router, test_log):
    outcomes = test_log.groupby(["query", "model"])[["quality", "cost"]].mean()
    queries = test_log["query"].unique()
    got = outcomes.loc[list(zip(queries, router.predict(queries, budget=0.8), strict=True))].mean()
    frontier = measure_frontier(router, test_log, budget=0.8)
    assert frontier.budget_quality.value == pytest.approx(got["quality"])
    assert frontier.budget_cost.value == pytest.approx(1000 * got["cost"])
    assert frontier.budget_cost.low < 0.8 < 1.5 * frontier.budget_cost.value
    assert frontier.router.auc.value == pytest.approx(router.score(test_log))
    assert frontier.oracle.auc.value > frontier.router.auc.value > frontier.single.auc.value
    assert frontier.single.auc.value >= frontier.blind.auc.value


@pytest.mark.parametrize("budget", [1_000, 2_500, 6_000, 9_900])
def test_a_budget_between_two_operating_points_is_spent(budget):
    """Every query changes model at one weight, so the only operating points cost 1,000 and 10,000."""
    records = [(f"q{n}", *each) for n in range(2_000) for each in (("cheap", 0.5, 1), ("dear", 0.9, 10))]
    log = pd.DataFrame(records, columns=["query", "model", "quality", "cost"])
    router, queries = Router().fit(log.head(100).assign(query=log["query"] + "0000")), log["query"].unique()
    chosen = router.predict(queries, budget=budget)
    spent = 1_000 * np.where(chosen == "dear", 10, 1).mean()
    assert spent == pytest.approx(budget, abs=300)  # Three standard errors.
    assert measure_frontier(router, log, budget=budget).budget_cost.value == pytest.approx(spent)
    assert router.predict(queries[:-20:-1], budget=budget).tolist() == chosen[:-20:-1].tolist()


def test_one_models_interval_is_that_of_a_share(logs, test_log):
    frontier = measure_frontier(Router().fit(logs.query("model == 'large'")), test_log.query("model == 'large'"))
    auc = frontier.router.auc
    reach = 1.96 * np.sqrt(auc.value * (1 - auc.value) / auc.n)
    assert (auc.high - auc.low) / 2 == pytest.approx(reach, rel=0.2)  # 400 resamples.
    assert frontier.router.log_cost_auc == auc


def test_the_gain_from_federating_has_the_interval_of_a_paired_difference(logs, test_log):
    """At one price a client with one model has that model's mean as its area, so the gain is a mean of differences."""
    own = logs.query("model in ('large', 'medium')").assign(cost=1.0, client=lambda log: log["model"])
    own.loc[own["model"] == "medium", "quality"] = 0
    router, tested = Router().fit(own), test_log.query("model in ('large', 'medium')").assign(cost=1.0)
    test = Answered.of(as_log(tested, "hashing"), router.models_)
    gain = trained_alone(router, as_log(own, "hashing"), test).federation_gain
    outcomes = tested.pivot_table("quality", "query", "model")
    differences = (outcomes["large"] - outcomes["medium"]) / 2
    assert gain.value == pytest.approx(differences.mean())
    assert (gain.high - gain.low) / 2 == pytest.approx(1.96 * differences.sem(), rel=0.2)  # 400 resamples.


def test_gaps_in_the_test_log_are_never_filled(router, logs, test_log):
    with pytest.raises(InputError, match="0 queries that every one"):
        measure_frontier(router, test_log.groupby("query").sample(random_state=0))
    with pytest.raises(InputError, match='no record of "tiny"'):
        measure_frontier(router, test_log.query("model != 'tiny'"))
    with pytest.warns(SeatrialWarning, match="1 of the 300"):
        assert router.score(test_log.iloc[1:]) == router.score(test_log.iloc[5:])


def test_simulation_splits_by_query_and_keeps_one_record_of_each(test_log):
    train, test = simulate_clients(test_log.rename(columns={"client": "task"}), 4, seed=3)
    assert train["query"].is_unique
    assert (len(train), len(test)) == (225, 75 * 5)
    assert not set(train["query"]) & set(test["query"])
    assert len(train.merge(test_log, on=["query", "model", "quality", "cost"])) == 225
