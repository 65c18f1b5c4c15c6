"""How much a model leans on each feature, in a form that pairs with another version's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import mean_interval
from seatrial.core.result import Reportable, Result
from seatrial.models.shap.coding import Floats
from seatrial.models.shap.log_odds import Output
from seatrial.models.shap.predictor import one_thread_a_call
from seatrial.models.shap.ranking import has_effect
from seatrial.models.shap.versions import Attributions, Sampling, Version, VersionGames


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class FeatureShares(Reportable):
    """Each feature's part of a row's total absolute attribution, averaged over rows."""

    shares: dict[str, Estimate]
    """By feature, the largest first. A column that the model does not take has exactly 0."""
    values: pd.DataFrame
    """The Shapley values of each explained row, under its label in the table that it came from."""
    is_exact: bool
    """Whether the model's trees were solved against the whole training set. Otherwise each row drew a background."""
    unseen: pd.DataFrame
    """The values that the model never saw in training, by table and column."""
    _order: str

    @classmethod
    def _of(cls, version: VersionGames, attributions: Attributions) -> Self:
        parts, taken = row_shares(attributions.values), set(version.places.tolist())
        shares = {
            version.features[index]: mean_interval(parts[:, index], score_range=SHARE)
            if index in taken
            else Estimate.exact(0, len(parts))
            for index in np.argsort(-parts.mean(axis=0), kind="stable")
        }
        values = pd.DataFrame(attributions.values, version.sampling.labels, version.features)
        return cls(shares, values, attributions.is_exact, version.unseen, version.sampling.order)

    def report(self) -> Result:
        """A metric for each feature, which a baseline pairs row by row."""
        from seatrial.models.shap.change_report import of_shares

        return of_shares(self)


def row_shares(values: Floats) -> Floats:
    """Each attribution's size as a share of its row's total. A row without any has shares of 0.

    >>> row_shares(np.array([[3.0, -1.0], [0.0, 0.0]])).tolist()
    [[0.75, 0.25], [0.0, 0.0]]
    """
    sizes = np.abs(values) * has_effect(values)
    totals = sizes.sum(axis=1, keepdims=True)
    return np.asarray(sizes / np.where(totals > 0, totals, 1))


def feature_shares(
    model: Any,
    data: Any,
    *,
    explain: Any = None,
    rows: int | None = None,
    explain_class: Any = None,
    output: Output = "probability",
    background_size: int = 100,
    seed: int = 0,
    jobs: int | None = None,
) -> FeatureShares:
    """Measure each feature's share of the reasons: the mean over rows of |φ_j| / Σ_l |φ_l|, for Shapley values φ.

    Args:
        model: A fitted estimator, or a function of rows.
        data: The training table. A model that names its columns is given only those.
        explain: The rows to explain (default: rows of `data`).
        rows: How many rows to draw and explain (default: 500).
        explain_class: The class that is explained (default: the second of two, else the predicted one).
        output: Whether a class's "probability" is explained, or its "log-odds".
        background_size: How many training rows each explained row draws, unless the model is solved exactly.
        seed: The source of all randomness.
        jobs: How many cores to use.

    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    >>> shares = feature_shares(lambda rows: 5 * rows.b + rows.a, data).shares
    >>> list(shares), shares["c"].value
    (['b', 'a', 'c'], 0.0)
    """
    return shares_of(Version.of(model, data, explain, output), rows, explain_class, background_size, seed, jobs)


def shares_of(
    version: Version, rows: int | None, explain_class: Any, background_size: int, seed: int, jobs: int | None
) -> FeatureShares:
    sampling = Sampling.of(version, rows, background_size, seed)
    with one_thread_a_call(version.model):
        games = VersionGames.of(version, version.columns, sampling, explain_class, jobs)
        return FeatureShares._of(games, games.attributions())
