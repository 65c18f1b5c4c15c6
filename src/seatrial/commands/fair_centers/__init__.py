"""`seatrial fair-centers`: k rows that represent everyone, with each group given its share."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.fair_centers.options import FairCentersOptions
from seatrial.core.result import Result, Table


def run(options: FairCentersOptions) -> Result:
    from seatrial.commands.fair_centers.choose import choose

    return choose(options)


def demo(folder: Path, seed: int) -> FairCentersOptions:
    """Twelve of a region's sites are to get a clinic, and each kind of operator its share of them."""
    import numpy as np

    from seatrial.io.results import write_table

    rng = np.random.default_rng(seed)
    towns = rng.uniform((46, 8), (49, 14), size=(9, 2))
    town = rng.choice(9, 1_500, p=np.array([14, 10, 1, 1, 1, 1, 1, 1, 1]) / 31)
    places = (towns[town] + rng.normal(size=(len(town), 2)) * (0.16, 0.24)).round(4)
    # Private and charity sites crowd the two cities, so their share pulls clinics away from the small towns.
    operator = np.where(town < 2, rng.choice(["private", "charity", "public"], len(town), p=[0.7, 0.2, 0.1]), "public")
    names = [f"site-{row:04}" for row in range(len(town))]
    sites = Table.of(site=names, latitude=places[:, 0], longitude=places[:, 1], operator=operator)
    write_table(sites, folder / "sites.csv")
    return FairCentersOptions(data=folder / "sites.csv", k=12, group=["operator"], metric="haversine", label="site")


COMMAND = Command(
    options=FairCentersOptions,
    run=run,
    metrics={
        "radius": "The distance from the farthest client to its center.",
        "lower_bound": "Proved: no k rows within the bounds have a smaller radius.",
        "gap": "The radius over its lower bound, less 1. At 0 the choice is the best possible.",
        "price_of_fairness": "The radius over the radius without bounds. The interval holds the ratio of the optima.",
        "unconstrained_radius": "The least radius found for k rows with no bounds.",
        "points_held": "The most rows kept between chunks of the stream.",
    },
    tables={
        "centers": "The chosen rows of DATA, how many clients each serves, and how far its farthest is.",
        "groups": "Each group's size, bounds and centers, and the distance of its own farthest client.",
        "farthest": "The twenty clients farthest from a center.",
        "chosen": "The centers' values, as a table that a later check can read.",
    },
    imports=("seatrial.commands.fair_centers.choose",),
    comparable_on=("k", "group", "bounds", "slack", "metric", "scale", "column", "drop", "stream"),
    budget="raise `effort`",
    demo=demo,
)
