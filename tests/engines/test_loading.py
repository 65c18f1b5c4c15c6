import copy
import gc
import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from seatrial.core.chat import Example
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.datasets.tiny_chat import chat_tokenizer, tiny_chat_model
from seatrial.engines import placement, sources
from seatrial.engines.devices import is_offloaded
from seatrial.engines.local import LocalModel
from seatrial.engines.memory import weight_bytes
from seatrial.engines.pretrained import save_language_model

PROMPTS = ["hello", "what is the time, my good friend"]
EXAMPLES = [Example(prompt, "good friend") for prompt in PROMPTS]
OFFLOADED = {"device_map": "auto", "max_memory": {"cpu": "200KB"}}


@pytest.fixture(scope="module")
def whole():
    return tiny_chat_model(chat_tokenizer(["hello there my good friend"], 300), layers=3)


@pytest.fixture(scope="module")
def folder(whole, tmp_path_factory):
    save_language_model(whole.model, whole.tokenizer, path := tmp_path_factory.mktemp("model"))
    return path


@pytest.fixture(scope="module")
def adapter(whole, folder, tmp_path_factory):
    """Its folder, and the model with it."""
    torch.manual_seed(0)
    tuned = get_peft_model(copy.deepcopy(whole.model), LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tuned.peft_config["default"].base_model_name_or_path = str(folder)
    tuned.save_pretrained(path := tmp_path_factory.mktemp("adapter"))
    return path, whole.with_model(tuned.eval())


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def with_config(folder, target, **changes):
    shutil.copytree(folder, target)
    (target / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return str(target)


@pytest.mark.parametrize("limit", ["1KB", "400KB"])
def test_an_offloaded_model_gives_the_whole_models_results_and_leaves_no_files(whole, folder, tmp_path, limit):
    with pytest.warns(SeatrialWarning, match="offloaded"):
        model = LocalModel.load(str(folder), device_map="auto", max_memory={"cpu": limit})
    assert is_offloaded(model.model)
    ours, theirs = ([reply.tokens for reply in each.reply(PROMPTS, max_tokens=6)] for each in (model, whole))
    assert ours == theirs
    np.testing.assert_allclose(model.states(PROMPTS), whole.states(PROMPTS), atol=1e-6)
    np.testing.assert_allclose(model.log_probabilities(EXAMPLES), whole.log_probabilities(EXAMPLES), rtol=1e-6)
    with pytest.raises(InputError, match="Training needs all weights in memory"):
        placement.require_resident(model.model, "Training")
    del model
    gc.collect()
    assert not list((tmp_path / "cache" / "seatrial").iterdir())


def test_a_device_map_offloads_only_what_does_not_fit(folder, monkeypatch):
    assert not is_offloaded(LocalModel.load(str(folder), device_map="auto").model)
    monkeypatch.setattr(placement, "free_memory", lambda _: 400_000)
    with pytest.warns(SeatrialWarning, match="offloaded"):
        LocalModel.load(str(folder), device_map="auto")


@pytest.mark.filterwarnings("ignore:Some weights are offloaded")
def test_an_adapter_works_on_an_offloaded_base(adapter):
    model = LocalModel.load(str(adapter[0]), **OFFLOADED)
    np.testing.assert_allclose(model.log_probabilities(EXAMPLES), adapter[1].log_probabilities(EXAMPLES), rtol=1e-5)


def dequantized(quantized, whole):
    """The oracle: plain linear layers with the values that the packed ones stand for."""
    from bitsandbytes.functional import dequantize_4bit

    plain = copy.deepcopy(whole.model)
    for name, layer in quantized.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            plain.get_submodule(name).weight.data = dequantize_4bit(layer.weight.data, state).float()
    return whole.with_model(plain)


def test_4_bit_layers_compute_and_pass_gradients_as_their_dequantized_weights_do(whole, folder):
    model = LocalModel.load(str(folder), quantize="4bit")
    oracle = dequantized(model.model, whole)
    assert weight_bytes(model.model) < 0.4 * weight_bytes(whole.model)
    assert not np.allclose(model.states(PROMPTS), whole.states(PROMPTS), atol=1e-4)
    np.testing.assert_allclose(model.states(PROMPTS), oracle.states(PROMPTS), atol=1e-5)
    for each in (model, oracle):  # After a pass without gradients, which bitsandbytes takes for a cue to repack.
        each.reply_log_probabilities([[5, 6]], [[7]]).sum().backward()
    torch.testing.assert_close(*(each.model.get_input_embeddings().weight.grad for each in (model, oracle)))


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantized_checkpoint_loads_as_it_was_saved(folder, tmp_path, bits):
    model = LocalModel.load(str(folder), quantize=bits)
    save_language_model(model.model, model.tokenizer, tmp_path)
    np.testing.assert_allclose(LocalModel.load(str(tmp_path)).states(PROMPTS), model.states(PROMPTS), atol=1e-6)
    with pytest.raises(InputError, match="already quantized by bitsandbytes"):
        LocalModel.load(str(tmp_path), quantize="4bit")


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_whole_weights_under_a_quantized_models_config_are_explained(folder, tmp_path, bits):
    config = shutil.copytree(folder, tmp_path / "merged") / "config.json"
    stated = {"quant_method": "bitsandbytes", f"load_in_{bits}": True}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": stated}))
    with pytest.raises(InputError, match="weights are not quantized"):
        LocalModel.load(str(config.parent))


def test_an_adapter_on_a_quantized_base_is_not_rounded_away(whole, folder, adapter):
    from peft import PeftModel

    base = dequantized(LocalModel.load(str(folder), quantize="4bit").model, whole)
    oracle = whole.with_model(PeftModel.from_pretrained(base.model, adapter[0]))
    model = LocalModel.load(str(adapter[0]), quantize="4bit")
    np.testing.assert_allclose(model.states(PROMPTS), oracle.states(PROMPTS), atol=1e-4)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "pip install gptqmodel optimum"),
        ({"quant_method": "awq", "bits": 4}, "pip install gptqmodel"),
        ({"quant_method": "compressed-tensors"}, "pip install compressed-tensors"),
        ({"quant_method": "exl2"}, "exl2, which Transformers does not read"),
        ({"group_size": 64, "bits": 4}, "a method that it does not name"),
    ],
)
def test_a_quantized_checkpoint_without_its_library_names_it(folder, tmp_path, stated, message):
    with pytest.raises(InputError, match=message):
        LocalModel.load(with_config(folder, tmp_path / "model", quantization_config=stated))


