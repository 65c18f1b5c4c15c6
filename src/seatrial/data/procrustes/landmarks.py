"""A map from a few rows, for clouds whose axes say nothing: a flat spectrum, a symmetric shape, or a crop.

Lengths, inner products and distances survive any rotation. A beam search looks for rows of y that have those of some
outlying rows of x, and the pairs it finds, or those that the user knows, are grown into a whole map.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.transform import Floats, Rows, polar, squared_norms, svd

_MOST_LANDMARKS = 24
_GROWTH_ROWS = 1000
MOST_ROWS = 3000
"""The largest y for `placements`: all its distances are held at once."""
_PLACED_LANDMARKS = 32
_MOST_TESTS, _MOST_GUESSES = 1 << 23, 1 << 17


def landmark_pairs(x: Floats, y: Floats, noise: float, *, work: int) -> Iterator[tuple[Rows, Rows, float]]:
    """Rows of the centred `x`, with each distinct guess at their partners and its misfit, the likeliest first.

    `noise` is the variance along one axis, and `work` the guesses weighed for each landmark. The misfit is the mean
    squared error of the inner products, in units of what the noise explains.
    """
    width = x.shape[1]
    x_lengths, y_lengths = squared_norms(x), squared_norms(y)
    rows = _outlying(x, x_lengths, min(len(x), 2 * width + 2, _MOST_LANDMARKS))
    products = x[rows] @ x[rows].T
    errors = noise * (np.add.outer(x_lengths[rows], x_lengths[rows]) + noise * width)
    errors[np.diag_indices(len(rows))] *= 2
    by_length = np.argsort(y_lengths)
    # Noise lengthens the rows of whichever cloud it was added to.
    expected = x_lengths[rows] + (y_lengths.mean() - x_lengths.mean()) * (len(x) == len(y))
    # The more rows there are of a landmark's length, the more of the work goes to them and the less to the beam.
    reach = 2.5 * np.sqrt(errors.diagonal())
    low, at, high = np.searchsorted(y_lengths[by_length], [expected - reach, expected, expected + reach])
    choices = int(min(len(y), max(len(rows), min(2 * np.median(high - low), work // 8))))
    firsts = (at - choices // 2).clip(0, len(y) - choices)

    guesses, misfits = np.empty((1, 0), np.intp), np.zeros(1)
    for step, first in enumerate(firsts):
        candidates = by_length[first : first + choices]
        totals = misfits[:, None] + (y_lengths[candidates] - expected[step]) ** 2 / errors[step, step]
        used, indices = np.unique(guesses, return_inverse=True)
        theirs = y[used] @ y[candidates].T
        theirs[used[:, None] == candidates] = np.inf
        for earlier, index in enumerate(indices.reshape(guesses.shape).T):
            if len(used) < len(guesses):
                totals += ((theirs - products[earlier, step]) ** 2 / errors[earlier, step])[index]
            else:
                totals += (theirs[index] - products[earlier, step]) ** 2 / errors[earlier, step]
        beam = min(max(1, work // choices), totals.size)
        kept = np.argpartition(totals.ravel(), beam - 1)[:beam]
        kept = kept[np.isfinite(totals.ravel()[kept])]
        guesses = np.column_stack([guesses[kept // choices], candidates[kept % choices]])
        misfits = totals.ravel()[kept]
    while len(guesses):
        best = misfits.argmin()
        yield rows, guesses[best], misfits[best] / (len(rows) * (len(rows) + 1) / 2)
        distinct = (guesses == guesses[best]).mean(axis=1) <= 0.5
        guesses, misfits = guesses[distinct], misfits[distinct]


def _outlying(x: Floats, lengths: Floats, count: int) -> Rows:
    """Long rows, which have few look-alikes, each as far as can be from the span of those before it."""
    pool = np.argsort(-lengths, kind="stable")[: 4096 if x.shape[1] <= 4 else 4 * count]
    rest = x[pool]
    taken: list[int] = []
    for _ in range(count):
        scores = squared_norms(rest) + 1e-6 * lengths[pool]
        scores[taken] = -1
        taken.append(int(scores.argmax()))
        pivot = rest[taken[-1]]
        rest = rest - np.outer(rest @ pivot, pivot / (pivot @ pivot + 1e-12))
    return pool[taken]


def rotation_from_pairs(x: Floats, y: Floats, rows: Rows, partners: Rows, reflection: bool, like: Neighbours) -> Floats:
    """Pairs fix the turn within their span. The clearest matches in that span widen it, until it is the whole space."""
    width = x.shape[1]
    given = cross = x[rows].T @ y[partners]
    pool, known = np.argsort(-squared_norms(x))[: max(_GROWTH_ROWS, 2 * width)], len(rows)
    while known < min(width, len(pool)):
        left, _, right = svd(cross)
        squared, nearest = like.among(y @ right[:known].T).nearest(x[pool] @ left[:, :known], 2)
        known = min(len(pool), known + max(2, known // 2))
        clearest = np.argsort(squared[:, 0] - squared[:, 1], kind="stable")[:known]
        cross = given + x[pool[clearest]].T @ y[nearest[clearest, 0]]
    return polar(cross, reflection)


def placements(x: Floats, y: Floats, reach: float) -> Iterator[tuple[Rows, Rows]]:
    """Rows of `x`, with each distinct guess at their partners that keeps all distances to `reach`, the best first.

    Unlike `landmark_pairs`, it finds a part within the whole wherever their centres lie.
    """
    rows = _spread_out(x, min(len(x), _PLACED_LANDMARKS))
    wanted, distances = cdist(x[rows], x[rows]).astype(np.float32), cdist(y, y).astype(np.float32)
    np.fill_diagonal(distances, np.inf)
    guesses, misfits = np.arange(len(y))[:, None], np.zeros(len(y), np.float32)
    for step in range(1, len(rows)):
        possible = np.ones((len(guesses), len(y)), bool)
        for earlier in range(max(0, step - 3), step):
            used, indices = np.unique(guesses[:, earlier], return_inverse=True)
            possible &= (np.abs(distances[used] - wanted[earlier, step]) < reach)[indices]
        # The first rows say little, so it is there that a narrow beam would lose the true guess.
        most = _MOST_GUESSES if step < 5 else _MOST_GUESSES // 16
        kept, added = np.divmod(np.flatnonzero(possible)[: 4 * most], len(y))
        misfits = misfits[kept]
        for earlier in range(step):
            errors = np.abs(distances[guesses[kept, earlier], added] - wanted[earlier, step])
            near = errors < reach
            kept, added, misfits = kept[near], added[near], misfits[near] + errors[near] ** 2
        best = np.argsort(misfits)[: min(most // 4, _MOST_TESTS // len(y))]
        guesses, misfits = np.column_stack([guesses[kept[best]], added[best]]), misfits[best]
    while len(guesses):
        yield rows, guesses[0]
        guesses = guesses[(guesses == guesses[0]).mean(axis=1) <= 0.8]


def _spread_out(x: Floats, count: int) -> Rows:
    """Farthest-first rows. They include the corners, which are the first to overhang where a guess is wrong."""
    rows = [int(squared_norms(x - x.mean(axis=0)).argmax())]
    gaps = np.full(len(x), np.inf)
    for _ in range(count - 1):
        gaps = np.minimum(gaps, squared_norms(x - x[rows[-1]]))
        gaps[rows] = -1
        rows.append(int(gaps.argmax()))
    return np.array(rows)
