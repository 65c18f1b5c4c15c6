"""The model and the tokens on which the optimizers compete."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seatrial.commands.foam.gpt import GPT
from seatrial.commands.foam.options import FoamOptions
from seatrial.core.errors import InputError, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.engines.devices import choose_device
from seatrial.engines.language import encode, require_windows, spread_windows
from seatrial.engines.tiny import byte_tokens

MOST_WEIGHTS = 2_000_000_000
MANY_PASSES = 10


@dataclass(frozen=True, slots=True)
class Task:
    build: Callable[[int], nn.Module]
    """A fresh model on the device, from a seed."""
    tokens: Tensor
    choosing: Tensor
    """The held-out windows that choose each optimizer's rate."""
    judging: Tensor
    """Those that give the reported losses."""
    unit: str


def prepare(options: FoamOptions) -> Task:
    device, texts = choose_device(options.device), options.read_split()
    if options.model:
        build, (tokens, held_out) = _pretrained(options.model, options.context, texts)
    else:
        build, (tokens, held_out) = _from_scratch(options, texts)
    name = shown(options.text)
    require_windows(tokens, options.context, 2, f"the training part of {name}")
    require_windows(
        held_out, options.context, 2, shown(options.held_out) if options.held_out else f"the last tenth of {name}"
    )
    passes = options.steps * options.batch_size * options.context / len(tokens)
    if passes > MANY_PASSES:
        warn(
            f"Each run reads the text {passes:,.0f} times, so the optimizer that learns fastest may overfit most. "
            "Give more text, or fewer steps."
        )
    windows = spread_windows(held_out, options.context, 2 * options.windows)
    unit = "nats/token" if options.model else "nats/byte"
    return Task(lambda seed: build(seed).to(device), tokens, windows[1::2], windows[::2], unit)


def _from_scratch(options: FoamOptions, texts: tuple[str, str]) -> tuple[Callable[[int], nn.Module], list[Tensor]]:
    weights = options.width * (12 * options.layers * options.width + options.context)
    require_within(weights, MOST_WEIGHTS, where="the small GPT", unit="weights", remedy="Lower --width or --layers.")
    parts = [byte_tokens(text) if text else torch.empty(0, dtype=torch.uint8) for text in texts]
    # The vocabulary is the bytes that occur. A table lookup keeps the corpus at one byte a token.
    occurs = sum(part.bincount(minlength=256) for part in parts) > 0
    numbers = (torch.cumsum(occurs, 0) - 1).to(torch.uint8).numpy()
    sizes = options.model_dump(include={"layers", "width", "heads", "context"})
    vocabulary = int(numbers[-1]) + 1
    return lambda seed: GPT(vocabulary, seed=seed, **sizes), [torch.from_numpy(numbers[part.numpy()]) for part in parts]


def _pretrained(name: str, context: int, texts: tuple[str, str]) -> tuple[Callable[[int], nn.Module], list[Tensor]]:
    from seatrial.engines.pretrained import load_language_model

    model, tokenizer = load_language_model(name, torch.device("cpu"), "float32")
    longest = getattr(model.config, "max_position_embeddings", None) or context
    if context > longest:
        raise InputError(f"the model reads at most {longest:,} tokens, and context is {context:,}.\nLower --context.")
    return lambda seed: deepcopy(model), [encode(tokenizer, text) for text in texts]
