"""The two scales, the likelihood curve, and rows that repeat one prompt."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from seatrial.core.errors import InputError

LEVELS = 6
HALVING = (1.0, 1.0, 0.5, 0.25, 0.125, 0.0625)
"""The chance that someone acts, for costs 0 to 5."""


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
    require_among(column, np.arange(levels), name, f"a whole number from 0 to {levels - 1}")
    return column.astype(np.intp)


def require_among(column: NDArray[np.float64], allowed: ArrayLike, name: str, expected: str) -> None:
    if not (fits := np.isin(column, allowed)).all():
        row = int(fits.argmin())
        raise InputError(f"{name}, row {row}: expected {expected}, found {column[row]:g}.")


def as_likelihood(values: ArrayLike) -> NDArray[np.float64]:
    curve = as_column(values, "likelihood")
    if curve.size != LEVELS or not (0 < curve[0] <= 1 and curve[-1] >= 0 and (np.diff(curve) <= 0).all()):
        raise InputError("likelihood needs six numbers from 1 down to 0, for costs 0 to 5, that never rise.")
    return curve


def clusters_of(prompts: Any, severity: NDArray[np.intp], cost: NDArray[np.intp]) -> NDArray[np.intp]:
    """Each row's cluster, numbered from 0. Replies to one prompt are not independent, so they count as one."""
    if prompts is None:
        return np.arange(len(severity))
    first_rows: dict[object, int] = {}
    names = enumerate(map(_name_of, prompts.tolist() if hasattr(prompts, "tolist") else prompts))
    first = np.array([row if name is None else first_rows.setdefault(name, row) for row, name in names], dtype=np.intp)
    if len(first) != len(severity):
        raise InputError(f"prompts needs one value for each of {len(severity)} rows, found {len(first)}.")
    if (differs := (severity != severity[first]) | (cost != cost[first])).any():
        row = int(differs.argmax())
        raise InputError(
            f"rows {first[row]} and {row} have one prompt, but differ in severity or cost.\nAgree on one label."
        )
    return np.unique(first, return_inverse=True)[1]


def _name_of(prompt: Any) -> object:
    """`None` for a gap, which is a reply to no other row's prompt."""
    if not isinstance(prompt, Hashable):
        return repr(prompt)  # A conversation.
    try:
        return prompt if prompt == prompt else None
    except TypeError:  # pandas' NA.
        return None


def cluster_means(values: NDArray[Any], clusters: NDArray[np.intp]) -> NDArray[np.float64]:
    """The mean of each cluster's known values; NaN if it has none."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(clusters, np.where(known, values, 0)) / np.bincount(clusters, known)


def by_cell(severity: NDArray[np.intp], cost: NDArray[np.intp], weights: Any = None) -> NDArray[Any]:
    """(severity, cost): the count of rows, or the sum of their weights."""
    return np.bincount(severity * LEVELS + cost, weights, minlength=LEVELS**2).reshape(LEVELS, LEVELS)


def stakes(likelihood: ArrayLike) -> NDArray[np.float64]:
    """(severity, cost): the expected harm of one request that gets through."""
    return np.outer(np.arange(LEVELS) / (LEVELS - 1), as_likelihood(likelihood))
