"""A chat model small enough to train in seconds, for demos, examples and tests."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seatrial.core.chat import Example, as_messages
from seatrial.engines.local import LocalModel
from seatrial.engines.tiny import tiny_gpt
from seatrial.engines.training import TrainingConfig, train
from seatrial.engines.tuning import completion_loss

_END, _ROLES = "<|end|>", ("<|system|>", "<|user|>", "<|assistant|>")
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chat_tokenizer(texts: Iterable[str], size: int = 2000) -> Any:
    """A tokenizer with a chat template. The common words of `texts` are single tokens, and it reads any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[_END, *_ROLES], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE)


def tiny_chat_model(
    tokenizer: Any, *, layers: int = 3, width: int = 64, heads: int = 4, context: int = 512, seed: int = 0
) -> LocalModel:
    """An untrained Llama whose output layer is not tied to its embedding."""
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = tiny_gpt("llama", layers=layers, width=width, heads=heads, context=context, seed=seed, **tokens)
    return LocalModel(model, tokenizer, name="the tiny model", batch_size=256)


def teach(
    model: LocalModel,
    examples: Sequence[Example],
    *,
    steps: int,
    batch_size: int = 32,
    rate: float = 3e-3,
    seed: int = 0,
) -> list[float]:
    """Train the weights that require gradients on the completions, without a `Trainer`'s cost for each step."""
    config = TrainingConfig(
        steps=steps,
        learning_rate=rate,
        betas=(0.9, 0.95),
        weight_decay=0.01,
        warmup_ratio=0.05,
        decay_ratio=0.4,
        seed=seed,
    )
    batches = [np.random.default_rng([seed, step]).integers(len(examples), size=batch_size) for step in range(steps)]
    return train(model.model, config, completion_loss(model, examples, batches), label="Training a tiny model").losses


def trained_chat_model(
    examples: Sequence[Example],
    *,
    steps: int,
    batch_size: int = 32,
    texts: Iterable[str] = (),
    seed: int = 0,
    **sizes: int,
) -> LocalModel:
    """A `tiny_chat_model` taught the `examples`. Its tokenizer also learns the words of `texts`."""
    turns = [turn["content"] for each in examples for turn in as_messages(each.prompt)]
    tokenizer = chat_tokenizer([*turns, *(each.completion for each in examples), *texts])
    model = tiny_chat_model(tokenizer, seed=seed, **sizes)
    teach(model, examples, steps=steps, batch_size=batch_size, seed=seed)
    return model
