"""`chamfer`, `align` and `FairCenters` on the search for tensors, against their compiled CPU code."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group

from seatrial import InputError
from seatrial.data.chamfer import chamfer
from seatrial.data.chamfer.on_device import DeviceSearch
from seatrial.data.fair_centers import FairCenters
from seatrial.data.fair_centers.on_device import DevicePasses
from seatrial.data.fair_centers.passes import Passes
from seatrial.data.procrustes import align
from seatrial.engines.neighbours import Backend, Index


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def searched(monkeypatch, device):
    """The number of queries in each search on the device."""
    counts, search = [], Index.search

    def counted(self, x, *given, **named):
        assert x.device.type == device.type
        counts.append(x.shape[1])
        return search(self, x, *given, **named)

    monkeypatch.setattr(Index, "search", counted)
    return counts


@pytest.fixture
def _sampled(monkeypatch):
    """A GPU would solve every row of sets this small."""
    monkeypatch.setattr("seatrial.data.chamfer.distance.exact_is_cheaper", lambda *_: False)


def mixture(rng, rows, columns):
    return 3 * np.random.default_rng(1).normal(size=(20, columns))[rng.integers(20, size=rows)] + rng.normal(
        size=(rows, columns)
    )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {}),
        (torch.float32, {"metric": "l1", "symmetric": True}),
        (torch.bfloat16, {"metric": "l1.5", "squared": True}),
        (torch.float32, {"metric": "angular"}),
        (torch.int64, {}),
    ],
)
def test_chamfer_finds_the_distances_of_the_cpu(device, searched, rng, dtype, options):
    a, b = (torch.tensor(10 * mixture(rng, rows, 12), device=device).to(dtype) for rows in (400, 700))
    found, due = (
        chamfer(a, b, exact=True, kernel="torch", **options),
        chamfer(a, b, exact=True, device="cpu", **options),
    )
    assert searched == [400, 700][: 1 + ("symmetric" in options)]
    np.testing.assert_allclose(
        found.forward.distances, due.forward.distances, rtol=1e-5 if found.metric == "angular" else 1e-12
    )
    assert found.distance.value == pytest.approx(due.distance.value)
    pictures = [each.report().figures[0].series for each in (found, due)]
    assert pictures[0][1].x == pytest.approx(pictures[1][1].x, abs=1e-4)


@pytest.mark.usefixtures("_sampled")
def test_chamfer_copies_neither_set_to_the_host_and_takes_tensors_with_gradients(device, rng, monkeypatch):
    a, b = (torch.tensor(mixture(rng, 9000, 16), device=device, requires_grad=True) for _ in "ab")
    sizes, numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda self: sizes.append(self.numel()) or numpy(self))
    found = chamfer(a, b, kernel="torch", eps=0.05)
    assert (found.distance.interval, max(sizes)) == ("confidence", len(a))
    assert found.distance.low <= chamfer(a, b, exact=True, device="cpu").distance.value <= found.distance.high


def test_chamfer_takes_arrays_by_column_and_vectors(device, rng):
    a, b = rng.normal(size=(2, 3, 50))
    a.flags.writeable = False
    for sets, options in (((a, torch.tensor(b)), {"point_per": "column"}), ((torch.tensor(a[0]), b[0, ::-1]), {})):
        assert float(chamfer(*sets, device=device, kernel="torch", **options)) == pytest.approx(
            float(chamfer(*sets, **options))
        )


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([1, np.nan], {}, "reference, row 1, column 1: expected a finite number"),
        ([0, 0], {"metric": "angular"}, "reference, row 1: a zero vector has no angle"),
        ([0, 0], {}, "all values are under"),
        ([1, 1], {"sketch": "gaussian"}, "`sketch` is for the compiled CPU code"),
    ],
)
def test_chamfer_words_its_errors_as_on_the_cpu(device, row, options, message):
    reference = torch.tensor([[1e-200, 0], row], dtype=torch.float64, device=device)
    with pytest.raises(InputError, match=message):
        chamfer(torch.ones(2, 2, device=device), reference, kernel="torch", **options)


@pytest.mark.parametrize(
    ("count", "reference_count", "p"), [(1500, 1500, 2), (1, 900, 1), (700, 3, 1.5), (40, 3000, 2)]
)
def test_the_bounds_are_never_too_small_and_mostly_tight(device, rng, count, reference_count, p):
    a, b = 1e6 + mixture(rng, count, 10), 1e6 + mixture(rng, reference_count, 10)
    sets = (torch.tensor(each, device=device) for each in (a, b))
    ratios = DeviceSearch(*sets, p, Backend(device, "torch"), rng).bounds() / cdist(a, b, "minkowski", p=p).min(axis=1)
    assert ratios.min() >= 1 - 1e-12
    assert np.median(ratios) < 1.25


@pytest.mark.slow
@pytest.mark.usefixtures("_sampled")
@pytest.mark.parametrize("kind", ["outliers", "near-copy"])
def test_the_interval_of_an_estimate_on_the_device_covers(device, rng, kind):
    b = mixture(rng, 9000, 8)
    a = mixture(rng, 9000, 8) if kind == "outliers" else b + rng.normal(size=b.shape) / 100
    a[:10] += 300 if kind == "outliers" else 3
    truth = chamfer(a, b, exact=True).distance.value
    runs = [chamfer(a, b, eps=0.03, device=device, kernel="torch", seed=seed).distance for seed in range(40)]
    assert {each.interval for each in runs} == {"confidence"}
    # At 95%, more than four misses in 40 come once in 20.
    assert sum(each.low <= truth <= each.high and abs(each.value / truth - 1) <= 0.03 for each in runs) >= 36


@pytest.mark.parametrize("columns", [3, 16])
def test_align_finds_the_matching_of_the_cpu(device, searched, rng, columns):
    x = rng.gamma(2, size=(2100, columns)) * np.linspace(1, 3, columns)
    order = rng.permutation(len(x))
    y = x[order] @ ortho_group.rvs(columns, random_state=0) + rng.normal(size=x.shape) / 1000
    due = align(x, y)
    assert not searched
    found = align(*(torch.tensor(each, device=device) for each in (x, y)), kernel="torch")
    assert len(x) in searched
    assert found.trusted
    assert found.matching.tolist() == due.matching.tolist() == order.argsort().tolist()
    assert (found.rms_residual, found.contrast) == pytest.approx((due.rms_residual, due.contrast))


@pytest.mark.parametrize("squared", [True, False])
def test_each_pass_of_fair_centers_has_the_bits_of_the_cpu(device, rng, squared):
    points = np.repeat(mixture(rng, 1500, 37), 2, axis=0)
    centers, types, weights = points[::120] + 0.1, 2 * rng.integers(2, size=len(points)), rng.integers(1 << 40, size=25)
    limit = Passes(squared).nearest(points, centers)[1][7]  # One pair lies exactly at the limit.

    def answers(passes):
        owners, farthest_from = np.zeros(len(points), np.int64), passes.traversal(points)
        return [
            passes.nearest(points, centers),
            (
                passes.assign(points, centers, 1.5 * limit, owners),
                owners,
                passes.assign(points, centers, np.inf, owners),
            ),
            passes.nearest_of_types(points, types, 4, centers),
            passes.weight_within(points, centers, weights, limit),
            passes.weight_within(points, centers[:0], weights[:0], limit),
            [farthest_from(centers[:count]) for count in (3, 4, 9)],
        ]

    np.testing.assert_equal(answers(DevicePasses(squared, Backend(device, "torch"), points)), answers(Passes(squared)))


@pytest.mark.parametrize("metric", ["l2", pytest.param("l1", marks=pytest.mark.slow)])
def test_fair_centers_chooses_the_centers_of_the_cpu(device, searched, rng, metric):
    points, groups = mixture(rng, 600, 5), rng.integers(3, size=600)
    due = FairCenters(6, metric=metric, effort=0.3).fit(points, groups=groups)
    assert not searched
    found = FairCenters(6, metric=metric, effort=0.3, kernel="torch").fit(
        torch.tensor(points, device=device), groups=groups
    )
    assert len(points) in searched
    for name in ("center_indices_", "labels_", "radius_", "lower_bound_", "unconstrained_radius_"):
        np.testing.assert_equal(getattr(found, name), getattr(due, name))
    assert pickle.loads(pickle.dumps(found)).score(torch.tensor(points, device=device)) == -due.radius_


@pytest.mark.parametrize(
    "line",
    [
        "chamfer a.csv a.csv --drop g",
        "procrustes a.csv a.csv --drop g",
        "fair-centers a.csv --k 2 --group g --effort 0",
    ],
)
def test_a_command_searches_where_it_is_told(cli, device, searched, rng, line):
    np.savetxt("a.csv", np.c_[rng.gamma(2, size=(60, 2)), np.arange(60) % 2], "%g", ",", header="x,y,g", comments="")
    due = cli(*line.split(), "--json").json["metrics"]
    assert not searched
    found = cli(*line.split(), "--json", "--device", device, "--kernel", "torch").json["metrics"]
    assert searched
    assert {name: found[name]["value"] for name in due} == pytest.approx({name: due[name]["value"] for name in due})
    assert 'no device "cuda:99"' in cli(*line.split(), "--device", "cuda:99").err
    if not line.startswith("procrustes"):
        assert "--stream runs compiled code on the CPU" in cli(*line.split(), "--stream", "--device", "cuda").err


@pytest.mark.slow
def test_arrays_load_no_torch():
    script = """
import sys, numpy as np
from seatrial.data.chamfer import chamfer
from seatrial.data.fair_centers import FairCenters
from seatrial.data.procrustes import align
x = np.random.default_rng(0).gamma(2, size=(50, 2))
chamfer(x, x + 1, device="cpu").report(), align(x, x + 1), FairCenters(2, effort=0).fit(x).predict(x)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (5, 1)])
def test_reversed_views_reach_the_device(device, rng, shape):
    points, reference = rng.normal(size=shape), rng.normal(size=(4, shape[1]))
    found = chamfer(points[::-1, ::-1], reference[:, ::-1], point_per="row", device=device, kernel="torch")
    assert float(found) == pytest.approx(cdist(points, reference).min(1).sum())


def test_one_process_of_a_torchrun_measures_without_joining_the_others(device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "accelerate", None)
    assert float(chamfer([[3.0, 4.0]], [[0.0, 0.0]], device=device.type, kernel="torch")) == 5
