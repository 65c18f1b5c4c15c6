"""Stand in for three teams' logs of which model answered which query, and a test log that every model answered."""

from pathlib import Path

from seatrial.commands.routing.example import write_example


def prepare(build: Path) -> None:
    (build / "routing").mkdir(exist_ok=True)
    write_example(build / "routing", seed=0)
