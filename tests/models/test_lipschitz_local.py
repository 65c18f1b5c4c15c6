from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from seatrial import InputError
from seatrial.models.lipschitz import (
    as_network,
    certified_radii,
    certify,
    lipschitz_bound,
    local_bounds,
    verified_radii,
    with_normalisation,
)
from seatrial.models.lipschitz import radii as radii_module
from seatrial.models.lipschitz.local.lowering import lowered
from seatrial.models.lipschitz.local.search import Search
from seatrial.models.lipschitz.local.sectors import sector, slopes
from seatrial.models.lipschitz.local.verifier import LocalProof, Verifier
from seatrial.models.lipschitz.network.activations import _KINDS, Activation
from seatrial.models.lipschitz.network.steps import LayerNorm, MaxPool

NORMS = ("euclidean", "max")


@pytest.fixture
def attacks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return __import__("lipschitz_attacks")


def mlp(sizes, activation="relu", seed=0):
    random = np.random.default_rng(seed)
    weights = [random.normal(size=(after, before)) * (2 / before) ** 0.5 for before, after in pairwise(sizes)]
    return as_network(weights, biases=[0.3 * random.normal(size=size) for size in sizes[1:]], activation=activation)


def disc(norm, rings=12, spokes=240):
    """Points all over the plane's unit ball."""
    angles = np.linspace(0, 2 * np.pi, spokes, endpoint=False)
    rim = np.column_stack([np.cos(angles), np.sin(angles)])
    rim /= np.linalg.norm(rim, np.inf if norm == "max" else 2, axis=1, keepdims=True)
    return (np.linspace(0, 1, rings + 1)[1:, None, None] * rim).reshape(-1, 2)


@pytest.mark.parametrize("name", [*_KINDS, "leaky_relu:-0.5", "leaky_relu:3", "elu:2", "clip:0:inf"])
@pytest.mark.parametrize("from_centre", [True, False])
def test_slopes_hold_every_secant_and_little_more(name, from_centre):
    activation, random = Activation.parse(name), np.random.default_rng(0)
    centres, moves = random.normal(size=200) * 2, np.geomspace(0.01, 8, 200)
    centres[::20] = 0
    low, high = slopes(activation, centres, 0.0, moves, from_centre=from_centre)
    ends = centres + np.linspace(-1, 1, 400)[:, None] * moves
    starts, stops = (centres, ends) if from_centre else (ends[:-1], ends[1:])
    secants = (activation(stops) - activation(starts)) / (stops - starts)
    assert (low - 1e-9 <= secants).all()
    assert (secants <= high + 1e-9).all()
    assert (high - low).sum() <= 1.35 * np.ptp(secants, axis=0).sum()


@pytest.mark.parametrize("from_centre", [True, False])
@pytest.mark.parametrize(("span", "epsilon"), [(2, 1.0), (3, 1e-5), (6, 0.1)])
def test_a_layer_norm_leaves_its_tangent_by_no_more_than_the_reach(span, epsilon, from_centre):
    random, size = np.random.default_rng(0), 40 * span
    centre, moves = random.normal(size=size), np.geomspace(0.01, 1.5, 40).repeat(span)
    allowed = sector(LayerNorm("", (0,), (size,), span, epsilon), centre, 0.0, moves, from_centre=from_centre)
    offsets = random.normal(size=(2, 500, 40, span))
    offsets /= np.linalg.norm(offsets, axis=3, keepdims=True)
    stops = centre + moves * offsets[0].reshape(500, size)
    starts = centre[None] if from_centre else 0.99 * stops + 0.01 * (centre + moves * offsets[1].reshape(500, size))

    def normed(rows):
        return (
            nn.functional.layer_norm(torch.as_tensor(rows).view(-1, 40, span), [span], eps=epsilon).flatten(1).numpy()
        )

    rest, move = normed(stops) - normed(starts) - allowed.linear(stops - starts), stops - starts
    rest, move = (np.linalg.norm(each.reshape(500, 40, span), axis=2) for each in (rest, move))
    assert 0.1 < (rest / move / allowed.reach[::span]).max() <= 1


