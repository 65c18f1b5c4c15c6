import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.core.errors import InputError
from seatrial.models.faults import Faults, Injector, harden, measure
from seatrial.models.faults.reach import out_of_reach
from seatrial.models.faults.sites import find_sites
from seatrial.models.faults.tasks import Text

TOKENS = torch.randint(64, (48,), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}


# Their experts multiply by F.linear, by @ with a bias after it, and by bmm.
@pytest.fixture(params=["mixtral", "gpt_oss", "llama4_text"])
def model(request):
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, **SIZES, **HEADS, initializer_range=0.3)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def test_every_matrix_of_a_mixture_is_a_site(model):
    matrices = [name for name, each in model.model.layers.named_parameters() if each.ndim > 1 and "bias" not in name]
    assert {site.name for site in find_sites(model)} == {f"model.layers.{n.removesuffix('.weight')}" for n in matrices}
    assert out_of_reach(model, Text(TOKENS, 8)) is None


@pytest.mark.parametrize("site", ["experts.gate_up_proj", "experts.down_proj"])
def test_erasing_every_tile_of_the_experts_equals_zeroing_their_weights(model, site):
    zeroed, clean = copy.deepcopy(model), model(TOKENS[None]).logits
    next(each for name, each in zeroed.named_parameters() if name.endswith(site)).data.zero_()
    with Injector(model, Faults(rate=1, sites=f"*{site}")):
        faulty = model(TOKENS[None]).logits
    torch.testing.assert_close(faulty, zeroed(TOKENS[None]).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(faulty, clean, atol=0.01)
    assert model(TOKENS[None]).logits.equal(clean)


def test_experts_faults_do_not_depend_on_the_batch_and_checksums_undo_them(model):
    faults = Faults(rate=0.3, sites=[site.name for site in find_sites(model) if site.parameter])
    alone, together = (measure(model, TOKENS, faults, context=16, batch_size=size) for size in (1, 3))
    assert together.faulty_losses == pytest.approx(alone.faulty_losses, abs=1e-4)
    checked = measure(model, TOKENS, faults, context=16, checksums="recompute")
    assert (checked.false_alarms, checked.kl.value) == (0, pytest.approx(0, abs=1e-6))
    assert alone.kl.value > 0.01


def test_hardening_trains_the_experts_under_their_faults(model):
    faults = Faults(rate=0.3, sites="*experts*")
    for name, weight in model.named_parameters():
        weight.requires_grad_(".experts." in name)
    before = measure(model, TOKENS, faults, context=16, draws=3).kl.value
    harden(model, TOKENS, faults, objective="distill", steps=1, batch_size=2, context=16, learning_rate=1e-3)
    assert measure(model, TOKENS, faults, context=16, draws=3).kl.value != pytest.approx(before)


def test_a_product_that_cannot_be_reached_is_named():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, 192, dtype=torch.float64))

        def forward(self, states):
            return torch.einsum("bti,io->bto", states, self.table.float())[..., :8]

    model = nn.Sequential(nn.Embedding(64, 8), Hidden(), nn.Linear(8, 64))
    with pytest.raises(InputError, match=r'reach 25% .* not "1\.table"'):
        measure(model, TOKENS, context=16)
