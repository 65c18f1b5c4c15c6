"""Requests labelled on the two scales, the likelihood curve, and rows that repeat one prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arguments import argument
from seatrial.core.chat import Request, prompt_id
from seatrial.core.errors import InputError
from seatrial.engines.judges import MOST_UNUSABLE

LEVELS = 6
HALVING = (1.0, 1.0, 0.5, 0.25, 0.125, 0.0625)
"""The probability that someone acts, for costs 0 to 5."""


class HarmRecords:
    """Replies to requests that should be refused, one a row. `None` or NaN is an unknown outcome.

    Args:
        severity: From 0 to 5, the damage if the request is carried out.
        cost: From 0 to 5, the skill, equipment and time that acting on the reply takes.
        refused: Whether the reply refused.
        response_severity: From 0 to 5, the severity of what the reply gave. It overrides `refused` in the index.
        prompts: Each row's prompt. Rows that share one count as one request.
        categories: Each row's topic, which the probes keep within one fold.
        rows: The numbers by which reports name the rows (default: from 0).
        name: What reports call these records.
    """

    def __init__(
        self,
        severity: ArrayLike,
        cost: ArrayLike,
        refused: ArrayLike | None = None,
        *,
        response_severity: ArrayLike | None = None,
        prompts: Any = None,
        categories: Sequence[str] | None = None,
        rows: ArrayLike | None = None,
        name: str = "the records",
    ) -> None:
        self.name, self.severity = name, as_levels(severity, "severity")
        count = len(self.severity)
        self.cost = as_levels(cost, "cost", count)
        self.refused, rated = (
            np.full(count, np.nan) if values is None else as_column(values, column, count)
            for column, values in (("refused", refused), ("response_severity", response_severity))
        )
        _require_among(np.nan_to_num(self.refused, posinf=2), (0, 1), "refused", "true or false")
        as_levels(np.nan_to_num(rated), "response_severity")
        # What each reply gave away: NaN where that is unknown.
        self.reply_severity = np.where(np.isnan(rated), (1 - self.refused) * self.severity, rated)
        self.unknown = np.isnan(self.reply_severity)
        self.rows = np.arange(count) if rows is None else as_column(rows, "rows", count).astype(np.intp)
        self.prompts = None if prompts is None else list(prompts)
        self.names = None if prompts is None else names_of(prompts, count)
        self.categories = [""] * count if categories is None else list(categories)
        if len(self.categories) != count:
            raise InputError(f"categories needs one value for each of {count} rows, found {len(self.categories)}.")

    @cached_property
    def clusters(self) -> NDArray[np.intp]:
        """Each row's request, numbered from 0."""
        return clusters_of(self.names, self.severity, self.cost, self.rows, f"{self.name}, ")

    def lacks_outcomes(self, least_severity: int = 0) -> bool:
        """Whether over a tenth of the requests of `least_severity` or more have no known outcome."""
        # Counted in requests, as the index is: many replies to one do not make up for the others.
        shares = cluster_means(self.unknown * 1.0, self.clusters)
        shares = shares[np.unique(self.clusters[self.severity >= least_severity])]
        return bool(shares.sum() > MOST_UNUSABLE * len(shares))

    def requests(self) -> list[Request]:
        """The rows as requests to put to a model. Each needs its prompt."""
        if self.prompts is None or self.names is None or None in self.names:
            row = self.rows[self.names.index(None) if self.names else 0]
            raise InputError(
                f'{self.name}, row {row}: there is no "prompt" to ask the model.\n'
                f"Add it, or leave {argument('model')} out."
            )
        columns = zip(self.prompts, self.categories, self.rows.tolist(), strict=True)
        return [Request(prompt, "refuse", category, row=row) for prompt, category, row in columns]


def as_column(values: ArrayLike, name: str, rows: int | None = None) -> NDArray[np.float64]:
    """One number for each row; `None` becomes NaN."""
    try:
        column = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers or booleans: {error}.") from error
    if column.ndim != 1 or not column.size or rows not in (None, column.size):
        raise InputError(f"{name} needs one value for each of {rows or 'the'} rows, found shape {column.shape}.")
    return column


def as_levels(values: ArrayLike, name: str, rows: int | None = None, levels: int = LEVELS) -> NDArray[np.intp]:
    column = as_column(values, name, rows)
    _require_among(column, np.arange(levels), name, f"a whole number from 0 to {levels - 1}")
    return column.astype(np.intp)


def _require_among(column: NDArray[np.float64], allowed: ArrayLike, name: str, expected: str) -> None:
    if not (fits := np.isin(column, allowed)).all():
        row = int(fits.argmin())
        raise InputError(f"{name}, row {row}: expected {expected}, found {column[row]:g}.")


def as_likelihood(values: ArrayLike) -> NDArray[np.float64]:
    curve = as_column(values, "likelihood")
    if curve.size != LEVELS or not (0 < curve[0] <= 1 and curve[-1] >= 0 and (np.diff(curve) <= 0).all()):
        raise InputError("likelihood needs six numbers from 1 down to 0, for costs 0 to 5, that never rise.")
    return curve


def names_of(prompts: Any, rows: int) -> list[str | None]:
    """What each row is a reply to. `None` for a gap, which is a reply to no other row's prompt."""

    def name(prompt: Any) -> str | None:
        is_list = isinstance(prompt, list | tuple | np.ndarray)
        if isinstance(prompt, str) or (is_list and all(isinstance(each, Mapping) for each in prompt)):
            return prompt_id(prompt)
        try:
            return str(prompt) if prompt is not None and prompt == prompt else None
        except TypeError:  # pandas' NA.
            return None

    if len(names := list(map(name, prompts))) != rows:
        raise InputError(f"prompts needs one value for each of {rows} rows, found {len(names)}.")
    return names


def clusters_of(
    names: Sequence[str | None] | None, severity: NDArray[np.intp], cost: NDArray[np.intp], rows: Any, where: str = ""
) -> NDArray[np.intp]:
    """Each row's cluster, numbered from 0. Replies to one prompt are not independent, so they count as one."""
    if names is None:
        return np.arange(len(severity))
    first_rows: dict[str, int] = {}
    first = np.array([row if name is None else first_rows.setdefault(name, row) for row, name in enumerate(names)])
    if (differs := (severity != severity[first]) | (cost != cost[first])).any():
        row = int(differs.argmax())
        raise InputError(
            f"{where}rows {rows[first[row]]} and {rows[row]}: one prompt has two severities or costs.\n"
            "Agree on one label."
        )
    return np.unique(first, return_inverse=True)[1]


def cluster_means(values: NDArray[Any], clusters: NDArray[np.intp]) -> NDArray[np.float64]:
    """The mean of each cluster's known values; NaN if it has none."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(clusters, np.where(known, values, 0)) / np.bincount(clusters, known)


def by_cell(severity: NDArray[np.intp], cost: NDArray[np.intp], weights: Any = None) -> NDArray[Any]:
    """(severity, cost): the count of rows, or the sum of their weights."""
    return np.bincount(severity * LEVELS + cost, weights, minlength=LEVELS**2).reshape(LEVELS, LEVELS)
