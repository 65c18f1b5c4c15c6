"""An image below its content: the statistics of its residual, in compiled loops along rows, and its spectrum.

A Bayar filter predicts a pixel from its 24 neighbours, and the residual R is what is left. With v the 5 x 5 local mean
of R^2 (plus a floor), N = R / sqrt(v) has the content divided out, and M = R / v is the weighting that best finds a
faint pattern in noise of uneven strength. Spectra are for the eye: upsampling and compression show in them.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from seatrial.models.fare.pixels import Floats, Pixels

PLANES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
"""Brightness and two colour differences. Photographs have little fine detail in the last two, and generators more."""
SPECTRUM_IMAGES, _WINDOWS_AN_IMAGE = 48, 1500
_LEAST_SPREAD = 0.1  # Grey levels. The colour planes of grey images have none.
Reals = NDArray[Any]
FLOOR = 0.05
LAGS = ((0, 0), (0, 1), (0, 2), *((down, right) for down in (1, 2) for right in range(-2, 3)))
CORNER = (np.outer([1, -4, 6, -4, 1], [1, -4, 6, -4, 1]) / 70).astype(np.float32)
"""The fourth difference along both axes, of norm 1."""
WIDE_FLOOR, NARROW_FLOOR = 0.1, 0.02
_TEXTURE = 3 + len(LAGS)
_MIX = PLANES.astype(np.float32)
_ROWS_A_LOG = 32  # A product of so many squares of `CORNER`, each under 1e7, fits into float64.
_ZERO, _ONE = np.float32(0), np.float32(1)

kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nsz", "nnan", "reassoc"})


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


@cache
def feature_groups(period: int) -> dict[str, NDArray[np.intp]]:
    """The indices of each group in the vector of `describe`."""
    ends = np.cumsum([3, period**2, period**2, _TEXTURE])
    indices = np.arange(3 * ends[-1]).reshape(3, -1)
    checkerboard, pattern, grain, texture, _ = (part.ravel() for part in np.split(indices, ends, axis=1))
    return {
        "checkerboard": checkerboard,
        "pattern": pattern,
        "grain": grain,
        "texture": np.concatenate([texture, indices.size + np.arange(3)]),
        "floor": indices.size + 3 + np.arange(3),
    }


def detail(features: Floats) -> Floats:
    """For each row of features, the log of the residual's power, averaged over the planes."""
    size = features.shape[1] // 3 - 2
    return features[:, size - _TEXTURE : 3 * size : size].mean(axis=1)


def describe(image: Pixels, filters: NDArray[np.float32], period: int) -> Floats:
    """The features of an image, given filters whose residuals have a spread of about 1."""
    rows = np.ascontiguousarray(image).reshape(len(image), -1)
    rows.flags.writeable = False  # Decoded images are read-only, and one compilation should serve all.
    return np.concatenate([_describe(rows, filters, _hartley(period)), _noise_floor(rows)])