@pytest.mark.parametrize("window", [(2, 2, 0, 1), (3, 2, 1, 1), (1, 2, 0, 1), ((3, 2), 1, (1, 0), 2)])
def test_a_tournament_of_relus_is_torchs_max_pool(window):
    module, images = nn.MaxPool2d(*window, ceil_mode=True), np.random.default_rng(0).normal(size=(5, 2, 7, 6)) - 2
    graph = lowered(as_network(module, input_shape=(2, 7, 6)).graph)
    assert not any(isinstance(step, MaxPool) for step in graph.steps)
    assert graph(images.reshape(5, -1)) == pytest.approx(module(torch.as_tensor(images)).flatten(1).numpy())


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu"])
def test_no_point_of_the_plane_within_a_local_radius_has_another_class(norm, activation):
    network, rows = mlp((2, 10, 10, 10, 3), activation, seed=1), np.random.default_rng(0).normal(size=(8, 2))
    *hidden, last = network.layers
    # So that the classes' boundaries pass among the rows.
    network = replace(network, layers=(*hidden, replace(last, bias=last.bias - network(rows).mean(axis=0))))
    radii = certified_radii(network, rows, norm=norm, certificate=certify(network, refine=False))

    def keeps_its_class(reach):
        scores = network((rows[:, None] + reach[:, None, None] * disc(norm)).reshape(-1, 2)).reshape(8, -1, 3)
        return (scores.argmax(axis=2) == radii.predicted[:, None]).all(axis=1)

    assert keeps_its_class(radii.radius).all()
    assert not keeps_its_class(1.5 * radii.radius).all()
    assert (radii.radius >= radii.global_radius).all()
    assert np.median(radii.radius / radii.global_radius) > 2


@pytest.mark.parametrize("norm", NORMS)
def test_no_multipliers_whatever_prove_a_radius_beyond_the_boundary(norm):
    network, random, proved = mlp((2, 6, 6, 2), seed=4), np.random.default_rng(0), []
    verifier, search = Verifier(network.graph, norm), Search(network.graph, norm, 0)
    for row in random.normal(size=(4, 2)):
        predicted = network([row]).argmax()
        honest = search.for_radius(row, predicted, 0.0)
        for _ in range(25):
            count = len(honest.multipliers)
            forged = np.where(honest.multipliers, honest.multipliers, 5) * random.lognormal(0.3, 0.2, count)
            proof = LocalProof(honest.ball * random.choice([1, 2, 10]), forged * (random.random(count) > 0.1))
            proved.append(verifier.radius(row, predicted, proof))
            assert (network(row + proved[-1] * disc(norm, 4, 80)).argmax(axis=1) == predicted).all()
            assert verifier.radius(row, 1 - predicted, proof) == 0
    assert 10 < np.count_nonzero(proved) < 100


@pytest.mark.parametrize("offset", [1.0, 1e6, 1e11, 1e14, 1e15, 1e16])
def test_a_lead_that_rounding_made_proves_nothing(offset):
    """relu(x + offset) - offset - 0.3 is x - 0.3 exactly, and far from that in floats."""
    weights, biases = [[[1.0]], [[1.0]], [[1.0]]], [[offset], [-offset], [-0.3]]
    graph = as_network(weights, biases=biases, activation="relu").graph
    for x in np.linspace(0.31, 1.4, 12):
        radius = Verifier(graph, "euclidean").radius(np.array([x]), 1, LocalProof(x / 1.01, np.zeros(2)))
        assert Fraction(radius) <= Fraction(x) - Fraction(0.3)
        assert offset > 1e6 or radius == pytest.approx(x - 0.3, abs=1e-5)


@pytest.mark.parametrize("norm", NORMS)
def test_a_local_bound_holds_between_any_two_points_of_its_ball(norm):
    network, row, random = mlp((2, 10, 10, 3), "silu"), np.array([0.3, -0.5]), np.random.default_rng(0)
    for ball, gap in ((1e-4, 1.01 if norm == "euclidean" else 1.3), (0.2, 2), (3, 4)):
        points = row + 0.999 * ball * disc(norm)
        moves = 1e-3 * ball * random.permutation(np.tile(disc(norm, 1), (12, 1)))
        steepest = np.linalg.norm(network(points + moves) - network(points), axis=1).max() / (1e-3 * ball)
        assert steepest <= local_bounds(network, [row], ball, norm=norm)[0] <= gap * steepest


def test_on_a_ball_that_holds_every_kink_the_bound_is_that_of_the_semidefinite_program():
    network = mlp((4, 10, 10, 3))
    assert 0.9999 <= local_bounds(network, np.zeros((1, 4)), 1e3)[0] / certify(network).bound <= 1.03


def test_a_linear_classifiers_radius_in_the_maximum_norm_is_its_lead_over_the_sum_of_its_weights():
    radii = certified_radii([[[3.0, -1.0, 0.5, 2.0]]], [[1.0, 0, 0, 5]], norm="max")
    assert 0.95 * 13 / 6.5 <= radii.radius[0] <= 13 / 6.5
    assert radii.global_radius[0] == pytest.approx(13 / 14.25**0.5 / 2)


