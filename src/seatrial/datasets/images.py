"""Images from a tiny generator, which needs neither torch nor a download."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_sample_images

from seatrial.models.fare.pixels import Floats, Pixels, rounded

_FACTOR, _HIDDEN = 4, 48


@cache
def _photographs() -> list[Floats]:
    """Halved, which wipes out their JPEG grid."""
    return [np.asarray(Image.fromarray(each).reduce(2)) / 255 - 0.5 for each in load_sample_images().images]


def _scenes(count: int, side: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Random crops as blocks of pixels, and for each block the mean colours of it and its eight neighbours."""
    blocks, reach, crops = side // _FACTOR + 2, side + 2 * _FACTOR, []
    for choice in rng.integers(2, size=count):
        top, left = (rng.integers(length - reach) for length in _photographs()[choice].shape[:2])
        crops.append(_photographs()[choice][top : top + reach, left : left + reach] * rng.uniform(0.6, 0.9))
    tiled = np.array(crops).reshape(count, blocks, _FACTOR, blocks, _FACTOR, 3).swapaxes(2, 3)
    latents = sliding_window_view(tiled.mean(axis=(3, 4)), (3, 3), axis=(1, 2))
    return tiled[:, 1:-1, 1:-1].reshape(-1, 3 * _FACTOR**2), latents.reshape(-1, 27)


@cache
def _decoder(seed: int) -> tuple[Floats, Floats]:
    """The weights of its hidden layer and of its output."""
    rng = np.random.default_rng([seed, 0])
    blocks, latents = _scenes(100, 48, rng)
    hidden = rng.normal(size=(27, _HIDDEN)) / np.sqrt(27)
    active = np.maximum(latents @ hidden, 0)
    return hidden, np.linalg.solve(active.T @ active + 0.1 * np.eye(_HIDDEN), active.T @ blocks)


def make_generated_images(
    count: int, seed: int = 0, *, side: int = 48, bits: int | None = None, generator_seed: int = 0
) -> Pixels:
    """`count` images of `side` pixels from a tiny generator, whose weights follow from `generator_seed`.

    It rebuilds a crop of a photograph, chosen by `seed`, from a quarter of its side, as a latent model's decoder does.
    With `bits`, its output weights are quantised to so many bits: a swap that is hard to see.
    """
    hidden, output = _decoder(generator_seed)
    if bits:
        step = np.abs(output).max() / (2 ** (bits - 1) - 1)
        output = np.round(output / step) * step
    _, latents = _scenes(count, side, np.random.default_rng([seed, 1]))
    blocks = np.maximum(latents @ hidden, 0) @ output
    tiled = blocks.reshape(count, side // _FACTOR, side // _FACTOR, _FACTOR, _FACTOR, 3)
    return rounded(255 * (tiled.swapaxes(2, 3).reshape(count, side, side, 3) + 0.5))
