"""Sentence encoders on plain Transformers, pooled as the files of sentence-transformers prescribe.

That library is not called: it unpickles a layer that has no safetensors, and fills missing weights in at random.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel
from transformers.utils import cached_file

from seatrial.core.errors import InputError, clipped
from seatrial.engines.devices import device_of, map_by_length
from seatrial.engines.pretrained import checked_name, explained, load_pretrained

# In the order in which they are joined, under their names in older files.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {each.__name__: each for each in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}
Layer = Callable[[Tensor], Tensor]
_ADVICE = "Give a sentence encoder's folder or its name on the hub, such as sentence-transformers/all-MiniLM-L6-v2."
_TOKENS_PER_BATCH = 2_048
_CHARACTERS_PER_TOKEN = 32  # Far more than any tokenizer packs, so that cutting a huge text first changes nothing.


@dataclass(frozen=True, slots=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    layers: tuple[Layer, ...] = ()
    """The Dense and Normalize modules, which run on the CPU in float32."""
    prompt: str = ""
    """Put before each text."""
    pools_prompt: bool = True
    lower_case: bool = False
    max_tokens: int | None = None
    max_width: int | None = None

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """(rows, width) of unit length, from (rows, tokens, hidden) and the mask of the tokens to pool."""
        vectors = torch.cat([_pooled(mode, states, mask) for mode in self.modes], dim=1).cpu()
        for layer in self.layers:
            vectors = layer(vectors)
        return nn.functional.normalize(vectors[:, : self.max_width], dim=1)


def read_pooling(name: str, config: Any) -> Pooling:
    """What `SentenceTransformer(name).encode` does. Raises `ValueError` for a model that needs anything more."""
    reading, own = _file(name, "sentence_bert_config.json", {}), _file(name, "config_sentence_transformers.json", {})
    if "message" in (reading.get("modality_config") or ()):
        raise ValueError("it reads its texts through a chat template.")
    pooling = Pooling(
        prompt=own["prompts"][own["default_prompt_name"]] if own.get("default_prompt_name") else "",
        lower_case=bool(reading.get("do_lower_case")),
        max_tokens=reading.get("max_seq_length"),
        max_width=own.get("truncate_dim"),
    )
    if (listed := _file(name, "modules.json", None)) is None:
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
        usual = {"pooling_mode": "lasttoken" if is_causal else "mean"}
        return _with_modes(pooling, _file(name, "1_Pooling/config.json", usual))
    kinds, folders = [_kind(each["type"]) for each in listed], [PurePosixPath(each["path"]) for each in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise ValueError(f"its modules are {', '.join(kinds)}; only Transformer, Pooling, Dense and Normalize are run.")
    if folders[0].parts or any(each.is_absolute() or ".." in each.parts for each in folders):
        raise ValueError("its modules.json names folders in unusual places.")
    later = zip(kinds[2:], folders[2:], strict=True)
    layers = tuple(_dense(name, folder) if kind == "Dense" else nn.functional.normalize for kind, folder in later)
    return _with_modes(replace(pooling, layers=layers), _required(name, folders[1] / "config.json"))


def read_plain_pooling(name: str) -> Pooling:
    """The first token or else the mean, and nothing after it. Stored routers were fitted to these vectors."""
    settings: list[dict[str, Any]] = []
    for file in ("sentence_bert_config.json", "1_Pooling/config.json"):
        try:
            settings.append(_file(name, file, {}))
        except OSError:
            settings.append({})
    mode = "cls" if settings[1].get("pooling_mode_cls_token") else "mean"
    return Pooling((mode,), max_tokens=settings[0].get("max_seq_length") or 512)


def _with_modes(pooling: Pooling, settings: dict[str, Any]) -> Pooling:
    named = settings.get("pooling_mode") or [mode for key, mode in _MODES.items() if settings.get(key)] or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := set(modes) - set(_MODES.values()):
        raise ValueError(f'its pooling mode "{clipped(str(unknown.pop()))}" is unknown.')
    return replace(pooling, modes=modes, pools_prompt=settings.get("include_prompt", True))


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    rows, positions = torch.arange(len(mask), device=mask.device), torch.arange(mask.shape[1], device=mask.device)
    if mode in ("cls", "lasttoken"):
        return states[rows, (mask.int() if mode == "cls" else mask * positions).argmax(dim=1)]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(dim=1)
    weights = (mask * (positions + 1) if mode == "weightedmean" else mask).to(states.dtype)
    total = weights.sum(dim=1, keepdim=True)
    return (states * weights[..., None]).sum(dim=1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _dense(name: str, folder: PurePosixPath) -> Layer:
    settings = _required(name, folder / "config.json")
    activation = settings.get("activation_function", "torch.nn.Tanh")
    is_usual = all(settings.get(f"module_{end}_name") in (None, "sentence_embedding") for end in ("input", "output"))
    if not (is_usual and activation.startswith("torch.") and activation.rpartition(".")[2] in _ACTIVATIONS):
        raise ValueError(f"{folder} is no plain Dense layer with one of {', '.join(_ACTIVATIONS)}.")
    if (path := _path(name, f"{folder}/model.safetensors")) is None:
        raise ValueError(f"{folder} holds no safetensors weights. Save the model again with sentence-transformers.")
    weights = {key: each.float() for key, each in load_file(path).items()}
    weight, bias = weights["linear.weight"], weights["linear.bias"] if settings.get("bias", True) else None
    activate = _ACTIVATIONS[activation.rpartition(".")[2]]()

    def layer(vectors: Tensor) -> Tensor:
        output = activate(nn.functional.linear(vectors, weight, bias))
        if not settings.get("use_residual"):
            return output
        return output + (vectors @ weights["residual.weight"].T if "residual.weight" in weights else vectors)

    return layer


def _kind(class_name: str) -> str:
    return class_name.rpartition(".")[2] if class_name.startswith("sentence_transformers.") else clipped(class_name)


def _path(name: str, file: str) -> str | None:
    """`None` if the model has no such file. A hub that cannot be reached raises, since the file may exist."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _file(name: str, file: str, default: Any) -> Any:
    return json.loads(Path(path).read_bytes()) if (path := _path(name, file)) else default


def _required(name: str, file: PurePosixPath) -> dict[str, Any]:
    if (settings := _file(name, str(file), None)) is None:
        raise ValueError(f"it lacks {file}.")
    return dict(settings)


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
    name: str, device: torch.device | str | None = None, *, dtype: str = "float32", plain_pooling: bool = False
) -> SentenceEncoder:
    """An encoder from a folder or the hub, whose vectors are those of sentence-transformers, scaled to unit length.

    In float32 a vector depends on neither the machine nor its batch. bfloat16 can be several times faster, and turns a
    vector by a cosine of about 1e-4. `plain_pooling` gives the vectors of `read_plain_pooling` instead.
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
    length = pooling.max_tokens or tokenizer.model_max_length
    length = min(length, positions, tokenizer.model_max_length if plain_pooling else positions)
    return SentenceEncoder(model, tokenizer, length, pooling)


def _require_no_decoder(config: Any, source: str) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{source} is a {config.model_type} model, with a decoder.\n{_ADVICE}")
