"""Two views of an image below its content.

A Bayar filter predicts a pixel from its 24 neighbours, and the scorer reads what is left. Mean power spectra are for
the eye: upsampling and compression show in them as peaks and as a changed slope.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seatrial.models.fare.pixels import Floats, Pixels

PLANES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
"""Brightness and two colour differences. Photographs have little fine detail in the last two, and generators more."""
SPECTRUM_IMAGES, _WINDOWS_AN_IMAGE = 48, 1500
_LEAST_SPREAD = 0.1  # Grey levels. The colour planes of grey images have none.


def fit_filters(images: Iterable[Pixels], seed: int) -> tuple[Floats, Floats]:
    """One filter a plane (3, 5, 5), with centre -1 and sum 0, and the root mean square of its residual (3,)."""
    rng, samples = np.random.default_rng(seed), []
    for image in images:
        windows = sliding_window_view(image, (5, 5), axis=(0, 1))
        indices = windows.shape[0] * windows.shape[1]
        rows, columns = np.divmod(rng.choice(indices, min(indices, _WINDOWS_AN_IMAGE), replace=False), windows.shape[1])
        samples.append(windows[rows, columns].reshape(-1, 3, 25))
    sample = np.concatenate(samples)
    filters, spreads = np.empty((3, 25)), np.empty(3)
    for plane, mix in enumerate(PLANES):
        values = mix @ sample
        values -= np.delete(values, 12, axis=1).mean(axis=1, keepdims=True)
        around = np.delete(values, 12, axis=1)
        # Without these weights the edges would set the filter, and the traces are in the smooth parts.
        weighted = around.T / (around.var(axis=1) + 1)
        weights = np.linalg.solve(weighted @ around + 1e-3 * np.eye(24), weighted @ values[:, 12])
        filters[plane] = np.insert(weights + (1 - weights.sum()) / 24, 12, -1)
        spreads[plane] = max(np.sqrt(np.mean((values @ filters[plane]) ** 2)), _LEAST_SPREAD)
    return filters.reshape(3, 5, 5), spreads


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
