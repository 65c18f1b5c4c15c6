"""Slightly altered images, which a detector must not accept: they tighten its region, and measure its reach."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from seatrial.models.fare.pixels import Pixels, rounded


def _blur(image: Pixels, sigma: float, _: int) -> Pixels:
    return rounded(gaussian_filter(image, sigma, radius=2, axes=(0, 1), output=np.float32))


def _noise(image: Pixels, levels: float, seed: int) -> Pixels:
    return rounded(image + levels * np.random.default_rng(seed).standard_normal(image.shape, np.float32))


def _jpeg(image: Pixels, quality: float, _: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file))


def _rescale(image: Pixels, area: float, _: int) -> Pixels:
    height, width = image.shape[:2]
    top, left = (side * (1 - area**0.5) / 2 for side in (height, width))
    box = (left, top, width - left, height - top)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR, box))


ALTER: dict[str, Callable[[Pixels, float, int], Pixels]] = {
    "blur": _blur,
    "noise": _noise,
    "JPEG": _jpeg,
    "rescaling": _rescale,
}
"""Each takes an image, a strength and a seed."""
CONTRADICTIONS = {"blur": 1.0, "noise": 2.0, "JPEG": 75.0, "rescaling": 0.9}
"""The paper's strengths."""
LADDERS = {"blur": (0.3, 0.4, 0.6, 1.0), "noise": (0.3, 0.5, 1.0, 2.0), "JPEG": (100.0, 95.0, 75.0)}
"""The strengths, weakest first, at which an enrolment is tried out."""


def contradictions(image: Pixels, seed: int) -> list[Pixels]:
    return [ALTER[name](image, strength, seed) for name, strength in CONTRADICTIONS.items()]
