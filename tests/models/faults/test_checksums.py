import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from seatrial.models.faults import Faults, Injector
from seatrial.models.faults.checksums import Checksums
from seatrial.models.faults.sites import find_sites

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLIPS = Faults(rate=0.5, kind="bitflip")


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@given(
    dtype=st.sampled_from(DTYPES),
    widths=st.tuples(st.integers(1, 700), st.integers(1, 70)),
    scale=st.sampled_from([0, 1e-6, 1, 100]),
    bias=st.sampled_from([0, 1, 100]),
    layout=st.sampled_from(["linear", "transposed", "strided", "autocast"]),
)
def test_sound_products_raise_no_alarm(dtype, widths, scale, bias, layout):
    torch.manual_seed(0)
    layer = Conv1D(*widths[::-1]) if layout == "transposed" else nn.Linear(*widths, bias=bias > 0)
    if bias:
        nn.init.normal_(layer.bias, std=bias)
    inputs = scale * (torch.randn(3, 20, widths[0]) + 1)
    if layout != "autocast":
        layer, inputs = layer.to(dtype), inputs.to(dtype)
    with (
        Injector(layer, Faults(rate=0), checksums="strip") as injector,
        torch.autocast("cpu", enabled=layout == "autocast"),
    ):
        layer(inputs.transpose(0, 1) if layout == "strided" else inputs)
    assert injector.tiles.total() > 0 == injector.alarms.total()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrong", [math.nan, math.inf, -math.inf, 30.0])
def test_a_wrong_element_flags_its_strip_and_no_other(dtype, wrong):
    layer, inputs = nn.Linear(8, 40).to(dtype), torch.randn(2, 5, 8).to(dtype)
    product = layer(inputs)
    product[1, 3, 37] = wrong
    strips = Checksums(find_sites(layer)[0], (16, 16)).wrong(inputs, product)
    assert strips.nonzero().tolist() == [[1, 3, 2]]


@pytest.mark.parametrize(("repair", "rows"), [("strip", 1), ("tile", 16)])
def test_a_flip_becomes_an_erasure_or_is_too_small_to_matter(repair, rows):
    layer, inputs = nn.Linear(8, 32), torch.randn(50, 32, 8)
    clean = layer(inputs)
    with Injector(layer, FLIPS, checksums=repair) as injector:
        mended = layer(inputs)
    erased = mended == layer.bias
    torch.testing.assert_close(mended[~erased], clean[~erased], atol=1e-4, rtol=0)
    pieces = erased.view(50, -1, rows, 2, 16).sum((2, 4))
    assert pieces.unique().tolist() == [0, rows * 16]
    assert pieces.count_nonzero() == injector.alarms.total() > 0.5 * injector.hits.total()


@pytest.mark.parametrize("kind", ["bitflip", "erase", "noise"])
def test_recomputing_removes_the_damage(kind):
    layer, inputs = Conv1D(37, 8), torch.randn(9, 21, 8)
    with Injector(layer, Faults(rate=0.5, kind=kind), checksums="recompute") as injector:
        mended = layer(inputs)
    assert injector.alarms.total() > 0
    torch.testing.assert_close(mended, layer(inputs), atol=1e-5, rtol=0)


def test_checksums_follow_weights_that_change():
    layer, inputs = nn.Linear(8, 32), torch.randn(2, 4, 8)
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    with Injector(layer, Faults(rate=0), checksums="strip") as injector:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.enable_grad():
                layer(inputs).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        layer(inputs)
        layer.weight.mul_(2)
        layer(inputs)
    assert injector.alarms.total() == 0


CONVOLUTIONS = [
    (lambda: nn.Conv1d(3, 40, 5, stride=2, padding=3, padding_mode="circular"), (2, 3, 30)),
    (lambda: nn.Conv2d(6, 20, (3, 2), dilation=2, padding="same", bias=False), (2, 6, 7, 9)),
    (lambda: nn.Conv2d(12, 72, 3, groups=3), (2, 12, 6, 6)),
    (lambda: nn.Conv2d(40, 40, 3, groups=40, padding=1), (2, 40, 5, 5)),
    (lambda: nn.Conv2d(3, 20, 3), (3, 9, 9)),
    (lambda: nn.Conv3d(2, 17, 2), (2, 2, 4, 4, 4)),
]


@pytest.mark.parametrize(("build", "shape"), CONVOLUTIONS)
def test_a_convolution_s_checksums_flag_every_erased_strip_and_no_other(build, shape):
    layer, inputs = build(), torch.randn(shape)
    for dtype in (torch.bfloat16, torch.float64, torch.float32):
        with Injector(layer.to(dtype), Faults(rate=0), checksums="strip") as injector:
            clean = layer(inputs.to(dtype))
        assert injector.alarms.total() == 0
    with Injector(layer, Faults(rate=0.3, tile=(1, 16)), checksums="recompute") as injector:
        torch.testing.assert_close(layer(inputs), clean)
    assert injector.alarms.total() == injector.hits.total() > 0
