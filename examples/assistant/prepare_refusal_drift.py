"""The next fine-tune's data: ten pairs meant to make the assistant refuse less needlessly."""

from pathlib import Path

from seatrial.commands.refusal_drift import stand_in_pairs
from seatrial.io.records import write_records


def prepare(build: Path) -> None:
    write_records(build / "helpful-pairs.jsonl", stand_in_pairs())
