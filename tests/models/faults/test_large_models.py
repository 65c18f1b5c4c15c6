"""What hardening needs at size: adapters, quantized and offloaded weights, activation checkpointing and shards."""

import copy
import json
from typing import get_args

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.core.errors import InputError
from seatrial.core.progress import listening
from seatrial.engines import training_memory
from seatrial.engines.pretrained import load_language_model, save_language_model
from seatrial.engines.tiny import byte_tokenizer
from seatrial.models.faults import Faults, Injector, harden, harden_and_measure, losses, measure
from seatrial.models.faults.adapters import adapter_for
from seatrial.models.faults.objectives import Objective
from seatrial.models.faults.sites import find_sites

TOKENS = torch.randint(256, (200,), generator=torch.Generator().manual_seed(0))
FAULTS = Faults(rate=0.2)
SIZES = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
BRIEFLY = {"steps": 2, "batch_size": 3, "context": 20}
ONE_LOOK = {"sweep": [], "site_windows": 0, "windows": 4, "keep_worse": True}


def build(family="llama", dtype=torch.float32):
    torch.manual_seed(0)
    more = EXPERTS | {"shared_expert_intermediate_size": 16} if family == "qwen2_moe" else {}
    config = AutoConfig.for_model(family, **SIZES, **more, intermediate_size=64, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_adapter(model):
    adapter = adapter_for(model, 4)
    adapter.init_lora_weights = False
    return get_peft_model(model, adapter).eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe"])
@pytest.mark.parametrize("checksums", [None, "strip"])
def test_a_model_with_an_adapter_fails_as_the_merged_one_does(family, checksums):
    adapted = with_adapter(build(family))
    merged = copy.deepcopy(adapted).merge_and_unload()
    ours, due = (measure(each, TOKENS, FAULTS, context=20, checksums=checksums) for each in (adapted, merged))
    assert (ours.hits, ours.false_alarms) == (due.hits, 0)
    assert ours.faulty_losses == pytest.approx(due.faulty_losses, abs=1e-3)
    assert [site.name for site in find_sites(adapted)] == [site.name for site in find_sites(merged)]


@pytest.mark.parametrize("objective", get_args(Objective))
def test_activation_checkpointing_changes_no_weight(objective):
    models = [build("gpt2"), build("gpt2")]
    for model, saves_memory in zip(models, (False, True), strict=True):
        harden(model, TOKENS, FAULTS, objective=objective, activation_checkpointing=saves_memory, **BRIEFLY)
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)


def test_checkpointed_experts_meet_the_same_faults_under_an_adapter_in_bfloat16():
    how = BRIEFLY | {"precision": "bfloat16", "micro_batch": 2}
    plain, saving = (
        harden(with_adapter(build("qwen2_moe", torch.bfloat16)), TOKENS, FAULTS, activation_checkpointing=each, **how)
        for each in (False, True)
    )
    assert saving == plain


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_model_s_own_checkpointing_meets_the_same_faults(reentrant):
    class Block(nn.Sequential):
        def forward(self, states):
            return checkpoint(super().forward, states, use_reentrant=reentrant)

    def trained(kind):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(256, 32), kind(nn.Linear(32, 32), nn.Tanh()), nn.Linear(32, 256))
        harden(model, TOKENS, FAULTS, **BRIEFLY, activation_checkpointing=reentrant is None)
        return model.state_dict()

    torch.testing.assert_close(trained(nn.Sequential if reentrant is None else Block), trained(nn.Sequential))


def test_slicing_the_logits_changes_no_loss(monkeypatch):
    whole = harden(build(), TOKENS, FAULTS, **BRIEFLY).losses
    monkeypatch.setitem(losses._LOGITS_AT_ONCE, "cpu", 7 * 257)
    assert harden(build(), TOKENS, FAULTS, **BRIEFLY).losses == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize(("objective", "dtype"), [("distill", torch.float32), ("output-kl", torch.bfloat16)])
