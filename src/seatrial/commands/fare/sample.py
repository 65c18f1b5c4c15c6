"""A tiny image generator for the demo and the examples. It needs neither torch nor a download."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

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


@dataclass(frozen=True, slots=True)
class Generator:
    """Rebuilds a photograph from a quarter of its side, as a latent model's decoder does, with one hidden layer."""

    hidden: Floats
    output: Floats

    @classmethod
    def trained(cls, seed: int) -> "Generator":
        rng = np.random.default_rng([seed, 0])
        blocks, latents = _scenes(100, 48, rng)
        hidden = rng.normal(size=(27, _HIDDEN)) / np.sqrt(27)
        active = np.maximum(latents @ hidden, 0)
        return cls(hidden, np.linalg.solve(active.T @ active + 0.1 * np.eye(_HIDDEN), active.T @ blocks))

    def quantised(self, bits: int) -> "Generator":
        step = np.abs(self.output).max() / (2 ** (bits - 1) - 1)
        return replace(self, output=np.round(self.output / step) * step)

    def images(self, count: int, seed: int, side: int = 48) -> Pixels:
        _, latents = _scenes(count, side, np.random.default_rng([seed, 1]))
        blocks = np.maximum(latents @ self.hidden, 0) @ self.output
        tiled = blocks.reshape(count, side // _FACTOR, side // _FACTOR, _FACTOR, _FACTOR, 3)
        return rounded(255 * (tiled.swapaxes(2, 3).reshape(count, side, side, 3) + 0.5))


def write_images(images: Pixels, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for place, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{place:04}.png", compress_level=1)
