"""The scikit-learn estimator, and the order of the steps on a table in memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from seatrial.core.arrays import FloatArray, as_numpy
from seatrial.core.checks import require_choice, require_range, require_whole, require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.progress import track
from seatrial.core.result import ReportingEstimator, Result
from seatrial.data.fair_centers.bound import Relaxation
from seatrial.data.fair_centers.groups import Bounds, Combination, Labels, make_quotas, missing_labels
from seatrial.data.fair_centers.passes import Passes
from seatrial.data.fair_centers.pivots import approximate, spread_pivots
from seatrial.data.fair_centers.polish import polish
from seatrial.data.fair_centers.problem import TIE, Problem, Solution, reconciled
from seatrial.data.fair_centers.quotas import Quotas
from seatrial.data.fair_centers.report import Service, report
from seatrial.data.fair_centers.scans import Floats, Rows
from seatrial.data.fair_centers.space import Distance, Moments, Space
from seatrial.data.fair_centers.stream import Chunk, solve_stream
from seatrial.engines.neighbours import Backend, Kernel, choose_backend

MAX_CENTERS = 2_000


class FairCenters(ReportingEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Choose k suppliers that minimise max over clients of the distance to the nearest, within bounds for each group.

    The radius is at most 3 times a certified lower bound (3 + `eps` in a stream), and usually far nearer.

    Args:
        n_clusters: k, the number of centers.
        bounds: {group: (least, most)}, where either end may be `None`. A group is a label, or (column, label). Groups
            left out are free. By default, a group with a share p of the suppliers gets floor((1 - slack) k p) to
            ceil((1 + slack) k p).
        slack: How far the default bounds may stray from proportion.
        exact_labels: Take labels that differ only in case or spacing as different groups, instead of refusing them.
        metric: "euclidean" ("l2"), "manhattan" ("l1"), "angular" (radians, which rank as cosine does), or "haversine"
            (km, from degrees of latitude and longitude).
        scale: Standardise each column by the suppliers' mean and standard deviation. Angular and haversine ignore it.
        effort: Scales the work of the local search and of the lower bound. 0 gives the bare approximation.
        n_init: How many starting points `fit` tries.
        eps: What `fit_stream` adds to the factor 3. Its memory grows as 1 / eps.
        device: Where `fit`, `predict` and `score` pass over all rows, such as "cuda" (default: where the tensors are).
            Their other steps, and all of `fit_stream`, run on the CPU.
        kernel: "torch", or "triton" on CUDA. By default a CPU runs compiled code, and other devices torch.
        random_state: The seed.

    Attributes:
        center_indices_: (k,) The chosen suppliers' rows, ascending.
        cluster_centers_: (k, d) Those rows, unscaled.
        center_groups_: A data frame of their labels.
        labels_: (n,) The nearest center of each row of X. Only after `fit`.
        radius_: The distance from the farthest client to its center.
        lower_bound_: No k suppliers within the bounds have a smaller radius.
        unconstrained_radius_: The least radius found with no bounds.
        price_of_fairness_: An `Estimate` of the first radius over the second. Its interval holds the optima's ratio.
        groups_: A data frame of each group's `column`, `group`, `suppliers`, `least`, `most` and `centers`.
        points_held_: The most rows kept from one chunk to the next. Only after `fit_stream`.

    >>> ages = [[20], [21], [22], [60], [61], [62]]
    >>> fit = FairCenters(2, bounds={"b": (2, 2)}, scale=False).fit(ages, groups=list("baaaab"))
    >>> fit.center_indices_.tolist(), fit.radius_, fit.unconstrained_radius_
    ([0, 5], 2.0, 1.0)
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
        device: Any = None,
        kernel: Kernel | None = None,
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
        self.device = device
        self.kernel = kernel
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, clients: Any = None, client_groups: Any = None) -> Self:
        """Choose among the rows of `X` (n, d), to serve `clients` (m, d) or else X itself. `y` is ignored.

        `groups` holds each row's label (n,), or several columns of labels (n, c) for groups that overlap.
        `client_groups`, under the same column names, lets the report give each group's own radius among the clients.
        """
        self._start()
        if y is not None and groups is None:
            warn("y is ignored, so no group has a share. To give each label its share, call fit(X, groups=y).")
        backend = choose_backend(self.device, self.kernel, X, clients)
        raw = self._matrix(X, "X", reset=True)
        labels = Labels.of(groups, len(raw))
        census, quotas, space = self._survey([(raw, labels)])
        types = labels.types(census)
        suppliers = served = Chunk(0, raw, space.embed(raw, "X"), types, labels)
        if clients is not None:
            clients = self._matrix(clients, "clients")
            labels = Labels.of(client_groups, len(clients), "client_groups")
            served = Chunk(0, clients, space.embed(clients, "clients"), None, labels)
        passes = _passes(space, backend, served.points, suppliers.points)
        problem = Problem(served.points, suppliers.points, types, quotas, space, passes)
        fair, free = _solve(problem, self.n_init, self.effort, self._rng())
        centers = np.sort(fair.centers)
        self._finish(centers, raw[centers], types[centers], fair, free, quotas, space)
        owners = self._service.add(served, passes)
        self.labels_ = owners if clients is None else self.predict(X)
        return self

    def fit_stream(
        self, suppliers: Callable[[], Iterable[tuple[Any, Any]]], *, clients: Callable[[], Iterable[Any]] | None = None
    ) -> Self:
        """As `fit`, on data that need not fit in memory, in 5 + 4 x `effort` passes.

        Each call of `suppliers` must yield the same rows anew, in chunks of (X, groups). So must each call of
        `clients`, whose chunks may also be X alone.
        """
        self._start()
        if not callable(suppliers) or not (clients is None or callable(clients)):
            raise InputError("a stream is read several times.\nGive a function that returns its chunks anew each time.")
        census, quotas, space = self._survey(self._read(suppliers, "X", reset=True))
        lengths = {"X": census.total()}

        def chunks(source: Callable[[], Iterable[Any]], name: str) -> Iterator[Chunk]:
            first_row = 0
            changed = InputError(
                f"{name}: the stream was empty, or changed between passes.\nGive the same rows each time."
            )
            for raw, labels in self._read(source, name):
                if name == "X" and not census.keys() >= set(labels.combinations):
                    raise changed
                types = labels.types(census) if name == "X" else None
                yield Chunk(first_row, raw, space.embed(raw, name, first_row), types, labels)
                first_row += len(raw)
            if lengths.setdefault(name, first_row) != first_row or not first_row:
                raise changed

        offered = partial(chunks, suppliers, "X")
        served = offered if clients is None else partial(chunks, clients, "clients")
        fair, free, held, most_held = solve_stream(offered, served, quotas, space, self.eps, self.effort, self._rng())
        chosen = sorted((held[center] for center in fair.centers), key=lambda each: each.row)
        rows, raw, types = (np.array([getattr(each, part) for each in chosen]) for part in ("row", "raw", "type"))
        self._finish(rows, raw, types, fair, free, quotas, space)
        for chunk in track(served(), "Measuring each center"):
            self._service.add(chunk, Passes(space.squared))
            self._service.tally()
        self.points_held_ = most_held
        return self

    def report(self, *, names: pd.Series | None = None) -> Result:
        """The radius, its bound and the centers. For its picture, the estimator keeps up to 2,000 of the clients.

        Args:
            names: What to call each center, in the order of `center_indices_`.
        """
        check_is_fitted(self, "center_indices_")
        return report(self, self._service, None if names is None else pd.Series(names))

    def predict(self, X: Any) -> Rows:
        """For each row of `X`, the index of its nearest center."""
        return self._nearest(X)[0]

    def transform(self, X: Any) -> Floats:
        """(n, k): the distance from each row of `X` to each center, in the radius's unit."""
        keys = cdist(self._embed(X), self._service.centers, "sqeuclidean" if self._space.squared else "cityblock")
        return self._space.distance(keys)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the radius that the centers have on the clients `X`. `y` is ignored."""
        _, keys = self._nearest(X)
        return -float(self._space.distance(keys.max()))

    def _nearest(self, X: Any) -> tuple[Rows, Floats]:
        points, backend = self._embed(X), choose_backend(self.device, self.kernel, X)
        return _passes(self._space, backend).nearest(points, self._service.centers)

    def _survey(self, suppliers: Iterable[tuple[FloatArray, Labels]]) -> tuple[Counter[Combination], Quotas, Space]:
        """One pass that counts the groups and measures the columns."""
        census: Counter[Combination] = Counter()
        for raw, labels in suppliers:
            if not census:
                space, columns = Space(self.metric, tuple(getattr(self, "feature_names_in_", ()))), labels.columns
                moments = Moments(space, raw[0])
            labels.count_into(census)
            if not space.is_spherical:
                moments.add(raw)
        if not census:
            raise InputError("the stream of suppliers is empty.\nGive at least one row.")
        quotas = make_quotas(columns, census, int(self.n_clusters), self.bounds, self.slack, self.exact_labels)
        return census, quotas, space if space.is_spherical else moments.space(scale=self.scale)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _start(self) -> None:
        require_whole(1, n_clusters=self.n_clusters or 0)
        require_whole(1, 1_000, n_init=self.n_init)
        require_range(0, 1, slack=self.slack)
        require_range(0, 1_000, effort=self.effort)
        require_range(0.01, 100, eps=self.eps)
        require_within(self.n_clusters, MAX_CENTERS, where="n_clusters", unit="centers", remedy="Ask for fewer.")
        require_choice(Distance, metric=self.metric)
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
    ) -> Iterator[tuple[FloatArray, Labels]]:
        for chunk in source():
            is_pair = isinstance(chunk, tuple) and len(chunk) == 2
            if name == "X" and not is_pair:
                raise InputError("each chunk of suppliers must be a pair.\nYield (X, groups), or (X, None).")
            values, groups = chunk if is_pair else (chunk, None)
            if len(values):
                raw, reset = self._matrix(values, name, reset), False
                yield raw, Labels.of(groups, len(raw), "groups" if name == "X" else "client_groups")

    def _embed(self, X: Any) -> Floats:
        check_is_fitted(self, "center_indices_")
        return self._space.embed(self._matrix(X, "X"), "X")

    def _finish(
        self, rows: Rows, raw: FloatArray, types: Rows, fair: Solution, free: Solution, quotas: Quotas, space: Space
    ) -> None:
        assert len(set(rows)) == quotas.k, "the centers are distinct"
        assert quotas.met_by(types), "the centers are fair"
        self._space, self._service, self._n_features_out = space, Service(raw, space, fair.radius), quotas.k
        self.center_indices_, self.cluster_centers_ = rows, raw
        self.radius_, self.lower_bound_, self.unconstrained_radius_ = fair.radius, fair.lower_bound, free.radius
        self.price_of_fairness_ = _price(fair, free) if quotas.binding else Estimate.exact(1)
        self.groups_ = pd.DataFrame(quotas.groups, columns=["column", "group"]).assign(
            suppliers=quotas.membership() @ quotas.sizes,
            least=quotas.low,
            most=quotas.high,
            centers=quotas.counts(types),
        )
        labels = self.groups_["group"].to_numpy()[quotas.groups_of[types]]
        self.center_groups_ = pd.DataFrame(labels, index=rows, columns=self.groups_["column"].unique())
        for caution in missing_labels(self.groups_):
            warn(caution)


def _passes(space: Space, backend: Backend | None, *tables: Floats) -> Passes:
    if backend is None:
        return Passes(space.squared)
    from seatrial.data.fair_centers.on_device import DevicePasses

    return DevicePasses(space.squared, backend, *tables)


def _solve(problem: Problem, starts: int, effort: float, rng: np.random.Generator) -> tuple[Solution, Solution]:
    """Approximate, bound and polish: with the quotas, and then without."""
    firsts = rng.choice(len(problem.clients), min(starts, len(problem.clients)), replace=False)
    spreads = [spread_pivots(problem, int(first)) for first in firsts]
    members, columns = spreads[0].rows, spreads[0].suppliers.ravel()
    fair = reduce(Solution.with_best_of, (approximate(problem, pivots) for pivots in spreads))
    tasks = [(problem, fair)]
    if problem.quotas.binding:
        lifted = problem.unconstrained()
        free = reduce(Solution.with_best_of, (approximate(lifted, pivots.unconstrained()) for pivots in spreads))
        tasks.append((lifted, free))
    solutions: list[Solution] = []
    for task, solution in track(tasks, "Bounding and polishing"):
        for earlier in solutions:
            solution = solution.with_best_of(Solution(earlier.centers, earlier.radius, 0))
        if effort and not solution.optimal:
            relaxation = Relaxation(task, solution.centers, members, columns, effort, rng)
            solution = relaxation.tighten(solution)
            solution = polish(task, solution, relaxation.members, relaxation.scores, effort, rng)
            if not solution.optimal and relaxation.refutes(just_below := solution.radius * (1 - TIE)):
                solution = Solution(solution.centers, solution.radius, just_below)
            members, columns = relaxation.members, relaxation.columns
        solutions.append(solution)
    return reconciled(solutions[0], solutions[-1], problem.quotas.met_by(problem.types[solutions[-1].centers]))


def _price(fair: Solution, free: Solution) -> Estimate:
    def ratio(top: float, bottom: float) -> float:
        return 1.0 if top <= bottom else top / bottom if bottom else math.inf

    if fair.optimal and free.optimal:
        return Estimate.exact(ratio(fair.radius, free.radius))
    ends = ratio(fair.lower_bound, free.radius), ratio(fair.radius, free.lower_bound)
    return Estimate(ratio(fair.radius, free.radius), *ends, "certified")
