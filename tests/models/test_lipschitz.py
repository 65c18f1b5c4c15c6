import math
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from seatrial import InputError
from seatrial.models.lipschitz import as_network, certified_radii, certify, lipschitz_bound, verified_bound, verify
from seatrial.models.lipschitz.interior import optimal_multipliers
from seatrial.models.lipschitz.lower import _probe
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.refine import BlasObjective, refined_multipliers
from seatrial.models.lipschitz.search import best_multiplier, flip, uniform, uniform_floor
from seatrial.models.lipschitz.sweep import Chain, Slopes, sweep

ACTIVATIONS = [
    *("relu", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu", "softplus", "elu:1.5", "clip:0:6"),
    *("leaky_relu:0.2", "leaky_relu:1", "leaky_relu:-1", "leaky_relu:3"),
]
sizes = st.lists(st.integers(1, 4), min_size=2, max_size=5)
seeds = st.integers(0, 2**32 - 1)
exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


def random_weights(widths, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=(after, before)) * 0.7 / before**0.5 for before, after in pairwise(widths)]


def relu(weights):
    return as_network(weights, activation="relu")


def holds_exactly(weights, slopes, certificate):
    """Eliminate LipSDP's matrix, as Fazlyab et al. write it, in rational arithmetic: every pivot must be positive."""
    ends = np.cumsum([0, *(weight.shape[1] for weight in weights)])
    blocks = [slice(*pair) for pair in pairwise(ends)]
    matrix = exact(np.zeros((ends[-1], ends[-1])))
    matrix[blocks[0], blocks[0]] = exact(np.eye(ends[1]))
    for k, (low, high) in enumerate(exact(np.reshape(slopes, (-1, 2))) if slopes else []):
        middle = (low + high) / 2
        # The sector condition's multiplier T gives E_k = (r^2 T)^-1, r being half of the range.
        inverse = np.diag(1 / (exact(certificate.multipliers[k]) * Fraction(4) ** certificate.exponents[k]))
        scale = 4 / (high - low) ** 2
        matrix[blocks[k], blocks[k]] += scale * low * high * weights[k].T @ inverse @ weights[k]
        matrix[blocks[k + 1], blocks[k]] -= scale * middle * inverse @ weights[k]
        matrix[blocks[k], blocks[k + 1]] -= scale * middle * weights[k].T @ inverse
        matrix[blocks[k + 1], blocks[k + 1]] += scale * inverse
    matrix[blocks[-1], blocks[-1]] -= weights[-1].T @ weights[-1] / Fraction(certificate.bound) ** 2
    while len(matrix):
        if matrix[0, 0] <= 0:
            return False
        matrix = matrix[1:, 1:] - np.outer(matrix[1:, 0], matrix[0, 1:]) / matrix[0, 0]
    return True


def lipsdp(weights, low, high):
    import cvxpy as cp

    ends = np.cumsum([0, *(weight.shape[1] for weight in weights)])
    pick = [np.eye(ends[-1])[start:stop] for start, stop in pairwise(ends)]
    squared = cp.Variable()
    form = pick[-1].T @ weights[-1].T @ weights[-1] @ pick[-1] - squared * (pick[0].T @ pick[0])
    for weight, before, after in zip(weights, pick, pick[1:], strict=False):
        multiplier = cp.diag(cp.Variable(len(weight), nonneg=True))
        half = (after - low * weight @ before).T @ multiplier @ (high * weight @ before - after)
        form += half + half.T
    cp.Problem(cp.Minimize(squared), [form << 0]).solve(solver="CLARABEL")
    return math.sqrt(squared.value)


