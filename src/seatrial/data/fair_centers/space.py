"""Where distances are measured: the metric, and the scaling of the columns."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError
from seatrial.data.fair_centers.scans import Floats, standardise

Distance = Literal["euclidean", "l2", "manhattan", "l1", "haversine"]
EARTH_RADIUS_KM = 6371.0088
# Within these, no square of a difference overflows, or underflows beside a column's spread.
_SMALLEST, _LARGEST = 1e-100, 1e100
_BLOCK = 4096


class SizeError(InputError):
    """Numbers too large or too small to square. A command says the same in terms of its file."""

    def __init__(self, name: str, row: int | None, column: int | str, complaint: str) -> None:
        super().__init__(name, row, column, complaint)
        self.name, self.row, self.column, self.complaint = name, row, column, complaint

    def __str__(self) -> str:
        row = "" if self.row is None else f", row {self.row}"
        remedy = "Rescale the column" + ("." if self.row is None else ", or remove the row.")
        return f"{self.name}{row}, column {self.column}: {self.complaint} to measure distances with.\n{remedy}"


@dataclass(frozen=True, slots=True)
class Space:
    metric: Distance
    origin: Floats | None = None
    spread: Floats | None = None

    @property
    def squared(self) -> bool:
        return self.metric not in ("manhattan", "l1")

    def embed(self, points: FloatArray, name: str, first_row: int = 0) -> Floats:
        """Coordinates for the scans: scaled columns, or places on the unit sphere."""
        if self.metric == "haversine":
            return _on_sphere(points, name, first_row)
        if self.origin is None or self.spread is None:
            _require_moderate(points, points, name, first_row)
            # Numba would compile every scan again for a read-only array.
            return np.require(points, np.float64, ["C", "W"])
        scaled = np.empty(points.shape)
        standardise(points, self.origin, self.spread, scaled)
        _require_moderate(scaled, points, name, first_row)
        return scaled

    def distance(self, key: Any) -> Any:
        if self.metric == "haversine":
            return 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(np.sqrt(key) / 2, 1))
        return np.sqrt(key) if self.squared else key

    def key(self, distance: float) -> float:
        if self.metric == "haversine":
            angle = distance / EARTH_RADIUS_KM
            return np.inf if angle >= np.pi else float((2 * np.sin(angle / 2)) ** 2)
        return float(distance**2 if self.squared else distance)

    def between(self, left: Floats, right: Floats) -> Floats:
        """Every distance between two sets of embedded points."""
        return self.distance(cdist(left, right, "sqeuclidean" if self.squared else "cityblock"))


class Moments:
    """Each column's mean and spread, summed in fixed blocks so that no bit depends on how the rows arrive."""

    def __init__(self) -> None:
        self._waiting: FloatArray | None = None
        self._first: Any = 0.0
        self._count = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._varies: Any = False

    def add(self, points: FloatArray, name: str) -> None:
        if self._waiting is None:
            # Measured from the first row, a constant column has a spread of exactly 0.
            self._first, self._waiting = points[0].astype(np.float64), points[:0]
        _require_moderate(points, points, name, self._count + len(self._waiting))
        points = np.concatenate([self._waiting, points]) if len(self._waiting) else points
        whole = len(points) - len(points) % _BLOCK
        for start in range(0, whole, _BLOCK):
            self._merge(points[start : start + _BLOCK])
        self._waiting = points[whole:].copy()

    def space(self, metric: Distance, name: str, *, scale: bool) -> Space:
        """The space for the rows added, which may `scale` them to a spread of 1. Call it once, after the last."""
        if self._waiting is not None and len(self._waiting):
            self._merge(self._waiting)
        spread = np.sqrt(self._squares / self._count)
        faint = self._varies & (spread < _SMALLEST)
        if faint.any() and (scale or spread.max() < _SMALLEST):
            raise SizeError(name, None, int(faint.argmax()), f"a spread under {_SMALLEST:g} is too small")
        if not scale:
            return Space(metric)
        return Space(metric, self._first + self._mean, np.where(spread > 0, spread, 1.0))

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


def _require_moderate(points: FloatArray, as_given: FloatArray, name: str, first_row: int) -> None:
    if max(float(points.max()), -float(points.min())) > _LARGEST:
        row, column = np.argwhere(np.abs(points) > _LARGEST)[0].tolist()
        raise SizeError(name, first_row + row, column, f"{as_given[row, column]:g} is too large")


def _on_sphere(points: FloatArray, name: str, first_row: int) -> Floats:
    if points.shape[1] != 2:
        raise InputError(
            f"{name}: the haversine distance needs 2 columns, found {points.shape[1]}.\n"
            "Give latitude and longitude, in degrees and in that order."
        )
    if (outside := np.abs(points) > (90, 360)).any():
        row, column = np.argwhere(outside)[0]
        raise InputError(
            f"{name}, row {first_row + row}: {points[row, column]:g} is not a {('latitude', 'longitude')[column]}.\n"
            "Give latitude and longitude, in degrees and in that order."
        )
    latitude, longitude = np.radians(points.T, dtype=np.float64)
    ring = np.cos(latitude)
    return np.ascontiguousarray(np.column_stack([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]))
