"""From a map to the matching of all rows, and the choice between maps that a sample could not tell apart."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from seatrial.data.procrustes.assignment import DENSE_PAIRS, assign
from seatrial.data.procrustes.judging import ROUNDING, Candidate, outlier_cutoff
from seatrial.data.procrustes.search import Search
from seatrial.data.procrustes.transform import Floats, Rows, moved, squared_norms

_MOST_RIVALS = 3
_FEWEST_FOR_OUTLIERS = 20


@dataclass(frozen=True, slots=True, eq=False)
class Matching:
    """One entry for each row of the smaller cloud. Distances are squared, in the search's units."""

    start: Candidate
    scale: float
    partners: Rows
    squared: Floats
    runner_up: Floats
    runners_up: Rows
    """The rows of y that `runner_up` measures to, or -1."""
    kept: NDArray[np.bool_]
    """The pairs that are no outliers."""


def best_matching(search: Search) -> tuple[Matching, bool]:
    """The best matching, and whether a different map gives one as good."""
    best = search.run()
    winner, rivals = matched(search, best), search.rivals(best)
    if not search.stands_out(best):
        return winner, bool(rivals)
    # A mirror image that is almost right fits nearest neighbours well, but runs out of partners.
    finalists = [winner, *(matched(search, rival) for rival in rivals[:_MOST_RIVALS])]
    cutoff = min(outlier_cutoff(each.squared) for each in finalists)
    winner, *others = sorted(finalists, key=lambda each: np.minimum(each.squared, cutoff).mean())
    costs = np.minimum(winner.squared, cutoff)
    excesses = (np.minimum(other.squared, cutoff) - costs for other in others)
    margin = 0.02 * costs.mean() + 10 * ROUNDING
    return winner, any(excess.mean() < margin + 3 * excess.std() / np.sqrt(len(costs)) for excess in excesses)


def matched(search: Search, start: Candidate) -> Matching:
    """Alternate an assignment of all rows with a fit to its pairs."""
    x, y = search.x, search.y
    small, clear = len(x) * len(y) <= DENSE_PAIRS, search.stands_out(start)

    def cutoff_for(squared: Floats) -> float:
        # The map can fit a few rows exactly, and the others would then pass for outliers.
        return outlier_cutoff(squared) if len(x) >= max(_FEWEST_FOR_OUTLIERS, 2 * search.width) else np.inf

    image, cutoff = moved(x, start.transform), cutoff_for(start.squared[:, 0])
    # When nearly every partner is clear, a small move of the map changes none.
    enough = 0.1 if start.clear_share > 0.98 and not small else 0.001 if small else 0.01
    for _ in range(30 if clear and small else 3 if clear or small else 1):
        columns, nearest = assign(
            image, search.targets, cutoff=cutoff if clear else np.inf, obvious=start.obvious, thorough=clear
        )
        partners = y[columns]
        before = squared_norms(image - partners)
        kept = before < cutoff_for(before)
        rows = slice(None) if kept.all() else kept
        fit = search.fit(x[rows], partners[rows])
        image = moved(x, fit)
        after = squared_norms(image - partners)
        cutoff = cutoff_for(after)
        if after[rows].sum() >= (1 - enough) * before[rows].sum() - 1e-20 * len(x):
            break
    first, second = nearest.T
    other = np.where(first == columns, second, first)
    runner_up, searched = np.full(len(x), np.nan), np.flatnonzero(other >= 0)
    runner_up[searched] = squared_norms(image[searched] - y[other[searched]])
    return Matching(start, fit.scale, columns, after, runner_up, other, after < cutoff)
