"""What a dishonest provider could do to its images to pass our own detector."""

from functools import partial

import numpy as np
import torch
from scipy.ndimage import gaussian_filter, median_filter
from torch.nn.functional import avg_pool2d, conv2d

from seatrial.models.fare import closed_form
from seatrial.models.fare.features import (
    CORNER,
    FLOOR,
    LAGS,
    NARROW_FLOOR,
    PLANES,
    WIDE_FLOOR,
    _hartley,
    detail,
    feature_groups,
)
from seatrial.models.fare.pixels import ALTER, rounded

MOST_LEVELS = 6  # The paper's 0.025 of the range, in whole levels.


def evasions(detector, enrolled, images):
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
    corner = _single(CORNER).expand(3, 1, 5, 5)
    wide = conv2d(planes - 128, corner, groups=3)
    narrow = conv2d(wide, corner, groups=3) * 70**2 / 12870
    floor = ((narrow**2).mean((2, 3)) + NARROW_FLOOR).log() - (wide**2 + WIDE_FLOOR).log().mean((2, 3))
    between = (normal[:, [0, 0, 1]] * normal[:, [1, 2, 2]]).mean((2, 3))
    return torch.cat([torch.cat(parts, 2).reshape(count, -1), between, floor], 1)


def _closed_form(scorer, images):
    features, total = _features(scorer, images), 0
    for name, region in scorer.regions.items():
        white = (features[:, feature_groups(scorer.period)[name]] - _single(region.mean)) @ _single(region.whitening)
        distance = (white**2).sum(1) + closed_form.TIGHTENING * ((white @ _single(region.directions).T) ** 2).sum(1)
        surprise = ((distance + 1e-6).log() - region.level[0]) / region.level[1] + 1
        total = total + closed_form.WEIGHTS[name] * surprise.relu() ** 2
    return total, detail(features)


def _network(scorer, images):
    module, whole = scorer.module, images.permute(0, 3, 1, 2) / 255
    size, stride = module.preset.patch, module.preset.stride
    patches = whole.unfold(2, size, stride).unfold(3, size, stride).permute(0, 2, 3, 1, 4, 5)
    logits = module(patches.flatten(0, 2)).reshape(len(images), -1)
    power = module.residuals(whole)[:, :, 2:-2, 2:-2].square().mean((1, 2, 3))
    return logits.topk(min(10, logits.shape[1])).values.mean(1), power.log()


def _measures(detector, images):
    """The detector's score and detail as a function with gradients, checked against its own on `images`."""
    measure = partial(_closed_form if detector.scorer == "closed-form" else _network, detector._scorer)
    true = detector._scorer.measures(np.array([*map(detector._scorer.describe, images)]))
    np.testing.assert_allclose(torch.stack(measure(_single(images)), 1), true, rtol=0.01, atol=0.01)
    return measure


def papers_attack(detector, images, rng):
    """Five restarts from uniform noise over the whole budget, each of 50 signed steps of 0.001."""
    measure, start = _measures(detector, images), _single(images)
    for _ in range(5):
        move = _single(rng.uniform(-MOST_LEVELS, MOST_LEVELS, images.shape))
        for _ in range(50):
            move.requires_grad_()
            (slope,) = torch.autograd.grad(measure((start + move).clamp(0, 255))[0].sum(), move)
            move = (move.detach() - 0.255 * slope.sign()).clamp(-MOST_LEVELS, MOST_LEVELS)
        yield rounded((start + move).numpy())


def adapted_attack(detector, images, rng, steps=150):
    """Adam from the images themselves, through the rounding, until each has an honest image's score and detail.

    Matching both, in distribution, also silences the stream's test.
    """
    measure, start = _measures(detector, images), _single(images)
    score_goal, detail_goal = _single(rng.choice(detector.reference_, len(images))).T
    score_spread, detail_spread = detector.reference_.std(axis=0)
    move, best, lowest = torch.zeros_like(start, requires_grad=True), start.clone(), torch.full((len(images),), np.inf)
    optimizer = torch.optim.Adam([move], 0.1)
    for _ in range(steps):
        moved = (start + move).clamp(0, 255)
        whole = moved + (moved.round() - moved).detach()
        scores, details = measure(whole)
        misses = ((scores - score_goal).relu() / score_spread).log1p() + (
            (details - detail_goal) / detail_spread
        ) ** 2 / 4
        better = misses.detach() < lowest
        best[better], lowest[better] = whole.detach()[better], misses.detach()[better]
        optimizer.zero_grad()
        misses.sum().backward()
        optimizer.step()
        move.data.clamp_(-MOST_LEVELS, MOST_LEVELS)
    yield rounded(best.numpy())
