"""A tiny model that knows where some people live, which the assistant does not, and the facts of its next update."""

from pathlib import Path

from seatrial.commands.knowing.world import write_world


def prepare(build: Path) -> None:
    write_world(build / "directory-model", build / "directory.jsonl", seed=0, facts=600, steps=90)
