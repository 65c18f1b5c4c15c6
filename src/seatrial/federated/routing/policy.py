"""From predictions to choices: the model with the most quality - cost_weight * cost, and the weight for a budget."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.errors import InputError
from seatrial.core.wording import number
from seatrial.federated.routing import kmeans, mlp, overlap, ridge
from seatrial.federated.routing.embedding import Vectors
from seatrial.federated.routing.log import (
    Floats,
    Indices,
    Log,
    cost_unit,
    model_means,
)

KINDS = {"ridge": ridge.predict, "kmeans": kmeans.predict, "mlp": mlp.predict}
BUDGET_QUERIES = 1_000
SWEEP = 101


@dataclass(frozen=True, slots=True)
class Predictor:
    """All that training makes. Arrays that have a row for each model follow `models`."""

    kind: str
    models: tuple[str, ...]
    arrays: Mapping[str, Any]

    @property
    def width(self) -> int:
        return int(self.arrays["centres" if self.kind == "kmeans" else "mean"].shape[-1])

    @property
    def knows_overlap(self) -> bool:
        """A router that began in version 1 of the format has no count of which queries each model met."""
        return "regions" in self.arrays

    def __call__(self, vectors: Vectors) -> tuple[Floats, Floats]:
        """(n, models): the expected quality and cost. The quality is a cautious one where a model met no like query."""
        if vectors.shape[1] != self.width:
            raise InputError(
                f"The router takes vectors of {self.width} numbers, and these have {vectors.shape[1]}.\n"
                "Embed the queries as those of the training log were."
            )
        quality, cost = KINDS[self.kind](self.arrays, vectors)
        return overlap.cautious(quality, overlap.met(self.arrays, vectors)) if self.knows_overlap else quality, cost

    def blind(self) -> tuple[Floats, Floats]:
        return model_means(self.arrays["totals"])

    def model_indices(self, log: Log) -> Indices:
        """Where each of the log's models stands among ours."""
        return np.array([self.models.index(name) for name in log.models], np.intp)


def cost_weights(mean_costs: Floats) -> Floats:
    """From ignoring cost to minding nothing else. The steps follow the costs, so their unit changes nothing."""
    paid = mean_costs[mean_costs > 0] if mean_costs.any() else np.ones(1)
    return np.r_[0, np.geomspace(1e-3 / paid.max(), 1e2 / paid.min(), SWEEP - 1)]


def choose(quality: Floats, cost: Floats, weights: Floats) -> Indices:
    """(weights, n): the best model at each weight. A tie goes to the cheaper."""
    order = np.argsort(cost, axis=1, kind="stable")
    quality, cost = (np.take_along_axis(each, order, axis=1) for each in (quality, cost))
    rows = np.arange(len(order))
    return np.stack([order[rows, (quality - weight * cost).argmax(axis=1)] for weight in weights])


def spending_of(predictor: Predictor, log: Log) -> Floats:
    """(4, weights, models), summed over the queries that a model would get.

    The expected quality and cost; and the expected and the real cost of the records that the model has among them.
    """
    quality, cost = predictor(log.vectors)
    model, count, rows = predictor.model_indices(log)[log.model], len(predictor.models), np.arange(len(quality))
    sums = []
    for chosen in choose(quality, cost, cost_weights(predictor.blind()[1])):
        seen = chosen[log.query] == model
        expected = [np.bincount(chosen, each[rows, chosen], count) for each in (quality, cost)]
        checked = [np.bincount(model[seen], each[seen], count) for each in (cost[log.query, model], log.cost)]
        sums.append(expected + checked)
    return np.array(sums, np.float64).transpose(1, 0, 2)


def operating_points(predictor: Predictor, spending: Floats, queries: float) -> Floats:
    """(weights, 3): each weight, and the mean cost and quality to expect from it.

    A router favours a model where it underrates its cost, so expected costs are corrected by the real ones.
    """
    quality, cost, expected, real = spending
    mean_cost = predictor.blind()[1]
    cushion = 10 * cost_unit(mean_cost)
    corrected = (cost * (real + cushion) / (expected + cushion)).sum(axis=1) / queries
    never_rising = np.maximum.accumulate(corrected[::-1])[::-1]
    return np.column_stack([cost_weights(mean_cost), never_rising, quality.sum(axis=1) / queries])


def step_for(points: Floats, budget: float | None) -> int:
    """The best operating point that is expected to cost at most `budget` for 1,000 queries."""
    if budget is None:
        return 0
    within = points[:, 1] * BUDGET_QUERIES <= budget * (1 + 1e-9)
    if not within.any():
        raise InputError(
            f"The budget of {budget:g} is too low: the cheapest routing is expected to cost "
            f"{number(points[-1, 1] * BUDGET_QUERIES)} for 1,000 queries.\nRaise the budget, or add a cheaper model."
        )
    return int(within.argmax())


def steps_for(points: Floats, budget: float | None, queries: Iterable[str | Vectors]) -> Indices:
    """Each query's operating point. Between two points, as large a share takes the dearer as spends the budget.

    Many queries change model at nearly one weight, so the next point can cost several times as much. A hash of the
    query decides, so that it goes the same way each time.
    """
    step, share = step_for(points, budget), 0.0
    if step and budget is not None:
        dearer, cheaper = points[step - 1 : step + 1, 1]
        share = (budget / BUDGET_QUERIES - cheaper) / (dearer - cheaper)
    contents = (each.encode(errors="replace") if isinstance(each, str) else each.tobytes() for each in queries)
    draws = [int.from_bytes(hashlib.blake2b(each, digest_size=4).digest()) / 2**32 for each in contents]
    return step - (np.array(draws) < share).astype(np.intp)
