from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines import sampling
from seatrial.engines.local import LocalModel

PROMPTS = ["hello", "what is the time, my good friend", "time there", "good"]
READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__", "equal"}


class Waits(TorchFunctionMode):
    """Counts the calls at which Python would wait for a GPU: reading a value, and copying one from the host."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, given=(), named=None):
        name = function.__name__
        indices = given[1] if name == "__getitem__" and isinstance(given[1], tuple) else given[1:2]
        is_masked = name == "__getitem__" and any(getattr(each, "dtype", None) is torch.bool for each in indices)
        if name in READS or is_masked or (name in ("tensor", "as_tensor") and "device" in (named or {})):
            self.counts[name] += 1
        return function(*given, **named or {})


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer(["hello there my good friend"], 270)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(sampling, "_runs_ahead", lambda *_: True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("drawing", [{}, {"temperature": 1.0, "top_p": 0.9}])
def test_python_waits_for_the_device_only_between_runs_of_tokens(tokenizer, as_on_a_gpu, family, drawing):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8, "sliding_window": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": len(tokenizer)}
    model = LocalModel(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **heads)), tokenizer)
    model.end_tokens = []

    def waits(tokens):
        with Waits() as counted:
            model.reply(PROMPTS, max_tokens=tokens, **drawing)
        return counted.counts.total()

    assert waits(8) - waits(2) >= 6  # The counter sees the look that a CPU takes at every token.
    as_on_a_gpu()
    assert waits(8) == waits(2)
    assert waits(48) - waits(8) == 2 * 5  # At each look, the tokens and their log-probabilities.


@pytest.mark.parametrize("drawing", [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.8}])
def test_looking_seldom_changes_no_reply(tokenizer, as_on_a_gpu, drawing):
    model = tiny_chat_model(tokenizer, layers=1, width=16)
    model.end_tokens = list(range(0, len(tokenizer), 11))
    prompts = [f"{prompt} {number}" * (number % 3 + 1) for number, prompt in enumerate(PROMPTS * 6)]
    expected = model.reply(prompts, max_tokens=21, **drawing)
    assert not drawing or {reply.cut for reply in expected} == {True, False}
    as_on_a_gpu()
    for ours, theirs in zip(model.reply(prompts, max_tokens=21, **drawing), expected, strict=True):
        assert (ours.tokens, ours.cut) == (theirs.tokens, theirs.cut)
        assert ours.log_probability == pytest.approx(theirs.log_probability, abs=1e-4)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
def test_onednn_decodes_a_batch_as_the_default_blas_does(tokenizer, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), attention_bias=True, **sizes)
    model, prompts = LocalModel(AutoModelForCausalLM.from_config(config), tokenizer), [f"hi {n}" for n in range(6)]
    model.blocks[0].self_attn.o_proj.bias.data.normal_()
    expected = model.reply(prompts, max_tokens=5)
    monkeypatch.setattr("seatrial.engines.onednn._NARROWEST", 0)
    monkeypatch.setattr("seatrial.engines.onednn.suits_onednn", lambda: True)
    with mock.patch.object(torch.ops.mkldnn, "_linear_pointwise", wraps=torch.ops.mkldnn._linear_pointwise) as product:
        replies = model.reply(prompts, max_tokens=5)
    assert product.call_count >= 4 * 15
    assert [each.tokens for each in replies] == [each.tokens for each in expected]
    assert [each.log_probability for each in replies] == pytest.approx([each.log_probability for each in expected])
