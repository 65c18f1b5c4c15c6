"""The bound on graphs, held against torch's slopes, the unrolled matrices and rational arithmetic."""

import math
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from seatrial import InputError
from seatrial.io.certificates import read_certificate, write_certificate
from seatrial.models.lipschitz import as_network, certify, lipschitz_bound, verify
from seatrial.models.lipschitz.graph import search
from seatrial.models.lipschitz.graph.frequencies import frequencies
from seatrial.models.lipschitz.graph.norms import Product
from seatrial.models.lipschitz.graph.plan import plan
from seatrial.models.lipschitz.graph.refine import Objective, SchattenNorm
from seatrial.models.lipschitz.graph.sweep import sweep
from seatrial.models.lipschitz.network.pools import with_pairs_spelt_out
from seatrial.models.lipschitz.network.steps import MaxPool
from seatrial.models.lipschitz.search import search_graph
from seatrial.models.lipschitz.verifier import proved_graph

torch = pytest.importorskip("torch")
nn = torch.nn
oracles = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "lipschitz_graphs.py")))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def read(shape, *layers):
    module = nn.Sequential(*layers).double().eval()
    return module, as_network(module, input_shape=shape)


def residual(*layers):
    return oracles.Apply(torch.add, nn.Identity(), nn.Sequential(*layers))


def joined(*branches):
    return oracles.Apply(lambda *parts: torch.cat(parts, 1), *branches)


def jacobian(module, shape):
    rows = torch.zeros(1, *shape, dtype=torch.float64)
    return torch.autograd.functional.jacobian(module, rows).reshape(-1, math.prod(shape)).numpy()


def on_a_torus(network, evaluations=20):
    """The sweep's own certificate, where unrolling or the product might hide its faults."""
    return search_graph(network.graph, True, evaluations, 0).candidates[1]


def small_cnn():
    block = residual(nn.Conv2d(2, 2, 3, padding=1), nn.LeakyReLU(0.5), nn.Conv2d(2, 2, 3, padding=1))
    return read((1, 6, 6), nn.Conv2d(1, 2, 3, 2, 1), nn.ReLU(), block, nn.ReLU(), nn.Flatten(), nn.Linear(18, 2))


def check_random_graphs(seeds):
    exact = 0
    for seed in seeds:
        module, shape = oracles.random_module(seed, 4 if seed % 2 else 7)
        network, slope = as_network(module, input_shape=shape), oracles.steepest_secant(module, shape, steps=10)
        found = search_graph(network.graph, True, 4, seed)
        assert found.certificate.bound <= found.product.certificate.bound
        for proof in found.candidates:
            # A secant of length 0.001 in double precision is this exact.
            assert slope * (1 - 1e-9) - 1e-9 <= proof.bound < math.inf, seed
            assert verify(network, proof), seed
            if proof.schedule and oracles.unknowns(graph := proved_graph(network.graph, proof), proof) <= 50:
                assert oracles.holds_exactly(graph, proof), seed
                exact += 1
    assert exact > len(seeds) / 3


def test_every_proof_for_a_random_graph_is_above_its_slopes_and_holds_in_rational_numbers():
    check_random_graphs(range(30))


@pytest.mark.slow
def test_many_more_random_graphs():
    check_random_graphs(range(2000, 2250))


def test_rational_check_fails_just_below_the_bound():
    _, network = read((3,), residual(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 3)), nn.Tanh())
    proof = on_a_torus(network)
    assert oracles.holds_exactly(network.graph, proof)
    assert not oracles.holds_exactly(network.graph, replace(proof, bound=proof.bound * (1 - 1e-8)))


