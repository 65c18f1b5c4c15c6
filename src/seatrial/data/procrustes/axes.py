"""Each cloud's principal axes, how far they can be trusted, and the far rows that would bend them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from seatrial.data.procrustes.transform import Floats, Transform, middle, squared_norms

EMPTY_AXIS = 1e-12
"""An axis with less than this share of the largest variance holds only rounding."""

FEW_AXES = 4
"""Up to this many, every pattern of signs is tried."""

_FAR = (3.0, 2.0)  # In median distances from the centre.


@dataclass(frozen=True, slots=True)
class Frame:
    points: Floats
    centre: Floats
    axes: Floats
    """(d, d), one axis a column, by falling variance."""
    variances: Floats

    @classmethod
    def of(cls, points: Floats) -> "Frame":
        centre = points.mean(axis=0)
        centred = points - centre
        variances, axes = np.linalg.eigh(centred.T @ centred / len(points))
        return cls(points, centre, axes[:, ::-1], np.maximum(variances[::-1], 0))

    @property
    def rank(self) -> int:
        return int((self.variances > EMPTY_AXIS * self.variances[0]).sum())


@dataclass(frozen=True, slots=True)
class Directions:
    """Two frames side by side. What is left to find is the turn from the axes of one to those of the other."""

    x: Frame
    y: Frame
    scale: float
    noise: float
    """The variance, along one axis, that one cloud has beyond the other."""
    order: np.ndarray
    """The axes that are not empty, the most trusted first. `mixing` and `trust` follow this order."""
    mixing: Floats
    """The likely squared entries of the turn: near 0 between axes whose variances stand well apart."""
    trust: Floats
    """The likely correlation of partners' coordinates along each axis."""

    @classmethod
    def of(cls, x: Floats, y: Floats, *, scaled: bool) -> "Directions":
        first, second = Frame.of(x), Frame.of(y)
        rank, n, m = min(first.rank, second.rank), len(x), len(y)
        scale = float(np.sqrt(second.variances.sum() / first.variances.sum())) if scaled else 1.0
        ours, theirs = scale**2 * first.variances[:rank], second.variances[:rank]
        clean = np.minimum(ours, theirs)
        noise = max(abs(middle((theirs - ours)[rank // 2 :])), 1e-4 * clean[-1])
        # First-order perturbation of eigenvectors: by the noise, and by the rows that only one cloud has.
        disturbance = (noise * np.add.outer(clean, clean) + noise**2) / min(n, m)
        disturbance += np.outer(clean, clean) * abs(1 / n - 1 / m)
        mixing = disturbance / np.maximum(np.subtract.outer(clean, clean) ** 2, disturbance)
        trust = np.sqrt(clean / (clean + noise) / mixing.sum(axis=1))
        order = np.argsort(-trust, kind="stable")
        return cls(first, second, scale, noise, order, mixing[np.ix_(order, order)], trust[order])

    def standardised(self, frame: Frame) -> np.ndarray:
        """A cloud's coordinates along the ordered axes, each of variance 1, in float32."""
        whitening = frame.axes[:, self.order] / np.sqrt(frame.variances[self.order])
        return ((frame.points - frame.centre) @ whitening).astype(np.float32)

    def transform(self, turn: Floats, *, reflection: bool) -> Transform:
        """The map that a turn between the ordered axes stands for."""
        whole = np.eye(len(self.x.axes))
        whole[np.ix_(self.order, self.order)] = turn
        rotation = self.x.axes @ whole @ self.y.axes.T
        # The two sets of axes have determinants of their own, so only the product tells a mirror.
        if not reflection and np.linalg.det(rotation) < 0:
            weakest = self.y.axes[:, -1]
            rotation -= 2 * np.outer(rotation @ weakest, weakest)
        return self.about_centres(rotation)

    @property
    def is_flat(self) -> bool:
        """Whether most axes cannot be told from another by their variance."""
        return bool(np.median(self.mixing.sum(axis=1)) > 1.5)

    def about_centres(self, rotation: Floats) -> Transform:
        return Transform(rotation, self.y.centre - self.scale * self.x.centre @ rotation, self.scale)


def has_shape(points: Floats) -> bool:
    return bool(np.abs(points[-1] - points[0]).max() > 1e-9 or np.ptp(points, axis=0).max() > 1e-9)


def robust_centre(points: Floats) -> Floats:
    """The mean of the rows that are not far from it."""
    sample = points[:: -(-len(points) // 4096)]
    centre = np.median(sample, axis=0)
    for _ in range(3):
        radii = squared_norms(sample - centre)
        centre = sample[radii <= _FAR[0] ** 2 * middle(radii)].mean(axis=0)
    return centre


def trimmings(x: Floats, y: Floats) -> Iterator[tuple[Floats, Floats]]:
    """The centred clouds whole, then without their far rows, by each rule that leaves something new.

    A far row may be clutter or the tail of the data, and only trying both tells which.
    """
    yield x, y
    radii = squared_norms(x), squared_norms(y)
    rules = [[each <= far**2 * middle(each) for each in radii] for far in _FAR]
    if 0 < len(y) - len(x) <= 2 * (~rules[1][1]).sum():  # The extra rows may be just the far ones.
        rules.insert(1, [np.ones(len(x), bool), radii[1] <= np.partition(radii[1], len(x) - 1)[len(x) - 1]])
    seen = {(len(x), len(y))}
    for ours, theirs in rules:
        if (sizes := (int(ours.sum()), int(theirs.sum()))) not in seen:
            seen.add(sizes)
            kept = x[ours], y[theirs]
            if all(map(has_shape, kept)):
                yield kept
