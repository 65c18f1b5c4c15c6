"""Most small models share one matrix between the embedding and the output layer, and an adapter may target either."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from seatrial.core.errors import InputError
from seatrial.engines.pretrained import load_language_model, save_language_model
from seatrial.engines.tiny import byte_tokenizer, tiny_gpt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.tensor([[3, 4, 5, 6]])


def save_adapter(folder, **settings):
    save_language_model(
        tiny_gpt("llama", layers=2, width=16, tie_word_embeddings=True), byte_tokenizer(), folder / "base"
    )
    torch.manual_seed(0)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), LoraConfig(r=2, **settings))
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    tuned.save_pretrained(folder / "adapter")
    return str(folder / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [3, 4]},
    ],
    ids=str,
)
def test_the_merged_model_and_its_saved_copy_give_pefts_logits(tmp_path, settings):
    adapter = save_adapter(tmp_path, **settings)
    due = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)(TOKENS).logits
    model, tokenizer = load_language_model(adapter, "cpu")
    save_language_model(model, tokenizer, tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(each(TOKENS).logits, due, rtol=0, atol=1e-4)


def test_an_adapter_that_repeats_layers_is_refused(tmp_path):
    with pytest.raises(InputError, match="repeats layers"):
        load_language_model(save_adapter(tmp_path, layer_replication=[[0, 2], [1, 2]]), "cpu")
