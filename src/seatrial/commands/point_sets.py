"""What the commands on point sets share: their options, and clouds flattened for a figure."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from seatrial.commands.options import TableOptions
from seatrial.core.figures import thinned

if TYPE_CHECKING:
    from seatrial.core.arrays import FloatArray
    from seatrial.io.points import PointFormat


class PointOptions(TableOptions):
    """For commands that read points from tables, NPY, safetensors, PLY, PCD, OBJ, OFF or XYZ files."""

    drop: list[str] = Field(default=[])
    """Leave out this column, such as an id or a label: its name, or its number from 0 if it has none. Repeatable."""
    point_per: Literal["row", "column"] | None = None
    """How arrays and tables without column names hold their points (default: row, but 3 x N files are refused)."""
    missing: Literal["refuse", "drop"] = "refuse"
    """Refuse a point with a NaN or empty coordinate, or drop it. Rows keep the numbers that they have in the file."""
    by_position: bool = False
    """Pair the columns of two tables in their order, if they share no name."""

    def point_format(self) -> "PointFormat":
        from seatrial.io.points import PointFormat

        transposed = None if self.point_per is None else self.point_per == "column"
        return PointFormat(transposed, self.missing == "drop", self.by_position)


def plane_of(*clouds: "FloatArray") -> "tuple[Callable[[FloatArray], FloatArray], tuple[str, str]]":
    """A function from (n, d) points to (n, 2) on the plane where these clouds spread most, and its axes' labels.

    >>> import numpy as np
    >>> flatten, labels = plane_of(np.array([[0.0, 0.0, 5.0], [0.0, 0.0, -5.0], [1.0, 0.0, 0.0], [-1.0, 0.0, 0.0]]))
    >>> flatten(np.array([[2.0, 7.0, 3.0]])).round(6).tolist()
    [[3.0, 2.0]]
    """
    import numpy as np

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
