import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from seatrial.core.errors import InputError
from seatrial.engines import language
from seatrial.engines.devices import choose_device, choose_dtype, map_by_length
from seatrial.engines.pretrained import load_language_model, save_language_model
from seatrial.engines.tiny import byte_tokenizer, byte_tokens, tiny_gpt

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_language_model(tiny_gpt(layers=1, width=16), byte_tokenizer(), folder)
    return folder


@pytest.fixture(scope="module")
def loaded(saved):
    return load_language_model(str(saved), CPU)


@given(st.text(min_size=1))
def test_the_saved_tokenizer_gives_the_bytes_of_any_text(loaded, text):
    tokens = language.encode(loaded[1], text)
    assert tokens.tolist() == list(text.encode()) == byte_tokens(text).tolist()
    assert loaded[1].decode(tokens) == text


def test_encoding_in_pieces_loses_nothing(loaded, monkeypatch):
    monkeypatch.setattr(language, "_PIECE", 5)
    text = "some words,  spaces\n and averyveryverylongword é "
    assert language.encode(loaded[1], text).tolist() == list(text.encode())


def test_the_loss_is_that_of_transformers(loaded):
    windows = language.spread_windows(byte_tokens("a tiny text to predict " * 4), 16)
    theirs = loaded[0](windows, labels=windows).loss.item()
    assert language.held_out_losses(loaded[0], windows, 2).mean().item() == pytest.approx(theirs, rel=1e-6)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "ln_f" not in name}, folder / "model.safetensors")


def configure(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


def name_a_pickle_in_the_config(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "adapter_model.bin")
    configure(transformers_weights="adapter_model.bin")(folder)


def name_a_pickle_in_the_index(folder):
    weights = load_file((folder / "model.safetensors").rename(folder / "unused.safetensors"))
    torch.save(weights, folder / "shard.bin")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "shard.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_model_in_shards_loads(loaded, tmp_path):
    loaded[0].save_pretrained(tmp_path, max_shard_size="10KB")
    loaded[1].save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()
    torch.testing.assert_close(load_language_model(str(tmp_path), CPU)[0].state_dict(), loaded[0].state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such file or folder"),
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled ones"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot be loaded"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (name_a_pickle_in_the_config, '"adapter_model.bin". Pickled ones'),
        (name_a_pickle_in_the_index, '"shard.bin". Pickled ones'),
        (configure(attn_implementation="someone/kernel"), "code from the hub"),
        (configure(architectures=["BertForPreTraining"]), "does not predict the next token"),
        (drop_a_weight, "lacks the weights"),
        (configure(n_embd=32), "cannot be loaded"),
        (configure(architectures=["BertForMaskedLM"]), "does not predict the next token"),
        (configure(model_type="own", auto_map={"AutoConfig": "own.Config"}), "custom code"),
    ],
)
def test_a_bad_model_folder_is_explained(saved, tmp_path, damage, message):
    folder = shutil.copytree(saved, tmp_path / "model")
    damage(folder)
    with pytest.raises(InputError, match=message):
        load_language_model(str(folder), CPU)


def test_weights_that_the_config_leaves_out_are_named(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    configure(n_layer=0)(folder)
    with pytest.warns(UserWarning, match=r"no place for.*h\.0"):
        load_language_model(str(folder), CPU)


def save_adapter(saved, folder, config, tokens=None):
    from peft import get_peft_model

    model = load_language_model(str(saved), CPU)[0]
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    wrapped = get_peft_model(model, config).eval()
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("more", [{}, {"modules_to_save": ["wte", "lm_head"]}, {"trainable_token_indices": [300]}])
def test_an_adapter_with_new_tokens_and_a_config_beside_it_loads_as_it_was_trained(saved, tmp_path, more):
    from peft import LoraConfig

    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, **more)
    wrapped, ids = save_adapter(saved, tmp_path, config, tokens=320), torch.tensor([[1, 300, 7]])
    shutil.copy(saved / "config.json", tmp_path)
    torch.testing.assert_close(load_language_model(str(tmp_path), CPU)[0](ids).logits, wrapped(ids).logits)


def test_an_adapter_that_cannot_be_merged_or_whose_base_is_in_doubt_is_explained(saved, tmp_path):
    from peft import PromptTuningConfig

    save_adapter(saved, folder := tmp_path / "adapter", PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(InputError, match="PROMPT_TUNING adapter"):
        load_language_model(str(folder), CPU)
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base", "revision": "v1"}))
    with pytest.raises(InputError, match='revision "v1"'):
        load_language_model(str(folder), CPU)
    shutil.copytree(saved, folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="both a whole model and an adapter"):
        load_language_model(str(folder), CPU)


@pytest.mark.parametrize(("name", "message"), [("gpu", "unknown device"), ("cuda:99", "finds no device")])
def test_a_device_that_is_not_there_is_explained(name, message):
    with pytest.raises(InputError, match=message):
        choose_device(name)


@pytest.mark.parametrize(
    ("dtype", "loaded_as"), [("auto", torch.float32), ("saved", torch.bfloat16), ("float16", torch.float16)]
)
def test_a_16_bit_checkpoint_on_a_cpu_keeps_its_type_only_if_asked(tmp_path, dtype, loaded_as):
    save_language_model(tiny_gpt(layers=1, width=16).bfloat16(), byte_tokenizer(), tmp_path)
    assert load_language_model(str(tmp_path), "cpu", dtype)[0].dtype == loaded_as


def test_auto_is_the_saved_type_on_a_gpu():
    assert choose_dtype("auto", torch.device("cuda")) == choose_dtype("saved", CPU)


@given(st.lists(st.integers(1, 9), max_size=20))
def test_batches_keep_to_their_budget_and_outputs_come_back_in_the_rows_order(lengths):
    def forward(rows):
        assert len(rows) * max(lengths[row] for row in rows) <= 12
        return rows

    assert map_by_length(torch.nn.Identity(), forward, lengths, lambda longest: 12 // longest) == list(
        range(len(lengths))
    )