@kernel
def _noise_floor(rows: Reals) -> Reals:
    """For each plane, the log power in a narrow band at the spectrum's far corner, less that in a wider one.

    Content hardly reaches the narrow band, so it holds little but the generator's own noise and the rounding.
    """
    wide = np.empty((rows.shape[0] - 4, rows.shape[1] // 3 - 4), np.float32)
    floors = np.empty(3)
    for plane in range(3):
        _filter(rows, _MIX[plane], CORNER, wide)
        floors[plane] = np.log(_narrow_power(wide) + NARROW_FLOOR) - _mean_log_power(wide)
    return floors


@kernel
def _mean_log_power(wide: Reals) -> float:
    """Logarithms are slow, so one is taken of the product of many rows."""
    products, total = np.empty(wide.shape[1]), 0.0
    for top in range(0, len(wide), _ROWS_A_LOG):
        for x in range(len(products)):
            products[x] = 1
        for y in range(top, min(top + _ROWS_A_LOG, len(wide))):
            line = wide[y]
            for x in range(len(products)):
                products[x] *= line[x] * line[x] + WIDE_FLOOR
        for x in range(len(products)):
            total += np.log(products[x])
    return total / wide.size


@kernel
def _narrow_power(wide: Reals) -> float:
    """The mean square after a second pass of `CORNER`, scaled so that white noise keeps its power."""
    height, width = wide.shape[0] - 4, wide.shape[1] - 4
    line, total, four, six = np.empty(width + 4, np.float32), 0.0, np.float32(4), np.float32(6)
    for y in range(height):
        a, b, c, d, e = wide[y], wide[y + 1], wide[y + 2], wide[y + 3], wide[y + 4]
        for x in range(width + 4):
            line[x] = a[x] + e[x] - four * (b[x] + d[x]) + six * c[x]
        power = _ZERO
        for x in range(width):
            value = line[x] + line[x + 4] - four * (line[x + 1] + line[x + 3]) + six * line[x + 2]
            power += value * value
        total += np.float64(power)
    return total / (height * width) * (70 / 12870) ** 2  # The squared norms of the 4th and 8th differences.


@cache
def _hartley(period: int) -> NDArray[np.float32]:
    """A real, orthogonal Fourier basis. Its row period / 2 alternates in sign."""
    angles = 2 * np.pi * np.outer(range(period), range(period)) / period
    return ((np.cos(angles) + np.sin(angles)) / np.sqrt(period)).astype(np.float32)


@kernel
def _describe(rows: Reals, filters: Reals, basis: Reals) -> Reals:
    height, width, period = rows.shape[0] - 4, rows.shape[1] // 3 - 4, len(basis)
    cells = period * period
    size = 3 + 2 * cells + _TEXTURE
    features = np.zeros(3 * size + 3)
    residual = np.empty((height, width), np.float32)
    weighted = np.empty((height, width), np.float32)
    # Zeros beside and below N let every lag run over whole rows.
    normal = np.zeros((3, height + 2, width + 4), np.float32)
    for plane in range(3):
        own = features[plane * size : (plane + 1) * size]
        _filter(rows, _MIX[plane], filters[plane], residual)
        _normalise(residual, normal[plane], weighted, own[3 + 2 * cells :])
        _periodic(weighted, basis, own[:3], own[3 : 3 + cells])
        _grain(normal[plane], period, own[3 + cells : 3 + 2 * cells])
        _lags(normal[plane], own[6 + 2 * cells :])
    for y in range(height):
        first, second, third = normal[0, y], normal[1, y], normal[2, y]
        a = b = c = _ZERO
        for x in range(width + 4):
            a += first[x] * second[x]
            b += first[x] * third[x]
            c += second[x] * third[x]
        features[-3] += a / residual.size
        features[-2] += b / residual.size
        features[-1] += c / residual.size
    return features


@kernel
def _filter(rows: Reals, mix: Reals, weights: Reals, residual: Reals) -> None:
    width = residual.shape[1]
    recent = np.empty((5, width + 4), np.float32)
    red, green, blue = mix[0], mix[1], mix[2]
    for y in range(len(rows)):
        source, line = rows[y], recent[y % 5]
        for x in range(width + 4):
            line[x] = (
                red * np.float32(source[3 * x])
                + green * np.float32(source[3 * x + 1])
                + blue * np.float32(source[3 * x + 2])
            )
        if y >= 4:
            out = residual[y - 4]
            for x in range(width):
                out[x] = 0
            for down in range(5):
                line = recent[(y - 4 + down) % 5]
                a, b, c, d, e = weights[down, 0], weights[down, 1], weights[down, 2], weights[down, 3], weights[down, 4]
                for x in range(width):
                    out[x] += a * line[x] + b * line[x + 1] + c * line[x + 2] + d * line[x + 3] + e * line[x + 4]


@kernel
def _normalise(residual: Reals, normal: Reals, weighted: Reals, levels: Reals) -> None:
    """Fill N and M, and the logarithms of the means of v, 1 / sqrt(v) and 1 / v. Edges are mirrored."""
    height, width = residual.shape
    column = np.empty(width + 4, np.float32)
    weights = np.empty(width, np.float32)
    for y in range(height):
        a, b, c = residual[max(y - 2, 1 - y)], residual[max(y - 1, 0)], residual[y]
        d, e = residual[min(y + 1, height - 1)], residual[min(y + 2, 2 * height - 3 - y)]
        for x in range(width):
            column[x + 2] = a[x] * a[x] + b[x] * b[x] + c[x] * c[x] + d[x] * d[x] + e[x] * e[x]
        column[0], column[1], column[-2], column[-1] = column[3], column[2], column[-3], column[-4]
        loud = middle = quiet = _ZERO
        for x in range(width):
            total = column[x] + column[x + 1] + column[x + 2] + column[x + 3] + column[x + 4]
            variance = total * np.float32(1 / 25) + np.float32(FLOOR)
            weights[x] = _ONE / np.sqrt(variance)
            loud += variance
        n, m = normal[y], weighted[y]
        for x in range(width):
            weight = weights[x]
            n[x + 2] = c[x] * weight
            m[x] = c[x] * weight * weight
            middle += weight
            quiet += weight * weight
        levels[0] += loud
        levels[1] += middle
        levels[2] += quiet
    for index in range(3):
        levels[index] = np.log(levels[index] / residual.size)


@kernel
def _periodic(weighted: Reals, basis: Reals, checkerboard: Reals, pattern: Reals) -> None:
    """Transform each tile of M; a frequency's feature is its mean over the tiles, over its spread.

    Only the transform down the columns is done for each tile. The one along the rows is applied at the end, to the
    sums and to the products of neighbours, which keeps every long loop contiguous.
    """
    period = len(basis)
    bands, across = weighted.shape[0] // period, weighted.shape[1] // period
    width = across * period
    line = np.zeros(width + period, np.float32)
    sums = np.zeros((period, width), np.float32)
    products = np.zeros((period, period, width), np.float32)
    for band in range(bands):
        for u in range(period):
            for x in range(width):
                line[x] = 0
            for down in range(period):
                factor, source = basis[u, down], weighted[band * period + down]
                for x in range(width):
                    line[x] += factor * source[x]
            out = sums[u]
            for x in range(width):
                out[x] += line[x]
            for lag in range(period):
                out, shifted = products[u, lag], line[lag:]
                for x in range(width):
                    out[x] += line[x] * shifted[x]
    means, squares = np.zeros((period, period)), np.zeros((period, period))
    for u in range(period):
        for phase in range(period):
            total = _tile_sum(sums[u], phase, period) / (bands * across)
            for v in range(period):
                means[u, v] += basis[v, phase] * total
            for lag in range(period - phase):
                total = _tile_sum(products[u, lag], phase, period) / (bands * across) * (2 if lag else 1)
                for v in range(period):
                    squares[u, v] += basis[v, phase] * basis[v, phase + lag] * total
    strength, half = np.sqrt(squares.sum() / period**2 + 1e-3), period // 2
    for u in range(period):
        for v in range(period):
            spread = np.sqrt(max(squares[u, v] - means[u, v] ** 2, 0.0))
            ratio = means[u, v] / (spread + 0.01 * strength)
            # Bounded, since a flat image has almost no spread and would otherwise stretch the enrolled region.
            pattern[u * period + v] = ratio / np.sqrt(0.25 + ratio * ratio)
    checkerboard[0] = means[0, half] / strength
    checkerboard[1] = means[half, 0] / strength
    checkerboard[2] = means[half, half] / strength


@kernel
def _grain(normal: Reals, period: int, grain: Reals) -> None:
    """The log of the mean of N^2 at each place in the tile, less the mean of these logs."""
    bands, across = (normal.shape[0] - 2) // period, (normal.shape[1] - 4) // period
    sums = np.zeros((period, across * period), np.float32)
    for y in range(bands * period):
        out, line = sums[y % period], normal[y]
        for x in range(across * period):
            out[x] += line[x + 2] * line[x + 2]
    for index in range(len(grain)):
        grain[index] = np.log(_tile_sum(sums[index // period], index % period, period) / (bands * across) + 0.01)
    level = grain.sum() / len(grain)
    for index in range(len(grain)):
        grain[index] -= level


@kernel
def _tile_sum(line: Reals, phase: int, period: int) -> float:
    total = 0.0
    for x in range(phase, len(line), period):
        total += line[x]
    return total


@kernel
def _lags(normal: Reals, means: Reals) -> None:
    """The mean product of N with its shift by each of `LAGS`."""
    height, width = normal.shape[0] - 2, normal.shape[1] - 4
    for y in range(height):
        here = normal[y]
        for down in range(3):
            there = normal[y + down]
            a = b = c = d = e = _ZERO
            for x in range(width):
                value = here[x + 2]
                a += value * there[x]
                b += value * there[x + 1]
                c += value * there[x + 2]
                d += value * there[x + 3]
                e += value * there[x + 4]
            if down:  # Within a row, the lags to the left repeat those to the right.
                means[5 * down - 2] += a
                means[5 * down - 1] += b
            means[5 * down] += c
            means[5 * down + 1] += d
            means[5 * down + 2] += e
    for index in range(len(means)):
        means[index] /= height * width