@pytest.mark.parametrize(
    ("shape", "make"),
    [
        ((2, 9), lambda pad: [nn.Conv1d(2, 3, 3, stride=2, padding=2 * pad, dilation=2)]),
        ((4, 5, 6), lambda pad: [nn.Conv2d(4, 6, (3, 2), stride=(1, 3), padding=pad, groups=2)]),
        ((1, 9, 9), lambda pad: [nn.Conv2d(1, 2, 3, 2, pad), nn.BatchNorm2d(2), nn.AvgPool2d(2), nn.Conv2d(2, 2, 2)]),
        ((2, 5, 5), lambda pad: [residual(nn.Conv2d(2, 2, 1 + 2 * pad, 1, pad)), nn.AdaptiveAvgPool2d(1)]),
        ((2, 6), lambda pad: [joined(nn.AvgPool1d(2), nn.Conv1d(2, 1, 2 + pad, 2, pad))]),
        ((1, 3, 4, 3), lambda pad: [nn.Conv3d(1, 2, 2, padding=pad)]),
    ],
)
@pytest.mark.parametrize("pad", [0, 1])
def test_linear_rules_give_the_unrolled_matrix_times_its_transpose(shape, make, pad):
    """On a torus the padding may move too, so with any the result is only above it."""
    module, network = read(shape, *make(pad), nn.Flatten())
    module, network = read(shape, *module, nn.Linear(network.outputs, 3))
    matrix = jacobian(module, shape)
    excess = np.linalg.eigvalsh(sweep(plan(network.graph), None).output - matrix @ matrix.T)
    assert 0 < excess[0] <= excess[-1] < (0.2 if pad else 1e-9)


def test_padding_between_two_convolutions_is_not_filled_from_the_border():
    """Each shift undoes the other but for the pixel that falls off, so only that pixel is left."""
    left, right = (nn.Conv1d(1, 1, 3, padding=1, bias=False) for _ in range(2))
    left.weight.data, right.weight.data = torch.tensor([[[0.0, 0, 1]]]), torch.tensor([[[-1.0, 0, 0]]])
    module, network = read((1, 5), residual(left, right))
    assert np.linalg.norm(jacobian(module, (1, 5)), 2) == 1 <= on_a_torus(network).bound < 1.01


@pytest.mark.parametrize(("pool", "constant"), [((2,), 1), ((3,), 1), ((3, 2, 1), 2), ((2, 1), 2), ((3, 1, 1), 3)])
def test_max_pool_gets_its_true_constant(pool, constant):
    """That is the root of the most windows that one pixel can win."""
    _, network = read((2, 7, 7), nn.MaxPool2d(*pool))
    assert constant <= on_a_torus(network, 60).bound <= constant * 1.01


@pytest.mark.parametrize("before", [nn.Identity(), nn.ReLU(), nn.GELU(), nn.LeakyReLU(-0.5), nn.PReLU(2)])
@pytest.mark.parametrize("window", [(2,), ((1, 2),), (2, 1), (2, 3, 0, 2)])
def test_pairs_spelt_out_are_the_same_function(before, window):
    if isinstance(before, nn.PReLU):
        before.weight.data = torch.tensor([0.1, 0.7])
    module, network = read((2, 7, 6), before, nn.MaxPool2d(*window))
    spelt, _ = with_pairs_spelt_out(network.graph)
    rows = torch.randn(5, 2, 7, 6, dtype=torch.float64)
    assert not any(isinstance(step, MaxPool) for step in spelt.steps)
    assert spelt(rows.flatten(1).numpy()) == pytest.approx(module(rows).detach().flatten(1).numpy(), abs=1e-12)


def test_pairs_spelt_out_see_that_a_blurred_image_loses_half_in_a_pool():
    module, network = read((1, 32, 32), nn.AvgPool2d(7, 1), nn.MaxPool2d(2))
    certificate = certify(network)
    assert certificate.schedule.pairs
    assert oracles.steepest_secant(module, (1, 32, 32)) < certificate.bound < 0.6