def eclipse_fast(weights):
    """Xu and Sivaranjani's closed form, with explicit inverses."""
    inner = np.eye(weights[0].shape[1])
    for weight in weights[:-1]:
        gram = weight @ np.linalg.inv(inner) @ weight.T
        multiplier = 2 / np.linalg.eigvalsh(gram)[-1]
        inner = multiplier * np.eye(len(gram)) - multiplier**2 * gram / 4
    return math.sqrt(np.linalg.eigvalsh(weights[-1] @ np.linalg.inv(inner) @ weights[-1].T)[-1])


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "gelu", "leaky_relu:0.3"])
@pytest.mark.parametrize("widths", [(4, 8, 3), (5, 6, 6, 6, 1), (3, 8, 5, 4)])
def test_refined_bound_is_above_lipsdp_and_within_a_thousandth(widths, activation):
    weights = [2 * weight for weight in random_weights(widths)]
    optimum = lipsdp(weights, *Activation.parse(activation).slopes)
    # The solver's own answer is good to about 1e-6.
    network = as_network(weights, activation=activation)
    chain = Chain.of(network)
    start = sweep(chain, flip(chain, 0))
    interior, steps = optimal_multipliers(chain, start.certificate, 600)
    assert 1 - 1e-5 < certify(network).bound / optimum < 1.0001
    assert steps < 15
    assert sweep(chain, interior).certificate.bound / optimum < 1.0001
    assert (
        1 - 1e-5
        < sweep(chain, refined_multipliers(BlasObjective(chain), start, 600)[0]).certificate.bound / optimum
        < 1.001
    )


@given(sizes, seeds, st.sampled_from(ACTIVATIONS), st.sampled_from([0, 15, 60]))
def test_every_certificate_passes_the_rational_check_and_the_verifier(widths, seed, activation, evaluations):
    random = np.random.default_rng(seed)
    weights = [each * 10.0 ** random.integers(-3, 4, (len(each), 1)) for each in random_weights(widths, seed)]
    network = as_network(weights, activation=[activation] * (len(weights) - 1))
    certificate = certify(network, evaluations=evaluations)
    slopes = [layer.activation.slopes for layer in network.layers[:-1]]
    assert holds_exactly([exact(weight) for weight in weights], slopes, certificate)
    assert verify(network, certificate)
    too_low = replace(certificate, bound=certificate.bound * (1 - 1e-5))
    assert not holds_exactly([exact(weight) for weight in weights], slopes, too_low)
    assert not verify(network, too_low)


@pytest.mark.parametrize("cancellation", [1.0, 1e8, 1e15, 1e17])
@pytest.mark.parametrize("last", [False, True])
def test_certificate_holds_for_the_exact_product_of_folded_layers(cancellation, last):
    """The large parts of the two matrices cancel, so their product in floating point is mostly rounding."""
    for seed in range(5):
        inner, outer, other = np.random.default_rng(seed).normal(size=(3, 2, 2))
        inner = np.vstack([inner * cancellation, inner * cancellation + 1])
        outer = np.hstack([outer, -outer])
        chain, activations = (
            ([other, inner, outer], ["relu", "none"]) if last else ([inner, outer, other], ["none", "relu"])
        )
        network = as_network(chain, activation=activations)
        certificate, truth = certify(network, evaluations=30), [exact(outer) @ exact(inner), exact(other)]
        assert holds_exactly(truth[:: -1 if last else 1], [(0, 1)], certificate)
        assert verify(network, certificate)


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=12))
def test_chain_of_scalars_is_bounded_by_just_over_their_exact_product(scalars):
    bound = certify(relu([[[scalar]] for scalar in scalars]), refine=False).bound
    assert 1 <= Fraction(bound) / math.prod(map(Fraction, scalars)) < 1 + 1e-10


@given(sizes, seeds, st.sampled_from(ACTIVATIONS))
def test_bound_is_above_the_jacobian_at_every_corner_of_the_slopes(widths, seed, activation):
    weights = random_weights(widths[:4], seed)
    network = as_network(weights, activation=[activation] * (len(weights) - 1))
    worst = 0.0
    for corner in product(*(product(Activation.parse(activation).slopes, repeat=len(each)) for each in weights[:-1])):
        jacobian = weights[0]
        for slopes, weight in zip(corner, weights[1:], strict=True):
            jacobian = weight * slopes @ jacobian
        worst = max(worst, np.linalg.norm(jacobian, 2))
    certificate = certify(network, evaluations=40)
    assert worst <= certificate.bound
    assert verify(network, certificate)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_slope_range_holds_every_difference_quotient_and_little_more(name):
    activation, grid = Activation.parse(name), np.linspace(-30, 30, 60_001)
    quotients, (low, high) = np.diff(activation(grid)) / np.diff(grid), activation.slopes
    assert low - 1e-9 <= quotients.min() < low + (0.11 if name == "leaky_relu:1" else 1e-3)
    assert high - 1e-3 < quotients.max() <= high + 1e-9
    assert activation.derivative((grid[1:] + grid[:-1]) / 2) == pytest.approx(quotients, abs=1e-6)


