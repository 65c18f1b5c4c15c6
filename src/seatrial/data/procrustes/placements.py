"""Every place where a part fits into the whole, wherever their centres lie.

Distances survive any turn and shift. So rows of y that lie as far from one another as some well-spread rows of x are a
guess at their partners, and each further row of x weeds the guesses out.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from seatrial.data.procrustes.transform import Floats, Rows, squared_norms

MOST_ROWS = 3000
"""The largest y: all its distances are held at once."""
_LANDMARKS = 32
_MOST_TESTS, _MOST_GUESSES = 1 << 23, 1 << 17


def placements(x: Floats, y: Floats, reach: float) -> Iterator[tuple[Rows, Rows]]:
    """Rows of `x`, with each distinct guess at their partners that keeps all distances to `reach`, the best first."""
    rows = _spread_out(x, min(len(x), _LANDMARKS))
    wanted, distances = cdist(x[rows], x[rows]).astype(np.float32), cdist(y, y).astype(np.float32)
    np.fill_diagonal(distances, np.inf)
    guesses, misfits = np.arange(len(y))[:, None], np.zeros(len(y), np.float32)
    for step in range(1, len(rows)):
        possible = np.ones((len(guesses), len(y)), bool)
        for earlier in range(max(0, step - 3), step):
            used, places = np.unique(guesses[:, earlier], return_inverse=True)
            possible &= (np.abs(distances[used] - wanted[earlier, step]) < reach)[places]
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
