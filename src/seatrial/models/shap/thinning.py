"""Choosing a few points whose mean under the kernel exp(-|u - v|² / 2) is near that of all."""

import numpy as np
from numpy.typing import NDArray

from seatrial.models.shap.coding import Indices

Points = NDArray[np.float32]
_BLOCK = 512


def kernel(first: Points, second: Points) -> Points:
    exponent = first @ second.T
    exponent -= (first * first).sum(axis=1)[:, None] / 2
    exponent -= (second * second).sum(axis=1) / 2
    return np.exp(exponent, out=exponent)


def herd(candidates: Points, everyone: Points, size: int) -> Indices:
    """Pick, without repeats, the candidate nearest to everyone and farthest from those already picked."""
    pull, push = _mean_kernel(candidates, everyone), np.zeros(len(candidates))
    halves = (candidates * candidates).sum(axis=1) / 2
    picked = np.empty(size, dtype=np.intp)
    for turn in range(size):
        picked[turn] = best = np.argmax(pull - push / (turn + 1))
        pull[best] = -np.inf
        push += np.exp(candidates @ candidates[best] - halves - halves[best])
    return picked


def thin(points: Points, size: int, generator: np.random.Generator) -> Indices:
    """Kernel thinning (Dwivedi and Mackey) of `size` times a power of two points: halve, then improve by swaps.

    As in Compress++, each halving works on blocks, so that its cost grows linearly.
    """
    kept = np.arange(len(points))
    while len(kept) > size:
        parts = [kept[start : start + 2 * _BLOCK] for start in range(0, len(kept), 2 * _BLOCK)]
        kept = np.concatenate([part[_halve(points[part], generator)] for part in parts])
    pull, near = size * _mean_kernel(points, points), kernel(points[kept], points)
    push = near.sum(axis=0)
    for index in range(size):
        push -= near[index]
        score = pull - push
        score[np.delete(kept, index)] = -np.inf
        kept[index] = score.argmax()
        push += kernel(points[kept[index], None], points)[0]
    return kept


def _halve(points: Points, generator: np.random.Generator) -> Indices:
    """Keep one of each two points, by a coin that leans against the imbalance so far."""
    gram = kernel(points, points)
    contrast = gram[::2] - gram[1::2]
    overlap = (contrast[:, ::2] - contrast[:, 1::2]).astype(np.float64)
    pairs = len(overlap)
    signs, variance, log_term = np.ones(pairs), 0.0, 2 * np.log(8 * pairs)
    for pair, coin in enumerate(generator.random(pairs)):
        if (gap := overlap[pair, pair]) > 0:
            threshold = max(np.sqrt(gap * variance * log_term), gap)
            variance += gap * max(0.0, 1 + (gap - 2 * threshold) * variance / threshold**2)
            signs[pair] = 1 if coin < (1 - overlap[pair, :pair] @ signs[:pair] / threshold) / 2 else -1
    return 2 * np.arange(pairs) + (signs < 0)


def _mean_kernel(points: Points, everyone: Points) -> NDArray[np.float64]:
    parts = [kernel(points[start : start + 128], everyone).mean(axis=1) for start in range(0, len(points), 128)]
    return np.concatenate(parts, dtype=np.float64)
