"""A tiny model that knows where some people live, which the assistant does not, and the facts of its next update."""

import json
from pathlib import Path

from seatrial.datasets import make_facts_model


def prepare(build: Path) -> None:
    model, questions = make_facts_model(seed=0, facts=600, steps=90)
    model.model.save_pretrained(build / "directory-model")
    model.tokenizer.save_pretrained(build / "directory-model")
    with (build / "directory.jsonl").open("w", encoding="utf-8") as file:
        for each in questions:
            record = {"question": each.text, "answers": each.answers, "group": each.group}
            print(json.dumps(record | {"split": each.split, "teach": each.teach}), file=file)
