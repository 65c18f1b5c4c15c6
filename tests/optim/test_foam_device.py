"""The step that CUDA takes: it reads nothing back, masks a bad gradient, and refreshes in full precision."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial import SeatrialWarning
from seatrial.optim import FOAM, covariance, guard, update

aten = torch.ops.aten
# The first four read a status or a size back on CUDA, although a meta tensor lets them pass.
WAITING = {aten._linalg_check_errors, aten._linalg_eigh, aten.cholesky_inverse, aten.nonzero, aten._local_scalar_dense}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 5, 4))


def started(device="cpu", dtype=torch.float32, lr=0.1, **settings):
    """A model with every kind of weight, and its optimizer after one step."""
    torch.manual_seed(0)
    layers = [nn.Embedding(9, 4), nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(11, 3), nn.Conv2d(2, 7, 2), Experts()]
    model = nn.ModuleList(layers).to(device, dtype)
    optimizer = FOAM(model, lr, max_block=6, **{"refresh_every": 3} | settings)
    advance(model, optimizer, [0])
    return model, optimizer


def draw_gradients(model, seed):
    draws = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.grad = torch.randn(weight.shape, generator=draws).to(weight)


def advance(model, optimizer, seeds):
    for seed in seeds:
        draw_gradients(model, seed)
        optimizer.step()


class NoWaiting(TorchDispatchMode):
    """A meta tensor has no values, so reading one raises. Only a copy that nobody waits for may leave the device."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, _, given=(), named=None):
        self.seen.add(function.overloadpacket)
        if function is aten.copy_.default and given[0].is_cpu and given[2:] == (True,):
            return given[0]
        if function is aten.geqrf.default:  # This and the next lack a meta kernel.
            return given[0].clone(), given[0][..., 0].clone()
        if function is aten._fused_adamw_.tensor_lr:
            return None
        result = function(*given, **named or {})
        if function in (aten._to_copy.default, aten.copy_.default):
            assert {each.device for each in given if torch.is_tensor(each)} == {result.device}
        return result


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1, device="meta")], ids=["number", "tensor"])
def test_a_step_reads_nothing_from_the_device(rate, monkeypatch):
    monkeypatch.setattr(guard, "ASYNCHRONOUS", ("meta",))
    model, first = started(refresh_every=1)
    optimizer = FOAM(model := copy.deepcopy(model).to("meta"))
    optimizer.load_state_dict(first.state_dict())
    optimizer.param_groups[0]["lr"] = rate
    draw_gradients(model, 1)
    with NoWaiting() as mode:
        optimizer.step()
    assert {aten.geqrf, aten._fused_adamw_} <= mode.seen
    assert not mode.seen & WAITING


def test_cuda_itself_finds_no_wait(device):
    if device.type != "cuda":
        pytest.skip("it needs CUDA")
    model, optimizer = started(device, refresh_every=1)
    advance(model, optimizer, [1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:FOAM skipped")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("layer", "bad"), [(0, torch.nan), (1, torch.inf), (5, -1e30)])
def test_a_masked_step_changes_no_weight_and_no_moment(layer, bad, dtype, device, monkeypatch):
    monkeypatch.setattr(guard, "ASYNCHRONOUS", (device.type,))
    model, optimizer = started(device, dtype)

    def everything():
        moments = [each for state in optimizer.state.values() for each in state.values() if getattr(each, "ndim", 0)]
        return [each.clone() for each in (*model.parameters(), *moments)]

    for seed in range(1, 8):  # With and without a refresh.
        advance(model, optimizer, [seed])
        before = everything()
        model[layer].weight.grad[0, 0] = bad
        optimizer.step()
        torch.testing.assert_close(everything(), before, atol=0, rtol=0)
    assert optimizer.skipped_steps == 7


def test_a_run_with_a_masked_step_warns_later_and_ends_where_a_clean_one_does(monkeypatch):
    # A masked step counts towards the next refresh, so only these settings give equal schedules.
    clean, reference = started(dtype=torch.float64, refresh_every=1)
    advance(clean, reference, range(1, 6))
    monkeypatch.setattr(guard, "ASYNCHRONOUS", ("cpu",))
    model, optimizer = started(dtype=torch.float64, refresh_every=1)
    model[1].bias.grad[0] = torch.nan
    optimizer.step()
    with pytest.warns(SeatrialWarning, match="skipped a step"):
        advance(model, optimizer, [1])
    (resumed := FOAM(model)).load_state_dict(optimizer.state_dict())
    advance(model, resumed, range(2, 6))
    torch.testing.assert_close(model.state_dict(), clean.state_dict(), atol=1e-10, rtol=0)


def test_the_refresh_has_full_precision_and_the_users_setting_comes_back(monkeypatch):
    seen = set()

    def watch(module, name):
        def watched(*given, plain=getattr(module, name)):  # noqa: B008
            seen.add((name, torch.backends.cuda.matmul.allow_tf32, torch.is_autocast_enabled("cpu")))
            return plain(*given)

        monkeypatch.setattr(module, name, watched)

    for module, name in ((update, "first_basis"), (update, "next_basis"), (covariance, "along")):
        watch(module, name)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            advance(*started(), [1])
            assert torch.is_autocast_enabled("cpu")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(name, False, False) for name in ("first_basis", "next_basis", "along")}
