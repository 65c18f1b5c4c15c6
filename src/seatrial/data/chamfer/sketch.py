"""Random linear maps to a few columns, in which near rows stay near."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Sketch = Literal["gaussian", "toeplitz", "stable"]
Sketched = NDArray[np.float32]
WIDTH = 32


def sketch_map(kind: Sketch, columns: int, p: float, rng: np.random.Generator) -> Callable[[Sketched], Sketched]:
    if kind == "toeplitz":
        return toeplitz_map(columns, WIDTH, rng)
    if kind == "gaussian" and columns <= WIDTH:
        return lambda rows: rows
    matrix = stable_matrix(columns, WIDTH, p, rng) if kind == "stable" else rng.normal(size=(columns, WIDTH))
    single = matrix.astype(np.float32)
    return lambda rows: rows @ single


def toeplitz_map(columns: int, width: int, rng: np.random.Generator) -> Callable[[Sketched], Sketched]:
    """The fast Johnson-Lindenstrauss transform: random signs, then `width` rows of a Gaussian circulant, by FFT.

    It keeps squared l2 lengths on average, at a cost of d log d a row whatever the width.
    """
    length = 1 << (max(columns, width) - 1).bit_length()
    signs = rng.choice(np.array([-1, 1], np.float32), size=columns)
    spectrum = np.fft.rfft(rng.normal(size=length) / math.sqrt(width)).astype(np.complex64)
    return lambda rows: np.fft.irfft(np.fft.rfft(rows * signs, length) * spectrum, length)[:, :width].astype(np.float32)


def stable_matrix(columns: int, width: int, p: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """The lopsided embedding of lp in l1: p-stable entries, drawn by the Chambers-Mallows-Stuck formula.

    Each output is the input's lp length times one stable variable. Their tails are heavy and their middle is not,
    so the l1 length of the image is often too long, and hardly ever much too short.
    """
    angle = rng.uniform(-math.pi / 2, math.pi / 2, size=(columns, width))
    wait = rng.exponential(size=(columns, width))
    return np.sin(p * angle) / np.cos(angle) ** (1 / p) * (np.cos(angle - p * angle) / wait) ** ((1 - p) / p) / width
