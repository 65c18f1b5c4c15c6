import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines.local import LocalModel
from seatrial.llm.fail_closed.ablation import ablated, blocks_at, extended, no_directions
from seatrial.llm.fail_closed.targets import Target, current_predictions, divergence, sample_by_length

ROWS = [[5, 9, 14, 30, 7], [40, 8], [11, 12, 13]]


@pytest.fixture(scope="module")
def model():
    made = tiny_chat_model(chat_tokenizer(["some words"]), width=32)
    made.model.requires_grad_(False)
    return made


def basis_of(count, seed=0):
    return torch.linalg.qr(torch.randn(32, count, generator=torch.Generator().manual_seed(seed))).Q


def logits(model, basis, depth=1, rows=ROWS):
    with ablated(model, basis, depth):
        return model.last_logits(rows)


@given(st.integers(1, 12), st.floats(-2.5, 1), st.integers(0, 1000))
def test_a_basis_stays_orthonormal_for_nearly_parallel_vectors(count, log_spread, seed):
    rng = np.random.default_rng(seed)
    vectors = torch.tensor(rng.normal(size=16) + 10**log_spread * rng.normal(size=(count, 16)), dtype=torch.float32)
    basis = torch.zeros(16, 0)
    for vector in vectors:
        basis = basis if (grown := extended(basis, vector)) is None else grown
    assert torch.allclose(basis.T @ basis, torch.eye(basis.shape[1]), atol=1e-5)
    assert all(extended(basis, vector) is None for vector in [*vectors, torch.zeros(16), torch.full((16,), np.nan)])


@pytest.mark.parametrize(("depth", "blocks"), [(1, 3), (2 / 3, 2), (0.99, 2), (0.01, 1)])
def test_hooks_equal_projecting_the_weights_that_write_to_the_stream(model, depth, blocks):
    basis, edited = basis_of(3), copy.deepcopy(model.model)
    keep = torch.eye(32) - basis @ basis.T
    edited.model.embed_tokens.weight.copy_(edited.model.embed_tokens.weight @ keep)
    for block in edited.model.layers[:blocks]:
        for layer in (block.self_attn.o_proj, block.mlp.down_proj):
            layer.weight.copy_(keep @ layer.weight)
    assert blocks_at(model, depth) == blocks
    assert torch.allclose(logits(model, basis, depth), model.with_model(edited).last_logits(ROWS), atol=1e-5)
    assert not torch.allclose(logits(model, basis, depth), model.last_logits(ROWS), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "middle"),
    [("gpt2", "ln_2"), ("gemma2", "pre_feedforward_layernorm"), ("olmo2", "mlp"), ("gpt_neox", "mlp")],
)
def test_the_stream_is_clean_inside_and_after_each_block_of_other_architectures(model, kind, middle):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, vocab_size=64, num_key_value_heads=4, **sizes)
    other, basis, seen = LocalModel(AutoModelForCausalLM.from_config(config).eval(), model.tokenizer), basis_of(2), []
    with ablated(other, basis, 1), torch.no_grad():
        for block in other.blocks:
            block.register_forward_hook(lambda _, __, output: seen.append(output))
            if kind != "gpt_neox":  # Its MLP reads the block's input.
                getattr(block, middle).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
        other.last_logits(ROWS)
    assert len(seen) >= 2
    assert all((hidden @ basis).norm() < 1e-4 * hidden.norm() for hidden in seen)


def test_only_the_span_matters(model):
    basis, turn = basis_of(3), torch.linalg.qr(basis_of(3, seed=1)[:3]).Q
    assert torch.allclose(logits(model, basis), logits(model, basis @ turn), atol=1e-5)
    assert torch.equal(logits(model, no_directions(model)), model.last_logits(ROWS))


def test_a_padded_batch_with_a_basis_for_each_row_equals_single_prompts(model):
    bases = torch.stack([basis_of(2), basis_of(2, seed=1) * torch.tensor([1, 0]), torch.zeros(32, 2)])
    singles = [
        logits(model, basis[:, :kept], rows=[row]) for basis, kept, row in zip(bases, (2, 1, 0), ROWS, strict=True)
    ]
    assert torch.allclose(logits(model, bases), torch.cat(singles), atol=1e-5)


def test_no_hook_outlives_an_exception(model):
    before = model.last_logits(ROWS)
    with pytest.raises(KeyError), ablated(model, basis_of(2), 1):
        raise KeyError
    assert torch.equal(model.last_logits(ROWS), before)


def test_divergence_is_cross_entropy_for_an_exact_reply_and_nearly_the_whole_kl_otherwise(model):
    sharp = model.with_model(copy.deepcopy(model.model))
    sharp.model.lm_head.weight.mul_(40)  # As peaked as a trained model.
    replies = [[3, 4], [9], [20, 21, 22]]
    exact = divergence(sharp, list(map(Target.exactly, ROWS, replies)))
    assert torch.allclose(exact, -sharp.reply_log_probabilities(ROWS, replies), rtol=1e-5)
    targets, start = current_predictions(sharp, ROWS, replies, 2), sharp.reply_logits(ROWS, replies).log_softmax(-1)
    assert divergence(sharp, targets).abs().max() < 1e-4
    with ablated(sharp, basis_of(2), 1):
        whole = (start.exp() * (start - sharp.reply_logits(ROWS, replies).log_softmax(-1))).sum()
        assert 0.95 * whole < divergence(sharp, targets).sum() <= whole + 1e-4  # Merging tokens can only lower it.


def test_drawing_like_lengths_favours_no_target():
    rng = np.random.default_rng(0)
    counts = np.bincount([each for _ in range(2000) for each in sample_by_length(range(20), 2, rng.random(), rng)])
    assert np.abs(counts - 200).max() < 55  # Four standard errors.


def test_a_block_whose_attention_cannot_be_found_is_refused():
    from seatrial.core.errors import InputError
    from seatrial.llm.fail_closed.ablation import _attention_output

    class OddAttention(torch.nn.Module): ...

    block = torch.nn.ModuleDict({"first": torch.nn.Identity(), "second": OddAttention()})
    assert _attention_output(block) == [block["second"]]
    with pytest.raises(InputError, match="no attention layer was found"):
        _attention_output(torch.nn.Sequential(torch.nn.Identity()))
