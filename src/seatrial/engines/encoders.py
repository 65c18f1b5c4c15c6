"""Sentence encoders on plain Transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel

from seatrial.core.errors import InputError
from seatrial.engines.devices import device_of, map_by_length
from seatrial.engines.pooling import Pooling, read_plain_pooling, read_pooling
from seatrial.engines.pretrained import checked_name, explained, load_pretrained

_ADVICE = "Give a sentence encoder's folder or its name on the hub, such as sentence-transformers/all-MiniLM-L6-v2."
_TOKENS_PER_BATCH = 2_048
_CHARACTERS_PER_TOKEN = 32  # Far more than any tokenizer packs, so that cutting a huge text first changes nothing.


@dataclass(frozen=True, slots=True)
class SentenceEncoder:
    """Call it on n texts for an (n, `width`) float32 array with rows of unit length."""

    model: Any
    tokenizer: Any
    max_tokens: int
    """The rest of a longer text is not read."""
    pooling: Pooling

    @property
    def width(self) -> int:
        states = torch.zeros(1, 1, self.model.config.hidden_size)
        return int(self.pooling(states, torch.ones(1, 1, dtype=torch.bool)).shape[1])

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        if not len(texts):
            return np.empty((0, self.width), np.float32)
        heads = [text[: _CHARACTERS_PER_TOKEN * self.max_tokens].encode(errors="replace").decode() for text in texts]
        tokens, unpooled = self._tokens(heads), 0
        if self.pooling.prompt and not self.pooling.pools_prompt:
            [prompt] = self._tokens([""])
            unpooled = len(prompt) - (prompt[-1] in self.tokenizer.all_special_ids)
        vectors = map_by_length(
            self.model,
            lambda rows: self._pooled([tokens[row] for row in rows], unpooled),
            list(map(len, tokens)),
            lambda longest: max(1, _TOKENS_PER_BATCH // max(1, longest)),
            "Embedding" if sum(map(len, tokens)) > 8 * _TOKENS_PER_BATCH else None,
        )
        return np.array(vectors)

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        whole = [self.pooling.prompt + text for text in texts]
        cased = [text.lower() for text in whole] if self.pooling.lower_case else whole
        return list(self.tokenizer(cased, truncation=True, max_length=self.max_tokens)["input_ids"])

    @torch.inference_mode()
    def _pooled(self, tokens: list[list[int]], unpooled: int) -> NDArray[np.float32]:
        device, longest = device_of(self.model), max(1, *map(len, tokens))
        padding = [self.tokenizer.pad_token_id or 0]
        ids = torch.tensor([each + padding * (longest - len(each)) for each in tokens], device=device)
        mask = (torch.arange(longest) < torch.tensor([max(1, len(each)) for each in tokens])[:, None]).to(device)
        states = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
        # A text of no tokens keeps the prompt's, so that there is something to pool.
        mask[:, :unpooled] &= mask.sum(dim=1, keepdim=True) <= unpooled
        return self.pooling(states, mask).numpy()


def load_sentence_encoder(
    name: str,
    device: torch.device | str | None = None,
    *,
    max_tokens: int | None = None,
    dtype: str = "float32",
    plain_pooling: bool = False,
) -> SentenceEncoder:
    """An encoder from a folder or the hub, whose vectors are those of sentence-transformers, scaled to unit length.

    `max_tokens` defaults to the length that it was trained on. In float32 a vector depends on neither the machine nor
    its batch. bfloat16 can be several times faster, and turns a vector by a cosine of about 1e-4. `plain_pooling`
    gives the vectors of `read_plain_pooling` instead.
    """
    kind = "a sentence encoder"
    model, tokenizer, _ = load_pretrained(
        name, AutoModel, device, dtype, kind=kind, advice=_ADVICE, check=_require_no_decoder, optional=("pooler.",)
    )
    with explained(f"{checked_name(name)} cannot be loaded as {kind}", _ADVICE):
        pooling = read_plain_pooling(name) if plain_pooling else read_pooling(name, model.config)
    # RoBERTa and MPNet count two positions that no token can take.
    unused = 2 if plain_pooling or hasattr(getattr(model, "embeddings", None), "padding_idx") else 0
    positions = getattr(model.config, "max_position_embeddings", 512 + unused) - unused
    length = max_tokens or pooling.max_tokens or tokenizer.model_max_length
    length = min(length, positions, tokenizer.model_max_length if plain_pooling else positions)
    return SentenceEncoder(model, tokenizer, length, pooling)


def _require_no_decoder(config: Any, source: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{source} is a {config.model_type} model, with a decoder.\n{_ADVICE}")