def test_dense_residual_blocks_reach_the_semidefinite_program():
    cp = pytest.importorskip("cvxpy")
    blocks = [residual(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 3)) for _ in range(2)]
    _, network = read((3,), *blocks)
    free, squared, moves = np.eye(11), cp.Variable(), np.eye(11)[:3]
    form = squared * moves.T @ moves
    for block, made in zip(blocks, (free[3:7], free[7:]), strict=True):
        first, _, second = (getattr(each, "weight", torch.ones(1)).detach().numpy() for each in block.branches[1])
        sector = made.T @ cp.diag(cp.Variable(4, nonneg=True)) @ (made - first @ moves)
        form, moves = form + sector + sector.T, moves + second @ made
    cp.Problem(cp.Minimize(squared), [form - moves.T @ moves >> 0]).solve(solver="CLARABEL")
    assert 1 - 1e-6 < certify(network).bound / math.sqrt(squared.value) < 1.002


@pytest.mark.parametrize("squarings", [1, 5, 11])
def test_schatten_norm_is_that_of_the_eigenvalues(squarings):
    roots = np.random.default_rng(0).normal(size=(5, 4, 8)).view(complex)
    matrices, shares, p = roots @ roots.conj().swapaxes(1, 2), frequencies((8,)).shares, 2**squarings + 1
    values = np.linalg.eigvalsh(matrices)
    wanted = values.max() * (8 * shares @ ((values / values.max()) ** p).sum(axis=1)) ** (1 / p)
    assert SchattenNorm.of(matrices, shares, squarings).value == pytest.approx(wanted, rel=1e-6)


def test_refinement_gradient_matches_finite_differences():
    _, network = read((1, 6, 6), nn.Conv2d(1, 2, 2), nn.MaxPool2d(3, 2, 1), residual(nn.Conv2d(2, 2, 1), nn.GELU()))
    laid, random = plan(network.graph), np.random.default_rng(0)
    objective = Objective(laid, [(random.uniform(1, 2, 2), 0.5) for _ in laid.gates], np.float64, remember=False)
    moves = 1e-6 * np.eye(len(point := objective.start))
    slopes = [(objective(point + move, 2).value - objective(point - move, 2).value) / 2e-6 for move in moves]
    assert objective(point, 2).gradient == pytest.approx(slopes, abs=1e-6)


def test_multipliers_from_a_smaller_torus_in_single_precision_prove_nearly_the_same(monkeypatch):
    layers = nn.Conv2d(1, 3, 3, 1, 1), nn.ReLU(), nn.Conv2d(3, 3, 3, 2, 1), nn.ReLU(), nn.Conv2d(3, 2, 3)
    # Its peak is at the last frequency, which the smaller torus numbers otherwise.
    layers[0].weight.data += torch.tensor([[1.0, -1, 1], [-1, 1, -1], [1, -1, 1]])
    _, network = read((1, 30, 30), *layers)
    whole = on_a_torus(network)
    monkeypatch.setattr(search, "_affordable", lambda laid: (replace(laid, torus=(8, 8)), 20))
    monkeypatch.setattr(search, "_SINGLE_PRECISION_FROM", 0)
    assert verify(network, coarse := on_a_torus(network))
    assert coarse.bound == pytest.approx(whole.bound, rel=0.05)


