"""Generating tokens. Each row draws from its own seed, and a row that has ended leaves the batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from seatrial.core.errors import InputError
from seatrial.engines.devices import is_offloaded

if TYPE_CHECKING:
    from seatrial.engines.grammars import HeldReply

LOOK_EVERY = 8
"""On a GPU, the tokens between two looks at which rows have ended. Python waits for the device only then."""


class PrefixCache:
    """The keys and values of the last batch of prompts, so that a conversation that has only grown is not read again.

    A model whose cache is more than that, such as a sliding window, keeps nothing.
    """

    def __init__(self) -> None:
        self._layers: list[tuple[Tensor, Tensor]] = []

    def keep(self, inputs: Mapping[str, Tensor], cache: Any) -> None:
        """Call it when the model has read `inputs`, a left-padded batch, and nothing after them."""
        if type(cache) is DynamicCache and all(
            type(each) is DynamicLayer and each.is_initialized for each in cache.layers
        ):
            self._tokens, self._padding = _left_aligned(inputs)
            self._layers = [(layer.keys, layer.values) for layer in cache.layers]

    def recall(self, inputs: Mapping[str, Tensor]) -> tuple[Any, int]:
        """A cache of the batch's first columns, and their number: as many as every row shares with some kept row."""
        layers, self._layers = self._layers, []
        if not layers:
            return None, 0
        tokens, padding = _left_aligned(inputs)
        width = min(tokens.shape[1], self._tokens.shape[1])
        kept = self._tokens[:, :width]
        best = [((kept == row[:width]) & (kept >= 0)).cummin(1).values.sum(1).max(0) for row in tokens]
        shared, sources = (torch.stack(each) for each in zip(*best, strict=True))
        # The last column is always read, for its logits.
        known = min(int((padding + shared).min()), tokens.shape[1] - 1)
        if known < 1:
            return None, 0
        columns = torch.arange(known, device=tokens.device) + (self._padding[sources] - padding)[:, None]
        cache = DynamicCache()
        for layer in range(len(layers)):
            parts = layers.pop(0)  # Freed a layer at a time.
            rows, at = sources.to(parts[0].device)[:, None], columns.clamp(min=0).to(parts[0].device)
            cache.update(*(part[rows, :, at].transpose(1, 2) for part in parts), layer)
        return cache, known


