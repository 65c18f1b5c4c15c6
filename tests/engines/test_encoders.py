import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from transformers import BertConfig, BertModel

from seatrial.core.errors import InputError
from seatrial.engines.encoders import load_sentence_encoder
from seatrial.engines.tiny import byte_tokenizer
from seatrial.federated.routing import Router

TEXTS = ["short", "a much longer text than the first", "x" * 500]


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    made = BertModel(BertConfig(vocab_size=300, **sizes)).eval()
    made.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 40}))
    return made


@pytest.mark.parametrize("first_token", [False, True])
def test_a_padded_batch_equals_pooling_each_text_alone(model, tmp_path, first_token):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_cls_token": first_token}))
    encode = load_sentence_encoder(str(tmp_path), "cpu", dtype="float32")
    for text, vector in zip(TEXTS, encode(TEXTS), strict=True):
        states = model(torch.tensor([byte_tokenizer()(text)["input_ids"][:40]])).last_hidden_state[0].detach().numpy()
        pooled = states[0] if first_token else states.mean(axis=0)
        assert vector == pytest.approx(pooled / np.linalg.norm(pooled), abs=1e-5)
    assert encode([]).shape == (0, 16)
    assert np.isfinite(encode(["", "\ud800"])).all()


def test_pickled_weights_are_not_opened(model, tmp_path):
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="no safetensors"):
        load_sentence_encoder(str(tmp_path))


def write(path, settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(settings))


def with_modules(folder, *kinds):
    paths = ["", *(f"{place}_{kind}" for place, kind in enumerate(kinds, 1))]
    modules = zip(("Transformer", *kinds), paths, strict=True)
    write(
        folder / "modules.json", [{"type": f"sentence_transformers.models.{kind}", "path": at} for kind, at in modules]
    )


def states_of(model, text):
    return model(torch.tensor([byte_tokenizer()(text)["input_ids"][:40]])).last_hidden_state[0].detach().numpy()


@pytest.mark.parametrize("settings", [{"pooling_mode": "lasttoken"}, {"pooling_mode_lasttoken": True}])
def test_the_pooling_is_the_models_own_in_either_spelling(model, tmp_path, settings):
    with_modules(tmp_path, "Pooling", "Normalize")
    write(tmp_path / "1_Pooling" / "config.json", settings)
    last = np.array([states_of(model, text)[-1] for text in TEXTS])
    vectors = load_sentence_encoder(str(tmp_path), "cpu", dtype="float32")(TEXTS)
    assert vectors == pytest.approx(last / np.linalg.norm(last, axis=1, keepdims=True), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "message"), [("LSTM", "modules are .* LSTM"), ("Dense", "2_Dense holds no safetensors")]
)
def test_a_module_that_cannot_be_run_is_not_skipped(model, tmp_path, kind, message):
    with_modules(tmp_path, "Pooling", kind)
    write(tmp_path / f"2_{kind}" / "config.json", {})
    with pytest.raises(InputError, match=message):
        load_sentence_encoder(str(tmp_path))


@pytest.mark.slow
def test_vectors_equal_those_of_sentence_transformers(model, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    tokenizer.save_pretrained(tmp_path)
    prompted = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    cases = [([Pooling(16, mode)], {}) for mode in Pooling.POOLING_MODES] + [
        ([Pooling(16, ("max", "mean_sqrt_len_tokens")), Normalize(), Dense(32, 8), Normalize()], {}),
        ([Pooling(16), Dense(16, 8, bias=False, activation_function=None, use_residual=True)], {"truncate_dim": 4}),
        ([Pooling(16)], prompted),
        ([Pooling(16, ("cls", "weightedmean"), include_prompt=False)], prompted),
    ]
    texts = [*TEXTS, " UPPER Case ", "y" * 2000]
    for place, (modules, settings) in enumerate(cases):
        reader = Transformer(str(tmp_path), max_seq_length=(30, 512)[place % 2], do_lower_case=place % 3 == 0)
        folder = str(tmp_path / f"saved-{place}")
        SentenceTransformer(modules=[reader, *modules], device="cpu", **settings).save(folder, create_model_card=False)
        theirs = SentenceTransformer(folder, device="cpu").encode(texts, normalize_embeddings=True)
        assert load_sentence_encoder(folder, "cpu", dtype="float32")(texts) == pytest.approx(theirs, abs=1e-5), place


def test_a_router_fitted_to_mean_vectors_keeps_its_choices(model, tmp_path):
    queries = [f"{word} number {n}" for n in range(30) for word in ("zzzz", "add up")]
    rows = [(each, name, float(each.startswith("z") == (name == "a")), 1.0) for each in queries for name in "ab"]
    log = pd.DataFrame(rows, columns=["query", "model", "quality", "cost"])
    with_modules(tmp_path, "Pooling")
    write(tmp_path / "1_Pooling" / "config.json", {"pooling_mode": "max"})
    # As released: mean pooling whatever the files say, and the encoder's bare name in the header.
    fitted = Router(embedding=f"plain-pooling:{tmp_path}", components=4).fit(log)
    (tmp_path / "router").write_bytes(content := fitted.to_bytes())
    with safe_open(tmp_path / "router", "np") as file:
        assert json.loads(file.metadata()["seatrial"])["settings"]["embedding"] == str(tmp_path)
    mean = states_of(model, TEXTS[1]).mean(axis=0)
    plain = load_sentence_encoder(str(tmp_path), "cpu", dtype="float32", plain_pooling=True)
    assert plain(TEXTS)[1] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)

    expected = fitted.estimate(queries)[0]
    assert Router.from_bytes(content).estimate(queries)[0] == pytest.approx(expected)
    assert Router.from_bytes(content).set_params(embedding=f"{tmp_path}/").estimate(queries)[0] == pytest.approx(
        expected
    )
    fresh = Router(embedding=str(tmp_path), components=4).fit(log)
    assert fresh.estimate(queries)[0] != pytest.approx(expected)
    assert Router.from_bytes(fresh.to_bytes()).estimate(queries)[0] == pytest.approx(fresh.estimate(queries)[0])
