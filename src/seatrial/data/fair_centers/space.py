"""Where distances are measured: the metric, and the scaling of the columns."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from seatrial.core.arguments import with_flag
from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError, listing
from seatrial.core.points import unit_rows
from seatrial.data.fair_centers.scans import Floats, standardise

Distance = Literal["euclidean", "l2", "manhattan", "l1", "angular", "haversine"]
LATITUDE, LONGITUDE = ("latitude", "lat"), ("longitude", "lon", "lng", "long")
EARTH_RADIUS_KM = 6371.0088
# Within these, no square of a difference overflows, or underflows beside a column's spread.
_SMALLEST, _LARGEST = 1e-100, 1e100
_BLOCK = 4096
# Chords rank as arcs do, so the scans measure chords. The proofs use arcs, which obey the triangle inequality.
_SPHERE_RADII = {"angular": 1.0, "haversine": EARTH_RADIUS_KM}


@dataclass(frozen=True, slots=True)
class Space:
    metric: Distance
    features: tuple[str, ...]
    """The columns' names, if they have any."""
    origin: Floats | None = None
    spread: Floats | None = None

    @property
    def squared(self) -> bool:
        return self.metric not in ("manhattan", "l1")

    @property
    def is_spherical(self) -> bool:
        return self.metric in _SPHERE_RADII

    @property
    def unit(self) -> str | None:
        return {"angular": "rad", "haversine": "km"}.get(self.metric)

    @property
    def longitude_first(self) -> bool:
        first, second = map(str.casefold, self.features or ("", ""))
        return first in LONGITUDE or second in LATITUDE

    def embed(self, points: FloatArray, name: str, first_row: int = 0) -> Floats:
        """Coordinates for the scans: scaled columns, or points on the unit sphere."""
        if self.metric == "haversine":
            return self._on_sphere(points, name, first_row)
        if self.metric == "angular":
            return np.asarray(unit_rows(np.ascontiguousarray(points, np.float64), name, first_row), np.float64)
        if self.origin is None or self.spread is None:
            self.require_moderate(points, points, name, first_row)
            # Numba would compile every scan again for a read-only array.
            return np.require(points, np.float64, ["C", "W"])
        scaled = np.empty(points.shape)
        standardise(points, self.origin, self.spread, scaled)
        self.require_moderate(scaled, points, name, first_row)
        return scaled

    def distance(self, key: Any) -> Any:
        if self.is_spherical:
            return 2 * _SPHERE_RADII[self.metric] * np.arcsin(np.minimum(np.sqrt(key) / 2, 1))
        return np.sqrt(key) if self.squared else key

    def key(self, distance: float) -> float:
        if self.is_spherical:
            angle = distance / _SPHERE_RADII[self.metric]
            return np.inf if angle >= np.pi else float((2 * np.sin(angle / 2)) ** 2)
        return float(distance**2 if self.squared else distance)

    def column(self, index: int) -> str:
        return f'column "{self.features[index]}"' if self.features else f"column {index}"

    def require_moderate(self, points: FloatArray, as_given: FloatArray, name: str, first_row: int) -> None:
        if max(float(points.max()), -float(points.min())) > _LARGEST:
            row, index = np.argwhere(np.abs(points) > _LARGEST)[0]
            raise InputError(
                f"{name}, row {first_row + row}, {self.column(index)}: {as_given[row, index]:g} is too large to "
                "measure distances with.\nRescale the column, or remove the row."
            )

    def _on_sphere(self, points: FloatArray, name: str, first_row: int) -> Floats:
        advice = f"Give a latitude and a longitude, in degrees and in that order{with_flag('column')}."
        if points.shape[1] != 2:
            columns = listing(self.features) or points.shape[1]
            raise InputError(f"{name}: the haversine distance needs 2 columns, found {columns}.\n{advice}")
        order = slice(None, None, -1 if self.longitude_first else 1)
        if (outside := np.abs(points) > (90, 360)[order]).any():
            row, index = np.argwhere(outside)[0]
            raise InputError(
                f"{name}, row {first_row + row}, {self.column(index)}: {points[row, index]:g} is not a "
                f"{('latitude', 'longitude')[order][index]}.\n{advice}"
            )
        latitude, longitude = np.radians(points.T[order], dtype=np.float64)
        ring = np.cos(latitude)
        return np.stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)], axis=1)


class Moments:
    """Each column's mean and spread, summed in fixed blocks so that no bit depends on how the rows arrive."""

    def __init__(self, space: Space, first: FloatArray) -> None:
        # Measured from the first row, a constant column has a spread of exactly 0.
        self._space, self._first, self._waiting = space, first.astype(np.float64), first[None][:0]
        self._count = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._varies: Any = False

    def add(self, points: FloatArray) -> None:
        self._space.require_moderate(points, points, "X", self._count + len(self._waiting))
        points = np.concatenate([self._waiting, points]) if len(self._waiting) else points
        whole = len(points) - len(points) % _BLOCK
        for start in range(0, whole, _BLOCK):
            self._merge(points[start : start + _BLOCK])
        self._waiting = points[whole:].copy()

    def space(self, *, scale: bool) -> Space:
        """The space for the rows added, which may `scale` them to a spread of 1. Call it once, after the last."""
        if len(self._waiting):
            self._merge(self._waiting)
        spread = np.sqrt(self._squares / self._count)
        faint = self._varies & (spread < _SMALLEST)
        if faint.any() and (scale or spread.max() < _SMALLEST):
            raise InputError(
                f"X, {self._space.column(faint.argmax())}: a spread under {_SMALLEST:g} is too small to measure "
                "distances with.\nRescale the column."
            )
        if not scale:
            return self._space
        return replace(self._space, origin=self._first + self._mean, spread=np.where(spread > 0, spread, 1.0))

    def _merge(self, block: FloatArray) -> None:
        columns = np.array(block.T, dtype=np.float64, order="C")
        columns -= self._first[:, None]
        if not np.all(self._varies):
            self._varies = self._varies | columns.any(axis=1)
        mean = columns.mean(axis=1)
        columns -= mean[:, None]
        shift, share = mean - self._mean, len(block) / (self._count + len(block))
        self._squares = self._squares + np.einsum("ij,ij->i", columns, columns) + shift**2 * self._count * share
        self._mean = self._mean + shift * share
        self._count += len(block)
