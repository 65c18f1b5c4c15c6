"""English text, and a tiny language model that is trained on it."""

from typing import Any


def make_text() -> str:
    """Some 250,000 characters of English that every Python carries: the topics of its `help`, each paragraph once."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (part for part in paragraphs if sum(map(str.isalpha, part)) > 0.7 * len(part) > 20)
    return "\n".join(dict.fromkeys(prose)) + "\n"


def make_text_split() -> tuple[str, str]:
    """`make_text` in two: the paragraphs to train on, and every tenth one, held out."""
    paragraphs = list(enumerate(make_text().splitlines(keepends=True)))
    return "".join(part for index, part in paragraphs if index % 10), "".join(part for _, part in paragraphs[::10])


def make_language_model(
    text: str, *, steps: int = 1000, batch_size: int = 16, layers: int = 2, width: int = 64, seed: int = 0
) -> tuple[Any, Any]:
    """A Transformers GPT-2 over bytes, with `layers` blocks of this `width`, and its tokenizer. Needs the llm extra.

    It is trained on `text` for `steps` steps of `batch_size` windows of 32 bytes, from `seed`.
    """
    from seatrial.engines.language import random_batches
    from seatrial.engines.tiny import byte_tokenizer, byte_tokens, tiny_gpt
    from seatrial.engines.training import DataParallelLoss, TrainingConfig, train

    model = tiny_gpt(layers=layers, width=width, seed=seed)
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
    return model, byte_tokenizer()
