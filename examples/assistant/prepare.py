"""Stand in for a training pipeline: write a tiny language model and its texts to `build/`.

The text is the prose of Python's own `help` topics, so nothing is downloaded.
"""

from pathlib import Path

from seatrial.engines.pretrained import save_language_model
from seatrial.engines.tiny import byte_tokenizer, sample_texts, trained_tiny_gpt

BUILD = Path(__file__).parent / "build"


def main() -> None:
    BUILD.mkdir(exist_ok=True)
    text, held_out = sample_texts()
    (BUILD / "train.txt").write_text(text, encoding="utf-8")
    (BUILD / "held-out.txt").write_text(held_out, encoding="utf-8")
    save_language_model(trained_tiny_gpt(text, steps=1000, layers=2), byte_tokenizer(), BUILD / "model")


if __name__ == "__main__":
    main()
