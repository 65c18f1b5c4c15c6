"""The Python functions that take tensors and modules, against the same call on the CPU."""

import copy
import io
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from seatrial.data.chamfer import chamfer
from seatrial.engines.encoders import load_sentence_encoder
from seatrial.engines.native.torch_model import TorchFunction
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt
from seatrial.models.faults import Faults, Injector, measure
from seatrial.models.lipschitz import lipschitz_bound
from seatrial.models.margin import max_margin
from seatrial.optim import FOAM

pytestmark = pytest.mark.slow
TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@contextmanager
def never_waiting(device):
    """On CUDA, any call that makes the host wait is an error."""
    switch = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda _: None
    switch("error")
    try:
        yield
    finally:
        switch("default")


@pytest.mark.parametrize(("kind", "repair"), [("erase", None), ("noise", "tile"), ("bitflip", "recompute")])
@torch.no_grad()
def test_faults_fall_where_they_do_on_the_cpu_and_wait_for_nothing(device, kind, repair):
    model = nn.Sequential(nn.Conv2d(3, 24, 3), nn.Flatten(2), nn.Linear(20, 40), nn.Linear(40, 40)).double()
    images, faults = torch.randn(5, 3, 6, 7).double(), Faults(rate=0.3, kind=kind, tile=(4, 8))
    with Injector(model, faults, checksums=repair) as on_cpu:
        due = model(images)
    model, images = model.to(device), images.to(device)
    model(images)  # The libraries may wait as they start.
    with Injector(model, faults, checksums=repair) as injector, never_waiting(device):
        found = model(images)
    assert injector.hits == on_cpu.hits
    assert injector.hits.total() > 0
    torch.testing.assert_close(found.cpu(), due, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("rows", [1, 16, 512])  # Few rows and a long sum make cuBLAS split the sum.
@torch.no_grad()
def test_the_device_s_own_kernels_raise_no_false_alarm_and_erased_tiles_are_caught(device, dtype, precision, rows):
    width = 14_336 if device.type == "cuda" else 64
    layers = {nn.Linear(width, 256): (1, rows, width), nn.Conv2d(width // 32, 32, 3): (1, width // 32, 6, 6)}
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        for layer, shape in layers.items():
            inputs = torch.randn(shape).to(device, dtype)
            layer.to(device, dtype)
            for rate in (0, 1):
                with Injector(layer, Faults(rate=rate, tile=(1, 16)), checksums="strip") as injector:
                    layer(inputs)
                # A strip whose sum is nearly zero looks the same when it is erased.
                assert 0.5 * injector.hits.total() <= injector.alarms.total() <= injector.hits.total()
    finally:
        torch.set_float32_matmul_precision(before)


def test_fused_experts_fail_as_on_the_cpu(device):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=64, num_key_value_heads=2, initializer_range=0.2, **sizes)
    model, tokens = transformers.MixtralForCausalLM(config), torch.randint(64, (80,))
    due, found = (measure(model.to(each), tokens, Faults(rate=0.2), context=20) for each in ("cpu", device))
    assert found.hits == due.hits > 0
    assert found.faulty_losses == pytest.approx(due.faulty_losses, abs=1e-3)


def test_foam_trains_as_on_the_cpu_and_resumes_from_its_state(device):
    start, batches = tiny_gpt(layers=1, width=16, heads=2), torch.randint(256, (12, 4, 16))

    def losses(model, optimizer, batches):
        for ids in batches.to(model.device):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            yield loss.item()

    model = copy.deepcopy(start)
    due = [*losses(model, FOAM(model), batches)]
    model = start.to(device)
    first = [*losses(model, optimizer := FOAM(model), batches[:6])]
    torch.save(optimizer.state_dict(), stored := io.BytesIO())
    stored.seek(0)
    (optimizer := FOAM(model)).load_state_dict(torch.load(stored, map_location="cpu"))
    assert [*first, *losses(model, optimizer, batches[6:])] == pytest.approx(due, rel=0.01)


def test_a_sentence_encoder_gives_the_vectors_of_the_cpu(device, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    save_language_model(
        transformers.BertModel(transformers.BertConfig(vocab_size=257, **sizes)), byte_tokenizer(), tmp_path
    )
    due, found = (load_sentence_encoder(str(tmp_path), each)(["one", "and another"]) for each in ("cpu", device))
    assert found == pytest.approx(due, abs=1e-4)


def test_the_methods_on_arrays_take_the_device_s_tensors_and_modules(device):
    rows, network = torch.randn(40, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def figures(where):
        points, module = rows.to(where), network.to(where)
        results = chamfer(points[:20], points[20:]).report(), lipschitz_bound(module).report()
        values = [each.value for result in results for each in result.metrics.values() if each.value is not None]
        return [*values, *max_margin(points, points[:, 0] > 0).coef, *np.ravel(TorchFunction(module)(rows).cpu())]

    assert figures(device) == pytest.approx(figures("cpu"), abs=1e-4)
