"""The caller's clouds: checked, then centred and brought to a radius of about 1."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from seatrial.core.arrays import FloatArray, as_matrix
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError
from seatrial.data.procrustes.axes import Frame, robust_centre
from seatrial.data.procrustes.transform import Floats, Rows, middle, squared_norms

MAX_ROWS, MAX_DIMENSIONS, MAX_CELLS = 5_000_000, 8_192, 100_000_000
FEWEST_UNEQUAL_DIMENSIONS = 16


def checked_cloud(values: ArrayLike, name: str) -> FloatArray:
    points = as_matrix(values, name)
    remedy = "Match a part of each cloud, and apply its map to the rest."
    require_within(len(points), MAX_ROWS, where=name, unit="rows", remedy=remedy)
    require_within(points.size, MAX_CELLS, where=name, unit="numbers", remedy=remedy)
    require_within(points.shape[1], MAX_DIMENSIONS, where=name, unit="dimensions", remedy="Is it transposed?")
    if (points[-1] == points[0]).all() and (points == points[0]).all():
        raise InputError(f"{name} holds only one distinct point, which has no shape to match.\nGive at least two.")
    return points


def may_be_two_encoders(width: int, other: int) -> bool:
    """Whether clouds may differ in width like this. A column or two more is an id, and a few more in space a colour."""
    return min(width, other) >= FEWEST_UNEQUAL_DIMENSIONS and abs(width - other) > 2


def checked_pairs(pairs: ArrayLike, n: int, m: int, name: str) -> Rows:
    known = as_matrix(pairs, name)
    if known.shape[1] != 2:
        raise InputError(f"{name}: expected two columns.\nGive each pair as a row of x and its partner's row in y.")
    if (wrong := (known < 0) | (known >= [n, m]) | (known % 1 != 0)).any():
        row, side = np.argwhere(wrong)[0]
        raise InputError(
            f"{name}, row {row}: {'xy'[side]} has no row {known[row, side]:.15g}.\n"
            f"Its rows count from 0 to {(n, m)[side] - 1}."
        )
    return known.astype(np.intp)


@dataclass(frozen=True, slots=True)
class Cloud:
    points: FloatArray
    centre: Floats
    radius: float

    @classmethod
    def of(cls, points: FloatArray) -> "Cloud":
        size = float(max(points.max(), -points.min()))  # Squares of the raw numbers might overflow or vanish.
        centre = robust_centre(points[:: -(-len(points) // 4096)].astype(np.float64) / size) * size
        radii = squared_norms(cls(points, centre, size).normalised())
        typical = middle(radii)  # 0 if most rows are copies of one.
        return cls(points, centre, size * float(np.sqrt(typical if typical > 1e-24 * radii.max() else radii.mean())))

    def normalised(self, rows: Rows | None = None) -> Floats:
        points = np.subtract(self.points if rows is None else self.points[rows], self.centre, order="C")
        points /= self.radius
        return points

    def within(self, width: int) -> Floats:
        """The normalised rows in `width` coordinates, with their lengths and angles kept as far as these allow."""
        if width == len(self.centre):
            return self.normalised()
        if width < len(self.points):
            points = self.normalised()
            return points @ Frame.of(points).axes[:, :width]
        return np.pad(np.linalg.qr(self.normalised().T).R.T, ((0, 0), (0, width - len(self.points))))