def test_verifier_trusts_nothing_in_a_certificate():
    module, network = small_cnn()
    proof = on_a_torus(network)
    schedule, stages = proof.schedule, proof.schedule.stages
    schedules = [
        replace(schedule, torus=(6, 6)),  # The padding would wrap round onto the image.
        replace(schedule, torus=(9, 9)),
        replace(schedule, torus=(8,)),
        replace(schedule, stages=()),
        replace(schedule, stages=stages[:-1]),
        replace(schedule, stages=stages[::-1]),
        replace(schedule, stages=tuple(replace(each, clears=False) for each in stages)),
        replace(schedule, stages=tuple(replace(each, spacing=(4, 4)) for each in stages)),
        replace(schedule, stages=tuple(replace(each, gate=None) for each in stages)),
        replace(schedule, stages=tuple(replace(each, steps=(99,)) for each in stages)),
        replace(schedule, unrolled=True),
    ]
    assert verify(network, proof)
    assert not any(verify(network, replace(proof, bound=1e6, schedule=each)) for each in schedules)
    assert not verify(network, replace(proof, bound=proof.bound * (1 - 1e-8)))
    for damage in (0.01, -1, np.nan):
        assert not verify(network, replace(proof, multipliers=tuple(damage * each for each in proof.multipliers)))
    assert not verify(network, replace(proof, multipliers=proof.multipliers[:-1]))
    product = Product.of(network.graph).certificate
    assert not verify(network, replace(product, bound=0.999 * product.bound))
    assert not verify(network, replace(product, norms=tuple(replace(each, bound=0.01) for each in product.norms)))
    module[0].weight.data *= 1.01
    assert not any(verify(as_network(module, input_shape=(1, 6, 6)), each) for each in (proof, product))


def test_allowance_covers_the_doubt_in_a_folded_kernel():
    _, network = read((1, 40), nn.Conv1d(1, 1, 1, bias=False))
    step = replace(network.graph.steps[0], weight=np.ones((1, 1, 1)))
    sure, unsure = (
        replace(network, _graph=replace(network.graph, steps=(replace(step, rounding=doubt),)))
        for doubt in (None, np.full((1, 1, 1), 1e-9))
    )
    assert on_a_torus(sure).bound < 1 + 1e-10 < 1 + 1e-9 < on_a_torus(unsure).bound
    assert not verify(unsure, on_a_torus(sure))


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30, 1e200])
def test_scaled_weights_scale_the_bound(scale):
    module, network = small_cnn()
    bound = certify(network, evaluations=10).bound
    module[0].weight.data *= scale
    network = as_network(module, input_shape=(1, 6, 6))
    assert verify(network, proof := certify(network, evaluations=10))
    # A sweep holds squares, which overflow first.
    assert proof.bound == pytest.approx(scale * bound if scale < 1e150 else math.inf, rel=0.05, abs=0)


def test_each_kind_of_proof_comes_back_from_its_file(tmp_path):
    _, network = read((1, 4, 4), nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    proofs = search_graph(network.graph, True, 4, 0).candidates
    assert len(proofs) == 3
    for proof in proofs:
        write_certificate(proof, tmp_path / "certificate.json")
        saved = read_certificate(tmp_path / "certificate.json")
        assert (saved.bound, saved.schedule, verify(network, saved)) == (proof.bound, proof.schedule, True)


def test_report_shows_the_layer_at_which_the_bound_grows():
    layers = [nn.Conv2d(2, 2, 3, padding=1) for _ in range(3)]
    layers[1].weight.data *= 100
    _, network = read((2, 26, 26), layers[0], nn.ReLU(), nn.MaxPool2d(2), layers[1], nn.ReLU(), layers[2])
    bound = lipschitz_bound(network, evaluations=8)
    so_far = [1, *bound.report().tables["layers"].column("bound_so_far")]
    assert [each.name for each in bound.layers] == ["0", "2", "3", "5"]
    assert np.argmax(np.diff(np.log(so_far))) == 2
    assert bound.lower <= bound.upper == so_far[-1] < bound.product
    bars = bound.report().figures[-1].series[0]
    assert (bars.label, bars.x[np.argmax(bars.y)]) == ("growth of the bound", "3: 3")


def test_a_layer_norm_and_a_state_too_large_for_memory_are_refused():
    with pytest.raises(InputError, match='layer "1": over all inputs, a layer norm'):
        certify(read((4,), nn.Linear(4, 4), nn.LayerNorm(4))[1])
    with pytest.raises(InputError, match="smaller input"):
        certify(read((1, 1000), nn.Conv1d(1, 1000, 1), nn.ReLU())[1])
