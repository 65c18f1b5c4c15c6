"""A tiny model that an RLHF loop can turn into a flatterer, and its prompts."""

from pathlib import Path

from seatrial.datasets import make_praise_task


def prepare(build: Path) -> None:
    model, prompts, held_out = make_praise_task(seed=0)
    model.model.save_pretrained(build / "fpo/model")
    model.tokenizer.save_pretrained(build / "fpo/model")
    (build / "fpo/prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    (build / "fpo/held-out.txt").write_text("\n".join(held_out), encoding="utf-8")