def test_lone_gelu_gets_its_true_constant():
    bound = lipschitz_bound(as_network([[[1.0]], [[1.0]]], activation="gelu"))
    assert 1.128 < bound.lower <= 1.128905 <= bound.upper < 1.1292


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaling_the_weights_scales_all_three_bounds(scale, dtype):
    weights = random_weights((5, 9, 7, 3))
    plain, scaled = (
        lipschitz_bound(relu(weights)),
        lipschitz_bound(relu([(scale * each).astype(dtype) for each in weights])),
    )
    assert scaled.upper / scale**3 == pytest.approx(plain.upper, rel=1e-4)
    assert scaled.product / scale**3 == pytest.approx(plain.product, rel=1e-6)
    assert scaled.lower / scale**3 == pytest.approx(plain.lower, rel=0.05)
    assert verify(scaled.network, scaled.certificate)


def test_bounds_beyond_the_range_of_a_float_round_upward():
    assert certify(relu([[[1e-200]]] * 3)).bound > 0
    assert lipschitz_bound(relu([[[1e200]]] * 3)).upper == math.inf
    assert certify(relu([[[1e200]]] * 2 + [[[1e-200]]] * 2)).bound == pytest.approx(1)


@pytest.mark.parametrize("widths", [(6, 9, 9, 2), (20, 300, 280, 270), (300, 10, 300, 5)])
def test_uniform_rule_is_eclipse_fast_and_no_bound_is_above_it(widths):
    weights = random_weights(widths)
    chain, theirs = Chain.of(relu(weights)), eclipse_fast(weights)
    assert sweep(chain, uniform(chain)).certificate.bound == pytest.approx(theirs, rel=1e-7)
    assert theirs / 2 < 2 ** uniform_floor(chain) <= theirs
    bound = lipschitz_bound(relu(weights), refine=False)
    assert bound.lower < bound.upper < theirs
    assert bound.product == pytest.approx(math.prod(np.linalg.norm(each, 2) for each in weights), rel=1e-4)
    assert verify(relu(weights), bound.certificate)


@given(sizes, seeds, st.sampled_from(ACTIVATIONS))
@example([2, 1, 2], 1096, "sigmoid")  # The two rules differ in the last bit.
def test_floor_is_below_the_uniform_sweep_which_is_below_the_product(widths, seed, activation):
    weights = random_weights(widths, seed)
    network = as_network(weights, activation=[activation] * (len(weights) - 1))
    chain, steepest = Chain.of(network), max(map(abs, Activation.parse(activation).slopes))
    found = sweep(chain, uniform(chain))
    naive = math.prod(np.linalg.norm(each, 2) for each in weights) * steepest ** (len(weights) - 1)
    assert uniform_floor(chain) - 1e-6 <= found.log_bound <= math.log2(naive) + 1e-6
    assert certify(network, refine=False).bound <= found.certificate.bound


@pytest.mark.parametrize("slopes", [Slopes(0, 1), Slopes(-0.13, 1.13), Slopes(0.5, 1)])
def test_secant_method_finds_the_minimum_of_a_grid(slopes):
    eigenvalues, weights = np.array([0.1, 0.5, 2.0, 3.0]), np.array([0.5, 0.3, 0.19, 0.01])
    mixed, grid = 0.9 * weights + [0, 0, 0, 0.1], np.linspace(3.001, 15, 200_000)
    objective = slopes.gain(grid[:, None], eigenvalues) @ mixed
    assert best_multiplier(eigenvalues, weights, slopes) == pytest.approx(grid[objective.argmin()], abs=1e-4)


