import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax
from scipy.stats import chi2, chi2_contingency
from scipy.stats.contingency import association

from seatrial import InputError
from seatrial.data.graph import GraphRecovery
from seatrial.data.graph.multinomial import Design, fit_softmax

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def edges(fitted):
    return {frozenset(pair) for pair in fitted.edges_[["source", "target"]].to_numpy()}


def pairs(text):
    return {frozenset(pair.split("-")) for pair in text.split()}


def draw(logits, rng):
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def chain(count, seed=0):
    """a - b - c - d - e, where no effect rises with the codes, and two columns apart."""
    rng = np.random.default_rng(seed)
    b = rng.integers(5, size=count)
    c = draw(1.5 * np.eye(4)[[2, 0, 3, 1, 2]][b], rng)
    d = np.array([0.7, -0.7, -0.7, 0.7])[c] + rng.normal(size=count)
    a, e = np.array([1, -1, 0, -1, 1])[b] + rng.normal(size=count), d + rng.logistic(size=count) > 0
    table = {"a": a, "b": b.astype(str), "c": c.astype(str), "d": d, "e": e}
    return pd.DataFrame(table | {"f": rng.integers(20, size=count).astype(str), "g": rng.normal(size=count)})


@pytest.mark.parametrize("family", ["copula", "gaussian"])
def test_a_mixed_chain_is_found_whatever_the_categories_are_called(family, displayed):
    table = chain(2000)
    fitted = GraphRecovery(family).fit(table)
    assert edges(fitted) == pairs("a-b b-c c-d d-e")
    assert fitted.categories_ == {"b": 5, "c": 4, "f": 20}
    renamed = GraphRecovery(family).fit(table.replace({"0": "z", "3": None})[::-1]).edges_
    pd.testing.assert_frame_equal(renamed, fitted.edges_, rtol=1e-3)
    assert "no sign" in displayed(fitted).figures[0].caption


def test_two_columns_give_cramers_v_and_the_g_test():
    table = chain(20_000)[["b", "c"]]
    counts, edge = pd.crosstab(table.b, table.c), GraphRecovery().fit(table).edges_.iloc[0]
    assert edge.weight == pytest.approx(association(counts), rel=0.002)
    table = chain(400)[["b", "c"]]
    test = chi2_contingency(pd.crosstab(table.b, table.c), lambda_="log-likelihood")
    # Leave-one-out charges a little more than the degrees of freedom in so few rows.
    assert 0.85 < GraphRecovery().fit(table).edges_.evidence[0] / chi2.isf(test.pvalue, 1) <= 1


@pytest.mark.slow
def test_the_softmax_and_its_leave_one_out_match_refitting():
    rng = np.random.default_rng(0)
    number, category = rng.normal(size=120), rng.integers(3, size=120)
    outcome = draw(np.outer(number, [0, 1, -1]) + np.eye(3)[category], rng)
    dense = np.column_stack([np.ones(120), number, np.eye(3)[category]])

    def deviances(flat):
        return -2 * log_softmax(np.c_[np.zeros(120), dense @ flat.reshape(5, 2)], axis=1)[np.arange(120), outcome]

    def refit(rows, start):
        return minimize(lambda flat: deviances(flat)[rows].sum() + 0.1 * flat[2:] @ flat[2:], start, tol=1e-3).x

    whole = refit(slice(None), np.zeros(10))
    held_out = sum(deviances(refit(np.arange(120) != row, whole))[row] for row in range(120))
    fitted = fit_softmax(Design.of([number, category]), outcome, np.zeros((5, 2)))
    assert fitted.deviance == pytest.approx(deviances(whole).sum(), abs=0.05)
    assert fitted.optimism == pytest.approx(held_out - fitted.deviance, rel=0.05)


def test_many_uneven_categories_make_no_false_edges():
    rng, chances = np.random.default_rng(0), 0.8 ** np.arange(30)
    tables = (pd.DataFrame(rng.choice(30, (1000, 6), p=chances / chances.sum())).astype(str) for _ in range(30))
    assert sum(len(GraphRecovery().fit(table).edges_) for table in tables) <= 3  # About 1 is expected.


def test_categories_are_compared_within_their_batch():
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=1500)
    first, second = (draw(2 * np.eye(3)[site], rng).astype(str) for _ in range(2))
    table = pd.DataFrame({"a": first, "b": second, "c": site + (first == "1") + rng.normal(size=1500)})
    assert edges(GraphRecovery().fit(table)) == pairs("a-b a-c b-c")
    assert edges(GraphRecovery().fit(table, batch=site)) == pairs("a-c")


def test_copies_and_columns_that_another_fixes():
    table = chain(2000)
    table["copy"] = "kind " + (4 - table.b.astype(int)).astype(str)
    table["region"] = (table.f.astype(int) % 3).astype(str)
    table["price"] = table.f.astype(int) ** 2 % 7
    fitted = GraphRecovery().fit(table)
    assert fitted.duplicates_ == {"copy": "b"}
    assert edges(fitted) == pairs("a-b b-c c-d d-e f-region f-price")
    assert fitted.to_networkx()["f"]["region"]["weight"] == pytest.approx(1)


def test_a_code_that_fixes_the_label_fails_both_gates():
    table = chain(1000)
    table["status"] = np.where(table.e, table.b.map(lambda b: f"paid {b < '2'}"), table.c)
    metrics = GraphRecovery().fit(table, focus="e").report().metrics
    assert (metrics["focus_weight"].value, metrics["focus_separation"].value) == pytest.approx((1, 1))


def test_rare_categories_are_merged_and_ids_are_refused():
    table = chain(1000)
    table.loc[:29, "b"] = [f"typo {row}" for row in range(30)]
    fitted = GraphRecovery().fit(table)
    assert fitted.categories_["b"] == 6
    assert fitted.report().warnings == ['The rarest categories count as one in "b".']
    notes = [f"note {row}" if row % 4 == 0 else None for row in range(1000)]
    with pytest.raises(InputError, match='ids or dates in "patient", "note"'):
        GraphRecovery().fit(table.assign(patient=(np.arange(1000) // 3).astype(str), note=notes))


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([6, 12, 40, 150]), st.booleans())
def test_small_tangled_tables_give_finite_edges(seed, count, batched):
    rng = np.random.default_rng(seed)
    cause = rng.integers(rng.integers(3, 9), size=count)
    codes = np.where(rng.random((count, 12)) < rng.random(12) ** 3, rng.integers(4, size=(count, 12)), cause[:, None])
    table = pd.DataFrame(codes % rng.integers(2, 9, size=12)).astype(dict.fromkeys(range(0, 12, 2), str))
    found = GraphRecovery().fit(table, focus=1, batch=np.arange(count) % 2 if batched else None).edges_
    assert (found.weight.abs() <= 1).all()
    assert np.isfinite(found.evidence).all()
