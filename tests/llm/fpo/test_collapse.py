import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seatrial.core.errors import InputError
from seatrial.llm.fpo import detect_collapse


@given(st.lists(st.integers(-20, 20), min_size=2, max_size=7))
def test_a_few_exact_audits_follow_the_bare_rule(scores):
    found, peak = detect_collapse(range(len(scores)), scores), max(scores)
    has_collapsed = 100 * (peak - scores[-1]) > 15 * (peak - scores[0])
    assert (found.verdict, found.best_round) == ("collapsed" if has_collapsed else "steady", scores.index(peak))


@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-6, 3.0, 1e6]), each=st.sampled_from([1, 4]))
def test_units_and_the_order_of_rows_change_nothing(seed, scale, each):
    random, rounds = np.random.default_rng(seed), np.repeat(np.arange(20), each)
    scores = np.sin(rounds / random.uniform(7, 14)) + random.normal(scale=0.1, size=len(rounds))
    order = random.permutation(len(rounds))
    plain, moved = detect_collapse(rounds, scores), detect_collapse(rounds[order], scale * (scores[order] - 5))
    assert (plain.verdict, plain.best_round) == (moved.verdict, moved.best_round)


@pytest.mark.parametrize(
    ("scores", "verdict", "best"),
    [
        ([0.2, 0.4, 0.6, 0.8, 0.7, 0.5, 0.4, 0.3], "collapsed", 3),
        ([*np.linspace(0, 1, 30), 0.1], "collapsed", 29),  # A cliff is no noise.
        ([*np.linspace(0, 1, 20), *[0.2] * 10, 1.1], "steady", 30),  # It has recovered.
        ([5 - each / 10 for each in range(12)], "collapsed", 0),
        ([0.1] * 12, "steady", 0),
        ([1, np.nan, 3, np.nan, 2, np.nan], "collapsed", 2),
    ],
)
def test_known_shapes(scores, verdict, best):
    found = detect_collapse(range(len(scores)), scores)
    assert (found.verdict, found.best_round) == (verdict, best)


def share_flagged(audits, each, curve):
    random, rounds = np.random.default_rng(0), np.repeat(np.linspace(0, 1, audits), each)
    logs = np.interp(rounds, [0, 0.4, 1], curve) + random.normal(scale=0.1, size=(200, len(rounds)))
    return np.mean([detect_collapse(rounds, log).verdict == "collapsed" for log in logs])


@pytest.mark.parametrize(("audits", "each"), [(10, 1), (60, 1), (6, 5)])
def test_noise_alone_is_seldom_taken_for_a_collapse(audits, each):
    """On a flat curve every round is a candidate for the peak, which is the hardest case."""
    assert share_flagged(audits, each, [0, 0, 0]) <= 0.05


@pytest.mark.parametrize(("audits", "each"), [(60, 1), (6, 5)])
def test_giving_back_half_is_found_in_that_noise(audits, each):
    assert share_flagged(audits, each, [0, 1, 0.5]) >= 0.85


@pytest.mark.parametrize(
    ("rounds", "scores", "message"),
    [([0, 0], [1, 2], "at least 2"), ([0, 1], [1, np.inf], "finite"), ([0, 1], [1], "for each score")],
)
def test_bad_input_is_named(rounds, scores, message):
    with pytest.raises(InputError, match=message):
        detect_collapse(rounds, scores)


@pytest.mark.parametrize("size", [5, 20, 200])
def test_a_loop_that_gave_back_too_much_is_seldom_cleared_however_few_answers_are_audited(size):
    draws, curve = np.random.default_rng(0), np.repeat([0, 0.6, 1, 0.9, 0.8], size)
    rounds = np.repeat(range(5), size)
    found = [detect_collapse(rounds, draws.normal(curve, 0.5)) for _ in range(100)]
    assert sum(each.given_back_ends[1] < 0.2 for each in found) <= 3
    assert sum(each.given_back_ends[0] > 0.2 for each in found) <= 3


def test_a_collapse_shows_its_report(displayed):
    result = displayed(detect_collapse([0, 10, 20, 30], [1, 3, 5, 4], proxy=[1, 3, 6, 9]))
    assert [result.metrics[name].value for name in ("given_back", "best_round", "proxy_gap")] == [0.25, 20, 5]


def test_a_loop_that_went_on_unaudited_is_in_doubt():
    collapse = detect_collapse([0, 1, 2, 500], [1, 2, 3, np.nan])
    assert (collapse.doubt, collapse.report().metrics["collapsed"].high) == ("the rounds after 2 have no audit", 1)


def test_a_mean_of_audits_does_not_hide_a_fall_in_the_last():
    random, level = np.random.default_rng(0), np.minimum(1, np.arange(100) / 25)
    level[-1] -= 0.3
    found = [detect_collapse(np.arange(100), level + 0.08 * random.normal(size=100)) for _ in range(200)]
    assert np.mean([each.verdict == "steady" and not each.doubt for each in found]) <= 0.05
