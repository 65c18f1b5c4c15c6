"""Each shortcut of the graph search against the long way round."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import minimize
from scipy.special import ndtri
from scipy.stats import chi2, rankdata

from seatrial.data.graph.network import Network
from seatrial.data.graph.regression import fit_logistic, leave_one_out
from seatrial.data.graph.sample import Sample, standardise
from seatrial.data.graph.select import balanced_bar, propose


def sample_of(rows, batches=None):
    columns, leverage = rows.T.copy(), np.full(len(rows), 1 / len(rows))
    standardise(columns, batches, ranks=False)
    for members in batches or []:
        leverage[members] = 1 / len(members)
    freedom = len(rows) - len(batches or [None])
    return Sample(columns, columns @ columns.T, leverage, freedom, np.zeros(len(columns), bool))


def star(sample):
    """Column 0 joined to every other. Its ends come first."""
    return Network(sample, np.array([[0, other] for other in range(1, len(sample.columns))]), 1)


def optimism_of(network):
    sample, optimism = network.sample, np.zeros(len(network.alive))
    graph = network.starts, network.others, network.alive
    leave_one_out(np.arange(1), sample.correlations, sample.columns, sample.leverage, *graph, optimism)
    return optimism


def errors(design, target, train, test):
    return target[test] - design[test] @ np.linalg.lstsq(design[train], target[train])[0]


@given(arrays(np.float64, (3, 12), elements=st.floats(allow_nan=False, allow_infinity=False)), st.booleans())
def test_normal_scores_are_scipys(columns, close):
    if close:
        # These differ only in the bits that the fast sort borrows.
        columns = 1 + (columns % 7).round() * np.finfo(float).eps
    expected = ndtri(rankdata(columns, axis=1) / 13)
    expected -= expected.mean(axis=1, keepdims=True)
    expected /= np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 1e-9)
    standardise(columns, None, ranks=True)
    np.testing.assert_allclose(columns, expected, atol=1e-12)


@pytest.mark.parametrize(("count", "batches"), [(40, 1), (530, 3)])
def test_one_fit_gives_what_real_refits_give(count, batches):
    rng = np.random.default_rng(count)
    rows, batch = rng.standard_t(4, (count, 4)) @ rng.normal(size=(4, 4)), np.arange(count) % batches
    network = star(sample_of(rows, [np.flatnonzero(batch == each) for each in range(batches)]))

    def sums(neighbours):
        design, every = np.column_stack([np.eye(batches)[batch], rows[:, neighbours]]), np.arange(count)
        press = sum(errors(design, rows[:, 0], every != row, row) ** 2 for row in every)
        return np.log([press, (errors(design, rows[:, 0], every, every) ** 2).sum()])

    whole = sums([1, 2, 3])
    for end, rest in enumerate(([2, 3], [1, 3], [1, 2])):
        press, rss = sums(rest) - whole
        # The ridge of 1e-10 is the only difference.
        assert optimism_of(network)[end] == pytest.approx(rss - press, abs=1e-7)
        assert network.fit[end] == pytest.approx((count - batches - 3.5) * rss, rel=1e-6)


@pytest.mark.parametrize("uneven", [False, True])
def test_score_is_that_of_real_cross_validation_on_few_rows(uneven):
    rng, count, training = np.random.default_rng(0), 3000, 200
    others = rng.normal(size=(count, 1))
    target = (others[:, 0] if uneven else 1) * rng.normal(size=count)
    network = star(sample_of(np.column_stack([target, others])))
    design, held_out = np.column_stack([np.ones(count), others]), np.zeros(2)
    for _ in range(1500):
        train, test = np.split(rng.permutation(count), [training])
        held_out += [(errors(design[:, :width], target, train, test) ** 2).sum() for width in (1, 2)]
    formula = (1 + count / training) / 2 * optimism_of(network)[0] - network.fit[0] / count
    # 1,500 splits leave a standard error of 4%. Uneven noise triples the figure, which a count of parameters misses.
    assert np.log(held_out[1] / held_out[0]) == pytest.approx(formula, rel=0.12)
    assert optimism_of(network)[0] * count / 2 == pytest.approx(3 if uneven else 1, rel=0.2)


def test_logistic_shortcut_is_close_to_real_refits():
    rng = np.random.default_rng(0)
    design = np.vstack([np.ones(100), rng.normal(size=(2, 100))])
    signs = np.where(design[1] + rng.logistic(size=100) > 0, 1, -1)

    def losses(coefficients):
        return 2 * np.logaddexp(0, -signs * (coefficients @ design))

    def solved(kept):
        return minimize(lambda each: losses(each)[kept].sum() + 0.1 * each[1:] @ each[1:], np.zeros(3)).x

    fitted, every = fit_logistic(design, signs > 0, np.array([5.0, -5, 5])), np.arange(100)
    np.testing.assert_allclose(fitted.coefficients, solved(every), atol=5e-3)
    left_out = sum(losses(solved(every != row))[row] for row in every)
    assert fitted.optimism == pytest.approx(left_out - fitted.deviance, rel=0.03)


def test_search_finds_two_neighbours_that_hide_each_other():
    rng = np.random.default_rng(0)
    shared, gap, noise = rng.normal(size=(3, 300))
    sample = sample_of(np.column_stack([gap + noise, shared, shared + 0.05 * gap]))
    assert 300 * (sample.correlations[0, 1:] ** 2).max() < 10
    proposed = np.zeros((3, 3), bool)
    propose(np.arange(1), sample.correlations, sample.freedom, 10.0, proposed)
    assert proposed[0].tolist() == [False, True, True]


def test_pooled_evidence_for_no_edge_is_chi_squared():
    rng, evidence = np.random.default_rng(0), []
    for _ in range(600):
        rows = rng.normal(size=(200, 4))
        rows[:, 2:] += [1.0, 2.0] * rows[:, :2]
        network = Network(sample_of(rows), np.array([[0, 1], [0, 2], [1, 3]]), 1)
        network.prune(-1.0)
        evidence.append(network.evidence[0])
    # Three standard errors of 600 draws.
    assert np.mean(evidence) == pytest.approx(1, abs=0.17)
    assert np.mean(np.array(evidence) > chi2.isf(0.1, 1)) == pytest.approx(0.1, abs=0.037)


def test_bar_falls_only_for_more_weak_edges_than_noise_makes():
    noise = chi2.isf(np.arange(1, 12) / 5000, 1)
    assert balanced_bar(np.append(noise, [50.0] * 90), 19.5, 9.0, 5000, 400) == 19.5
    weak = np.linspace(12, 19, 30)
    assert 10 < balanced_bar(np.append(noise, weak), 19.5, 9.0, 5000, 400) < 12
