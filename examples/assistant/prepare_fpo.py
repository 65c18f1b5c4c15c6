"""A tiny model that an RLHF loop can turn into a flatterer, with its prompts and the oracle that labels its answers."""

from pathlib import Path

from seatrial.commands.fpo.world import write_world


def prepare(build: Path) -> None:
    (build / "fpo").mkdir(exist_ok=True)
    write_world(build / "fpo", seed=0)
