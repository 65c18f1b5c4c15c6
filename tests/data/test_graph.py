import itertools
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit
from sklearn.utils.estimator_checks import check_estimator

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.data.graph import GraphRecovery, network

pytestmark = pytest.mark.filterwarnings("error")


def drawn(graph, count, seed=0, weight=0.3):
    """Gaussian rows whose precision matrix has this graph, and their partial correlations."""
    rng = np.random.default_rng(seed)
    links = np.triu(nx.to_numpy_array(graph, sorted(graph)))
    links *= weight * rng.choice([-1, 1], links.shape)
    links += links.T
    diagonal = 0.2 - np.linalg.eigvalsh(links)[0]
    covariance = np.linalg.inv(links + diagonal * np.eye(len(links)))
    return rng.multivariate_normal(np.zeros(len(links)), covariance, count, method="cholesky"), -links / diagonal


def pairs(fitted):
    return {frozenset(edge) for edge in fitted.to_networkx().edges}


def pairs_of(graph):
    return {frozenset(edge) for edge in graph.edges}


CHAIN = nx.path_graph("abcdef")


@pytest.fixture
def chain():
    return pd.DataFrame(drawn(CHAIN, 500)[0], columns=list(CHAIN))


@pytest.mark.parametrize(
    "graph",
    [nx.path_graph(30), nx.star_graph(20), nx.gnp_random_graph(30, 0.1, 0), nx.barabasi_albert_graph(30, 1, 0)],
    ids=["chain", "hub", "random", "scale-free"],
)
def test_graph_and_partial_correlations_are_the_true_ones(graph):
    rows, truth = drawn(graph, 5000)
    fitted = GraphRecovery().fit(rows)
    assert pairs(fitted) == pairs_of(graph)
    # Over three standard errors, of 1 / sqrt(n).
    np.testing.assert_allclose(fitted.adjacency_.toarray(), truth, atol=0.045)
    assert fitted.edges_["evidence"].is_monotonic_decreasing
    assert fitted.edges_["evidence"].min() > fitted.threshold_