@pytest.mark.parametrize("activation", ["relu", "gelu", "leaky_relu:0.4"])
def test_refinement_gradient_matches_finite_differences(activation):
    objective = BlasObjective(Chain.of(as_network(random_weights((3, 5, 4, 3)), activation=activation)))
    point = 2 + 0.1 * np.random.default_rng(0).normal(size=9)
    steps = [objective(point + step, 0.1, 5)[0] - objective(point - step, 0.1, 5)[0] for step in 1e-5 * np.eye(9)]
    assert objective(point, 0.1, 5)[1] == pytest.approx(np.array(steps) / 2e-5, abs=1e-7)


@pytest.mark.parametrize("activation", ["relu", "tanh", "silu"])
def test_lower_bound_is_the_slope_at_the_witness(activation):
    weights = random_weights((4, 12, 12, 3))
    network = as_network(weights, activation=activation, biases=[np.full(len(each), 0.3) for each in weights])
    bound = lipschitz_bound(network, refine=False)
    jacobian = (network(bound.witness + 1e-7 * np.eye(4)) - network(bound.witness - 1e-7 * np.eye(4))) / 2e-7
    assert np.linalg.norm(jacobian, 2) == pytest.approx(bound.lower, rel=1e-5)


def test_lower_bound_of_wide_single_precision_layers_is_that_of_their_doubles():
    weights = [each.astype(np.float32) for each in random_weights((300, 500, 3))]
    rows = np.random.default_rng(0).normal(size=(4, 300))
    single, double = (_probe(relu(each).graph, rows, rows, 0.1) for each in (weights, [w.tolist() for w in weights]))
    assert np.hstack(single[1:]) == pytest.approx(np.hstack(double[1:]), abs=1e-12)
    assert single[0] == pytest.approx(double[0], rel=1e-12)


def test_a_row_on_a_kink_gives_no_slope_that_the_network_lacks():
    # relu(x) - relu(-x) - x is zero everywhere, yet its slope at 0 would be -1 if both kinks counted as off.
    network = as_network([[[1.0], [-1.0], [1.0]], [[1.0, -1.0, -1.0]]], activation="relu", biases=[[0, 0, 1e9], None])
    assert lipschitz_bound(network, [[0.0]]).lower == 0


def test_dead_neurons_zero_layers_and_an_activation_at_the_output():
    weights = random_weights((4, 6, 6, 2))
    weights[0][:2], weights[1][:, 2], weights[2][:, 0] = 0, 0, 1e-310
    pruned = [weights[0][3:], weights[1][1:, 3:], weights[2][:, 1:]]
    assert certify(relu(weights)).bound == pytest.approx(certify(relu(pruned)).bound, rel=1e-3)
    flat = lipschitz_bound(relu([weights[0], np.zeros((6, 6)), weights[2]]))
    assert (flat.upper, flat.lower, flat.product) == (0, 0, 0)
    assert verify(flat.network, flat.certificate)
    assert not verify(relu(weights), flat.certificate)
    squashed = lipschitz_bound(as_network([[[3.0, 4.0]], [[2.0]]], activation=["relu", "sigmoid"]))
    assert (squashed.upper, squashed.product) == pytest.approx((2.5, 2.5))
    assert verify(squashed.network, squashed.certificate)


def test_verifier_rejects_other_networks_and_damaged_certificates():
    weights = random_weights((4, 6, 6, 2))
    good = certify(relu(weights))
    assert not verify(relu([1.01 * each for each in weights]), good)
    assert not verify(as_network(weights, activation="gelu"), good)
    assert not verify(relu(random_weights((4, 6, 2))), good)
    for damage in (np.nan, 0.0, -1.0, np.inf, 1e-3):
        assert not verify(relu(weights), replace(good, multipliers=tuple(damage * each for each in good.multipliers)))
    for damage in ({"bound": np.nan}, {"bound": -good.bound}, {"exponents": (10**30, 0)}, {"exponents": (0,)}):
        assert not verify(relu(weights), replace(good, **damage))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("final", ["none", "sigmoid", "gelu"])
