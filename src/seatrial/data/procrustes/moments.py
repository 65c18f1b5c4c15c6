"""The turn between two sets of axes, from third moments alone: no matching, and time linear in the rows.

Both clouds hold the same points, so they share even the chance skew of a Gaussian sample.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from seatrial.data.procrustes.axes import Directions
from seatrial.data.procrustes.transform import Floats, polar

_SIGNED_AXES, _FEATURE_AXES, _TENSOR_AXES = 10, 32, 64
_GROWTH_STEPS = 8
_BLOCK_ROWS = 2048


def sign_patterns(axes: int) -> Floats:
    return np.array(list(product((1.0, -1.0), repeat=axes)))


def moment_turns(directions: Directions, *, widely: bool) -> Iterator[Floats]:
    """Distinct turns, the likeliest first, grown from the best pattern of signs or, `widely`, from many."""
    x, y = directions.standardised(directions.x), directions.standardised(directions.y)
    tensors = _third_moments(x[:, :_TENSOR_AXES]), _third_moments(y[:, :_TENSOR_AXES])
    starts = min(256, max(16, 32_000 // len(tensors[0]) ** 2)) if widely else 1
    grown = [_grown(signs, *tensors, directions) for signs in _best_signs(*tensors, directions.trust)[:starts]]
    given: list[Floats] = []
    for _, turn in sorted(grown, key=lambda each: -each[0]):
        if all(np.vdot(turn, other) < 0.95 * len(turn) for other in given):
            given.append(turn)
            yield turn if len(turn) == x.shape[1] else _extended(turn, x, y, directions)


def _third_moments(points: NDArray[np.float32]) -> Floats:
    """T[a, b, c] = sum z_a z_b z_c / sqrt(n). Held once, it can be turned without another pass over the rows."""
    width = points.shape[1]
    tensor = np.zeros((width, width, width))
    for start in range(0, len(points), _BLOCK_ROWS):
        block = np.ascontiguousarray(points[start : start + _BLOCK_ROWS].T)
        for a in range(width):
            tensor[a, a:, a:] += (block[a:] * block[a]) @ block[a:].T
    for a in range(width):
        tensor[a:, a, a:] = tensor[a:, a:, a] = tensor[a, a:, a:]
    return tensor / np.sqrt(len(points))


def _best_signs(ours: Floats, theirs: Floats, trust: Floats) -> Floats:
    """Every pattern of signs on the most trusted axes, by the log likelihood of the two tensors under it."""
    k = min(len(ours), _SIGNED_AXES)
    correlation = np.einsum("a,b,c->abc", *[trust[:k]] * 3)
    evidence = ours[:k, :k, :k] * theirs[:k, :k, :k] * correlation / (1.05 - correlation**2)
    patterns = sign_patterns(k)
    scores = np.einsum("pbc,pb,pc->p", (patterns @ evidence.reshape(k, -1)).reshape(-1, k, k), patterns, patterns)
    return patterns[np.argsort(-scores, kind="stable")]


def _grown(signs: Floats, ours: Floats, theirs: Floats, directions: Directions) -> tuple[float, Floats]:
    """Products of the axes known so far are features common to both clouds, and fix the other axes.

    Returns how well the moments agree under the turn, and the turn.
    """
    width, known = len(ours), len(signs)
    turn = np.diag(np.concatenate([signs, np.ones(width - known)]))
    for _ in range(_GROWTH_STEPS):
        onto = _onto_known_axes(turn, known, directions)
        turned = onto.T @ (onto.T @ ours.reshape(width, -1)).reshape(known, width, width)
        a, b, weights = _products(directions.trust[:known])
        evidence = _evidence(turned[a, b], theirs[a, b], weights, directions.mixing[:width, :width])
        earlier, turn = turn, polar(evidence)
        if known == min(width, _FEATURE_AXES) and np.abs(turn - earlier).max() < 0.05:
            break
        known = min(known + 6, _FEATURE_AXES, width)
    return float(np.vdot(evidence, turn)), turn


def _extended(turn: Floats, x: NDArray[np.float32], y: NDArray[np.float32], directions: Directions) -> Floats:
    """From the leading axes to all, by passes over the rows, since the whole tensor would not fit."""
    a, b, weights = _products(directions.trust[:_FEATURE_AXES])

    def moments(known: NDArray[np.float32], points: NDArray[np.float32]) -> Floats:
        total = np.zeros((len(a), points.shape[1]))
        for start in range(0, len(points), _BLOCK_ROWS):
            block = np.ascontiguousarray(known[start : start + _BLOCK_ROWS].T)
            total += (block[a] * block[b]) @ points[start : start + _BLOCK_ROWS]
        return total / np.sqrt(len(points))

    onto = _onto_known_axes(turn, _FEATURE_AXES, directions).astype(np.float32)
    ours, theirs = moments(x[:, : len(turn)] @ onto, x), moments(y[:, :_FEATURE_AXES], y)
    return polar(_evidence(ours, theirs, weights, directions.mixing))


def _onto_known_axes(turn: Floats, known: int, directions: Directions) -> Floats:
    """From standardised coordinates of x to standardised ones along the first `known` axes of y."""
    onto = np.sqrt(directions.x.variances[directions.order[: len(turn)], None]) * turn[:, :known]
    return onto / np.linalg.norm(onto, axis=0)


def _products(trust: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    a, b = np.nonzero(np.tri(len(trust), dtype=bool))
    return a, b, trust[a] * trust[b] * np.where(a == b, 0.5, 1.0)  # A square has twice a product's variance.


def _evidence(ours: Floats, theirs: Floats, weights: Floats, mixing: Floats) -> Floats:
    # Each entry is shrunk by how much mixing was likely, beside the noise of its estimate.
    return (ours.T * weights) @ theirs * mixing / (mixing + 1 / (weights @ weights))