def _left_aligned(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The rows with -1 after their ends, and how much padding each had before it."""
    ids, padding = inputs["input_ids"], (inputs["attention_mask"] == 0).sum(1)
    columns = torch.arange(ids.shape[1], device=ids.device) + padding[:, None]
    return ids.gather(1, columns.clamp(max=ids.shape[1] - 1)).masked_fill(columns >= ids.shape[1], -1), padding


def generate(
    model: Any,
    inputs: Mapping[str, Tensor],
    end_tokens: Sequence[int],
    max_tokens: int,
    temperature: float,
    top_p: float,
    seeds: Sequence[int],
    prefix_cache: PrefixCache | None = None,
    held: Sequence["HeldReply"] = (),
) -> list[tuple[list[int], float]]:
    """Each row's new tokens and their log-probability. The model's own generation settings play no part.

    `inputs` are the `input_ids`, `attention_mask` and `position_ids` of a left-padded batch. `held` says for each row
    which tokens it may draw. The log-probability is still the model's own, over all tokens.
    """
    if max_tokens < 1 or temperature < 0 or not 0 < top_p <= 1:
        raise InputError("max_tokens must be at least 1, temperature at least 0, and top_p above 0 and at most 1.")
    ids, mask, positions = (inputs[name] for name in ("input_ids", "attention_mask", "position_ids"))
    device = ids.device
    draws = np.array([np.random.default_rng(seed).random(max_tokens, np.float32) for seed in seeds])
    uniform = torch.from_numpy(draws).to(device)
    tokens: list[list[int]] = [[] for _ in seeds]
    totals, live, padding = np.zeros(len(seeds)), np.arange(len(seeds)), (mask == 0).sum(1).cpu().numpy()
    cache, known = prefix_cache.recall(inputs) if prefix_cache else (None, 0)
    # A model without attention, such as Mamba, wants no mask once it has read the padding, and misreads one.
    is_recurrent = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) == {"linear_attention"}
    # What a held row may draw depends on its last token, so Python cannot run ahead.
    interval, scores = LOOK_EVERY if _runs_ahead(model, device) and not held else 1, []
    # Several samples of one prompt share its reading.
    rows, copies = _distinct_rows(inputs) if cache is None else (slice(None), None)
    for step in range(max_tokens):
        is_decoding = step > 0 and cache is not None
        unread = slice(-1, None) if is_decoding else slice(known, None)
        with _masks_unread() if is_decoding else nullcontext():
            output = model(
                input_ids=ids[rows, unread],
                attention_mask=None if is_decoding and (is_recurrent or not padding[live].any()) else mask[rows],
                position_ids=positions[rows, unread],
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
        # A model without a key-value cache reads the whole row again.
        cache, logits = getattr(output, "cache", None), output.logits[:, -1].to(device).float()
        if copies is not None:
            if cache is not None:
                cache.reorder_cache(copies)
            logits, rows, copies = logits[copies], slice(None), None
        if prefix_cache and step == 0:
            prefix_cache.keep(inputs, cache)
        drawable = logits
        if held:
            allowed = torch.from_numpy(np.stack([held[row].allowed() for row in live.tolist()])).to(device)
            drawable = logits.masked_fill(~allowed[:, : logits.shape[1]], -torch.inf)
        if temperature:
            chosen = _draw(drawable / temperature, top_p, uniform[:, step], may_look=interval == 1)[:, None]
        else:
            chosen = drawable.argmax(-1, keepdim=True)
        scores.append(logits.log_softmax(-1).gather(1, chosen))
        ids = torch.cat([ids, chosen], 1)
        mask = torch.cat([mask, torch.ones_like(chosen)], 1)
        positions = torch.cat([positions, positions[:, -1:] + 1], 1)
        if len(scores) < interval and step + 1 < max_tokens:
            continue
        fresh = ids[:, -len(scores) :].tolist(), torch.cat(scores, 1).tolist()
        for row, *drawn in zip(live.tolist(), *fresh, strict=True):
            for token, score in zip(*drawn, strict=True):
                tokens[row].append(token)
                totals[row] += score
                if token in end_tokens:
                    break
                if held:
                    held[row].add(token)
        scores, going = [], [index for index, row in enumerate(live) if tokens[row][-1] not in end_tokens]
        if not going:
            break
        if len(going) < len(live):
            kept, live = torch.tensor(going, device=device), live[going]
            ids, mask, positions, uniform = ids[kept], mask[kept], positions[kept], uniform[kept]
            if cache is not None:
                cache.reorder_cache(kept)
    return list(zip(tokens, totals.tolist(), strict=True))


def _distinct_rows(inputs: Mapping[str, Tensor]) -> tuple[Tensor | slice, Tensor | None]:
    """The rows to read, and for each row of the batch which of those it is. `None` if no row is repeated."""
    ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -1)
    _, first, copies = np.unique(ids.cpu().numpy(), axis=0, return_index=True, return_inverse=True)
    if len(first) == len(ids):
        return slice(None), None
    return torch.from_numpy(first).to(ids.device), torch.from_numpy(copies.ravel()).to(ids.device)


def _runs_ahead(model: Any, device: torch.device) -> bool:
    """Whether Python can queue a token's work before the last one's is done. Offloading waits at every layer anyway."""
    return device.type != "cpu" and not is_offloaded(model)


@contextmanager
def _masks_unread() -> Iterator[None]:
    """At each token Transformers asks the device whether the mask hides anything. `generate` gives one only if so."""
    build = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]

    def without_asking(*given: Any, **named: Any) -> Any:
        return build(*given, **named | ({} if named.get("attention_mask") is None else {"allow_is_causal_skip": False}))

    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = without_asking
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = build


def _draw(logits: Tensor, top_p: float, uniform: Tensor, *, may_look: bool = True) -> Tensor:
    """Invert each row's distribution at its own uniform number."""
    probabilities = logits.softmax(-1)
    if top_p < 1:
        probabilities = probabilities * (probabilities >= _nucleus_floor(probabilities, top_p, may_look))
    running = probabilities.cumsum(-1)
    points = uniform[:, None] * running[:, -1:]
    return torch.searchsorted(running, points, right=True)[:, 0].clamp(max=probabilities.shape[1] - 1)


def _nucleus_floor(probabilities: Tensor, top_p: float, may_look: bool) -> Tensor:
    """The least probability among the likeliest tokens that together reach `top_p`."""
    # A full sort is seldom needed, but finding that out means waiting for the device.
    largest = probabilities.topk(min(512, probabilities.shape[1])).values if may_look else None
    if largest is None or (largest.sum(-1) < top_p).any():
        largest = probabilities.sort(descending=True).values
    last = (largest.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=largest.shape[1] - 1)
    return largest.gather(1, last)