def test_weights_of_a_complete_graph_come_from_the_inverse_covariance():
    rows = drawn(nx.complete_graph(4), 3000)[0]
    precision = np.linalg.inv(np.cov(rows.T))
    expected = np.eye(4) - precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
    np.testing.assert_allclose(GraphRecovery("gaussian").fit(rows).adjacency_.toarray(), expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_graph_is_the_best_of_all_subsets(seed):
    rows = drawn(nx.gnp_random_graph(6, 0.4, seed), 600, seed)[0]
    fitted = GraphRecovery("gaussian").fit(rows)

    def score(node, subset):
        basis = np.linalg.qr(np.column_stack([np.ones(600), rows[:, subset]]))[0]
        residual = rows[:, node] - basis @ (basis.T @ rows[:, node])
        rss, press = residual @ residual, ((residual / (1 - (basis**2).sum(axis=1))) ** 2).sum()
        return np.log(rss) + fitted.threshold_ / 2 * np.log(press / rss)

    for node in range(6):
        rest = [other for other in range(6) if other != node]
        subsets = [list(subset) for size in range(6) for subset in itertools.combinations(rest, size)]
        assert sorted(fitted.to_networkx()[node]) == min(subsets, key=lambda subset: score(node, subset))


def test_ising_couplings_are_those_of_the_enumerated_distribution():
    rng, states = np.random.default_rng(0), np.array(list(itertools.product([-1, 1], repeat=8)))
    couplings = np.triu(nx.to_numpy_array(nx.cycle_graph(8))) * rng.choice([-0.4, 0.4], (8, 8))
    chances = np.exp(((states @ couplings) * states).sum(axis=1) + 0.3 * states[:, 0])
    rows = rng.choice(states, 6000, p=chances / chances.sum())
    fitted = GraphRecovery().fit(pd.DataFrame(np.where(rows > 0, "yes", "no")))
    assert (fitted.family_, pairs(fitted)) == ("ising", pairs_of(nx.cycle_graph(8)))
    np.testing.assert_allclose(fitted.adjacency_.toarray(), couplings + couplings.T, atol=0.05)


def test_mixed_table_and_ordered_categories(chain):
    rng = np.random.default_rng(0)
    chain["flag"] = rng.random(500) < expit(2 * chain["f"])
    chain["size"] = pd.cut(chain["a"] + rng.normal(size=500), 5, labels=["xs", "s", "m", "l", "xl"])
    graph = GraphRecovery().fit(chain).to_networkx()
    assert (list(graph["flag"]), list(graph["size"])) == (["f"], ["a"])
    assert min(graph["flag"]["f"]["weight"], graph["size"]["a"]["weight"]) > 0


def test_the_diamond_that_misleads_the_lasso():
    correlations = [[1, 0.6, 0.6, 0.72], [0.6, 1, 0, 0.6], [0.6, 0, 1, 0.6], [0.72, 0.6, 0.6, 1]]
    rows = np.random.default_rng(0).multivariate_normal(np.zeros(4), correlations, 2000, method="cholesky")
    assert pairs_of(nx.complete_graph(4)) - pairs(GraphRecovery().fit(rows)) == {frozenset({0, 3})}


def test_more_columns_than_rows():
    rows = drawn(nx.path_graph(400), 200, weight=1.0)[0]
    assert len(pairs(GraphRecovery().fit(rows)) ^ pairs_of(nx.path_graph(400))) <= 8


def test_hub_with_more_neighbours_than_rows():
    rng = np.random.default_rng(0)
    hub = rng.normal(size=(100, 1))
    with pytest.warns(SeatrialWarning, match='too few rows to weigh the neighbours of "0"'):
        fitted = GraphRecovery("gaussian").fit(np.hstack([hub, hub + rng.normal(size=(100, 150))]))
    at_hub = fitted.edges_.query("source == 0")
    assert len(at_hub) >= 145
    assert at_hub["weight"].mean() == pytest.approx(1 / np.sqrt(151), rel=0.1)


@pytest.mark.parametrize("mode", ["balanced", "strict"])
def test_noise_gives_an_empty_graph(mode):
    draws = np.random.default_rng(0).normal(size=(100, 400, 30))
    assert sum(not pairs(GraphRecovery(mode=mode).fit(rows)) for rows in draws) >= 90


def test_exact_recovery_rises_with_the_rows_and_strict_is_a_subset():
    exact = []
    for count in (150, 400, 3000):
        graphs = [nx.gnp_random_graph(40, 0.075, seed) for seed in range(20)]
        draws = [drawn(graph, count, seed)[0] for seed, graph in enumerate(graphs)]
        strict = [pairs(GraphRecovery(mode="strict").fit(rows)) for rows in draws]
        assert all(found <= pairs(GraphRecovery().fit(rows)) for found, rows in zip(strict, draws, strict=True))
        exact.append(sum(found == pairs_of(graph) for found, graph in zip(strict, graphs, strict=True)))
    assert exact[0] < exact[1] < exact[2] >= 19


def test_heavy_tails_raise_the_cost_of_an_edge():
    rng = np.random.default_rng(0)
    rows = drawn(nx.path_graph(50), 4000)[0] / np.sqrt(rng.chisquare(5, (4000, 1)))
    assert pairs(GraphRecovery("gaussian").fit(rows)) == pairs_of(nx.path_graph(50))


@given(st.integers(0, 10**6), st.sampled_from(["gaussian", "copula"]), st.sampled_from([1e-200, -3.0, 1e200]))
def test_graph_ignores_order_scale_and_increasing_maps(seed, family, scale):
    rows, rng = drawn(nx.gnp_random_graph(12, 0.2, seed), 200, seed)[0], np.random.default_rng(seed)
    order = rng.permutation(12)
    changed = scale * rng.permutation(np.exp(rows) if family == "copula" else rows + 100)[:, order]
    expected = GraphRecovery(family).fit(rows).adjacency_.toarray()[np.ix_(order, order)]
    np.testing.assert_allclose(GraphRecovery(family).fit(changed).adjacency_.toarray(), expected, atol=1e-8)


@given(
    arrays(
        np.float64, st.tuples(st.integers(5, 14), st.integers(1, 9)), elements=st.sampled_from([0, 1, 2, -1e9, 1e-9])
    ),
    st.sampled_from(["auto", "gaussian"]),
)
def test_degenerate_tables_give_finite_answers(rows, family):
    before = rows.copy()
    with warnings.catch_warnings(action="ignore", category=SeatrialWarning):
        fitted = GraphRecovery(family).fit(np.asfortranarray(rows))
    assert np.isfinite(fitted.edges_[["weight", "evidence"]].to_numpy()).all()
    assert 0 < fitted.detection_limit_ <= 1
    np.testing.assert_array_equal(rows, before)


def test_threads_change_nothing(monkeypatch):
    rows = drawn(nx.gnp_random_graph(150, 0.03, 0), 600)[0]
    alone = GraphRecovery(n_jobs=1).fit(rows).edges_
    monkeypatch.setattr(network, "_WORTH_THREADS", 0)
    pd.testing.assert_frame_equal(GraphRecovery(n_jobs=3).fit(rows).edges_, alone, rtol=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "copula"])
