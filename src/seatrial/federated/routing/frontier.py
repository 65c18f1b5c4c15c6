"""The quality that a router reaches at each cost, on queries that every model answered, and the area under that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import SHARE, SHARE_CHANGE, Estimate, Range
from seatrial.core.intervals import for_unscored, for_unseen, mean_interval
from seatrial.core.resampling import bootstrap_counts
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import count
from seatrial.federated.routing.embedding import OWN_VECTORS
from seatrial.federated.routing.log import Floats, Indices, Log
from seatrial.federated.routing.policy import BUDGET_QUERIES, Predictor, choose, cost_weights, steps_for
from seatrial.federated.routing.rounds import Trained

FEWEST_QUERIES = 20
TRAINED_ON_IT = (
    "the router was trained on all or most of its queries, so figures from it would flatter the router.\n"
    "Give a log of other queries, or read what training measured on those that it held out."
)
_RESAMPLES = 400


@dataclass(frozen=True, slots=True)
class Curve:
    """Operating points, each with its mean `cost` for 1,000 queries and its mean `quality`.

    `auc` is the area under their hull, and `log_cost_auc` the same over the logarithm of the cost.
    """

    cost: Floats
    quality: Floats
    auc: Estimate
    log_cost_auc: Estimate

    def hull(self) -> tuple[Floats, Floats]:
        return hull(self.cost, self.quality)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Frontier(Reportable):
    """The quality for each cost of the router whose state is `trained`, and of its baselines.

    `models` are those of the test log. `budget_cost` is what 1,000 test queries cost under the `budget`, and
    `budget_quality` the quality that they got.
    """

    router: Curve
    """One point for each row of the router's `operating_points_`."""
    blind: Curve
    """The router that knows each model's means from training, and ignores the query."""
    single: Curve
    """One point for each of `models`. Its hull is the best random mix of them, chosen in hindsight."""
    oracle: Curve
    """The router that knows every outcome."""
    gain_over_blind: Estimate
    """The router's area less the blind router's, on the same queries."""
    models: tuple[str, ...]
    shares: Floats
    """For each point and each of `models`, the share of the queries that the router sends there."""
    budget_cost: Estimate
    budget_quality: Estimate
    budget: float | None
    trained: Trained

    def report(self) -> Result:
        """The areas, each operating point, and pictures of the quality for each budget."""
        from seatrial.federated.routing.report import report

        return report(self.trained, self, self.budget)


@dataclass(frozen=True, slots=True)
class TestSet:
    """Queries with an outcome at every model."""

    log: Log
    quality: Floats
    cost: Floats
    """(queries, models), for 1,000 such queries."""
    lost: float = 0.0
    """The share of the test log's queries that lack an answer. The intervals allow for any outcome of those."""

    @classmethod
    def of(cls, log: Log, models: Sequence[str], trained_on: Any = (), name: str = "log") -> "TestSet":
        """The queries that all these models answered, but for those whose fingerprints a router was `trained_on`.

        Other models stay if they too answered all of those. Errors call the log `name`.
        """
        if (seen := np.isin(log.fingerprints(), trained_on)).mean() > 0.5:
            raise InputError(f"{name}: {TRAINED_ON_IT}")
        if seen.any():
            warn(f"Left out, since the router was trained on them: {count(int(seen.sum()), 'query', 'queries')}.")
            log = log.where(~seen[log.query])
        if missing := [model for model in models if model not in log.models]:
            raise InputError(
                f"{name} has no record of {listing(missing)}, which the router may choose.\n"
                "Have the test queries answered there too, or train a router without."
            )
        answered = log.counts() > 0
        whole = np.asarray(answered[:, np.isin(log.models, models)].all(axis=1))
        if whole.sum() < FEWEST_QUERIES:
            raise InputError(
                f"{name} has {count(int(whole.sum()), 'query', 'queries')} that every one of the router's models "
                f"answered, and a frontier needs {FEWEST_QUERIES}: it must look up whichever model is chosen.\n"
                "Send a few hundred queries to every model, and test on those."
            )
        if not whole.all():
            warn(
                f"{(~whole).sum():,} of the {len(whole):,} test queries lack some model's answer, and were left out. "
                "The intervals allow for any outcome of those, so have them answered."
            )
        kept = log.where(whole[log.query] & np.asarray(answered[whole].all(axis=0))[log.model])
        quality, cost = kept.outcomes()
        return cls(kept, quality, cost * BUDGET_QUERIES, float((~whole).mean()))

    def area_of(self, predictor: Predictor, queries: Indices | slice = slice(None)) -> float:
        cost, quality = (each[queries].mean(axis=0) for each in self._outcomes(self._choices(predictor)))
        return area(cost, quality, self.cost[queries].mean(axis=0))

    def areas_of(self, predictor: Predictor, seed: int) -> Floats:
        """The area, and then that on each resample. One seed gives all routers the same ones, so they can be paired."""
        return _areas(*_resampled_means([*self._outcomes(self._choices(predictor)), self.cost], seed))

    def frontier(self, trained: Trained, budget: float | None, seed: int) -> Frontier:
        predictor, log = trained.predictor, self.log
        steps = steps_for(trained.points, budget, log.vectors if log.embedding == OWN_VECTORS else log.queries)
        routed, (size, models) = self._choices(predictor), self.cost.shape
        choices = (
            routed,
            self._choices(predictor, blind=True),
            np.arange(models)[:, None],
            choose(self.quality, self.cost, cost_weights(self.cost.mean(axis=0))),
        )
        outcomes = [self._outcomes(each) for each in choices]
        means = _resampled_means([each for pair in outcomes for each in pair], seed)
        curves, areas = [], []
        for cost, quality in zip(means[::2], means[1::2], strict=True):
            areas.append(_areas(cost, quality, means[4]))
            log_areas = _areas(cost, quality, means[4], log_cost=True)
            curves.append(Curve(cost[0], quality[0], self.interval(areas[-1]), self.interval(log_areas)))
        shares = np.stack([np.bincount(each, minlength=models) for each in routed]) / size
        costs, qualities = (each[np.arange(size), steps] for each in outcomes[0])
        # Equal costs are a flat price, and no query can cost more than at the dearest model.
        prices = (0.0, math.inf if np.ptp(costs) else float(self.cost.max()))
        spent = for_unscored(mean_interval(costs, score_range=prices), (0.0, math.inf), self.lost)
        reached = for_unscored(mean_interval(qualities, score_range=SHARE), SHARE, self.lost)
        gain = self.interval(areas[0] - areas[1], SHARE_CHANGE)
        router, blind, single, oracle = curves
        return Frontier(router, blind, single, oracle, gain, tuple(log.models), shares, spent, reached, budget, trained)

    def interval(self, values: Floats, ends: Range = SHARE) -> Estimate:
        """From a figure and its resamples: their spread around it, and more on the side where the truth then lies.

        A hull rises with noise, so resamples lie above the area, by about as much as that lies above the truth.
        """
        value, size = float(values[0]), len(self.cost)
        low, middle, high = np.quantile(values[1:], (0.025, 0.5, 0.975)).tolist()
        below, above = middle - low + max(middle - value, 0), high - middle + max(value - middle, 0)
        estimate = Estimate(value, max(value - below, ends[0]), min(value + above, ends[1]), n=size)
        return for_unscored(for_unseen(estimate, ends, size), ends, self.lost)

    def _choices(self, predictor: Predictor, *, blind: bool = False) -> Indices:
        means = predictor.blind()
        quality, cost = (means[0][None], means[1][None]) if blind else predictor(self.log.vectors)
        indices = np.searchsorted(self.log.models, np.array(predictor.models, object))
        return indices[choose(quality, cost, cost_weights(means[1]))]

    def _outcomes(self, choices: Indices) -> tuple[Floats, Floats]:
        """(queries, points): the cost and the quality of each choice."""
        rows = np.arange(len(self.cost))[:, None]
        return self.cost[rows, choices.T], self.quality[rows, choices.T]


