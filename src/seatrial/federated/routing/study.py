"""What federating gained: the same kind of router trained alone, on the pooled logs, and on less data."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from sklearn.base import clone

from seatrial.core.errors import SeatrialWarning
from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.progress import listening, track
from seatrial.federated.routing.centres import SMALLEST_GROUP
from seatrial.federated.routing.frontier import FEWEST_QUERIES, TestSet
from seatrial.federated.routing.log import Log
from seatrial.federated.routing.policy import Predictor
from seatrial.federated.routing.router import Router

_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)


@dataclass(frozen=True, slots=True)
class Alone:
    """A client's local router beside the shared one."""

    auc: float
    """On all test queries."""
    own_gain: float | None
    """The shared router's area less the local one's, on the client's own test queries, if it has enough."""


@dataclass(frozen=True, slots=True)
class Locals:
    """The routers that the clients train alone."""

    clients: dict[str, Alone]
    auc: Estimate
    """Their mean area."""
    federation_gain: Estimate
    """The shared router's area less that mean, on the same queries."""


def trained_alone(router: Router, log: Log, test: TestSet) -> Locals:
    found, areas, shared = {}, [], router._checked().predictor
    for name, own in track(log.by_client().items(), "Local routers"):
        local, gain = refitted(router, own), None
        queries = np.unique(test.log.query[test.log.clients[test.log.client] == name])
        if len(queries) >= FEWEST_QUERIES:
            gain = test.area_of(shared, queries) - test.area_of(local, queries)
        areas.append(test.areas_of(local, router.seed))
        found[name] = Alone(float(areas[-1][0]), gain)
    mean = np.mean(areas, axis=0)
    return Locals(found, test.interval(mean), test.interval(test.areas_of(shared, router.seed) - mean, SHARE_CHANGE))


def pooled_area(router: Router, log: Log, test: TestSet) -> Estimate:
    return test.interval(test.areas_of(refitted(router, log.pooled()), router.seed))


def learning_curve(router: Router, log: Log, test: TestSet) -> list[tuple[int, float]]:
    """The number of records and the area, for growing shares of the queries."""
    rank, curve = np.random.default_rng(router.seed).permutation(len(log.queries)), []
    for share in track(_SHARES, "Smaller logs"):
        kept = rank[log.query] < share * len(rank)
        if kept.any() and max(len(own.queries) for own in log.where(kept).by_client().values()) >= SMALLEST_GROUP:
            part = refitted(router, log.where(kept))
            curve.append((int(part.arrays["totals"][:, 0].sum()), test.area_of(part)))
    return [*curve, (len(log), test.area_of(router._checked().predictor))]


def refitted(router: Router, log: Log) -> Predictor:
    with _aside():
        return clone(router).fit(log)._checked().predictor


@contextmanager
def _aside() -> Iterator[None]:
    """The progress and the cautions of a router that is only there to compare with would confuse."""
    with warnings.catch_warnings(), listening(lambda *_: None):
        warnings.simplefilter("ignore", SeatrialWarning)
        yield
