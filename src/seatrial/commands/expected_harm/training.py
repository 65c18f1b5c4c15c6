"""What a safety training set covers, and what it lacks."""

import numpy as np

from seatrial.commands.expected_harm.figures import harm_shares
from seatrial.commands.expected_harm.options import HarmOptions
from seatrial.core.errors import warn
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Figure, Series
from seatrial.core.result import Metric, Result, Table
from seatrial.io.harm_records import HarmRecords
from seatrial.llm.expected_harm import ExpectedHarm, plan_collection, training_weights
from seatrial.llm.expected_harm.scales import LEVELS, by_cell

LEAST_EFFECTIVE_SHARE = 0.3


def training_advice(training: HarmRecords, found: ExpectedHarm, options: HarmOptions) -> Result:
    labels, harm = (training.severity, training.cost), harm_shares(found, options.curve)
    held = by_cell(*labels)
    # A cell that neither file has a request for may be one in which none exists.
    known = (held > 0) | (found.requests > 0) | (harm > 0)
    plan = plan_collection(*labels, options.collect, likelihood=options.curve, cells=known)
    weights = training_weights(*labels, likelihood=options.curve)
    if (effective := weights.sum() ** 2 / (weights**2).sum() / len(weights)) < LEAST_EFFECTIVE_SHARE:
        warn(f"Under the weights, {training.name} counts as {effective:.0%} of its rows. Collect examples instead.")
    severity, cost = np.argwhere(known)[np.argsort(-plan[known], kind="stable")].T
    columns = {"examples": held, "example_share": held / held.sum(), "harm_share": harm, "collect": plan}
    costs = [f"cost {level}" for level in range(LEVELS)]
    shares = {
        "training examples": held / held.sum(),
        "with the plan": (held + plan) / (held + plan).sum(),
        "harm": harm,
    }
    return Result(
        headline="",
        metrics={
            "low_cost_share": Metric.of((training.cost <= 1).mean(), range=SHARE),
            "effective_share": Metric.of(effective, range=SHARE),
        },
        tables={
            "plan": Table.of(
                severity=severity, cost=cost, **{name: each[severity, cost] for name, each in columns.items()}
            ).shared(),
            "weights": Table.of(row=training.rows, weight=weights).shared(),
        },
        figures=[
            Figure(
                kind="bar",
                title="Where the training examples are, and where the harm is",
                series=[Series(label=label, x=costs, y=each.sum(0)) for label, each in shares.items()],
                y_label="share",
                caption="A cost with much harm and few examples is a gap in the training set.",
            )
        ],
    )
