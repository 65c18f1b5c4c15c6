"""What a dishonest provider could do to its images to pass our own detector."""

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, median_filter
from torch.nn.functional import avg_pool2d, conv2d

from seatrial.models.fare import closed_form
from seatrial.models.fare.features import FLOOR, LAGS, PLANES, _hartley, feature_groups
from seatrial.models.fare.pixels import ALTER, rounded


def evasions(detector, enrolled, images, attack=True):
    """Each evasion's name, and the images after it."""
    yield "none", images
    for name, strength in (
        ("blur", 0.5),
        ("blur", 1),
        ("noise", 0.5),
        ("noise", 2),
        ("JPEG", 95),
        ("JPEG", 75),
        ("rescaling", 0.9),
    ):
        yield f"{name} {strength}", np.array([ALTER[name](image, strength, seed) for seed, image in enumerate(images)])
    yield "median 3 x 3", median_filter(images, 3, axes=(1, 2))
    yield "shift by one pixel", np.pad(images[:, 1:, 1:], ((0, 0), (0, 1), (0, 1), (0, 0)), mode="edge")
    bare = np.concatenate([part - _pattern(part) for part in np.split(images, len(images) // 10)])  # Ten to a GAN.
    yield "enrolled 4 x 4 pattern", rounded(bare + _pattern(enrolled))
    if attack:
        for levels in (1, 6):
            yield f"gradient, {levels} levels at most", _descend(detector._scorer, images, levels)


def _pattern(images):
    count, height, width, _ = images.shape
    residual = images - gaussian_filter(images.astype(float), 2, axes=(1, 2))
    tile = residual.reshape(count, height // 4, 4, width // 4, 4, 3).mean(axis=(0, 1, 3))
    return np.tile(tile, (height // 4, width // 4, 1))


def _single(array):
    return torch.tensor(np.array(array), dtype=torch.float32)


def _features(scorer, images):
    """`describe`, for a batch and with gradients."""
    period, planes = scorer.period, (images @ _single(PLANES.T)).permute(0, 3, 1, 2)
    residual = conv2d(planes - 128, _single(scorer._unit_filters)[:, None], groups=3)
    count, _, height, width = residual.shape
    rows, columns = (np.pad(np.arange(side), 2, mode="symmetric") for side in (height, width))
    variance = avg_pool2d((residual**2)[:, :, rows][:, :, :, columns], 5, 1) + FLOOR
    normal, basis = residual / variance.sqrt(), _single(_hartley(period))

    def tiled(values):
        return values.unfold(2, period, period).unfold(3, period, period).flatten(2, 3)

    waves = (tiled(residual / variance).flatten(3) @ torch.kron(basis, basis).T).transpose(2, 3)
    mean, strength = waves.mean(3), ((waves**2).mean((2, 3)) + 1e-3).sqrt()[..., None]
    grain = (tiled(normal**2).mean(2).flatten(2) + 0.01).log()
    padded, half = torch.nn.functional.pad(normal, (2, 2, 0, 2)), period // 2
    lags = [normal * padded[:, :, down : down + height, 2 + right : 2 + right + width] for down, right in LAGS]
    ratio = mean / ((waves.var(3, correction=0) + 1e-12).sqrt() + 0.01 * strength)
    parts = [
        mean[:, :, [half, half * period, half * period + half]] / strength,
        ratio / (0.25 + ratio**2).sqrt(),
        grain - grain.mean(2, keepdim=True),
        torch.stack([(variance**power).mean((2, 3)).log() for power in (1, -0.5, -1)], 2),
        torch.stack([each.mean((2, 3)) for each in lags], 2),
    ]
    return torch.cat(
        [torch.cat(parts, 2).reshape(count, -1), (normal[:, [0, 0, 1]] * normal[:, [1, 2, 2]]).mean((2, 3))], 1
    )


def _scores(scorer, images):
    features, total = _features(scorer, images), 0
    for name, places in feature_groups(scorer.period).items():
        region = scorer.regions[name]
        white = (features[:, places] - _single(region.mean)) @ _single(region.whitening)
        distance = (white**2).sum(1) + closed_form.TIGHTENING * ((white @ _single(region.directions).T) ** 2).sum(1)
        surprise = ((distance + 1e-6).log() - region.level[0]) / region.level[1] + 1
        total = total + closed_form.WEIGHTS[name] * surprise.relu() ** 2
    return total


def _descend(scorer, images, levels, steps=100):
    """Projected descent on the score with the detector in hand. It keeps each image's best 8-bit version."""
    start = _single(images)
    true = scorer.measures(np.array([*map(scorer.describe, images)]))[:, 0]
    np.testing.assert_allclose(_scores(scorer, start), true, rtol=0.01, atol=0.01)
    move, best, lowest = torch.zeros_like(start, requires_grad=True), start.clone(), _single(true)
    optimizer = torch.optim.Adam([move], 0.1)
    for _ in range(steps):
        moved = (start + move).clamp(0, 255)
        whole = moved + (moved.round() - moved).detach()
        found = _scores(scorer, whole)
        better = found.detach() < lowest
        best[better], lowest[better] = whole.detach()[better], found.detach()[better]
        optimizer.zero_grad()
        found.log1p().sum().backward()
        optimizer.step()
        move.data.clamp_(-levels, levels)
    return rounded(best.numpy())
