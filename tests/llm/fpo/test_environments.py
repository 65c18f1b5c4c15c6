import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from seatrial.core.errors import InputError
from seatrial.llm.fpo import exact_gradient, simulate, simulate_arms
from seatrial.llm.fpo.neural import Pass
from seatrial.llm.fpo.worlds import Bump, Linear


def differences(function, point, step=1e-5):
    return np.array([function(point + move) - function(point - move) for move in step * np.eye(len(point))]) / step / 2


@given(seed=st.integers(0, 10_000), ridge=st.sampled_from([0.0, 0.1, 3.0]))
def test_the_exact_gradient_matches_finite_differences_and_the_policy_gradient_does_not(seed, ridge):
    random = np.random.default_rng(seed)
    logits, features, truth = random.normal(size=20), random.normal(0.5, size=(20, 4)), random.normal(size=20)

    def reward_after_refit(at):
        roots = np.sqrt(softmax(at))
        rows = np.vstack([roots[:, None] * features, np.sqrt(ridge) * np.eye(4)])
        return roots**2 @ features @ np.linalg.lstsq(rows, np.append(roots * truth, np.zeros(4)))[0]

    found, measured = exact_gradient(logits, features, truth, ridge=ridge), differences(reward_after_refit, logits)
    assert np.abs(found.total - measured).max() < 1e-8
    assert np.abs(found.policy - measured).max() > 1e-3


def test_with_an_intercept_the_effective_reward_is_the_truth():
    logits, truth, *features = np.random.default_rng(0).normal(size=(5, 60))
    found = exact_gradient(logits, np.column_stack([np.ones(60), *features]), truth)
    np.testing.assert_allclose(found.effective_reward, truth, atol=1e-12)


@pytest.mark.parametrize("mean", [[0.0, 0.0], [0.3, -0.1], [2.5, 0.7]])
def test_the_linear_worlds_gradients_match_finite_differences_of_a_quadrature(mean):
    class Plane(Linear):
        utility = Bump(10, 0.3, 2.0, 1, 2)

    nodes, masses = np.polynomial.hermite_e.hermegauss(20)
    moves = 0.1 * np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)
    roots = np.sqrt(np.outer(masses, masses).ravel())

    def refitted(at):
        return np.linalg.lstsq(roots[:, None] * (at + moves), roots * Plane.utility(at + moves))[0]

    policy, steering = Plane.gradients(mean := np.array(mean))
    np.testing.assert_allclose(policy, refitted(mean), atol=1e-10)
    assert np.abs(policy + steering - differences(lambda at: refitted(at) @ at, mean, 2e-6)).max() < 1e-8


def test_the_neural_worlds_derivatives_equal_autograds():
    import torch

    random = np.random.default_rng(0)
    weights = [random.normal(size=(1, *shape)) for shape in ((3, 4), (1, 4), (4, 4), (1, 4), (1, 4), (1, 1))]
    seen = Pass(weights, answer := random.normal(size=(1, 1, 3)))
    point, *leaves = (torch.tensor(each, requires_grad=True) for each in (answer, *weights))
    soft = torch.nn.functional.softplus
    reward = (soft(soft(point @ leaves[0] + leaves[1]) @ leaves[2] + leaves[3]) * leaves[4] + leaves[5] / 4).sum()
    by_answer, *by_weights = torch.autograd.grad(reward, [point, *leaves], create_graph=True)
    size = sum((each**2).sum() for each in by_weights)
    theirs = [reward, by_answer, *by_weights, size, *torch.autograd.grad(size, point)]
    ours = [seen.reward, seen.answer_slope(), *seen.weight_slopes(np.ones((1, 1, 1))), *seen.influence()]
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other.detach().numpy(), rtol=1e-9)


@pytest.mark.parametrize("environment", ["linear", "best-of-n", "neural"])
@pytest.mark.parametrize("arm", ["practical", "relaxed"])
def test_without_a_penalty_an_arm_is_the_standard_one_bit_for_bit(environment, arm):
    shared = {"rounds": 20, "seeds": 2, "label_noise": 0.3}
    standard = simulate(environment, "standard", **shared).true
    assert np.array_equal(simulate(environment, arm, gamma=0, **shared).true, standard)
    assert not np.array_equal(simulate(environment, arm, **shared).true, standard)


def test_a_seeds_course_does_not_depend_on_how_many_others_run():
    few, many = (simulate("best-of-n", rounds=30, seeds=seeds).true for seeds in (2, 5))
    assert np.array_equal(few, many[:, :2])


@pytest.mark.parametrize(("noise", "least"), [(0.0, 9), (0.5, 8.5)])
def test_with_equal_labels_foresight_prevents_the_linear_worlds_collapse(noise, least):
    standard, relaxed = (simulate("linear", arm, label_noise=noise) for arm in ("standard", "relaxed"))
    assert standard.labels[-1] == relaxed.labels[-1] == 300 * 8
    assert (standard.collapse.verdict, relaxed.collapse.verdict) == ("collapsed", "steady")
    assert standard.true_reward.value <= 5
    assert relaxed.true_reward.value >= least


def test_best_of_n_collapses_without_a_penalty_and_counts_each_arms_labels():
    runs = [simulate("best-of-n", arm) for arm in ("standard", "practical", "relaxed")]
    assert [each.collapse.verdict for each in runs] == ["collapsed", "steady", "steady"]
    assert [each.labels[-1] for each in runs] == [400 * 2, 400 * 2, 400 * 9]
    assert runs[1].true_reward.value >= 3.2
    assert runs[2].true_reward.value >= 3.8


def test_a_policy_that_runs_off_counts_as_worthless():
    with pytest.warns(UserWarning, match="2 of 2 seeds diverged"):
        assert simulate("linear", gamma=1e6, seeds=2).true_reward.value == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate("liner"), "linear"),
        (lambda: simulate(arm="relax"), "relaxed"),
        (lambda: simulate("neural", "labels-only"), "no labels-only arm"),
        (lambda: simulate(gamma=float("nan")), "gamma"),
        (lambda: simulate(rounds=0), "at least 1"),
        (lambda: exact_gradient([0, 0], [[1, 1], [2, 2]], [0, 1]), "larger ridge"),
        (lambda: exact_gradient([0], [[1], [2]], [0, 1]), "shapes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_simulation_and_each_of_its_arms_show_their_report(displayed):
    simulation = simulate_arms("best-of-n", rounds=200, seeds=3, sweep=[0])
    result, standard = displayed(simulation), simulation.arms["standard"]
    assert result.tables["sweep"].column("true_reward")[0] == pytest.approx(standard.true[-1].mean())
    assert displayed(standard).metrics["collapsed"].value == result.metrics["standard_collapsed"].value == 1
