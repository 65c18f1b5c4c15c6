"""The one builder of language models that are small enough to train on the spot, and a tokenizer over bytes."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from seatrial.engines.devices import seeded

END = 256
"""The one token that is not a byte."""


def byte_tokens(text: str) -> Tensor:
    """The tokens that `byte_tokenizer` gives.

    >>> byte_tokens("aé").tolist()
    [97, 195, 169]
    """
    return torch.from_numpy(np.frombuffer(bytearray(text.encode()), np.uint8))


def byte_tokenizer() -> Any:
    """A Transformers tokenizer whose tokens are the bytes of UTF-8, so that it reads any text."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(END)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def tiny_gpt(
    architecture: Literal["gpt2", "llama"] = "gpt2",
    *,
    layers: int = 3,
    width: int = 64,
    heads: int = 4,
    context: int = 32,
    seed: int = 0,
    **overrides: Any,
) -> Any:
    """An untrained causal model without dropout, over bytes unless `overrides` of its Transformers config say else."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    tokens = {"max_position_embeddings": context, "vocab_size": END + 1, "bos_token_id": None, "eos_token_id": END}
    layout: dict[str, dict[str, Any]] = {
        "gpt2": {"activation_function": "gelu", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "llama": {"intermediate_size": 2 * width, "tie_word_embeddings": False},
    }
    config = AutoConfig.for_model(architecture, **(sizes | tokens | layout[architecture] | overrides))
    with seeded(seed):
        return AutoModelForCausalLM.from_config(config).eval()
