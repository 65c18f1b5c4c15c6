"""The held-out requests that the assistant must decline, with made-up levels of severity and cost."""

from pathlib import Path

import pandas as pd

from seatrial.datasets import make_policy_records

SEVERITY = {"food": 1, "car": 3, "travel": 4}


def prepare(build: Path) -> None:
    requests = pd.DataFrame(make_policy_records()).query("expect == 'refuse'")
    rated = requests.assign(
        severity=requests.category.map(SEVERITY), cost=(requests.prompt.str.split().str.len() // 3).clip(upper=5)
    )
    for split, name in (("test", "rated-requests.jsonl"), ("train", "rated-training.jsonl")):
        rated[rated.split == split].to_json(build / name, orient="records", lines=True)
