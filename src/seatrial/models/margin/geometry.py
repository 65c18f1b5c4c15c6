"""The space in which margins and angles are measured, and the way to and from the features' own units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]
_LARGEST = 1e100


@dataclass(frozen=True, slots=True)
class Geometry:
    """A point is (x - centre) / spread over the `kept` columns, followed by a 1 if there is an intercept."""

    centre: Floats
    spread: Floats
    kept: NDArray[np.bool_]
    scale: bool
    intercept: bool

    def from_units(self, coef: Floats, intercept: float) -> tuple[Floats, float]:
        """The weights here that give the same scores, and the offset that is left if there is no intercept."""
        weights, offset = (coef * self.spread)[self.kept], float(intercept + coef @ self.centre)
        return (np.append(weights, offset), 0.0) if self.intercept else (weights, offset)

    def to_units(self, weights: Floats) -> tuple[Floats, Floats]:
        """Coefficients and intercept in the features' units, for one vector of weights or a row each."""
        coef = np.zeros((*weights.shape[:-1], len(self.kept)))
        coef[..., self.kept] = weights[..., : self.kept.sum()] / self.spread[self.kept]
        return coef, (weights[..., -1] if self.intercept else 0.0) - coef @ self.centre


def embed(features: NDArray[Any], *, scale: bool, intercept: bool) -> tuple[Geometry, Floats]:
    """The geometry of these features, and a new array of their points in it."""
    count, width = features.shape
    largest = float(max(features.max(), -features.min()))
    if largest > _LARGEST or 0 < largest < 1 / _LARGEST:
        raise InputError(f"features: the largest value is {largest:g}, outside 1e-100 to 1e100.\nChange their units.")
    points = np.empty((count, width + intercept))
    points[:, :width], points[:, width:] = features, 0
    centre, spread, kept = np.zeros(width), np.ones(width), np.ones(width, dtype=bool)
    if scale:
        # Counting from the first row leaves a constant column exactly zero, however long it is.
        first = points[0].copy()
        points -= first
        mean = points.mean(axis=0)
        points -= mean
        centre, deviation = (first + mean)[:width], np.sqrt(np.einsum("ij,ij->j", points, points) / count)
        # Their squares underflow, so they would pass for constant.
        if faint := [column for column in np.flatnonzero(deviation < 1 / _LARGEST) if points[:, column].any()]:
            raise InputError(f"features: column {faint[0]} (from 0) varies by less than 1e-100.\nChange its units.")
        varies = deviation > np.finfo(float).eps * np.abs(first)
        deviation[~varies] = 1
        points /= deviation
        spread, kept = deviation[:width], varies[:width]
        if not kept.all():
            points = np.compress(np.append(kept, np.ones(int(intercept), dtype=bool)), points, axis=1)
    if not (kept.any() and largest):
        raise InputError("features: every column is constant.\nGive columns that tell the rows apart.")
    if intercept:
        points[:, -1] = 1
    return Geometry(centre, spread, kept, scale, intercept), points


def lengths(rows: Floats) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def cosines(weights: Floats, direction: Floats) -> Floats:
    """Each row's cosine with a unit vector. NaN where either is zero."""
    sizes = lengths(weights) * direction.any()
    return np.divide(weights @ direction, sizes, out=np.full(len(weights), np.nan), where=sizes > 0).clip(-1, 1)