def hull(cost: Floats, quality: Floats) -> tuple[Floats, Floats]:
    """The corners of the rising upper concave hull of the points and of (0, 0), which is not answering at all."""
    order = np.lexsort((-quality, cost))
    cost, quality = cost[order], quality[order]
    rising = quality > np.maximum.accumulate(np.r_[0, quality[:-1]])
    xs, ys = [0.0], [0.0]
    for x, y in zip(cost[rising].tolist(), quality[rising].tolist(), strict=True):
        while len(xs) > 1 and (ys[-1] - ys[-2]) * (x - xs[-2]) <= (y - ys[-2]) * (xs[-1] - xs[-2]):
            del xs[-1], ys[-1]
        xs.append(x)
        ys.append(y)
    start = int(len(xs) > 1 and xs[1] == 0)  # A free model.
    return np.array(xs[start:]), np.array(ys[start:])


def area(cost: Floats, quality: Floats, model_costs: Floats, *, log_cost: bool = False) -> float:
    """The hull's mean over the models' range. Over its own, a router that always picks the dearest would win."""
    xs, ys = hull(cost, quality)
    priced = model_costs[model_costs > 0] if log_cost and model_costs.any() else model_costs
    low, high = priced.min(), priced.max()
    if high - low <= 1e-9 * high:
        return float(np.interp(high, xs, ys))
    at = np.r_[low, xs[(xs > low) & (xs < high)], high]
    heights = np.asarray(np.interp(at, xs, ys))
    if not log_cost:
        return float(np.trapezoid(heights, at) / (high - low))
    slopes = np.diff(heights) / np.diff(at)
    pieces = (heights[:-1] - slopes * at[:-1]) * np.diff(np.log(at)) + np.diff(heights)
    return float(pieces.sum() / np.log(high / low))


def _areas(cost: Floats, quality: Floats, model_costs: Floats, *, log_cost: bool = False) -> Floats:
    return np.array([area(*each, log_cost=log_cost) for each in zip(cost, quality, model_costs, strict=True)])


def _resampled_means(outcomes: list[Floats], seed: int) -> list[Floats]:
    """For each (queries, points) array, its mean over all queries, and then over each of the same resamples."""
    size, rng = len(outcomes[0]), np.random.default_rng(seed)
    blocks: list[list[Any]] = [[each.mean(axis=0, keepdims=True) for each in outcomes]]
    for counts in bootstrap_counts(size, _RESAMPLES, rng):
        shares = counts / size
        blocks.append([shares @ each for each in outcomes])
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
