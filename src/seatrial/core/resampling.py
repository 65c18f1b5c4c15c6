"""The resampling under every bootstrap: how much each item weighs in each resample."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_BLOCK_CELLS = 2_000_000


def bootstrap_counts(
    size: int, resamples: int, rng: np.random.Generator, *, width: int | None = None
) -> Iterator[NDArray[np.intp]]:
    """How often each of `size` items is drawn, with replacement, in blocks of the shape (some resamples, size).

    Blocks bound the memory: give `width` if the caller widens a row to more than `size`. They change no draw.

    >>> next(bootstrap_counts(5, 3, np.random.default_rng(0))).sum(axis=1).tolist()
    [5, 5, 5]
    """
    block = max(1, _BLOCK_CELLS // (width or size))
    for start in range(0, resamples, block):
        rows = min(block, resamples - start)
        drawn = rng.integers(size, size=(rows, size)) + size * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * size).reshape(rows, size)


def bootstrap_weights(size: int, resamples: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """(resamples, size), all at once: each item's share of each resample."""
    return rng.multinomial(size, np.full(size, 1 / size), size=resamples) / size


def bayesian_bootstrap_weights(
    counts: NDArray[np.intp], resamples: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    """(resamples, groups): the Dirichlet weights of groups of `counts` equal items, one gamma draw a group."""
    weights = rng.standard_gamma(counts, (resamples, len(counts)))
    return weights / weights.sum(axis=1, keepdims=True)
