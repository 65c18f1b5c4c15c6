"""Which pairs hold up when they are left out of the fit.

A map between wide clouds has such freedom that it draws even wrong partners together. If the clouds are only roughly
copies, a pair's distance under that map therefore says little.
"""

import numpy as np
from numpy.typing import NDArray

from seatrial.data.procrustes.growth import WIDE_AXES
from seatrial.data.procrustes.judging import ROUNDING, is_clear
from seatrial.data.procrustes.matching import Matching
from seatrial.data.procrustes.neighbours import Neighbours
from seatrial.data.procrustes.search import Search
from seatrial.data.procrustes.transform import Floats, Rows, middle, moved, squared_norms

_ROUGH, _SHARE_OF_CHANCE = 0.05, 0.1
_RIDGE = 0.3  # In mean squared lengths of a row.
_AMPLE_ROWS = 10  # For each dimension. One pair then hardly moves the map.
_FOLDS = 8


def confirmed_pairs(search: Search, matching: Matching) -> NDArray[np.bool_] | None:
    """For each row, whether a map fitted without it points to its partner. None for narrow clouds and close copies."""
    if not _is_rough(search, matching):
        return None
    confirmed = matching.kept & (len(search.x) >= _AMPLE_ROWS * search.width)
    confirmed &= is_clear(matching.squared, matching.runner_up) | np.isnan(matching.runner_up)
    for confirm in (_by_regression, _by_rotation):
        if len(rows := np.flatnonzero(matching.kept & ~confirmed)):
            confirmed[rows] = confirm(search, matching, rows)
    return confirmed


def _is_rough(search: Search, matching: Matching) -> bool:
    filled, residual = len(search.directions.order), middle(matching.squared)
    if filled < min(WIDE_AXES, len(search.x) - 1) or residual < ROUNDING:
        return False
    if residual > _ROUGH or len(search.x) >= _AMPLE_ROWS * search.width:
        return residual > _ROUGH
    # A few rows in many dimensions are all about equally far apart, so even wrong partners fit closely.
    wrong = search.y[np.roll(matching.partners, len(search.x) // 2)]
    return residual > _SHARE_OF_CHANCE * middle(squared_norms(moved(search.x, search.fit(search.x, wrong)) - wrong))


def _by_regression(search: Search, matching: Matching, rows: Rows) -> NDArray[np.bool_]:
    """Ridge regression and the nearest angle, which suit two encoders. Leaving one row out has a closed form."""
    x, y = search.x[matching.kept], search.y[matching.partners[matching.kept]]
    gram, partners = x.T @ x, search.y[matching.partners[rows]]
    weights = np.linalg.solve(gram + _RIDGE * np.trace(gram) / len(x) * np.eye(len(gram)), search.x[rows].T).T
    leverage = np.einsum("ij,ij->i", weights, search.x[rows])[:, None]
    predicted = (weights @ (x.T @ y) - leverage * partners) / (1 - leverage)
    targets = search.targets.among(_directions(search.y))
    return _is_nearest(_directions(predicted), _directions(partners), targets)


def _by_rotation(search: Search, matching: Matching, rows: Rows) -> NDArray[np.bool_]:
    """The search's own kind of map, which suits a noisy copy, whose weak axes a regression would shrink away."""
    partners, predicted = search.y[matching.partners], np.empty((len(rows), search.width))
    # Each fold leaves out at most one in `_FOLDS` of all pairs.
    for fold in np.array_split(np.arange(len(rows)), -(-_FOLDS * len(rows) // len(partners))):
        used = matching.kept.copy()
        used[rows[fold]] = False
        predicted[fold] = moved(search.x[rows[fold]], search.fit(search.x[used], partners[used]))
    return _is_nearest(predicted, partners[rows], search.targets)


def _is_nearest(points: Floats, partners: Floats, targets: Neighbours) -> NDArray[np.bool_]:
    return squared_norms(points - partners) <= targets.nearest(points, 1)[0][:, 0] + 1e-6


def _directions(points: Floats) -> Floats:
    return points / np.sqrt(squared_norms(points) + ROUNDING)[:, None]
