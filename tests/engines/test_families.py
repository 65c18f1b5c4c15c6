"""Tiny random models of current families, through all that seatrial does with a model."""

import copy
import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from seatrial.core.chat import Example, Pair
from seatrial.datasets.tiny_chat import chat_tokenizer
from seatrial.engines import tuning
from seatrial.engines.local import LocalModel
from seatrial.engines.pretrained import save_language_model
from seatrial.engines.training import TrainingConfig

PROMPTS = ["hello", "what is the time my good friend, hello there and more words", "time there"]
VOCABULARY, WIDTH = 320, 32
# Each family takes the sizes that its config knows.
SIZES = {
    "vocab_size": VOCABULARY,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["head_dim", "global_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_chunk_size"], 8),
    **dict.fromkeys(["num_attention_heads", "linear_num_value_heads", "laurel_rank"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["pad_token_id", "eos_token_id", "bos_token_id", "num_kv_shared_layers"], 0),
}
OWN_SIZES = {
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 16}
    | dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "head_dim"], 8),
    "gemma3n_text": {"num_hidden_layers": 5, "activation_sparsity_pattern": [0.0] * 5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "out_hidden_size": WIDTH}
VISION |= {"num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2, "num_heads": 2}
VISION |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
# As the hub ships them: a vision tower beside a language model of this type.
WITH_TOWERS = {"gemma3": "gemma3_text", "llama4": "llama4_text", "mistral3": "mistral", "qwen3_5": "qwen3_5_text"}
TEXT = """cohere2 deepseek_v3 gemma2 gemma3n_text gemma4_text glm4_moe gpt_oss granite granitemoehybrid lfm2 llama
llama4_text mixtral olmo3 olmoe phi3 qwen2 qwen3 qwen3_5_moe_text qwen3_moe qwen3_next smollm3"""
QUICK = ("deepseek_v3", "qwen3_5")


def families(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def text_config(family):
    known = AutoConfig.for_model(family).to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in known}
    return AutoConfig.for_model(family, **sizes | OWN_SIZES.get(family, {}))


def build(family):
    torch.manual_seed(0)
    if family not in WITH_TOWERS:
        return AutoModelForCausalLM.from_config(text_config(family), dtype=torch.float32).eval()
    vision = AutoConfig.for_model(family).vision_config.to_dict()
    vision |= {name: size for name, size in VISION.items() if name in vision}
    config = AutoConfig.for_model(family, text_config=text_config(WITH_TOWERS[family]).to_dict(), vision_config=vision)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = chat_tokenizer(["hello there my good friend", "what is the time"], 300)
    tokenizer.add_tokens([f"<{number}>" for number in range(VOCABULARY - len(tokenizer))])
    return tokenizer


@torch.no_grad()
def logits(model, tokens):
    """The oracle: one row, with no padding and no cache."""
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1]


@pytest.mark.filterwarnings("error::seatrial.core.errors.SeatrialWarning")
@pytest.mark.parametrize("family", families([*TEXT.split(), *WITH_TOWERS]))
def test_a_family_loads_generates_gives_states_trains_and_saves(family, tokenizer, tmp_path):
    original = build(family)
    original.save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    model = LocalModel.load(str(base))

    for prompt, reply in zip(PROMPTS, model.reply(PROMPTS, max_tokens=10), strict=True):
        asked, written = model.encode(prompt), list(reply.tokens)
        assert written == [int(logits(original, asked + written[:n]).argmax()) for n in range(len(written))]

    repeated, drawing = [*PROMPTS, *PROMPTS[:2], PROMPTS[0]], {"max_tokens": 4, "temperature": 1.0}
    alone = [model.reply([prompt], seed=[seed], **drawing)[0].tokens for seed, prompt in enumerate(repeated)]
    assert [each.tokens for each in model.reply(repeated, seed=list(range(6)), **drawing)] == alone

    states = model.states(PROMPTS)
    assert states.shape == (len(PROMPTS), len(model.blocks), WIDTH)
    with torch.no_grad():
        hidden = original(input_ids=torch.tensor([model.encode(PROMPTS[0])]), output_hidden_states=True).hidden_states
    # Transformers gives the embeddings first, and normalises the last block's. Gemma 3n's first stream is the main one.
    theirs = [each.flatten(0, -3)[0, -1] for each in hidden[1 : len(model.blocks)]]
    np.testing.assert_allclose(states[0, :-1], theirs, atol=1e-3, rtol=1e-3)

    good, bad = ([Example(prompt, reply) for prompt in PROMPTS] for reply in ("good friend", "time"))
    margin = (model.log_probabilities(good) - model.log_probabilities(bad)).mean()
    config = TrainingConfig(steps=2, batch_size=3, learning_rate=1e-3)
    with tuning.adapted(model) as student:
        losses = tuning.dpo(student, [Pair(prompt, "good friend", "time") for prompt in PROMPTS], config)
        # The reference is the model as it starts. To a mixture's loss, TRL adds its router's.
        assert losses[0] == pytest.approx(np.log(2), abs=0.03)
        assert (student.log_probabilities(good) - student.log_probabilities(bad)).mean() > margin
    np.testing.assert_array_equal(model.states(PROMPTS), states)

    before = model.log_probabilities(good)
    with tuning.adapted(model, keep=True) as student:
        tuning.sft(student, good, config)
        taught = student.log_probabilities(good)
    assert taught.sum() > before.sum()
    save_language_model(model.model, tokenizer, saved := tmp_path / "saved")
    np.testing.assert_allclose(LocalModel.load(str(saved)).log_probabilities(good), taught, atol=2e-3)
    old, new = (load_file(each / "model.safetensors") for each in (base, saved))
    assert old.keys() == new.keys()
    old_config, new_config = (json.loads((each / "config.json").read_text()) for each in (base, saved))
    assert new_config == old_config
    if family in WITH_TOWERS:
        assert {torch.equal(old[name], new[name]) for name in old if "vis" in name} == {True}
        assert (saved / "preprocessor_config.json").is_file()


@pytest.mark.parametrize("family", families(WITH_TOWERS))
def test_an_adapter_that_was_trained_on_the_whole_model_is_merged(family, tokenizer, tmp_path):
    (original := build(family)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    tuned = get_peft_model(copy.deepcopy(original), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "adapter")
    model = LocalModel.load(str(tmp_path / "adapter"))
    tokens = model.encode(PROMPTS[1])
    assert not torch.allclose(logits(tuned, tokens), logits(original, tokens), atol=1e-3)
    torch.testing.assert_close(model.last_logits([tokens])[0], logits(tuned, tokens), atol=1e-3, rtol=1e-3)
