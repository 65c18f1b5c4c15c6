"""The map from one cloud to the other, and its least-squares fit to pairs of points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arrays import as_matrix, as_numpy
from seatrial.core.errors import InputError

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]
ANY_SCALE = (1e-9, np.inf)


@dataclass(frozen=True, slots=True, eq=False)
class Transform:
    """The map `x -> scale * x @ rotation + shift`.

    >>> quarter_turn = Transform(np.array([[0.0, 1.0], [-1.0, 0.0]]), np.array([5.0, 0.0]))
    >>> quarter_turn([[1, 0]]).tolist(), quarter_turn.inverse()([5, 1]).tolist()
    ([[5.0, 1.0]], [1.0, 0.0])
    """

    rotation: Floats
    """(d, d) and orthogonal, with determinant -1 if the map mirrors. From d to e dimensions, it is (d, e), with
    orthonormal rows or columns, whichever are fewer."""
    shift: Floats
    """Added last."""
    scale: float = 1.0
    """The factor from the units of the points to those of their images."""

    def __call__(self, points: ArrayLike) -> Floats:
        """Map (n, d) points, or one point of shape (d,)."""
        matrix, width = as_matrix(points, "points"), len(self.rotation)
        if width > 1 and matrix.shape == (width, 1) and as_numpy(points).ndim == 1:
            return moved(matrix[:, 0], self)
        if matrix.shape[1] != width:
            raise InputError(f"points: found shape {matrix.shape}, and the map takes (n, {width}).\nGive such rows.")
        return moved(matrix, self)

    def inverse(self) -> "Transform":
        """The map that goes back. What a map into fewer dimensions left out stays lost."""
        return Transform(self.rotation.T, -self.shift @ self.rotation.T / self.scale, 1 / self.scale)

    def then(self, other: "Transform") -> "Transform":
        """This map, followed by `other`."""
        return Transform(self.rotation @ other.rotation, moved(self.shift, other), self.scale * other.scale)


def moved(points: NDArray[Any], transform: Transform) -> Floats:
    image = points @ transform.rotation
    if transform.scale != 1:
        image *= transform.scale
    image += transform.shift
    return image


def squared_norms(points: NDArray[Any]) -> Floats:
    return np.einsum("...j,...j->...", points, points)


def middle(values: Floats) -> float:
    """The upper median, several times faster than `np.median` on the short arrays of an inner loop."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:  # The fast driver fails to converge on rare matrices of low rank.
        return scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")


def polar(matrix: Floats, reflection: bool = True) -> Floats:
    """The orthogonal matrix nearest to `matrix`; without `reflection`, the nearest of determinant 1."""
    left, _, right = svd(matrix)
    nearest = left @ right
    if not reflection and np.linalg.det(nearest) < 0:
        nearest -= 2 * np.outer(left[:, -1], right[-1])
    return nearest


def fit_pairs(x: Floats, y: Floats, *, reflection: bool, scale: float | tuple[float, float]) -> Transform:
    """The map that brings each row of `x` nearest to that row of `y`. `scale` is fixed, or free within a range."""
    evenly = np.full(len(x), 1 / len(x))
    x_centre, y_centre = evenly @ x, evenly @ y
    x = x - x_centre
    cross = x.T @ (y - y_centre)
    rotation = polar(cross, reflection)
    if isinstance(scale, tuple):
        seen = x @ rotation if x.shape[1] > y.shape[1] else x
        spread = np.vdot(seen, seen)
        scale = float(np.clip(np.vdot(rotation, cross) / spread if spread else 1.0, *scale))
    return Transform(rotation, y_centre - scale * x_centre @ rotation, scale)
