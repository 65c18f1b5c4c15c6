import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from seatrial.engines import wide_products as module
from seatrial.engines.wide_products import wide_products


class Attention(nn.Module):
    def forward(self, states):
        return nn.functional.scaled_dot_product_attention(*[states[:, None]] * 3) + (states @ states.mT).mean()


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        if any(word in operator.__name__ for word in ("mm.", "convolution", "cpu_backward")):
            self.types.add(arguments[0].dtype)
        return operator(*arguments, **(named or {}))


@pytest.fixture(autouse=True)
def _on_any_cpu(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(module, "_types_without_kernels", lambda: {torch.bfloat16, torch.float16})
    monkeypatch.setattr(module, "_WEIGHTS_AT_ONCE", 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "build", [lambda: nn.Linear(24, 600), lambda: nn.Linear(24, 8, bias=False), lambda: nn.Conv1d(9, 4, 3), Attention]
)
def test_outputs_and_gradients_are_those_of_float64_within_rounding(build, dtype):
    layer, inputs = nn.Sequential(nn.LayerNorm(24), build()).to(dtype), torch.randn(2, 9, 24).to(dtype)

    def results(model, given):
        output = model(given.requires_grad_())
        return output, *torch.autograd.grad(output.square().sum(), [given, *model.parameters()])

    with Products() as seen, wide_products(layer):
        found = results(layer, inputs)
    assert seen.types == {torch.float32}
    for got, due in zip(found, results(copy.deepcopy(layer).double(), inputs.detach().double()), strict=True):
        assert got.dtype == dtype
        assert (got - due).norm() < 8 * torch.finfo(dtype).eps * due.norm()


def test_a_float32_model_is_left_alone_unless_it_runs_under_autocast():
    layer = nn.Linear(16, 16)
    for autocast, due in ((False, torch.bfloat16), (True, torch.float32)):
        with Products() as seen, wide_products(layer, autocast=autocast), torch.autocast("cpu"):
            assert layer(torch.ones(8, 16)).dtype == torch.bfloat16
        assert seen.types == {due}
