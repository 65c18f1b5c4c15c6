"""The search and the check through torch, against those through LAPACK."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from seatrial import InputError, SeatrialWarning
from seatrial.engines.neighbours import Backend
from seatrial.models.lipschitz import as_network, certify, lipschitz_bound, lower, search, verify
from seatrial.models.lipschitz import device as on_device
from seatrial.models.lipschitz.refine import BlasObjective
from seatrial.models.lipschitz.search import chain_on
from seatrial.models.lipschitz.verifier import verify_chain

ACTIVATIONS = ["relu", "leaky_relu:0.3", "gelu", "tanh"]


@pytest.fixture
def name(device, monkeypatch):
    """What to give as `device`. A CPU would take the path without torch, so there it stands in for a GPU."""
    if device.type == "cpu":
        monkeypatch.setattr(search, "choose_backend", lambda name, _: name and Backend(device, "torch"))
    return "cuda"


def network_of(widths, activation="relu", scale=1.0, dtype=np.float64):
    random = np.random.default_rng(0)
    weights = [(scale * random.normal(size=(n, m)) / m**0.5).astype(dtype) for m, n in pairwise(widths)]
    return as_network(weights, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("widths", [(1, 1), (3, 1, 2), (5, 12, 7, 3), (270, 300, 280, 260), (20, 300, 10, 4)])
def test_the_bound_is_the_cpu_s_and_lapack_verifies_it(name, activation, widths):
    network = network_of(widths, activation, dtype=np.float32)
    found = certify(network, refine=False, device=name)
    assert found.bound == pytest.approx(certify(network, refine=False).bound, rel=1e-4)
    assert verify(network, found)


def test_each_layer_s_figures_are_the_cpu_s(name, monkeypatch):
    monkeypatch.setattr(lower, "_FLOP_BUDGET", 1e6)
    network = network_of((270, 300, 280, 10))
    found, wanted = (lipschitz_bound(network, refine=False, device=each) for each in (name, None))
    assert (found.upper, found.product) == pytest.approx((wanted.upper, wanted.product), rel=1e-4)
    assert [each.bound for each in found.layers] == pytest.approx([each.bound for each in wanted.layers], rel=1e-3)
    assert verify(network, found.certificate)


@pytest.mark.parametrize("scale", [1e-140, 1e150, 0.0])
def test_weights_at_the_ends_of_the_range_are_certified(name, scale):
    network = network_of((3, 4, 2), scale=scale)
    found = certify(network, device=name)
    assert found.bound == pytest.approx(certify(network).bound, rel=1e-6, abs=0)
    assert verify(network, found)


def test_a_folded_batch_norm_is_certified(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 2), nn.Tanh()).eval()
    assert verify(model, certify(model, device=name))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_autograd_agrees_with_the_gradient_derived_by_hand(device, activation):
    chain = chain_on(device, network_of((3, 6, 5, 3), activation))
    ours, theirs = on_device.DeviceObjective(chain), BlasObjective(chain)
    point = np.random.default_rng(1).uniform(2, 3, 11)
    with torch.inference_mode():
        found = ours(point, 0.01, 100.0)
    for mine, wanted in zip(found, theirs(point, 0.01, 100.0), strict=True):
        np.testing.assert_allclose(mine, wanted, atol=1e-10)
    assert ours(point - 9, 0.01, 100.0) is None
    assert ours.lowest == pytest.approx(theirs.lowest)


def test_refinement_gains_as_much_as_on_the_cpu(name):
    network = network_of((20, 150, 150, 5))
    found = certify(network, evaluations=25, device=name)
    assert found.bound == pytest.approx(certify(network, evaluations=25).bound, rel=1e-3)
    assert found.bound < 0.97 * certify(network, refine=False).bound
    assert verify(network, found)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_check_on_a_device_accepts_and_refuses_as_lapack_s_does(device, activation):
    network = network_of((5, 12, 7, 3), activation)
    proof = certify(network, refine=False)
    first, *rest = proof.multipliers
    wrong = [replace(proof, bound=proof.bound * (1 - 1e-7)), replace(proof, multipliers=(first / 50, *rest))]
    wrong += [replace(proof, exponents=tuple(each + shift for each in proof.exponents)) for shift in (-1500, 1500)]
    for check in (verify, lambda network, each: verify_chain(network.layers, each, device)):
        assert [check(network, each) for each in (proof, *wrong)] == [True, False, False, False, False]


@pytest.mark.parametrize("call", ["solve_triangular", "cholesky_ex"])
def test_a_library_that_errs_in_the_ninth_digit_certifies_nothing(name, monkeypatch, call):
    exact = getattr(torch.linalg, call)

    def erring(matrix, *others, **named):
        return exact(matrix * (1 + 1e-9), *others, **named)

    monkeypatch.setattr(torch.linalg, call, erring)
    network = network_of((5, 12, 7, 3))
    with pytest.warns(SeatrialWarning, match="failed its check"):
        found = certify(network, refine=False, device=name)
    assert found.bound == certify(network, refine=False).bound


def test_refinement_runs_in_inference_mode(name):
    network = network_of((4, 280, 9, 2))
    with torch.inference_mode():
        found = certify(network, evaluations=5, device=name)
    assert found.bound == certify(network, evaluations=5, device=name).bound


@pytest.mark.parametrize("weight", [[[2.0]], [[1.2, 1.6]], [[1.2], [1.6]]])
def test_reversed_views_of_weights_are_certified(name, weight):
    assert certify([np.array(weight)[::-1, ::-1]], device=name).bound == pytest.approx(2)


def test_a_convolutional_network_says_that_it_ran_on_the_cpu(name):
    network = as_network(nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU()), input_shape=(1, 40, 40))
    with pytest.warns(SeatrialWarning, match="ran on the CPU"):
        assert verify(network, certify(network, refine=False, device=name))


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="no device"):
        certify([[[1.0]]], device="cuda:99")
