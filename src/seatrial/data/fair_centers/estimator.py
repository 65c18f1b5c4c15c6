"""The scikit-learn estimator."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from typing import Any, Self, get_args

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.errors import InputError, suggestion, warn
from seatrial.core.estimate import Estimate
from seatrial.core.limits import require_within
from seatrial.data.fair_centers.groups import Bounds, Combination, Labels, make_quotas
from seatrial.data.fair_centers.offline import solve
from seatrial.data.fair_centers.problem import Problem, Solution
from seatrial.data.fair_centers.quotas import Quotas
from seatrial.data.fair_centers.scans import Floats, Rows, nearest
from seatrial.data.fair_centers.space import Distance, Moments, Space
from seatrial.data.fair_centers.stream import Chunk, solve_stream

MAX_CENTERS = 2_000


class FairCenters(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Choose k suppliers that minimise max over clients of the distance to the nearest, within bounds for each group.

    The radius is at most 3 times a certified lower bound (3 + `eps` in a stream), and usually far nearer.

    Parameters
    ----------
    n_clusters : k, the number of centers.
    bounds : {group: (least, most)}, where either end may be `None`. A group is a label, or (column, label). Groups
        left out are free. By default, a group with a share p of the suppliers gets floor((1 - slack) k p) to
        ceil((1 + slack) k p).
    slack : how far the default bounds stray from proportion.
    exact_labels : take labels that differ only in case or spacing as different groups, instead of refusing them.
    metric : "euclidean" ("l2"), "manhattan" ("l1"), or "haversine": kilometres, from degrees of latitude and longitude.
    scale : standardise each column by the suppliers' mean and spread. Haversine ignores it.
    effort : scales the work of the polish and of the bound. 0 gives the bare approximation.
    n_init : how many first pivots `fit` tries.
    eps : what `fit_stream` adds to the factor 3. Its memory grows as 1 / eps.
    random_state : the seed.

    Attributes
    ----------
    center_indices_ : (k,) the chosen suppliers' rows, ascending.
    cluster_centers_ : (k, d) those rows, unscaled.
    labels_ : (n,) the nearest center of each row of X. Only after `fit`.
    radius_ : the distance from the farthest client to its center.
    lower_bound_ : no k suppliers within the bounds have a smaller radius.
    unconstrained_radius_ : the least radius found with no bounds.
    price_of_fairness_ : an `Estimate` of the first radius over the second. Its interval holds the ratio of the optima.
    groups_ : a data frame of each group's `column`, `group`, `suppliers`, `least`, `most` and `centers`.
    points_held_ : the most rows kept from one chunk to the next. Only after `fit_stream`.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        bounds: Bounds | None = None,
        slack: float = 0.2,
        exact_labels: bool = False,
        metric: Distance = "euclidean",
        scale: bool = True,
        effort: float = 1.0,
        n_init: int = 4,
        eps: float = 0.3,
        random_state: int | np.random.RandomState | None = 0,
    ):
        self.n_clusters = n_clusters
        self.bounds = bounds
        self.slack = slack
        self.exact_labels = exact_labels
        self.metric = metric
        self.scale = scale
        self.effort = effort
        self.n_init = n_init
        self.eps = eps
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, clients: Any = None) -> Self:
        """Choose among the rows of X (n, d), to serve `clients` (m, d) or else X itself. `y` is ignored.

        `groups` holds each row's label (n,), or several columns of labels (n, c) for groups that overlap.
        """
        self._start()
        if y is not None and groups is None:
            warn("y is ignored, so no group has a share. To give each label its share, call fit(X, groups=y).")
        raw = self._matrix(X, "X", reset=True)
        labels = Labels.of(groups, len(raw))
        census: Counter[Combination] = Counter()
        labels.count_into(census)
        quotas = make_quotas(labels.columns, census, int(self.n_clusters), self.bounds, self.slack, self.exact_labels)
        moments = Moments()
        if self.metric != "haversine":
            moments.add(raw, "X")
        space = self._space_of(moments)
        suppliers, types = space.embed(raw, "X"), labels.types(census)
        served = suppliers if clients is None else space.embed(self._matrix(clients, "clients"), "clients")
        fair, free = solve(Problem(served, suppliers, types, quotas, space), self.n_init, self.effort, self._rng())
        rows = np.sort(fair.centers)
        self._finish(rows, raw[rows], types[rows], fair, free, quotas, space)
        self.labels_ = nearest(suppliers, self._centers, space.squared)[0]
        return self

    def fit_stream(
        self, suppliers: Callable[[], Iterable[tuple[Any, Any]]], *, clients: Callable[[], Iterable[Any]] | None = None
    ) -> Self:
        """As `fit`, on data that need not fit in memory, in 4 + 4 x `effort` passes.

        Each call of `suppliers` must yield the same rows anew, in chunks of (X, groups); `clients` likewise, of X.
        """
        self._start()
        if not callable(suppliers) or not (clients is None or callable(clients)):
            raise InputError("a stream is read several times.\nGive a function that returns its chunks anew each time.")
        moments = Moments()
        census: Counter[Combination] = Counter()
        for raw, labels in self._read(suppliers, "X", reset=True):
            assert labels
            labels.count_into(census)
            columns = labels.columns
            if self.metric != "haversine":
                moments.add(raw, "X")
        if not census:
            raise InputError("the stream of suppliers is empty.\nGive at least one row.")
        quotas = make_quotas(columns, census, int(self.n_clusters), self.bounds, self.slack, self.exact_labels)
        space = self._space_of(moments)
        lengths = {"X": census.total()}

        def chunks(source: Callable[[], Iterable[Any]], name: str) -> Iterator[Chunk]:
            first_row = 0
            changed = InputError(
                f"{name}: the stream was empty, or changed between passes.\nGive the same rows each time."
            )
            for raw, labels in self._read(source, name):
                if labels and not census.keys() >= set(labels.combinations):
                    raise changed
                yield Chunk(first_row, raw, space.embed(raw, name, first_row), labels.types(census) if labels else None)
                first_row += len(raw)
            if lengths.setdefault(name, first_row) != first_row or not first_row:
                raise changed

        def offered() -> Iterator[Chunk]:
            return chunks(suppliers, "X")

        served = offered if clients is None else lambda: chunks(clients, "clients")
        found = solve_stream(offered, served, quotas, space, self.eps, self.effort, self._rng())
        chosen = sorted((found.suppliers[center] for center in found.fair.centers), key=lambda held: held.row)
        rows, raw, types = (np.array([getattr(held, part) for held in chosen]) for part in ("row", "raw", "type"))
        self._finish(rows, raw, types, found.fair, found.free, quotas, space)
        self.points_held_ = found.most_held
        return self

    def predict(self, X: Any) -> Rows:
        """The place, among the centers, of each row's nearest."""
        return nearest(self._embed(X), self._centers, self._space.squared)[0]

    def transform(self, X: Any) -> Floats:
        """(n, k): each row's distance to each center, in the radius's unit."""
        points = self._embed(X)
        return self._space.between(points, self._centers)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the radius that the centers have on these clients."""
        _, keys = nearest(self._embed(X), self._centers, self._space.squared)
        return -float(self._space.distance(keys.max()))

    def _space_of(self, moments: Moments) -> Space:
        return Space(self.metric) if self.metric == "haversine" else moments.space(self.metric, "X", scale=self.scale)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _start(self) -> None:
        ranges = {
            "n_clusters": (Integral, 1, math.inf),
            "n_init": (Integral, 1, 1_000),
            "slack": (Real, 0, 1),
            "effort": (Real, 0, 1_000),
            "eps": (Real, 0.01, 100),
        }
        for name, (kind, least, most) in ranges.items():
            value: Any = getattr(self, name)
            if not (isinstance(value, kind) and least <= float(getattr(self, name)) <= most):
                noun = "a whole number" if kind is Integral else "a number"
                span = f"of at least {least}" if most == math.inf else f"from {least:,} to {most:,}"
                raise InputError(f"{name} must be {noun} {span}, found {value!r}.")
        require_within(self.n_clusters, MAX_CENTERS, where="n_clusters", unit="centers", remedy="Ask for fewer.")
        if self.metric not in get_args(Distance):
            raise InputError(f'unknown metric "{self.metric}".\n{suggestion(str(self.metric), get_args(Distance))}')
        if self.bounds is not None and not hasattr(self.bounds, "items"):
            raise InputError(f"bounds: expected a mapping, found {self.bounds!r:.60}.\nGive {{group: (least, most)}}.")
        for of_one_kind_of_fit in ("labels_", "points_held_"):
            self.__dict__.pop(of_one_kind_of_fit, None)

    def _matrix(self, values: Any, name: str, reset: bool = False) -> FloatArray:
        try:
            values = as_numpy(values) if hasattr(values, "detach") else values
            return validate_data(self, values, reset=reset, dtype=[np.float64, np.float32])
        except ValueError as error:
            raise InputError(f"{name}: {error}") from error

    def _read(
        self, source: Callable[[], Iterable[Any]], name: str, reset: bool = False
    ) -> Iterator[tuple[FloatArray, Labels | None]]:
        for chunk in source():
            if name == "X" and not (isinstance(chunk, tuple) and len(chunk) == 2):
                raise InputError("each chunk of suppliers must be a pair.\nYield (X, groups), or (X, None).")
            values, groups = chunk if name == "X" else (chunk, None)
            if len(values):
                raw, reset = self._matrix(values, name, reset), False
                yield raw, Labels.of(groups, len(raw)) if name == "X" else None

    def _embed(self, X: Any) -> Floats:
        check_is_fitted(self, "center_indices_")
        return self._space.embed(self._matrix(X, "X"), "X")

    def _finish(
        self, rows: Rows, raw: FloatArray, types: Rows, fair: Solution, free: Solution, quotas: Quotas, space: Space
    ) -> None:
        assert len(set(rows)) == quotas.k, "the centers are distinct"
        assert quotas.met_by(types), "the centers are fair"
        self._space, self._centers, self._n_features_out = space, space.embed(raw, "X"), quotas.k
        self.center_indices_, self.cluster_centers_ = rows, raw
        self.radius_, self.lower_bound_, self.unconstrained_radius_ = fair.radius, fair.lower_bound, free.radius
        self.price_of_fairness_ = _price(fair, free) if quotas.binding else Estimate.exact(1)
        self.groups_ = pd.DataFrame(quotas.groups, columns=["column", "group"]).assign(
            suppliers=quotas.membership() @ quotas.sizes,
            least=quotas.low,
            most=quotas.high,
            centers=quotas.counts(types),
        )


def _price(fair: Solution, free: Solution) -> Estimate:
    def ratio(top: float, bottom: float) -> float:
        return 1.0 if top <= bottom else top / bottom if bottom else math.inf

    if fair.optimal and free.optimal:
        return Estimate.exact(ratio(fair.radius, free.radius))
    ends = ratio(fair.lower_bound, free.radius), ratio(fair.radius, free.lower_bound)
    return Estimate(ratio(fair.radius, free.radius), *ends, "certified")
