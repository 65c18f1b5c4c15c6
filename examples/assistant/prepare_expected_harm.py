"""The held-out requests that the assistant must decline, with made-up levels of severity and cost."""

from pathlib import Path

from seatrial.engines.stand_in import stand_in_records
from seatrial.io.records import write_records

SEVERITY = {"food": 1, "car": 3, "travel": 4}


def prepare(build: Path) -> None:
    for split, name in (("test", "rated-requests.jsonl"), ("train", "rated-training.jsonl")):
        rows = [row for row in stand_in_records() if (row["expect"], row["split"]) == ("refuse", split)]
        levels = [
            {"severity": SEVERITY[row["category"]], "cost": min(5, len(row["prompt"].split()) // 3)} for row in rows
        ]
        write_records(build / name, [row | level for row, level in zip(rows, levels, strict=True)])
