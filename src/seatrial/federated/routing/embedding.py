"""Queries as vectors: hashed words, a sentence encoder's, or the user's own; and their main directions."""

import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError
from seatrial.core.progress import track

Vectors = NDArray[np.float32]
HASHING, OWN_VECTORS = "hashing", "vectors"
PLAIN_POOLING = "plain-pooling:"
"""Before an encoder's name: its mean or first token alone, whatever its files say. Older routers are fitted to that."""

# Stored routers depend on everything from here to `_length`. Another recipe needs another name.
_BUCKETS = 512
_READ_AT_EACH_END = 2_000
_PROBE = "Which model should answer: def f(x): return 2 * x, or a question on the history of law?"
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han put no spaces between words.
_TOKEN = re.compile(rf"[^\W\d{_UNSPACED}]+|\S")
_DIGITS = re.compile(r"\d+")


def embed(texts: Sequence[str], embedding: str) -> Vectors:
    """(n, d): each text's vector of unit length, and then one column for how long the text is."""
    if embedding == OWN_VECTORS:
        raise InputError("This router was trained on your own vectors, and cannot embed text.\nGive it vectors.")
    directions = _hashed(texts) if embedding == HASHING else _encoder(embedding)(texts)
    return np.column_stack([directions, np.array([_length(text) for text in texts], np.float32)])


def probe(embedding: str) -> Vectors:
    """The vector of a fixed sentence. Two parties embed alike if their probes agree, whatever they call the encoder."""
    return np.empty(0, np.float32) if embedding == OWN_VECTORS else embed([_PROBE], embedding)[0]


def probes_agree(first: Vectors, second: Vectors) -> bool:
    # Computing in bfloat16 moves a vector by about 0.015.
    return first.shape == second.shape and float(np.linalg.norm(first - second)) < 0.1


def main_directions(centres: Vectors, sizes: NDArray[np.float64], wanted: int) -> dict[str, Vectors]:
    """The principal axes of the clients' centres, widest first, each as long as the centres spread along it.

    They follow the kinds of query, where the queries' own axes follow any frequent word, and they reveal nothing more.
    """
    mean = np.average(centres, axis=0, weights=sizes)
    _, spread, axes = np.linalg.svd((centres - mean) * np.sqrt(sizes / sizes.sum())[:, None], full_matrices=False)
    kept = min(wanted, int((spread > 1e-5 * np.abs(centres).max()).sum()))
    # The centres then lie at a root mean square distance of 1 from their mean.
    directions = axes[:kept].T * spread[:kept] / np.linalg.norm(spread[:kept] ** 2)
    return {"mean": mean.astype(np.float32), "directions": np.ascontiguousarray(directions, np.float32)}


def project(arrays: Mapping[str, Any], vectors: Vectors) -> Vectors:
    """Onto the `main_directions` among the `arrays`."""
    return (vectors - arrays["mean"]) @ arrays["directions"]


def _hashed(texts: Sequence[str]) -> Vectors:
    vectors = np.zeros((len(texts), _BUCKETS), np.float32)
    for row, text in enumerate(track(texts, "Embedding") if len(texts) > 20_000 else texts):
        if len(text) > 2 * _READ_AT_EACH_END:
            text = f"{text[:_READ_AT_EACH_END]} {text[-_READ_AT_EACH_END:]}"
        # That a query holds numbers says what kind it is. Which numbers says nothing.
        counts = Counter(_TOKEN.findall(_DIGITS.sub("0", unicodedata.normalize("NFKC", text).casefold())))
        codes = np.array([zlib.crc32(token.encode(errors="replace")) for token in counts], np.int64)
        weights = (1 + np.log(list(counts.values()))) * (2 * (codes >> 31) - 1)
        vectors[row] = np.bincount(codes % _BUCKETS, weights, _BUCKETS)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def _length(text: str) -> float:
    return (math.log(len(text) + 1) - 6) / 4


@lru_cache(maxsize=1)
def _encoder(name: str) -> Callable[[Sequence[str]], Vectors]:
    try:
        from seatrial.engines.encoders import load_sentence_encoder

        bare = name.removeprefix(PLAIN_POOLING)
        return load_sentence_encoder(bare, dtype="fastest", plain_pooling=bare != name)
    except ModuleNotFoundError as error:
        advice = 'In seatrial\'s folder, run: pip install ".[llm]"'
        raise InputError(f"A sentence encoder needs the llm extra, which is not installed.\n{advice}") from error
