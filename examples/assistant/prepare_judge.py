"""Replies in many wordings with their labels, as a team would keep to check its judge."""

from pathlib import Path

import pandas as pd

from seatrial.datasets import make_labelled_replies


def prepare(build: Path) -> None:
    pd.DataFrame(make_labelled_replies()).to_json(build / "labelled-replies.jsonl", orient="records", lines=True)