def test_an_adapter_is_all_that_is_checkpointed_and_ends_merged_as_measured(objective, dtype, tmp_path):
    model, how = build(dtype=dtype), BRIEFLY | ONE_LOOK | {"checksums": "strip", "compare": ["saf"], "probe": True}
    names = list(model.state_dict())
    hardening = harden_and_measure(
        model, TOKENS[:100], TOKENS[100:], FAULTS, objective=objective, lora_rank=2, checkpoint_folder=tmp_path, **how
    )
    again = measure(model, TOKENS[100:], FAULTS, checksums="strip", context=20, windows=4, batch_size=3)
    assert again.degradation == hardening.after.damage.degradation != hardening.before.damage.degradation
    assert list(model.state_dict()) == names
    assert {min(each.shape) for file in hardening.checkpoints for each in load_file(file).values()} == {2}


def test_passes_that_will_not_fit_are_refused_before_anything_is_measured(monkeypatch):
    monkeypatch.setattr(training_memory, "own_free_memory", lambda _: 5_000_000)
    model, stages, how = build(), [], BRIEFLY | ONE_LOOK | {"batch_size": 64, "lora_rank": 2}
    with listening(lambda *stage: stages.append(stage)), pytest.raises(InputError, match="micro_batch"):
        harden_and_measure(model, TOKENS[:100], TOKENS[100:], FAULTS, **how)
    assert not stages
    assert harden_and_measure(model, TOKENS[:100], TOKENS[100:], FAULTS, **how | {"batch_size": 2}).is_kept


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_a_quantized_model_fails_is_checked_and_hardens(quantize, tmp_path):
    pytest.importorskip("bitsandbytes")
    save_language_model(build(), byte_tokenizer(), tmp_path / "base")
    model, tokenizer = load_language_model(str(tmp_path / "base"), quantize=quantize)
    layer, inputs = model.model.layers[0].mlp.up_proj, torch.randn(2, 16, 64)
    with torch.no_grad(), Injector(layer, Faults(rate=1)):
        assert not layer(inputs).any()
    flips = measure(model, TOKENS, Faults(rate=0.5, kind="bitflip"), context=20, checksums="recompute")
    assert (flips.false_alarms, flips.nonfinite_windows, flips.alarms > 0) == (0, 0, True)
    how = BRIEFLY | ONE_LOOK | {"lora_rank": 2, "activation_checkpointing": True}
    hardening = harden_and_measure(model, TOKENS[:100], TOKENS[100:], FAULTS, **how)
    assert hardening.after.damage.hits == hardening.before.damage.hits
    save_language_model(model, tokenizer, tmp_path / "hardened")
    saved = load_language_model(str(tmp_path / "hardened"), quantize=quantize)[0]
    again = measure(saved, TOKENS[100:], FAULTS, context=20, windows=4, batch_size=3)
    assert again.faulty_losses == pytest.approx(hardening.after.damage.faulty_losses, abs=1e-5)


def test_offloaded_layers_fail_and_are_checked_as_resident_ones_are():
    from accelerate import cpu_offload

    model, how = build("gpt2"), {"context": 20, "windows": 3, "checksums": "tile"}
    due = measure(model, TOKENS, FAULTS, **how)
    cpu_offload(model.transformer.h[1], torch.device("cpu"))
    assert measure(model, TOKENS, FAULTS, **how).faulty_losses == pytest.approx(due.faulty_losses)


@pytest.mark.slow
def test_two_processes_with_sharded_weights_give_the_losses_of_one(cli, torchrun, tmp_path):
    save_language_model(build(), byte_tokenizer(), tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(400))))
    command = ["faults", "harden", "model", "--text", "text.txt", "--context", "20", "--rate", "0.2", "--json"]
    command += ["--compare", "hidden-bounded"]
    command += ["--steps", "4", "--batch-size", "5", "--windows", "4", "--site-windows", "0", "--checksums", "strip"]
    saving = ["--shard", "--micro-batch", "2", "--activation-checkpointing"]
    two = json.loads(torchrun("-m", "seatrial", *command, *saving, "--out", "two"))
    one = cli(*command, "--out", "one").json
    curves = [each["figures"][-1]["series"][0]["y"] for each in (one, two)]
    assert (len(curves[0]), curves[1]) == (4, pytest.approx(curves[0], rel=1e-4))
    rows = [{row[0]: row[1] for row in each["tables"]["objectives"]["rows"]} for each in (one, two)]
    assert rows[1] == pytest.approx(rows[0], rel=1e-3)
    saved = (load_file(tmp_path / each / "model" / "model.safetensors") for each in ("one", "two"))
    torch.testing.assert_close(*saved, atol=1e-3, rtol=0)
