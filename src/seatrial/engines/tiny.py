"""Language models small enough to train on the spot, for demos, examples and tests."""

from typing import Any, Literal

import torch
from torch import Tensor

from seatrial.engines.devices import seeded
from seatrial.engines.language import random_batches
from seatrial.engines.training import DataParallelLoss, TrainingConfig, train

END = 256
"""The one token that is not a byte."""


def sample_text() -> str:
    """Some 250,000 characters of English that every Python carries: the topics of its `help`, each paragraph once."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (part for part in paragraphs if sum(map(str.isalpha, part)) > 0.7 * len(part) > 20)
    return "\n".join(dict.fromkeys(prose)) + "\n"


def sample_texts() -> tuple[str, str]:
    """`sample_text` in two: the paragraphs to train on, and every tenth one, held out."""
    paragraphs = list(enumerate(sample_text().splitlines(keepends=True)))
    return "".join(part for place, part in paragraphs if place % 10), "".join(part for _, part in paragraphs[::10])


def byte_tokens(text: str) -> Tensor:
    """The tokens that `byte_tokenizer` gives.

    >>> byte_tokens("aé").tolist()
    [97, 195, 169]
    """
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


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
    layout = {
        "gpt2": {"activation_function": "gelu", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "llama": {"intermediate_size": 2 * width, "tie_word_embeddings": False},
    }
    config = AutoConfig.for_model(architecture, **(sizes | tokens | layout[architecture] | overrides))
    with seeded(seed):
        return AutoModelForCausalLM.from_config(config).eval()


def trained_tiny_gpt(text: str, *, steps: int, batch_size: int = 16, seed: int = 0, **sizes: Any) -> Any:
    """A `tiny_gpt` trained on `text`."""
    model = tiny_gpt(seed=seed, **sizes)
    config = TrainingConfig(
        steps=steps,
        learning_rate=5e-3,
        betas=(0.9, 0.95),
        weight_decay=0.01,
        warmup_ratio=0.1,
        decay_ratio=0.4,
        seed=seed,
    )
    batches = random_batches(byte_tokens(text), model.config.n_positions, batch_size, seed)
    train(model, config, DataParallelLoss(batches), label="Training a tiny model")
    return model