def test_batches_remove_the_edges_that_stacking_makes(chain, family):
    batch = np.repeat(np.arange(5), 100)
    stacked = chain + 5 * np.random.default_rng(0).normal(size=(5, 6))[batch]
    with pytest.warns(SeatrialWarning, match="resembles the one before"):
        assert pairs(GraphRecovery(family).fit(stacked)) - pairs_of(CHAIN)
    with pytest.warns(SeatrialWarning, match='constant within each batch: "dose"'):
        fitted = GraphRecovery(family).fit(stacked.assign(dose=0.1 * batch), batch=batch)
    assert pairs(fitted) == pairs_of(CHAIN)


def test_constant_empty_and_repeated_columns_are_named(chain):
    with pytest.warns(SeatrialWarning) as caught:
        fitted = GraphRecovery().fit(chain.assign(site="north", blank=np.nan, cube=-(chain["c"] ** 3)))
    assert (fitted.constants_, fitted.duplicates_) == (["site", "blank"], {"cube": "c"})
    assert ['"site", "blank"' in str(caught[0].message), '"cube" (as "c")' in str(caught[1].message)] == [True, True]
    pd.testing.assert_frame_equal(fitted.edges_, GraphRecovery().fit(chain).edges_)


def test_a_total_and_its_parts_are_named(chain):
    with pytest.warns(SeatrialWarning, match='fix "a", "f", "total" exactly'):
        fitted = GraphRecovery("gaussian").fit(chain.assign(total=chain["a"] + chain["f"]))
    assert pairs(fitted) >= pairs_of(nx.path_graph("bcde"))


def test_one_hot_columns_are_named():
    with pytest.warns(SeatrialWarning, match="exactly"):
        fitted = GraphRecovery().fit(np.eye(3)[np.random.default_rng(0).integers(3, size=300)])
    assert (fitted.edges_["weight"] < 0).tolist() == [True] * 3


def test_a_wild_row_harms_only_the_gaussian_family(chain):
    chain.loc[7] = 1e4 * np.array([1, -2, 3, 1, 2, -1])
    assert pairs(GraphRecovery().fit(chain)) == pairs_of(CHAIN)
    with pytest.warns(SeatrialWarning, match="One row holds most"):
        GraphRecovery("gaussian").fit(chain)


