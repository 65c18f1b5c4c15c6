"""Mean power spectra, for the eye: upsampling and compression show in them as peaks and as a changed slope."""

from collections.abc import Iterable

import numpy as np

from seatrial.models.fare.pixels import Floats, Pixels
from seatrial.models.fare.residuals import PLANES

SPECTRUM_IMAGES = 48


def spectrum_side(crop: tuple[int, int]) -> int:
    return min(64, min(crop) // 8 * 8)


def mean_spectrum(images: Iterable[Pixels], side: int) -> Floats:
    """The power (side, side) of the top left corners in decibels, averaged over images and planes; 0 at the centre."""
    planes = np.moveaxis(np.array([image[:side, :side] for image in images]) @ PLANES.T, 3, 1)
    window = np.hanning(side + 1)[:-1]
    planes = (planes - planes.mean(axis=(2, 3), keepdims=True)) * np.outer(window, window) / (window**2).sum()
    return np.fft.fftshift(10 * np.log10(np.abs(np.fft.fft2(planes)) ** 2 + 1e-3).mean(axis=(0, 1)))


def radial_profile(spectrum: Floats) -> tuple[Floats, Floats]:
    """The frequencies in cycles a pixel, and the mean of the spectrum on the ring of each."""
    offsets = np.arange(len(spectrum)) - len(spectrum) // 2
    rings = np.rint(np.hypot(offsets, offsets[:, None])).astype(int).ravel()
    means = np.bincount(rings, spectrum.ravel()) / np.maximum(np.bincount(rings), 1)
    return np.unique(rings)[1:] / len(spectrum), means[np.unique(rings)[1:]]
