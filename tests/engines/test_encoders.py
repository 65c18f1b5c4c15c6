import json

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertModel

from seatrial.core.errors import InputError
from seatrial.engines.encoders import load_sentence_encoder
from seatrial.engines.tiny import byte_tokenizer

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
