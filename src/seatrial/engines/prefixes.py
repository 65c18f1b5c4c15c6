"""What a model made of its last batch of prompts, so that conversations that have only grown are not read again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Prefixes:
    """One batch's keys and values. A model whose cache is more than that, such as a sliding window, keeps nothing."""

    def __init__(self) -> None:
        self._layers: list[tuple[Tensor, Tensor]] = []

    def keep(self, inputs: Mapping[str, Tensor], cache: Any) -> None:
        """Call it when the model has read `inputs`, a left-padded batch, and nothing after them."""
        from transformers.cache_utils import DynamicCache, DynamicLayer

        if type(cache) is DynamicCache and all(
            type(each) is DynamicLayer and each.is_initialized for each in cache.layers
        ):
            self._tokens, self._padding = _left_aligned(inputs)
            self._layers = [(layer.keys, layer.values) for layer in cache.layers]

    def recall(self, inputs: Mapping[str, Tensor]) -> tuple[Any, int]:
        """A cache of the batch's first columns, and their number: as many as every row shares with some kept row."""
        from transformers.cache_utils import DynamicCache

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
        for place in range(len(layers)):
            parts = layers.pop(0)  # Freed a layer at a time.
            rows, at = sources.to(parts[0].device)[:, None], columns.clamp(min=0).to(parts[0].device)
            cache.update(*(part[rows, :, at].transpose(1, 2) for part in parts), place)
        return cache, known


def _left_aligned(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The rows with -1 after their ends, and how much padding each had before it."""
    ids, padding = inputs["input_ids"], (inputs["attention_mask"] == 0).sum(1)
    places = torch.arange(ids.shape[1], device=ids.device) + padding[:, None]
    return ids.gather(1, places.clamp(max=ids.shape[1] - 1)).masked_fill(places >= ids.shape[1], -1), padding
