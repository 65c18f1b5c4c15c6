"""A start for wide clouds that are only roughly copies, such as two encoders' embeddings of the same items.

Such clouds agree best along their leading axes, and each axis mixes only with those near it in order. So the turn
between the two sets of axes is found for one axis, then two, and so on, each time from the last.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.data.procrustes.axes import Directions, Frame
from seatrial.data.procrustes.transform import Floats, Rows, polar, squared_norms

Singles = NDArray[np.float32]
WIDE_AXES = 64
"""From this many filled axes, clouds may be embeddings."""
_BEAM_AXES = (*range(3, 11), 12, 14, 16, 20, 24, 32)
_REFINED_AXES = (32, 48, 64, 96, 128)
_SIGNED_AXES, _BEAM = 10, 6
_BEAM_ROWS, _REFINED_ROWS, _MOST_TARGETS = 600, 2000, 8000
_STEPS, _SAME_TURN = 6, 0.05


def grown_pairs(view: Directions, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Rows of x and their likely partners in y, enough to fit a map on."""
    rows, columns = (rng.permutation(len(frame.points))[:_MOST_TARGETS] for frame in (view.x, view.y))
    x, y = _leading(view.x, rows), _leading(view.y, columns)
    turn = _beam_search(x[:_BEAM_ROWS], y[:_BEAM_ROWS])
    # A sample of x keeps its partners only if y is whole.
    x = x[:_REFINED_ROWS]
    for axes in sorted({min(each, len(view.order)) for each in _REFINED_AXES}):
        ours, theirs = _directions(x, axes), _directions(y, axes)
        turn = _softly_fitted(ours, theirs, _widened(turn, axes, 0), sharpness=30)
    similarity = ours @ turn @ theirs.T
    nearest = similarity.argmax(axis=1)
    mutual = np.flatnonzero(similarity.argmax(axis=0)[nearest] == np.arange(len(x)))
    return view.x.points[rows[mutual]], view.y.points[columns[nearest[mutual]]]


def _beam_search(x: Floats, y: Floats) -> Singles:
    """Keeps several turns alive, since a wrong sign may show only once more axes are in."""
    beam = [np.diag(np.array([first, second], np.float32)) for first in (1, -1) for second in (1, -1)]
    for axes in _BEAM_AXES:
        ours, theirs = _directions(x, axes), _directions(y, axes)
        starts = [_widened(turn, axes, sign) for turn in beam for sign in ((1, -1) if axes <= _SIGNED_AXES else (0,))]
        turns = [_softly_fitted(ours, theirs, start, sharpness=15) for start in starts]
        beam = []
        for turn in sorted(turns, key=lambda each: -_agreement(ours @ each @ theirs.T)):
            if all(squared_norms(ours @ (turn - kept)).mean() > _SAME_TURN for kept in beam):
                beam.append(turn)
        beam = beam[: 8 if axes == 3 else _BEAM if axes <= 16 else 2]
    return beam[0]


def _softly_fitted(x: Singles, y: Singles, turn: Singles, sharpness: float) -> Singles:
    """Alternate a soft matching, balanced by Sinkhorn's steps, with the best turn for it."""
    for _ in range(_STEPS):
        plan = (sharpness * x @ turn) @ y.T
        np.exp(plan, out=plan)
        y_weights: NDArray[Any] = np.ones(len(y), np.float32)
        for _ in range(3):
            x_weights = 1 / (plan @ y_weights)
            y_weights = 1 / (x_weights @ plan)
        turn = polar((x.T * x_weights) @ (plan @ (y * y_weights[:, None]))).astype(np.float32)
    return turn


def _agreement(similarity: Singles) -> float:
    return float(similarity.max(axis=0).mean() + similarity.max(axis=1).mean())


def _widened(turn: Singles, axes: int, sign: int) -> Singles:
    """With a `sign` of 0, the new axes are left for the next fit to place."""
    wider = np.pad(turn, (0, axes - len(turn)))
    wider[-1, -1] += sign
    return wider


def _leading(frame: Frame, rows: Rows) -> Floats:
    return (frame.points[rows] - frame.centre) @ frame.axes[:, : _REFINED_AXES[-1]]


def _directions(points: Floats, axes: int) -> Singles:
    """Encoders agree on an item's direction better than on its length."""
    lengths = np.sqrt(squared_norms(points[:, :axes]))[:, None]
    return (points[:, :axes] / np.where(lengths > 0, lengths, 1)).astype(np.float32)
