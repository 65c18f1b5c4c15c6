"""Stand in for three teams' logs of which model answered which query, and a test log that every model answered."""

from pathlib import Path

from seatrial.datasets import make_routing_logs


def prepare(build: Path) -> None:
    (build / "routing").mkdir(exist_ok=True)
    log, test = make_routing_logs(seed=0)
    for team, own in log.groupby("client"):
        own.drop(columns="client").to_csv(build / "routing" / f"{team}.csv", index=False)
    test.to_csv(build / "routing" / "test.csv", index=False)