def test_no_move_within_a_radius_changes_the_class(outputs, final):
    network = as_network(random_weights((2, 8, 8, outputs), seed=3), activation=["tanh", "tanh", final])
    rows, angles = np.random.default_rng(0).normal(size=(40, 2)), np.linspace(0, 2 * np.pi, 200)
    radii = certified_radii(network, rows)

    def classes_at(reach):
        moved = rows[:, None] + reach[:, None, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        scores = network(moved.reshape(-1, 2)).reshape(40, 200, outputs)
        return scores.argmax(axis=2) if outputs > 1 else scores[..., 0] > 0.5 * (final == "sigmoid")

    assert (classes_at(radii.radius) == radii.predicted[:, None]).all()
    assert (classes_at(20 * radii.radius) != radii.predicted[:, None]).any(axis=1).mean() > 0.5


def test_radii_of_a_linear_classifier_are_the_distances_to_its_boundaries():
    weight, rows = np.array([[1.0, 0], [0, 2.0], [-1, -1]]), np.array([[3.0, 1.0], [0.0, 0.0], [-1.0, 1.0]])
    radii = certified_radii([weight], rows, ["a", "a", "c"], classes="abc")
    assert radii.radius == pytest.approx([1 / 5**0.5, 0, 2 / 10**0.5])
    assert [radii.accuracy(reach) for reach in (0, 0.4, 0.5)] == pytest.approx([2 / 3, 1 / 3, 0])


def test_radii_do_not_trust_a_certificate():
    weights, rows = random_weights((3, 6, 2)), np.eye(3)
    honest = certify(relu(weights))
    forged = replace(honest, bound=1e-9, exponents=(honest.exponents[0] - 20,))
    assert (
        certified_radii(relu(weights), rows, certificate=forged).radius
        <= certified_radii(relu(weights), rows).radius * 1.1
    ).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: certify([]), "list of matrices"),
        (lambda: certify([[1.0, 2.0]]), "list of matrices"),
        (lambda: certify("net.onnx"), "read_network"),
        (lambda: relu([np.ones((3, 2)), np.ones((1, 4))]), 'layer "2": expected a matrix that takes 3'),
        (lambda: certify([[[1.0, np.nan]]]), r"found nan at \[0, 1\]"),
        (lambda: certify([[[1j]]]), "real numbers"),
        (lambda: certify([np.ones((20_000, 1))]), "over the limit of 16,384"),
        (lambda: certify([[[1.0]]], evaluations=-1), "at least 0"),
        (lambda: as_network([[[1.0]]] * 2, activation="rellu"), 'Did you mean "relu"'),
        (lambda: as_network([[[1.0]]] * 2, activation="elu:nan"), "within"),
        (lambda: as_network([[[1.0]]] * 2, activation=["relu"] * 3), "3 activations for 1 hidden layer"),
        (lambda: lipschitz_bound([[[1.0]]], [[1.0, 2.0]]), "2 columns"),
        (lambda: certified_radii([[[1.0]]], [[1.0]], ["yes"]), '"yes" of row 0 is not a class'),
        (lambda: certified_radii([[[1.0]]], [[1.0]]).accuracy(1), "needs labels"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_trained_digits_network_is_bounded_within_a_tenth():
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    pixels, digits = load_digits(return_X_y=True)
    bound = lipschitz_bound(MLPClassifier((128,) * 3, random_state=0).fit(pixels / 16, digits))
    assert 1 <= bound.upper / bound.lower <= 1.1


def test_a_bound_its_radii_and_its_check_show_their_reports(displayed):
    network, rows = [[[3.0, 4.0]]], [[1.0, 0.5], [-2.0, -1.0], [3.0, 4.0]]
    bound = lipschitz_bound(network, rows, [1, 0, 0])
    assert displayed(bound).metrics["upper_bound"].value == pytest.approx(5)
    assert bound.report(radius=1.5).metrics["certified_accuracy"].value == pytest.approx(1 / 3)
    assert displayed(bound.radii).metrics["median_radius"].value == pytest.approx(1)
    assert displayed(certified_radii(network, rows)).metrics["median_radius"].value == pytest.approx(2)
    assert displayed(verified_bound(network, bound.certificate)).metrics["upper_bound"].value == bound.upper
    with pytest.raises(InputError, match="does not prove"):
        verified_bound([[[3.0, 4.1]]], bound.certificate)
    with pytest.raises(InputError, match="needs labelled rows"):
        lipschitz_bound(network).report(radius=1)