@pytest.mark.parametrize("seeds", [range(9), pytest.param(range(9, 100), marks=pytest.mark.slow)], ids=["few", "many"])
def test_no_attack_flips_a_row_of_a_random_graph_inside_its_radius(attacks, seeds):
    flipped_beyond = 0
    for module, network, rows, norm in attacks.random_cases(seeds):
        certificate = certify(network, evaluations=2) if radii_module.has_global_bound(network) else None
        radii = certified_radii(network, rows, certificate=certificate, norm=norm)
        reach = np.minimum(radii.radius, 1e6) * (1 - 1e-9)
        twice = np.concatenate([rows, rows]), np.tile(radii.predicted, 2), np.concatenate([reach, 2 * reach])
        inside, beyond = attacks.least_leads(module, *twice, norm, steps=10).reshape(2, 2)
        assert (inside >= 0).all(), module
        assert radii.radius[inside > 1e-6].all(), module
        flipped_beyond += (beyond < 0).sum()
    assert flipped_beyond >= len(seeds) / 3


def test_saved_proofs_hold_only_for_their_own_rows_network_and_radii():
    network, rows = mlp((3, 8, 8, 2)), np.random.default_rng(0).normal(size=(4, 3))
    certificate = certify(network, refine=False)
    radii = certified_radii(network, rows, certificate=certificate)
    proofs = radii.local_certificate
    assert (
        verified_radii(network, rows, local_certificate=proofs, certificate=certificate).radius == radii.radius
    ).all()
    row, claim = next(iter(proofs.rows.items()))
    damaged = [replace(claim.proof, multipliers=each * claim.proof.multipliers) for each in (np.nan, -1, 1e-3, 1e200)]
    damaged += [replace(claim.proof, ball=np.nan), replace(claim.proof, multipliers=np.ones(3))]
    claims = [replace(claim, radius=1.001 * claim.radius), replace(claim, radius=np.nan)]
    forgeries = [{row: each} for each in (*claims, *(replace(claim, proof=proof) for proof in damaged))]
    for forged in (*forgeries, {4: claim}, {row - 4: claim}):
        with pytest.raises(InputError, match="does not prove"):
            verified_radii(network, rows, local_certificate=replace(proofs, rows=forged))
    for other in ((network, rows[::-1]), (mlp((3, 8, 8, 2), seed=1), rows)):
        with pytest.raises(InputError, match="does not prove"):
            verified_radii(*other, local_certificate=proofs)


def test_local_bounds_that_cost_too_much_are_left_out_and_the_report_says_how_to_get_them(monkeypatch):
    network, rows = mlp((3, 8, 8, 2)), np.random.default_rng(0).normal(size=(3, 3))
    monkeypatch.setattr(radii_module, "LOCAL_BUDGET", 1.0)
    radii = certified_radii(network, rows)
    assert (radii.radius == radii.global_radius).all()
    assert "local=True" in radii.report().remedy
    assert (certified_radii(network, rows, local=True).radius > radii.radius).any()
    assert certified_radii(network, rows, local=False).report().remedy is None


def test_a_layer_norm_gets_radii_and_no_global_bound(displayed):
    torch.manual_seed(0)
    module, rows = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2)), torch.randn(3, 3)
    result = displayed(lipschitz_bound(module, rows, module(rows).argmax(1)))
    assert (result.metrics["upper_bound"].value, "layer norm" in result.metrics["upper_bound"].reason) == (None, True)
    assert result.metrics["median_radius"].value > 0
    assert np.isfinite(local_bounds(module, rows[:1], 0.01)) & np.isinf(local_bounds(module, rows[:1], 100))
    for refused in (lambda: lipschitz_bound(module, rows), lambda: certified_radii(module, rows, local=False)):
        with pytest.raises(InputError, match="layer norm"):
            refused()


def test_normalisation_comes_before_the_zero_padding():
    torch.manual_seed(0)
    module, images = nn.Conv2d(3, 2, 3, padding=1).double(), torch.rand(2, 3, 4, 4, dtype=torch.float64)
    mean, std = [0.1, 0.5, 0.9], [0.2, 0.3, 2.0]
    network = with_normalisation(as_network(module, input_shape=(3, 4, 4)), mean, std)
    expected = module((images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))
    assert network(images) == pytest.approx(expected.detach().flatten(1).numpy(), abs=1e-6)
