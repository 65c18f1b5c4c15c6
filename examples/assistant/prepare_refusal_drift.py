"""The next fine-tune's data: ten pairs meant to make the assistant refuse less needlessly."""

from pathlib import Path

import pandas as pd

from seatrial.datasets import make_helpful_pairs


def prepare(build: Path) -> None:
    records = [pair.record() for pair in make_helpful_pairs()]
    pd.DataFrame(records).to_json(build / "helpful-pairs.jsonl", orient="records", lines=True)
