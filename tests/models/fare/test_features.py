from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import uniform_filter
from scipy.signal import correlate2d
from sklearn.covariance import LedoitWolf

from seatrial.models.fare.closed_form import Region
from seatrial.models.fare.features import FLOOR, LAGS, PLANES, describe, detail, feature_groups, fit_filters


def textured(seed, height=32, width=32):
    rng = np.random.default_rng(seed)
    return uniform_filter(rng.integers(256, size=(height, width, 3), dtype=np.uint8), (3, 3, 1))


FILTERS, SPREADS = fit_filters(map(textured, range(5)), seed=0)
UNIT = (FILTERS / SPREADS[:, None, None]).astype(np.float32)


def by_the_formulas(image, period):
    waves = np.fft.fft(np.eye(period), norm="ortho")
    basis, half, features, normals = waves.real - waves.imag, period // 2, [], []
    for mix, weights in zip(PLANES, UNIT, strict=True):
        residual = correlate2d(image @ mix, weights, mode="valid")
        variance = uniform_filter(residual**2, 5) + FLOOR
        normal, (height, width) = residual / np.sqrt(variance), residual.shape
        tiles = [
            np.s_[top : top + period, left : left + period]
            for top in range(0, height - period + 1, period)
            for left in range(0, width - period + 1, period)
        ]
        spectra = np.array([basis @ (residual / variance)[tile] @ basis.T for tile in tiles])
        mean, strength = spectra.mean(axis=0), np.sqrt(np.mean(spectra**2) + 1e-3)
        grain = np.log(np.mean([normal[tile] ** 2 for tile in tiles], axis=0) + 0.01)
        products = correlate2d(np.pad(normal, 2), normal, mode="valid") / normal.size
        features += [*mean[[0, half, half], [half, 0, half]] / strength]
        ratio = mean / (spectra.std(axis=0) + 0.01 * strength)
        features += [*(ratio / np.hypot(0.5, ratio)).flat, *(grain - grain.mean()).flat]
        features += [np.log(np.mean(variance**power)) for power in (1, -0.5, -1)]
        features += [products[2 + down, 2 + right] for down, right in LAGS]
        normals.append(normal)
    features += [np.mean(normals[a] * normals[b]) for a, b in ((0, 1), (0, 2), (1, 2))]
    for mix in PLANES:
        wide, narrow = (np.diff(np.diff(image @ mix, n, axis=0), n, axis=1) / comb(2 * n, n) for n in (4, 8))
        features.append(np.log(np.mean(narrow**2) + 0.02) - np.log(wide**2 + 0.1).mean())
    return features


@given(st.integers(0, 99), st.integers(24, 45), st.integers(24, 45), st.sampled_from([4, 8]))
def test_the_compiled_features_are_those_of_scipy(seed, height, width, period):
    image = textured(seed, height, width)
    # Single precision, on grey levels that are hundreds of times the residual.
    assert describe(image, UNIT, period) == pytest.approx(by_the_formulas(image, period), abs=1e-3)


def test_the_noise_floor_of_the_harshest_image_does_not_overflow():
    board = (255 * (np.indices((80, 80, 3))[:2].sum(axis=0) % 2)).astype(np.uint8)
    assert describe(board, UNIT, 4)[-3] == pytest.approx(by_the_formulas(board, 4)[-3], abs=1e-3)


@pytest.mark.parametrize("period", [4, 8])
def test_every_feature_is_in_one_group(period):
    places = np.concatenate(list(feature_groups(period).values()))
    assert sorted(places) == list(range(len(describe(textured(0), UNIT, period))))


@pytest.mark.parametrize("period", [4, 8])
def test_detail_is_the_mean_log_power_of_the_residuals(period):
    image = textured(0)
    powers = [np.mean(correlate2d(image @ mix, each, "valid") ** 2) for mix, each in zip(PLANES, UNIT, strict=True)]
    assert detail(describe(image, UNIT, period)[None]) == pytest.approx(np.log(np.add(powers, FLOOR)).mean(), abs=1e-3)


def test_filters_keep_the_bayar_constraint_and_leave_nothing_of_a_flat_image():
    assert FILTERS[:, 2, 2].tolist() == [-1, -1, -1]
    assert FILTERS.sum(axis=(1, 2)) == pytest.approx(0, abs=1e-12)
    texture = describe(np.full((32, 32, 3), 200, np.uint8), UNIT, 4)[feature_groups(4)["texture"]]
    assert texture[0] == pytest.approx(np.log(FLOOR), abs=1e-4)
    assert np.isfinite(texture).all()


def test_the_distance_is_ledoit_wolfs_until_a_contradiction_tightens_it():
    rng = np.random.default_rng(0)
    fitted, asked = rng.normal(size=(2, 60, 8)) @ rng.normal(size=(8, 8))
    mean, scale = fitted.mean(axis=0), fitted.std(axis=0)
    peer = LedoitWolf().fit((fitted - mean) / scale)
    plain = Region.fit(fitted, np.empty((0, 8)))
    assert np.exp(plain.log_distance(asked)) == pytest.approx(peer.mahalanobis((asked - mean) / scale), rel=1e-5)
    moved = mean + asked[:1] * [[1], [-1]]
    gain = Region.fit(fitted, asked[:1]).log_distance(moved) - plain.log_distance(moved)
    assert np.exp(gain) == pytest.approx(4)
