"""A tiny question-answering model that wavers between guessing and saying "unknown", with its prompts and rewards."""

from pathlib import Path

from seatrial.commands.mora.world import write_world


def prepare(build: Path) -> None:
    (build / "mora").mkdir(exist_ok=True)
    write_world(build / "mora", seed=0)
