import copy
import math
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from seatrial.core.errors import InputError
from seatrial.models.faults import Faults, Injector
from seatrial.models.faults.tiles import flipped

sizes = st.integers(1, 40)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def failed_tiles(shape, faults):
    """The elements that fail, read off a layer whose sound output is 1 everywhere."""
    ones = nn.Linear(1, shape[-1], bias=False)
    nn.init.ones_(ones.weight)
    with torch.no_grad(), Injector(ones, faults):
        return ones(torch.ones(*shape[:-1], 1)) == 0


@given(rows=sizes, columns=sizes, tile=st.tuples(st.integers(1, 17), st.integers(1, 17)), transposed=st.booleans())
def test_erasure_and_its_gradients_equal_a_product_made_tile_by_tile(rows, columns, tile, transposed):
    layer, faults = Conv1D(columns, 5) if transposed else nn.Linear(5, columns), Faults(rate=0.3, tile=tile)
    nn.init.normal_(layer.bias)
    inputs, failed = torch.randn(2, rows, 5), failed_tiles((2, rows, columns), faults)
    matrix, slow = layer.weight if transposed else layer.weight.T, torch.zeros(2, rows, columns)
    for sequence in range(2):
        for top in range(0, rows, tile[0]):
            for left in range(0, columns, tile[1]):
                down, across = slice(top, top + tile[0]), slice(left, left + tile[1])
                is_sound = float(not failed[sequence, top, left])
                slow[sequence, down, across] = is_sound * inputs[sequence, down] @ matrix[:, across]
    slow = slow + layer.bias
    with Injector(layer, faults):
        fast = layer(inputs)
    torch.testing.assert_close(fast, slow)
    slopes = [torch.autograd.grad(each.square().mean(), list(layer.parameters())) for each in (fast, slow)]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("tile", [(4, 8), (1, 4), (5, 8)])
def test_erasure_is_the_same_with_and_without_gradients(tile, bias):
    layer, inputs, outputs = nn.Linear(6, 24, bias=bias), torch.randn(3, 12, 6), []
    for recording in (True, False):
        with torch.set_grad_enabled(recording), Injector(layer, Faults(rate=0.3, tile=tile)):
            outputs.append(layer(inputs))
    assert torch.equal(*outputs)
    assert not torch.equal(outputs[0], layer(inputs))


def test_tiles_fail_independently_at_the_rate():
    failed = failed_tiles((400, 10, 10), Faults(rate=0.1, tile=(1, 1))).double()
    assert stats.binomtest(int(failed.sum()), failed.numel(), 0.1).pvalue > 0.001
    assert failed.sum((1, 2)).var() == pytest.approx(100 * 0.1 * 0.9, rel=0.22)  # Three standard errors.
    for axis in range(3):
        assert abs(np.corrcoef(failed.flatten(), failed.roll(1, axis).flatten())[0, 1]) < 3 / math.sqrt(40_000)


def test_faults_follow_the_window_and_not_its_place_or_the_other_sites():
    model, inputs = nn.Sequential(nn.Linear(4, 40), nn.Linear(40, 40)), torch.randn(3, 20, 4)
    both, first = Injector(model, Faults(rate=0.4)), Injector(model, Faults(rate=0.4, sites="0"))
    with both._at([7, 8, 9]):
        together = model[0](inputs)
    with first._at([9]):
        torch.testing.assert_close(model[0](inputs[2:]), together[2:])
    with both._at([7, 8, 9]):
        torch.testing.assert_close(model[0](inputs.flatten(0, 1)), together.flatten(0, 1))
    with both._at([7, 8, 9], draw=1):
        assert not torch.allclose(model[0](inputs), together)
    with both:
        assert not torch.allclose(model(inputs), model(inputs))


def test_the_model_is_untouched_at_rate_zero_and_after_an_exception():
    model, inputs = nn.Sequential(nn.Linear(4, 20), nn.Linear(20, 3)), torch.randn(2, 5, 4)
    clean = model(inputs)
    with Injector(model, Faults(rate=0), checksums="tile"):
        assert torch.equal(model(inputs), clean)
    with pytest.raises(RuntimeError), Injector(model, Faults(rate=1)):
        model(torch.randn(3))
    assert torch.equal(model(inputs), clean)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@given(value=st.floats(width=32, allow_nan=False), bit=st.integers(0, 31))
