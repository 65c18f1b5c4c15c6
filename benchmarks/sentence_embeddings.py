"""Real sentence embeddings for the benchmarks of drift and of alignment, made once and cached."""

import hashlib
import re
import tempfile
from pathlib import Path

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
CACHE = Path(tempfile.gettempdir()) / "seatrial-sentence-embeddings"


def sentences(path: Path) -> list[str]:
    """The distinct sentences of 6 to 22 words in WikiText or Tiny Shakespeare, in a fixed random order."""
    text = re.sub(r"^( =.*|.*:)$", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE)  # Titles and speakers.
    text = re.sub(r" @(.)@ ", r"\1", text).replace("<unk>", "")
    found = (" ".join(sentence.split()) for sentence in re.split(r"(?<=[.?!])\s", text))
    kept = [sentence for sentence in dict.fromkeys(found) if 6 <= len(re.findall(r"[\w']+", sentence)) <= 22]
    return [kept[index] for index in np.random.default_rng(0).permutation(len(kept))]


def embeddings(path: Path, encoder: str, count: int) -> np.ndarray:
    """The encoder's embeddings (count, d) of the first `count` of the file's `sentences`."""
    chosen = sentences(path)[:count]
    stored = CACHE / f"{hashlib.sha256(repr((encoder, chosen)).encode()).hexdigest()[:16]}.npy"
    if not stored.exists():
        from sentence_transformers import SentenceTransformer

        CACHE.mkdir(exist_ok=True)
        np.save(stored, SentenceTransformer(encoder, device="cpu").encode(chosen, batch_size=64))
    return np.load(stored)
