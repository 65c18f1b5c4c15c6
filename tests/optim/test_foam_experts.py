"""Stacks of experts: each is a matrix of its own."""

import pytest
import torch
from torch import nn

from seatrial.optim import FOAM, state_bytes, treatments


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def moved(gradients, treatment):
    weight = nn.Parameter(torch.ones_like(gradients[0]))
    optimizer = FOAM([{"params": [weight], "treatment": treatment}], lr=0.1, max_block=4, refresh_every=3)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("batch", [1, 400, 10_000], ids=["one by one", "in pairs", "at once"])
@pytest.mark.parametrize(("stacked", "alone"), [("experts", "foam"), ("transposed_experts", "transposed")])
def test_each_expert_moves_as_it_would_alone(stacked, alone, batch, monkeypatch):
    monkeypatch.setattr("seatrial.optim.steps._BATCH_ON_CPU", batch)
    gradients = normal(13, 3, 5, 7) * torch.tensor([1.0, 1e3, 1e-3])[:, None, None]
    gradients[:4, 1] = 0  # No token has reached this expert yet.
    expected = torch.stack([moved(each, alone) for each in gradients.unbind(1)])
    torch.testing.assert_close(moved(gradients, stacked), expected, atol=1e-9, rtol=0)


def mixture(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "head_dim": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes, **heads, bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(torch.arange(32)[None], labels=torch.arange(32)[None], use_cache=False).loss).backward()
        optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    ("kind", "treatment"),
    [("mixtral", "experts"), ("gpt_oss", "transposed_experts"), ("llama4_text", "transposed_experts")],
)
def test_transformers_experts_get_a_basis_for_their_inputs(kind, treatment):
    model = mixture(kind)
    stacks = {name: weight for name, weight in model.named_parameters() if weight.ndim == 3}
    assert [treatments(model)[name] for name in stacks] == [treatment] * 2
    optimizer = FOAM(model, lr=0.03)
    assert train(model, optimizer, 15) < 2  # It starts at ln 32 = 3.5.
    assert [optimizer.state[weight]["basis"].shape for weight in stacks.values()] == [(3, 1, 8, 8), (3, 1, 6, 6)]
    held = [each for state in optimizer.state.values() for each in state.values() if getattr(each, "ndim", 0)]
    assert sum(each.nbytes for each in held) == state_bytes(model)


def test_convolutions_are_not_taken_for_experts():
    class ConvolutionExperts(nn.Conv1d):
        num_experts = 4

    assert treatments(ConvolutionExperts(4, 4, 3))["weight"] == treatments(nn.Conv1d(64, 2, 64))["weight"] == "foam"
    bare = [torch.empty(shape, device="meta") for shape in ((512, 80, 31), (256, 1, 251), (1, 197, 768), (8, 64, 96))]
    assert FOAM(bare).param_groups[0]["treatments"] == ["foam", "adamw", "adamw", "experts"]


def test_a_run_of_format_1_keeps_its_experts_with_adamw():
    model, resumed = mixture("mixtral"), mixture("mixtral")
    then = FOAM(model, max_block=2048, refresh_every=10, flatten=False)
    (group,) = then.param_groups
    group["treatments"] = [each.replace("experts", "adamw") for each in group["treatments"]]
    train(model, then, 3)
    stored = then.state_dict()
    stored["param_groups"][0]["format"] = "seatrial.foam/1"
    del stored["param_groups"][0]["flatten"]
    stored["state"] = {
        key: {name: each for name, each in state.items() if name != "skipped"} for key, state in stored["state"].items()
    }
    resumed.load_state_dict(model.state_dict())
    (now := FOAM(resumed)).load_state_dict(stored)
    train(model, then, 3)
    train(resumed, now, 3)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), atol=0, rtol=0)