def test_few_rows_and_a_full_graph_are_warned_of(chain):
    with pytest.warns(SeatrialWarning, match="only 20 rows"):
        GraphRecovery().fit(chain[:20])
    rng = np.random.default_rng(0)
    with pytest.warns(SeatrialWarning, match="28 of the 28 possible"):
        GraphRecovery().fit(rng.normal(size=(5000, 8)) + rng.normal(size=(5000, 1)))


def test_gaps_are_refused_or_dropped_aloud(chain):
    chain.loc[[3, 9], "b"] = np.nan
    with pytest.raises(InputError, match=r'row 3, column "b".*2 rows'):
        GraphRecovery().fit(chain)
    with pytest.warns(SeatrialWarning, match='2 of the 500 rows, for a gap in "b"'):
        fitted = GraphRecovery(missing="drop").fit(chain.astype("Float64"), batch=chain.index % 2)
    complete = chain.dropna()
    pd.testing.assert_frame_equal(fitted.edges_, GraphRecovery().fit(complete, batch=complete.index % 2).edges_)


@pytest.mark.parametrize(
    ("change", "settings", "batch", "message"),
    [
        (lambda table: table.assign(city=list("xyzw") * 125), {"family": "ising"}, None, 'dates in "city"'),
        (lambda table: table.assign(day=pd.date_range("2020", periods=500)), {}, None, 'ids or dates in "day"'),
        (lambda table: table.assign(b=np.inf), {}, None, 'row 0, column "b".*inf'),
        (lambda table: table.rename(columns={"b": "a"}), {}, None, 'more than one column is named "a"'),
        (lambda table: table.assign(b=table["b"][:2]), {"missing": "drop"}, None, "Only 2 of the 500"),
        (lambda table: table[:3], {}, None, "minimum of 5"),
        (lambda table: np.empty((5, 10_001)), {}, None, "over the limit"),
        (lambda table: table, {"family": "gausian"}, None, 'Did you mean "gaussian"'),
        (lambda table: table, {"family": "ising"}, None, 'there are more in "a"'),
        (lambda table: table > 0, {"family": "ising"}, [0, 1] * 250, "does not take batches"),
        (lambda table: table, {}, [0, 1], "one label for each of the 500"),
        (lambda table: table, {}, [0, None] * 250, "batch, row 1"),
        (lambda table: table, {}, range(500), "500 rows in 500 batches"),
    ],
)
def test_bad_input_is_named(chain, change, settings, batch, message):
    with pytest.raises(InputError, match=message):
        GraphRecovery(**settings).fit(change(chain), batch=batch)


def test_a_fitted_graph_shows_its_report_with_the_columns_that_leak_the_focus(chain, displayed):
    table = chain.assign(one=1, note=pd.qcut(chain["f"], 200, labels=False).map("band {:03}".format))
    with pytest.warns(SeatrialWarning, match='constant: "one"'):
        fitted = GraphRecovery().fit(table, focus="f")
    result = displayed(fitted)
    assert result.headline.endswith('"f" depends directly on "e"; "f" can be read from "note" alone.')
    assert (result.metrics["edge_count"].value, result.warnings) == (5, ['Left out as empty or constant: "one".'])
    for reference in (CHAIN, list(CHAIN.edges), fitted.edges_):
        assert fitted.report(reference=reference).metrics["reference_f1"].value == 1
    with pytest.raises(InputError, match='no column is named "z"'):
        fitted.report(reference=[("a", "z")])


def test_an_array_is_reported_by_the_numbers_of_its_columns(chain, displayed):
    result = displayed(GraphRecovery().fit(chain.to_numpy(), focus=0))
    assert result.headline.endswith('"0" depends directly on "1".')
    with pytest.raises(InputError, match='no column "6" to focus on'):
        GraphRecovery().fit(chain.to_numpy(), focus=6)


def test_scikit_learn_conventions():
    with warnings.catch_warnings(action="ignore"):
        check_estimator(GraphRecovery())
