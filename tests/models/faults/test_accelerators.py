"""The path for accelerators, on a CPU: against the CPU's own path, on the meta device, and under emulated rounding."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.models.faults import Faults, Injector, checksums, masks, rounding
from seatrial.models.faults.sites import find_sites

SETTINGS = [
    ("erase", None),
    ("noise", None),
    ("bitflip", None),
    ("bitflip", "strip"),
    ("noise", "tile"),
    ("erase", "recompute"),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def network():
    """Two pairs of layers have one width each, and so share a draw."""
    convolutions = nn.Conv2d(3, 24, 3), nn.Conv2d(24, 24, 1, groups=4, bias=False)
    return nn.Sequential(*convolutions, nn.Flatten(2), nn.Linear(20, 32), nn.Linear(32, 32, bias=False))


@pytest.mark.parametrize(("kind", "repair"), SETTINGS)
@pytest.mark.parametrize("tile", [(4, 8), (7, 5), (2**20, 16)])
def test_masks_give_the_faults_counts_and_gradients_of_the_cpu(kind, repair, tile, monkeypatch):
    model, images, found = network(), torch.randn(5, 3, 6, 7), []
    for on_host in (True, False):
        monkeypatch.setattr(masks, "is_on_host", lambda _, on_host=on_host: on_host)
        injector = Injector(model, Faults(rate=0.3, kind=kind, tile=tile), checksums=repair, seed=4)
        with injector._at([3, 1, 4, 15, 2**40], draw=2):
            output = model(images)
        slopes = torch.autograd.grad(output.sum(), list(model.parameters())) if kind != "bitflip" or repair else ()
        found.append(((injector.hits, injector.alarms), output, slopes))
    assert found[0][0] == found[1][0]
    assert found[0][0][0].total() > 0
    # Noise is drawn in float32 on a device.
    torch.testing.assert_close(found[0][1:], found[1][1:], equal_nan=True, rtol=1e-3, atol=1e-3 * (kind != "bitflip"))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.types = 0, set()

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        output = operator(*arguments, **(named or {}))
        self.kernels += not operator.is_view
        self.types.add(getattr(output, "dtype", None))
        return output


@pytest.mark.parametrize(("kind", "repair"), SETTINGS)
def test_a_pass_reads_nothing_back(kind, repair):
    """A meta tensor has no values: to read one, or to take a shape from one, is an error."""
    model, images = network().to("meta"), torch.empty(2, 3, 6, 7, device="meta")
    injector = Injector(model, Faults(kind=kind), checksums=repair)
    with Operations() as seen, injector._at(torch.arange(2, device="meta")):
        assert model(images).is_meta
    assert torch.float64 not in seen.types
    with pytest.raises(RuntimeError, match="meta"):
        injector.hits.total()


def test_one_more_layer_costs_one_more_kernel_to_erase_and_one_to_count(monkeypatch):
    monkeypatch.setattr(masks, "is_on_host", lambda _: False)

    def kernels(depth):
        model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
        with torch.no_grad(), Injector(model)._at([0, 1]), Operations() as seen:
            model(torch.ones(2, 16, 16))
        return seen.kernels

    assert kernels(12) - kernels(2) == 10 * 3  # With its product.


def operands(kind, width):
    rows, weight = torch.randn(64, width), torch.randn(32, width) / width**0.5
    if kind == "aligned":
        rows, weight = rows.abs() + 1, weight.abs()
    if kind == "cancelling":  # Each half of a sum is large, and the whole is not.
        rows, weight = rows + 1, weight + torch.linspace(-1, 1, width).sign() / width**0.5
    if kind == "outliers":
        rows[:, ::97] *= 300
    return rows, weight


def cut(values, dropped_bits):
    return (values.view(torch.int32) >> dropped_bits << dropped_bits).view(torch.float32)


def in_parts(rows, weight, size):
    """The parts are exact to float32, and each is rounded and added in 16 bits."""
    pairs = zip(rows.float().split(size, 1), weight.float().split(size, 1), strict=True)
    return sum((x @ w.T).to(rows.dtype) for x, w in pairs)


MATMUL = torch.backends.cuda.matmul
SHORTCUTS = {
    "tf32": (torch.float32, "fp32_precision", "tf32", lambda x, w: cut(x, 13) @ cut(w, 13).T),
    "bfloat16": (torch.bfloat16, "allow_bf16_reduced_precision_reduction", True, lambda x, w: in_parts(x, w, 128)),
    "float16": (torch.float16, "allow_fp16_reduced_precision_reduction", True, lambda x, w: in_parts(x, w, 128)),
    "accumulation": (torch.float16, "allow_fp16_accumulation", True, lambda x, w: in_parts(x, w, 16)),
}


@pytest.fixture
def switch():
    """`monkeypatch` would try to delete torch's switches afterwards."""
    with ExitStack() as undo:

        def set_to(backend, name, value):
            undo.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)

        yield set_to


@pytest.fixture
def as_on_cuda(monkeypatch, switch):
    monkeypatch.setattr(checksums, "rounding_of", lambda dtype, _, **kind: rounding.rounding_of(dtype, "cuda", **kind))
    switch(MATMUL, "allow_bf16_reduced_precision_reduction", False)
    switch(MATMUL, "allow_fp16_reduced_precision_reduction", False)


@pytest.mark.usefixtures("as_on_cuda")
@pytest.mark.parametrize("shortcut", SHORTCUTS)
@torch.no_grad()
def test_cuda_s_shortcuts_raise_no_alarm_when_they_are_on_and_flipped_exponents_still_do(shortcut, switch):
    dtype, name, setting, multiply = SHORTCUTS[shortcut]
    cases = []
    for kind in ("random", "aligned", "cancelling", "outliers"):
        layer, (rows, weight) = nn.Linear(2048, 32, bias=False), (each.to(dtype) for each in operands(kind, 2048))
        layer.weight.data = weight
        cases.append((checksums.Checksums(find_sites(layer)[0], (16, 16)), rows, multiply(rows, weight)[None]))
    assert any(check.wrong(rows, product).any() for check, rows, product in cases)
    switch(MATMUL, name, setting)
    for check, rows, product in cases:
        assert not check.wrong(rows, product).any()
        product[0, 5, product[0, 5, :16].abs().argmax()] *= 4
        assert check.wrong(rows, product).nonzero().tolist() == [[0, 5, 0]]


@pytest.mark.usefixtures("as_on_cuda")
@torch.no_grad()
def test_cudnn_s_tf32_which_is_on_by_default_raises_no_alarm(switch):
    layer, images = nn.Conv2d(64, 32, 3, padding=1), torch.randn(2, 64, 6, 6).relu()
    product = nn.functional.conv2d(cut(images, 13), cut(layer.weight, 13), layer.bias, padding=1).flatten(2).mT
    check = checksums.Checksums(find_sites(layer)[0], (16, 16))
    assert not check.wrong(images, product).any()
    switch(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    assert check.wrong(images, product).any()


@torch.no_grad()
def test_float32_products_that_the_cpu_makes_in_bfloat16_raise_no_alarm(switch):
    switch(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    layer = nn.Linear(256, 256)
    with Injector(layer, Faults(rate=0), checksums="strip") as injector:
        layer(torch.randn(2, 64, 256))
    assert injector.alarms.total() == 0
