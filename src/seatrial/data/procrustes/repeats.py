"""The ways in which a cloud repeats itself. Each turns a map onto that cloud into another that may fit as well."""

from collections.abc import Iterator
from itertools import islice, takewhile

import numpy as np

from seatrial.data.procrustes.axes import FEW_AXES, Directions, trimmings
from seatrial.data.procrustes.judging import ROUNDING, Candidate
from seatrial.data.procrustes.landmarks import landmark_pairs, rotation_from_pairs
from seatrial.data.procrustes.moments import sign_patterns
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.transform import Floats, Transform, middle, moved, squared_norms

_MOST_ROWS_FOR_PRODUCTS = 3000
_STEPS = 18
"""Enough neighbours to hold a period of a honeycomb, or of a diamond lattice."""


def symmetries(targets: Neighbours, noise: float) -> Iterator[Transform]:
    """Guesses at the turns and mirrors that carry a cloud onto itself. `noise` is its variance along one axis."""
    y = targets.points
    for points, _ in islice(trimmings(y, y), 2):
        view = Directions.of(points, points, scaled=False)
        centred = points - view.y.centre
        if len(view.order) <= FEW_AXES:  # These also find a symmetry that is only rough.
            yield from (view.transform(np.diag(signs), reflection=True) for signs in sign_patterns(len(view.order)))
        for work in (1 << 13, 1 << 17):
            guesses = takewhile(lambda guess: guess[2] <= 3, landmark_pairs(centred, centred, 2 * noise, work=work))
            others = [(rows, partners) for rows, partners, _ in islice(guesses, 48) if (rows != partners).any()]
            if others or not view.is_flat:
                break
        for rows, partners in others[: 48 if y.shape[1] <= 8 else 4]:
            yield view.about_centres(rotation_from_pairs(centred, centred, rows, partners, True, targets))


def axis_mirrors(view: Directions) -> Iterator[Transform]:
    """Mirrors of y across its least lopsided axes. One across a weak axis moves rows little, yet swaps them all."""
    z = view.standardised(view.y)
    # If turning an axis over leaves the cloud as it was, it is uncorrelated with all products of the other axes.
    lopsided = squared_norms(z.T @ z**2)
    if len(z) > _MOST_ROWS_FOR_PRODUCTS and lopsided.min() > 0.25 * np.median(lopsided):
        return  # No axis is more even than chance makes it, and trying them would treble the time of a large run.
    guesses = [np.eye(z.shape[1])[:, np.argsort(lopsided)[:4]]]
    if len(z) <= _MOST_ROWS_FOR_PRODUCTS:  # All products, not just squares, also part the axes that noise has mixed.
        guesses.append(np.linalg.eigh(z.T @ (z @ z.T) ** 2 @ z).eigenvectors[:, :4])
    whitening = view.y.axes[:, view.order] / np.sqrt(view.y.variances[view.order])
    for guess in guesses:
        evenest = np.linalg.qr(whitening @ guess).Q
        for axes in [*evenest.T[:, :, None], *(evenest[:, :count] for count in range(2, evenest.shape[1] + 1))]:
            mirror = np.eye(len(axes)) - 2 * axes @ axes.T
            yield Transform(mirror, view.y.centre - view.y.centre @ mirror)


def slides(sample: Floats, best: Candidate, targets: Neighbours) -> list[Transform]:
    """The map moved on by one period of a lattice, in each way under which a typical row fits as closely."""
    fit, y = best.transform, targets.points
    image = moved(sample[:64], fit)
    central = y[best.nearest[squared_norms(image - np.median(image, axis=0)).argmin(), 0]]
    steps = y[targets.nearest(central[None], _STEPS + 1)[1][0, 1:]] - central
    for _ in range(2):  # A step between two noisy rows is only roughly a period.
        slid = image + steps[:, None]
        squared, nearest = targets.nearest(slid.reshape(-1, y.shape[1]), 1)
        steps = steps + np.median(y[nearest[:, 0]].reshape(slid.shape) - slid, axis=1)
    typical = middle(best.squared[:, 0]) + ROUNDING
    fits = np.median(squared.reshape(len(steps), -1), axis=1) < 3 * typical
    steps = steps[fits & (squared_norms(steps) > 9 * typical)]
    return [Transform(fit.rotation, fit.shift + step, fit.scale) for step in steps]


def spacings(points: Floats, neighbours: Neighbours) -> Floats:
    """For a sample of the cloud's rows, the distance to the nearest other row."""
    return np.sqrt(neighbours.nearest(points[:: -(-len(points) // 256)], 2)[0][:, 1])
