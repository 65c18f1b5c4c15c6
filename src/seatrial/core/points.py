"""What the reports on point sets share: a file's own row numbers, and clouds flattened for a figure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray
from seatrial.core.figures import thinned

Rows = NDArray[np.intp]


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
