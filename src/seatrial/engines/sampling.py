"""Generating tokens. Each row draws from its own seed, and a row that has ended leaves the batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.engines.prefixes import Prefixes


def generate(
    model: Any,
    inputs: Mapping[str, Tensor],
    end_tokens: Sequence[int],
    max_tokens: int,
    temperature: float,
    top_p: float,
    seeds: Sequence[int],
    prefixes: Prefixes | None = None,
) -> list[tuple[list[int], float]]:
    """Each row's new tokens and their log-probability. The model's own generation settings play no part.

    `inputs` are the `input_ids`, `attention_mask` and `position_ids` of a left-padded batch.
    """
    if max_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
        raise InputError("max_tokens must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")
    ids, mask, places = (inputs[name] for name in ("input_ids", "attention_mask", "position_ids"))
    draws = torch.tensor(np.array([np.random.default_rng(seed).random(max_tokens, np.float32) for seed in seeds]))
    tokens: list[list[int]] = [[] for _ in seeds]
    totals, live = np.zeros(len(seeds)), np.arange(len(seeds))
    cache, known = prefixes.recall(inputs) if prefixes else (None, 0)
    # A model without attention, such as Mamba, wants no mask once it has read the padding, and misreads one.
    is_recurrent = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) == {"linear_attention"}
    for step in range(max_tokens):
        unread = slice(known, None) if cache is None or step == 0 else slice(-1, None)
        output = model(
            input_ids=ids[:, unread],
            attention_mask=None if is_recurrent and cache is not None else mask,
            position_ids=places[:, unread],
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        # A model without a key-value cache reads the whole row again.
        cache, logits = getattr(output, "cache", None), output.logits[:, -1].float()
        if prefixes and step == 0:
            prefixes.keep(inputs, cache)
        chosen = _draw(logits / temperature, top_p, draws[live, step]) if temperature else logits.argmax(-1)
        totals[live] += (logits.gather(1, chosen[:, None])[:, 0] - logits.logsumexp(-1)).cpu().numpy()
        for row, token in zip(live, chosen.tolist(), strict=True):
            tokens[row].append(token)
        going = [place for place, row in enumerate(live) if tokens[row][-1] not in end_tokens]
        if not going:
            break
        ids = torch.cat([ids, chosen[:, None]], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
        places = torch.cat([places, places[:, -1:] + 1], 1)
        if len(going) < len(live):
            kept = torch.tensor(going, device=ids.device)
            ids, mask, places, live = ids[kept], mask[kept], places[kept], live[going]
            if cache is not None:
                cache.reorder_cache(kept)
    return list(zip(tokens, totals.tolist(), strict=True))


def _draw(logits: Tensor, top_p: float, uniform: Tensor) -> Tensor:
    """Invert each row's distribution at its own uniform number."""
    chances = logits.softmax(-1)
    if top_p < 1:
        chances = chances * (chances >= _nucleus_floor(chances, top_p))
    running = chances.cumsum(-1)
    points = uniform.to(running.device)[:, None] * running[:, -1:]
    return torch.searchsorted(running, points, right=True)[:, 0].clamp(max=chances.shape[1] - 1)


def _nucleus_floor(chances: Tensor, top_p: float) -> Tensor:
    """The least chance among the likeliest tokens that together reach `top_p`. Sorting them all is seldom needed."""
    largest = chances.topk(min(512, chances.shape[1])).values
    if (largest.sum(-1) < top_p).any():
        largest = chances.sort(descending=True).values
    last = (largest.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=largest.shape[1] - 1)
    return largest.gather(1, last)