def test_a_flip_agrees_with_struct_and_undoes_itself(value, bit):
    once = flipped(torch.tensor([value]), torch.tensor([bit]))
    assert once.numpy().tobytes() == struct.pack("=I", struct.unpack("=I", struct.pack("=f", value))[0] ^ (1 << bit))
    assert flipped(once, torch.tensor([bit])).item() == value


@pytest.mark.parametrize(("dtype", "integer"), [(torch.float32, torch.int32), (torch.bfloat16, torch.int16)])
def test_each_failed_tile_has_one_flipped_bit_and_every_bit_and_place_is_as_likely(dtype, integer):
    layer, inputs = nn.Linear(3, 5).to(dtype), torch.randn(3000, 3, 3).to(dtype)
    with torch.no_grad():
        clean = layer(inputs)
        with Injector(layer, Faults(rate=1, kind="bitflip")):
            changed = layer(inputs).view(integer) ^ clean.view(integer)
    bits = np.unpackbits(changed.numpy().view(np.uint8)).reshape(3000, 15, -1).astype(int)
    assert (bits.sum((1, 2)) == 1).all()
    assert min(stats.chisquare(bits.sum(axes)).pvalue for axes in [(0, 1), (0, 2)]) > 0.001


def test_noise_is_normal_at_the_stated_multiple_of_its_row():
    layer, inputs = nn.Linear(8, 64), torch.randn(4, 32, 8) * torch.logspace(-2, 2, 32)[:, None]
    with torch.no_grad():
        clean = layer(inputs)
        with Injector(layer, Faults(rate=1, kind="noise", noise=0.5)):
            scaled = (layer(inputs) - clean) / clean.square().mean(-1, keepdim=True).sqrt()
    assert stats.kstest(scaled.flatten() / 0.5, "norm").pvalue > 0.001


def test_a_convolution_fails_as_the_product_of_positions_by_channels():
    layer, images, faults = nn.Conv2d(3, 20, 3), torch.randn(2, 3, 7, 8), Faults(rate=0.4)
    failed = failed_tiles((2, 30, 20), faults).transpose(1, 2).unflatten(2, (5, 6))
    expected = torch.where(failed, layer.bias[:, None, None], layer(images))
    with Injector(layer, faults):
        torch.testing.assert_close(layer(images), expected)


@pytest.mark.parametrize("batch_first", [True, False])
def test_torch_s_own_transformer_fails_despite_its_fused_path(batch_first):
    layer, inputs = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first).eval(), torch.randn(3, 5, 8)
    hollow = copy.deepcopy(layer)
    with torch.no_grad():
        for part in (hollow.self_attn.out_proj, hollow.linear1, hollow.linear2):
            part.weight.zero_()
        with Injector(layer, Faults(rate=1)) as injector:
            torch.testing.assert_close(layer(inputs), hollow(inputs))
    assert injector.hits["self_attn.out_proj"] == (3 if batch_first else 5)


def test_gradient_checkpointing_meets_the_same_faults_again():
    class Model(nn.Sequential):
        def forward(self, inputs, save_memory):
            run = super().forward
            return checkpoint(run, inputs, use_reentrant=False) if save_memory else run(inputs)

    model, inputs, slopes = Model(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 20)), torch.randn(3, 20, 4), []
    for save_memory in (False, True):
        with Injector(model, Faults(rate=0.3)):
            slopes.append(torch.autograd.grad(model(inputs, save_memory).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Faults(rate=2), "from 0 to 1"),
        (lambda: Faults(kind="bit-flip"), 'Did you mean "bitflip"'),
        (lambda: Faults(tile=16), "two sizes"),
        (lambda: Injector(nn.ReLU()), "no linear layer"),
        (lambda: Injector(nn.Sequential(nn.Linear(1, 1)), Faults(sites=["0", "*mlp*"])), r'"\*mlp\*" matches no'),
        (lambda: Injector(nn.Linear(1, 1), checksums=True), "unknown checksums"),
        (lambda: Injector(nn.MultiheadAttention(2, 1), checksums="strip"), "cannot see the input"),
    ],
)
def test_bad_input_is_explained(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
