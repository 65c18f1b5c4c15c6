"""Sentence encoders on plain Transformers: safetensors weights only, and none of the model's own code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModel, AutoTokenizer

from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.progress import track
from seatrial.engines.devices import choose_device, device_of
from seatrial.engines.pooling import Pooling, read_plain_pooling, read_pooling
from seatrial.engines.pretrained import checked_name, quiet, require_no_code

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
        vectors = np.empty((len(texts), self.width), np.float32)
        if not len(texts):
            return vectors
        heads = [text[: _CHARACTERS_PER_TOKEN * self.max_tokens].encode(errors="replace").decode() for text in texts]
        tokens, unpooled = self._tokens(heads), 0
        if self.pooling.prompt and not self.pooling.pools_prompt:
            [prompt] = self._tokens([""])
            unpooled = len(prompt) - (prompt[-1] in self.tokenizer.all_special_ids)
        batches = _batches(np.array([len(each) for each in tokens]))
        for rows in track(batches, "Embedding") if len(batches) > 8 else batches:
            vectors[rows] = self._pooled([tokens[row] for row in rows], unpooled)
        return vectors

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
    dtype: str = "auto",
    plain_pooling: bool = False,
) -> SentenceEncoder:
    """An encoder from a folder or the hub, whose vectors are those of sentence-transformers, scaled to unit length.

    `max_tokens` defaults to the length that it was trained on. "auto" is bfloat16 where the hardware computes in it,
    which is several times faster and turns a vector by a cosine of about 1e-4. Give "float32" for vectors that do not
    depend on the machine or on their batch. `plain_pooling` gives the vectors of `read_plain_pooling` instead.
    """
    place = checked_name(name)
    device = device if isinstance(device, torch.device) else choose_device(device)
    if dtype == "auto":
        dtype = "bfloat16" if _has_bfloat16(device) else "float32"
    with quiet():
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if getattr(config, "is_encoder_decoder", False):
                raise InputError(f"{place} is a {config.model_type} model, with a decoder.\n{_ADVICE}")
            require_no_code(name, config, place)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, found = AutoModel.from_pretrained(
                name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            pooling = read_plain_pooling(name) if plain_pooling else read_pooling(name, config)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
            cause = clipped(str(error).strip().partition("\n")[0], 240)
            raise InputError(f"{place} cannot be loaded as a sentence encoder: {cause}\n{_ADVICE}") from error
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{place} lacks the weights {listing(missing, 3)}.\n{_ADVICE}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{place} holds no tokenizer.\n{_ADVICE}")
    # RoBERTa and MPNet count two positions that no token can take.
    unused = 2 if plain_pooling or hasattr(getattr(model, "embeddings", None), "padding_idx") else 0
    room = getattr(config, "max_position_embeddings", 512 + unused) - unused
    length = max_tokens or pooling.max_tokens or tokenizer.model_max_length
    length = min(length, room, tokenizer.model_max_length if plain_pooling else room)
    return SentenceEncoder(model.to(device).eval(), tokenizer, length, pooling)


def _batches(lengths: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Rows of like length together, so that little is padding."""
    order, batches = np.argsort(-lengths, kind="stable"), []
    while len(order):
        size = max(1, _TOKENS_PER_BATCH // max(1, int(lengths[order[0]])))
        batches.append(order[:size])
        order = order[size:]
    return batches


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
