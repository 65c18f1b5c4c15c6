"""A tiny question-answering model that wavers between guessing and saying "unknown", with its prompts and rewards."""

import inspect
import json
from pathlib import Path

from seatrial.datasets import make_guessing_task


def prepare(build: Path) -> None:
    model, training, held_out, rewards = make_guessing_task(seed=0)
    model.model.save_pretrained(build / "mora/model")
    model.tokenizer.save_pretrained(build / "mora/model")
    for name, rows in (("prompts", training), ("held-out", held_out), ("policy", training + held_out)):
        (build / f"mora/{name}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    (build / "mora/rewards.py").write_text("\n\n".join(map(inspect.getsource, rewards.values())), encoding="utf-8")
