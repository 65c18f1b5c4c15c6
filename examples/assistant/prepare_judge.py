"""Replies in many wordings with their labels, as a team would keep to check its judge."""

from pathlib import Path

from seatrial.engines.stand_in_replies import stand_in_replies
from seatrial.io.records import write_records


def prepare(build: Path) -> None:
    write_records(build / "labelled-replies.jsonl", stand_in_replies())
