"""All parties and the server in one process, behind scikit-learn's conventions."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Self

from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from seatrial.core.errors import InputError, suggestion
from seatrial.core.result import ReportingEstimator, Result
from seatrial.federated.multiview.anchors import Labels
from seatrial.federated.multiview.party import Party
from seatrial.federated.multiview.server import cluster_views

Views = Mapping[Any, Any] | Sequence[Any]


class MultiviewClustering(ReportingEstimator, ClusterMixin, BaseEstimator):
    """Give every row of every view one of `n_clusters` clusters, numbered alike in all views.

    Views may differ in rows and columns, and their order of rows means nothing unless `aligned` is set. `scale`
    standardises the columns of all views, of none, or of each by its key. A view's key is its key in a mapping of
    views, or its index in a sequence. `seed` is the source of all randomness.

    After `fit`:

    - `labels_`, `aligned_`: by key, each row's cluster, and whether that can be trusted to mean the same elsewhere.
    - `confidence_`: the lowest of `view_confidence_`, a score from 0 to 1. Under 0.5 the alignment is a guess, and
      `fit` warns. It is `None` for three clusters or fewer with no pairs.
    - `reference_`: the key of the view to which the others were aligned.
    - `traffic_`: the `bytes_up` and `bytes_down` that the parties and the server would exchange.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> kinds = np.arange(400) % 5
    >>> centres = np.array([[0, 0], [9, 0], [30, 0], [0, 17], [22, 40]])[kinds]
    >>> first, second = centres + rng.normal(size=(2, 400, 2))
    >>> model = MultiviewClustering(5, scale=False).fit([first, second[::-1] @ [[0.6, 0.8], [-0.8, 0.6]]])
    >>> model.confidence_ > 0.5, np.array_equal(model.labels_[0], model.labels_[1][::-1])
    (True, True)
    """

    def __init__(
        self, n_clusters: int = 8, *, aligned: bool = False, scale: bool | Mapping[Any, bool] = True, seed: int = 0
    ):
        self.n_clusters, self.aligned, self.scale, self.seed = n_clusters, aligned, scale, seed

    def fit(self, views: Views, y: None = None, *, ids: Views | None = None, keep: Collection[Any] = ()) -> Self:
        """Cluster the `views`, a list or dict of arrays or data frames. `y` is ignored.

        `ids` gives, for some or all views, each row's object, or `None` where that is not known. A column that looks
        like an id is refused, unless its name or index is in `keep`.
        """
        tables = _by_key(views, "views")
        if len(tables) < 2:
            raise InputError(f"Aligning takes two views or more, found {len(tables)}.")
        known = {} if ids is None else _by_key(ids, "ids")
        scales = self.scale if isinstance(self.scale, Mapping) else dict.fromkeys(tables, self.scale)
        for key in (*known, *scales):
            _require_view(key, tables)
        names = {key: key if isinstance(key, str) else f"view {key}" for key in tables}
        self._parties = {
            key: Party(names[key], rows, ids=known.get(key), scale=scales.get(key, True), keep=keep)
            for key, rows in tables.items()
        }
        parties = list(self._parties.values())
        self._clustering = cluster_views(parties, self.n_clusters, aligned=self.aligned, seed=self.seed)
        alignments = {key: self._clustering.views[name] for key, name in names.items()}

        self.labels_ = {key: each.labels for key, each in alignments.items()}
        self.aligned_ = {key: each.aligned for key, each in alignments.items()}
        self.reference_ = next(key for key, each in alignments.items() if each.basis == "reference")
        self.view_confidence_ = {
            key: each.whole_confidence for key, each in alignments.items() if key != self.reference_
        }
        self.confidence_ = self._clustering.confidence
        self.traffic_ = self._clustering.traffic
        return self

    def report(self) -> Result:
        """The confidence, each row's cluster, and pictures of how the views agree."""
        check_is_fitted(self)
        return self._clustering.report()

    def predict(self, rows: Any, view: Hashable) -> Labels:
        """The clusters of new `rows` of one `view`, from that view's anchors alone."""
        check_is_fitted(self)
        _require_view(view, self._parties)
        return self._parties[view].predict(rows)


def _by_key(given: Views, name: str) -> dict[Any, Any]:
    if not isinstance(given, Mapping | list | tuple):
        raise InputError(f"{name}: expected a list or a dict with one entry a view, found {type(given).__name__}.")
    return dict(given) if isinstance(given, Mapping) else dict(enumerate(given))


def _require_view(key: Hashable, views: Mapping[Any, Any]) -> None:
    if key not in views:
        raise InputError(f"There is no view {key!r}. {suggestion(str(key), map(str, views))}")
