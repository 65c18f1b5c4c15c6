"""What the methods on point sets share: which way round an array is, its file's row numbers, and a plane to draw on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError, suggestion
from seatrial.core.figures import thinned
from seatrial.core.wording import count

Rows = NDArray[np.intp]
PointPer = Literal["row", "column"]
"""MATLAB, Eigen and much of computer vision save one point a column."""


def most_rows_if_transposed(width: int) -> int:
    """Up to how many rows of this width are as likely to be the axes of `width` points. 4 allows for homogeneous ones.

    >>> [most_rows_if_transposed(width) for width in (3, 100, 5000)]
    [0, 4, 100]
    """
    return max(4, width // 50) if width > 16 else 0


def require_plain_orientation(shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Ask, if every one of these named arrays is short and wide."""
    # Clouds that hold a point a column agree on their number of rows, which is then their dimension.
    is_possible = len({rows for rows, _ in shapes.values()}) == 1
    if is_possible and all(1 < rows <= most_rows_if_transposed(width) for rows, width in shapes.values()):
        name, (rows, width) = next(iter(shapes.items()))
        raise InputError(
            f"{name} is {rows:,} x {width:,}: {count(rows, 'point')} in {width:,} dimensions, or {width:,} points in "
            f"{rows:,}?\nGive {argument('point_per', 'column')} if each column is a point, or "
            f"{argument('point_per', 'row')} if each row is."
        )


def by_rows(clouds: Mapping[str, FloatArray], point_per: PointPer | None) -> list[FloatArray]:
    """A function's named arguments with one point a row, going by its argument `point_per`."""
    if point_per not in (None, *get_args(PointPer)):
        raise InputError(f"point_per: found {point_per!r}.\n{suggestion(str(point_per), get_args(PointPer))}")
    if point_per is None:
        shapes = {name: cloud.shape for name, cloud in clouds.items()}
        require_plain_orientation(shapes)
    return [cloud.T if point_per == "column" else cloud for cloud in clouds.values()]


def unit_rows(points: FloatArray, name: str, first_row: int = 0) -> FloatArray:
    """Each row at length 1, for measuring angles.

    >>> unit_rows(np.array([[3e200, 4e200]]), "points").round(9).tolist()
    [[0.6, 0.8]]
    """
    norms = np.sqrt(np.einsum("ij,ij->i", points, points))
    if ((norms < 1e-15) | (norms > 1e15)).any():
        peaks = np.abs(points).max(axis=1)
        if not peaks.all():
            raise InputError(
                f"{name}, row {first_row + int(peaks.argmin())}: a zero vector has no angle.\n"
                "Remove the row, or use the metric l2."
            )
        # The squares of these rows leave the range of their type. A power of two changes no digit.
        points = np.ldexp(points, -np.frexp(peaks)[1][:, None])
        norms = np.sqrt(np.einsum("ij,ij->i", points, points))
    return np.divide(points, norms[:, None], order="C")


@dataclass(frozen=True, slots=True)
class Gaps:
    """The rows of a file that were left out. Results count rows as the file does.

    >>> gaps = Gaps(np.array([0, 2]))
    >>> gaps.file_rows(np.arange(2)).tolist(), gaps.spread(np.array([7, 8]), -1).tolist()
    ([1, 3], [-1, 7, -1, 8])
    """

    rows: Rows = field(default_factory=lambda: np.empty(0, np.intp))

    def file_rows(self, points: Rows | int) -> Rows:
        """The file's row of each of these points."""
        return points + np.searchsorted(self._points_before, points, "right")

    def spread(self, values: NDArray[Any], missing: float) -> NDArray[Any]:
        """From an entry for each point to one for each row of the file."""
        return np.insert(values, self._points_before, missing, axis=0) if len(self.rows) else values

    @property
    def _points_before(self) -> Rows:
        return self.rows - np.arange(len(self.rows))


def plane_of(*clouds: FloatArray) -> tuple[Callable[[FloatArray], FloatArray], tuple[str, str]]:
    """A function from (n, d) points to (n, 2) on the plane where these clouds spread most, and its axes' labels.

    >>> flatten, labels = plane_of(np.array([[0.0, 0.0, 5.0], [0.0, 0.0, -5.0], [1.0, 0.0, 0.0], [-1.0, 0.0, 0.0]]))
    >>> flatten(np.array([[2.0, 7.0, 3.0]])).round(6).tolist()
    [[3.0, 2.0]]
    """
    width = clouds[0].shape[1]
    if width <= 2:
        return lambda points: np.pad(points, ((0, 0), (0, 2 - width))), ("column 0", "column 1" if width == 2 else "")
    sample = np.concatenate([thinned(cloud, 500) for cloud in clouds], dtype=np.float64)
    centre = sample.mean(axis=0)
    sample -= centre
    sample /= np.abs(sample).max() or 1.0
    # Subspace iteration: a full decomposition of wide embeddings would take longer than the method itself.
    axes = np.random.default_rng(0).normal(size=(width, min(width, 6)))
    for _ in range(6):
        axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
    reduced = sample @ axes
    axes = axes @ np.linalg.eigh(reduced.T @ reduced).eigenvectors[:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    return lambda points: (points - centre) @ axes, ("first principal axis", "second principal axis")