def test_quantizing_without_bitsandbytes_names_it(folder, monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        LocalModel.load(str(folder), quantize="4bit")


def write_gguf(model, path):
    """As llama.cpp's converter lays a Llama out, in Q8_0."""
    import gguf

    config, vocabulary = model.model.config, json.loads(model.tokenizer.backend_tokenizer.to_str())["model"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads := config.num_attention_heads)
    writer.add_head_count_kv(heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens := sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_types([3 if each.startswith("<|") else 1 for each in tokens])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_chat_template(model.tokenizer.chat_template)
    names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3), gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored, values = names.get_name(name, try_suffixes=[".weight"]), weight.numpy()
        if values.ndim == 2:
            writer.add_tensor(stored, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(stored, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_is_read_or_the_message_says_how_to_serve_it(whole, tmp_path, monkeypatch, capfd):
    write_gguf(whole, file := tmp_path / "tiny-Q8_0.gguf")
    model = LocalModel.load(str(file))
    assert capfd.readouterr().err == ""
    assert model.encode(PROMPTS[1]) == whole.encode(PROMPTS[1])
    np.testing.assert_allclose(model.states(PROMPTS), whole.states(PROMPTS), atol=2e-3)  # Q8_0's rounding.
    save_language_model(model.model, model.tokenizer, tmp_path / "saved")
    np.testing.assert_array_equal(LocalModel.load(str(tmp_path / "saved")).states(PROMPTS), model.states(PROMPTS))
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:300])
    with pytest.raises(InputError, match=r"llama-server -m cut\.gguf"):
        LocalModel.load(str(cut))
    with pytest.raises(InputError, match="holds several GGUF files"):
        LocalModel.load(str(tmp_path))
    monkeypatch.setattr(sources, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install gguf.*llama-server"):
        LocalModel.load(str(file))


LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "dtype": "bfloat16"}


def test_a_model_that_cannot_fit_is_refused_from_its_config_with_what_would(folder, tmp_path, monkeypatch):
    name = with_config(folder, tmp_path / "model", **LLAMA_8B)
    monkeypatch.setattr(placement, "free_memory", lambda _: 23 * 10**9)
    with pytest.raises(InputError) as caught:
        LocalModel.load(name)
    # Llama 3 8B has 8.03 billion parameters.
    for part in ("32.1 GB for the weights", "23.0 GB free", "dtype='bfloat16' (16.1 GB)", "quantize='4bit'"):
        assert part in str(caught.value)
    with pytest.raises(InputError) as caught:
        LocalModel.load(name, max_memory={"cpu": "4GB"})
    assert "bfloat16" not in str(caught.value)
    assert "device_map='auto'" in str(caught.value)


def test_a_3b_model_fits_23_gb_under_the_defaults(monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda _: 20 * 10**9)
    sized = placement.Placement()._require_fit
    arguments = AutoModelForCausalLM, AutoConfig.for_model("smollm3"), torch.device("cpu"), torch.float32
    sized(*arguments, sources.Source("", "SmolLM3"))
    monkeypatch.setattr(placement, "free_memory", lambda _: 12 * 10**9)
    with pytest.raises(InputError, match=r"12\.3 GB for the weights"):
        sized(*arguments, sources.Source("", "SmolLM3"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"revision": "v2"}, "is on the disk, so it has no revision"),
        ({"device_map": "balance"}, 'Did you mean "balanced"'),
        ({"quantize": "3bit"}, "unknown `quantize`"),
        ({"max_memory": {"cpu": "much"}}, "a size such as 20GB"),
        ({"device_map": "auto", "device": "cpu", "max_memory": {"0": "1GB"}}, "which this run does not use"),
    ],
)
def test_wrong_loading_arguments_are_refused(folder, arguments, message):
    with pytest.raises(InputError, match=message):
        LocalModel.load(str(folder), **arguments)
