"""FOAM as a torch optimizer: whole models, groups, state, and what it refuses."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

from seatrial import InputError, SeatrialWarning
from seatrial.optim import FOAM, max_block_within, state_bytes, treatments


def language_model(dtype=torch.float32):
    torch.manual_seed(0)
    body = [nn.Linear(6, 11), nn.Tanh(), nn.Linear(11, 6), nn.LayerNorm(6), nn.Linear(6, 11), nn.Linear(11, 6)]
    return nn.Sequential(nn.Embedding(9, 6), *body, nn.Linear(6, 9)).to(dtype)


def backward(model, step):
    model.zero_grad()
    tokens = torch.randint(9, (16,), generator=torch.Generator().manual_seed(step))
    loss = nn.functional.cross_entropy(model(tokens).float(), (tokens + 1) % 9)
    loss.backward()
    return loss


def advance(model, optimizer, steps, scheduler=None):
    for step in steps:
        backward(model, step)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def preconditioned(model):
    return {name for name, treatment in treatments(model).items() if treatment != "adamw"}


def test_each_kind_of_layer_gets_its_treatment():
    model = nn.ModuleDict(
        {
            "words": nn.Embedding(20, 4),
            "convolution": nn.Conv2d(4, 4, 3),
            "depthwise": nn.Conv2d(4, 4, 3, groups=4),
            "upsampling": nn.ConvTranspose2d(4, 4, 3),
            "norm": nn.LayerNorm((4, 4)),
            "attention": nn.MultiheadAttention(4, 2),
            "recurrent": nn.GRU(4, 4),
            "tied": nn.Linear(4, 20),
            "last": nn.Linear(4, 3),
        }
    )
    model["tied"].weight = model["words"].weight
    model.positions = nn.Parameter(torch.zeros(5, 4))
    assert preconditioned(model) == {
        "convolution.weight",
        "attention.in_proj_weight",
        "attention.out_proj.weight",
        "recurrent.weight_ih_l0",
        "recurrent.weight_hh_l0",
        "last.weight",
    }
    model["classifier"] = nn.Linear(3, 2)
    assert "classifier.weight" not in preconditioned(model)


def test_plain_parameters_are_sorted_by_shape_unless_the_model_is_named():
    model = language_model()

    def embedding_and_body(optimizer):
        advance(model, optimizer, [0])
        return ["basis" in optimizer.state[layer.weight] for layer in model[:2]]

    assert embedding_and_body(FOAM(model.parameters())) == [True, True]
    assert embedding_and_body(FOAM(model.named_parameters())) == [True, True]
    assert embedding_and_body(FOAM([{"params": model.parameters()}], model=model)) == [False, True]
    with pytest.raises(InputError, match="none of the parameters belongs"):
        FOAM(model.parameters(), model=language_model())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_follows_the_linear_layer_of_its_patches(layout):
    torch.manual_seed(0)
    convolution, linear = nn.Conv2d(2, 9, 2).double().to(memory_format=layout), nn.Linear(8, 9).double()
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    optimizers = [FOAM(convolution, max_block=3), FOAM(linear, max_block=3)]
    for patches in torch.randn(12, 20, 2, 2, 2, dtype=torch.float64):
        for optimizer, output in zip(optimizers, (convolution(patches), linear(patches.flatten(1))), strict=True):
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(convolution.weight.flatten(1), linear.weight)


def test_groups_keep_their_own_settings_and_can_be_added_later():
    model = language_model()
    start = copy.deepcopy(model)
    optimizer = FOAM([{"params": model[1].parameters(), "lr": 0.0}], model=model)
    advance(model, optimizer, range(2))
    optimizer.add_param_group({"params": [model[0].weight, model[3].weight], "max_block": 4})
    advance(model, optimizer, range(2))
    assert model[1].weight.equal(start[1].weight)
    assert not model[3].weight.equal(start[3].weight)
    assert optimizer.state[model[3].weight]["basis"].shape == (3, 4, 4)
    assert "basis" not in optimizer.state[model[0].weight]


def test_frozen_weights_hold_no_state_and_train_once_thawed():
    model = language_model()
    frozen = model[1].weight.requires_grad_(False)
    optimizer, start = FOAM(model), frozen.clone()
    advance(model, optimizer, range(3))
    assert frozen.equal(start)
    assert frozen not in optimizer.state
    frozen.requires_grad_(True)
    advance(model, optimizer, range(3))
    assert not frozen.equal(start)


def test_a_closure_and_autocast_change_nothing():
    model = language_model()
    optimizer = FOAM(model, lr=torch.tensor(2**-8))
    assert optimizer.step(lambda: backward(model, 0)) == backward(language_model(), 0)
    backward(model, 1)
    with torch.autocast("cpu", torch.bfloat16):
        optimizer.step()
    plain = language_model()
    assert_identical(model.state_dict(), advance(plain, FOAM(plain, lr=2**-8), range(2)).state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("stop", [0, 4, 13])
def test_resume_is_bit_exact(dtype, stop):
    def start():
        model = language_model(dtype)
        optimizer = FOAM(model, max_block=6, refresh_every=5)
        return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=25)

    whole, first, second, file = start(), start(), start(), io.BytesIO()
    advance(*whole[:2], range(24), whole[2])
    advance(*first[:2], range(stop), first[2])
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, stored in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(stored)
    advance(*second[:2], range(stop, 24), second[2])
    assert_identical(second[0].state_dict(), whole[0].state_dict())
    assert_identical(second[1].state_dict()["state"], whole[1].state_dict()["state"])
    assert backward(second[0], 99) < 0.5 * backward(language_model(dtype), 99)


def test_the_stored_layout_is_that_of_format_2():
    layer = nn.Linear(600, 2)
    optimizer = FOAM(layer, max_block=300)
    layer(torch.ones(600)).sum().backward()
    optimizer.step()
    stored = optimizer.state_dict()
    assert stored["param_groups"][0]["format"] == "seatrial.foam/2"
    assert [
        {key: getattr(each, "shape", each) for key, each in state.items()} for state in stored["state"].values()
    ] == [
        {
            "momentum": (2, 2, 300),
            "covariance": (2, 150 * 300 + 150 * 150),
            "basis": (2, 300, 300),
            "rows": (1, 2),
            "columns": (2, 300),
            "step": 1,
            "turn": 0,
            "skipped": (),
        },
        {"exp_avg": (2,), "exp_avg_sq": (2,), "step": 1, "turn": 1, "skipped": ()},
    ]


def test_a_copy_and_a_loaded_state_share_nothing_with_the_original():
    model = language_model()
    optimizer = FOAM(model)
    advance(model, optimizer, range(3))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    twin_optimizer.load_state_dict(optimizer.state_dict())
    advance(model, optimizer, range(3, 6))
    assert_identical(advance(twin, twin_optimizer, range(3, 6)).state_dict(), model.state_dict())


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    model, other = language_model(), language_model()
    other[1], other[3] = nn.Linear(6, 7), nn.Linear(7, 6)
    optimizer, narrower = FOAM(model), FOAM(other, lr=0.5)
    advance(model, optimizer, [0])
    advance(other, narrower, [0])
    before, later = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())
    later["param_groups"][0]["format"] = "seatrial.foam/3"
    for stored, message in (
        (torch.optim.AdamW(model.parameters()).state_dict(), "not the state of a FOAM"),
        (model.state_dict(), "not the state of a FOAM"),
        (later, "later release"),
        (FOAM(model[:2]).state_dict(), r"groups of \[3\] parameters"),
        (narrower.state_dict(), r"parameter 1 does not fit its shape, \(11, 6\)"),
    ):
        with pytest.raises(InputError, match=message):
            optimizer.load_state_dict(stored)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert_identical(optimizer.state_dict()["state"], before["state"])


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1e30])
@pytest.mark.parametrize(("layer", "step"), [(0, 5), (1, 0), (1, 9)])
def test_a_non_finite_gradient_leaves_no_trace(bad, layer, step):
    model, clean = language_model(), language_model()
    optimizer = FOAM(model)
    advance(model, optimizer, range(step))
    backward(model, 77)
    model[layer].weight.grad[0, 0] = bad
    with pytest.warns(SeatrialWarning, match="skipped a step"):
        optimizer.step()
    advance(model, optimizer, range(step, 12))
    assert optimizer.skipped_steps == 1
    assert_identical(model.state_dict(), advance(clean, FOAM(clean), range(12)).state_dict())


def test_a_gradient_scaler_gives_the_unscaled_path():
    model, plain = language_model(), language_model()
    optimizer, scaler, tokens = FOAM(model), torch.amp.GradScaler("cpu"), torch.arange(9)
    scaler.scale(model(tokens).square().mean()).backward()
    scaler.step(optimizer)
    plain(tokens).square().mean().backward()
    FOAM(plain).step()
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("max_block", [1, 4, 6, None])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_predicted_state_is_the_state_held(max_block, dtype):
    model = language_model(dtype)
    model[3].requires_grad_(False)
    optimizer = FOAM(model, max_block=max_block)
    advance(model, optimizer, range(2))
    held = [each for state in optimizer.state.values() for each in state.values() if getattr(each, "ndim", 0)]
    assert sum(each.untyped_storage().nbytes() for each in held) == state_bytes(model, max_block=max_block)


@pytest.mark.parametrize("width", [64, 256, 2048])
def test_state_of_a_transformer_layer_beside_soaps_and_adamws(width):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, device="meta")
    soap, adamw = 4 * 116 * width**2, 8 * sum(weight.numel() for weight in layer.parameters())
    assert state_bytes(layer, max_block=2048) <= 0.45 * soap
    assert state_bytes(layer) == state_bytes(layer, max_block=width) <= 1.1 * adamw
    assert max_block_within(layer, 1.1 * adamw) == width
    with pytest.raises(InputError, match="even with max_block=16"):
        max_block_within(layer, 0.5 * adamw)


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1},
        {"eps": float("nan")},
        {"betas": (0.9, 1)},
        {"max_block": 0},
        {"refresh_every": 2.5},
        {"treatment": "fom"},
        {"treatment": "experts"},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(setting):
    optimizer = FOAM(language_model())
    with pytest.raises(InputError, match=next(iter(setting))):
        optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()} | setting)
    assert len(optimizer.param_groups) == 1


def test_sparse_and_complex_gradients_are_refused_before_anything_moves():
    model = language_model()
    model[0].sparse = True
    optimizer = FOAM(reversed(list(model.parameters())))
    with pytest.raises(InputError, match="sparse=False"):
        advance(model, optimizer, [0])
    assert not optimizer.state
    weight = nn.Parameter(torch.ones(2, 2, dtype=torch.complex64))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(InputError, match="complex"):
        FOAM([weight]).step()


def test_a_group_that_was_flattened_is_refused():
    optimizer = FOAM(language_model())
    optimizer.param_groups[0]["params"] = [nn.utils.parameters_to_vector(optimizer.param_groups[0]["params"])]
    with pytest.raises(InputError, match="replaced after FOAM was built"):
        optimizer.step()


def test_without_torch_the_import_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; from seatrial.optim import FOAM"
    assert (
        'pip install ".[torch]"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
