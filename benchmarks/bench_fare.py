"""FARE on published samples, a diffusion model from the hub and small decoders, beside one-class baselines.

Needs the `bench` group, and DATA/fare: see docs/methods/fare.md. Figures are percentages of single images rejected at
1% false alarms unless they say otherwise. Settings were chosen on the splits of seeds 100 to 109.
"""

import io
import itertools
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from fare_content import content
from fare_evasions import adapted_attack, evasions, papers_attack
from fare_generators import GANS, decoded, diffusion, published, stable_diffusion, tiles
from fare_lpips import lpips
from harness import cpu_timed, print_table, run_parts
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.covariance import LedoitWolf
from sklearn.ensemble import IsolationForest
from sklearn.svm import OneClassSVM

from seatrial.commands.fare import EnrollOptions, VerifyOptions, enroll, verify
from seatrial.core.errors import SeatrialWarning
from seatrial.core.intervals import share_interval
from seatrial.models.fare import Detector, closed_form, conformal, network

SWAPS = ("retrained", "narrow", "upsampling", "6-bit", "8-bit", "tuned")
REAL_SHARE = 99 / 256
DEVELOPMENT = ("began", "cramer", "dcgan", "progressive", "sndcgan")
"""The first 50 images of each chose the noise floor and the small network's settings."""
MOST_LPIPS = 0.05


def percent(shares):
    return f"{100 * np.mean(shares):.1f}"


def enrolled(images, seed=0, share=0.4, **parameters):
    return Detector(calibration_share=share, random_state=seed, n_jobs=1, **parameters).fit(images)


def measures(detector, images):
    """The score and the detail of the images that are neither repeated nor enrolled."""
    return detector.verify(images).history.measures


def rejected(detector, found):
    return np.mean(found[:, 0] > detector.threshold_)


def with_role(detector, images, role):
    return images[np.array(detector.roles_) == role]


def _spectrum(images):
    return np.log(np.abs(np.fft.rfft2(images.mean(axis=3))) + 1).reshape(len(images), -1)


def _residual(images):
    return (images - gaussian_filter(images.astype(float), 1, axes=(1, 2))).reshape(len(images), -1)


def _spectrum_distance(fitted):
    # A corner of 32 pixels: the covariance of more frequencies cannot be estimated from so few images.
    model = LedoitWolf().fit(_spectrum(fitted[:, :32, :32]))
    return lambda images: model.mahalanobis(_spectrum(images[:, :32, :32]))


def _fingerprint(fitted):
    pattern = _residual(fitted).mean(axis=0)
    return lambda images: -(found := _residual(images)) @ pattern / (np.linalg.norm(found, axis=1) + 1e-9)


def _on_our_features(detector, model):
    def fit(fitted):
        def features(images):
            return np.array([detector._scorer.describe(image) for image in images])

        known = features(fitted)
        mean, scale = known.mean(axis=0), known.std(axis=0) + 1e-9
        model.fit((known - mean) / scale)
        return lambda images: -model.score_samples((features(images) - mean) / scale)

    return fit


def baselines(detector, images, sets):
    """Which images of each set each baseline rejects, on the detector's own split."""
    fitted, held = (with_role(detector, images, role) for role in ("fitted", "calibration"))
    for name, fit in {
        "log spectrum, Mahalanobis": _spectrum_distance,
        "residual fingerprint": _fingerprint,
        "our features, isolation forest": _on_our_features(detector, IsolationForest(random_state=0)),
        "our features, one-class SVM": _on_our_features(detector, OneClassSVM(nu=0.1)),
    }.items():
        score = fit(fitted)
        line = conformal.threshold(np.sort(score(held)), 0.01)
        yield name, [score(each) > line for each in sets]


def images_to_alarm(evidence):
    """How many images raise the alarm at 1%; infinite if they never do."""
    reached = np.flatnonzero(np.atleast_2d(evidence).max(axis=0) >= np.log(100))
    return reached[0] + 1 if len(reached) else np.inf


def alarms_in_any_order(detector, found, rng):
    orders = (rng.permutation(found) for _ in range(21))
    return [
        images_to_alarm(conformal.stream_evidence(detector.reference_, each, seed)) for seed, each in enumerate(orders)
    ]


def median_to_alarm(detector, found, rng):
    return np.median(alarms_in_any_order(detector, found, rng))


def _with_interval(hits):
    """The mean of (splits, GANs, images), and its 95% interval from resampling the splits and each GAN's images."""
    rng, (splits, _, count) = np.random.default_rng(0), hits.shape
    draws = [hits[rng.integers(splits, size=splits)][..., rng.integers(count, size=count)].mean() for _ in range(1000)]
    return "{:.1f} ({:.1f} to {:.1f})".format(100 * hits.mean(), *100 * np.quantile(draws, [0.025, 0.975]))


def _print_gans(hits):
    """By scorer, whether each image is rejected, (splits, GANs, 100)."""
    unused = [name not in DEVELOPMENT for name in GANS]
    rows = [
        [name, *map(_with_interval, (each, each[..., 50:], each[:, unused])), *map(percent, each.swapaxes(0, 1))]
        for name, each in zip(hits, map(np.array, hits.values()), strict=True)
    ]
    print_table(["scorer", "all images", "unused halves", "unused GANs", *GANS], rows)


def _rejections(audits):
    return [np.array(audit.verdicts) == "rejected" for audit in audits]


def real(data):
    """Published DDPM samples are enrolled, 157 to fit and 99 to calibrate; nine GANs are the swaps. 20 splits."""
    images, gans = published(data, "ddpm"), [published(data, name) for name in GANS]
    hits, alarms, rng, excused = defaultdict(list), [], np.random.default_rng(0), 0
    for seed in range(20):
        detector = enrolled(images, seed, REAL_SHARE)
        audits, scorer = [*map(detector.verify, gans)], detector._scorer
        hits["closed form"].append(_rejections(audits))
        excused += sum(audit.content_explains_alarm for audit in audits)
        held, *swapped = (
            scorer.surprises(np.array([*map(scorer.describe, each)]))
            for each in (with_role(detector, images, "calibration"), *gans)
        )
        weights = [*(closed_form.WEIGHTS | {"floor": 0}).values()]
        hits["without the floor"].append(np.array(swapped) @ weights > (held @ weights).max())
        if seed < 5:
            alarms.append([alarms_in_any_order(detector, audit.history.measures, rng) for audit in audits])
            for name, row in baselines(detector, images, gans):
                hits[name].append(np.array(row))
    _print_gans(hits | {"the floor's gain": np.subtract(hits["closed form"], hits["without the floor"], dtype=int)})
    print("Median images to alarm:", *np.median(alarms, axis=(0, 2)), f"Put down to content: {excused} of 180 streams.")
    print("The closed form's splits:", *sorted(map(percent, hits["closed form"])))


def hub(data):
    """DDIM at 8 steps is enrolled, 121 images to fit and 99 to calibrate. Cheaper variants of it are the swaps."""
    images = diffusion(300, 8, 16, 0)
    variants = {
        "6 steps": diffusion(100, 6, 16, 12),
        "4 steps": diffusion(50, 4, 16, 11),
        "8-bit weights": diffusion(40, 8, 8, 3),
        "6-bit weights": diffusion(40, 8, 6, 4),
        "the published DDPM": published(data, "ddpm")[:40],
    }
    shares, alarms = {}, []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        own, honest = np.split(rng.permutation(images), [220])
        detector, sets = enrolled(own, seed), [honest, *variants.values()]
        found = [measures(detector, each) for each in sets]
        alarms.append([median_to_alarm(detector, each, rng) for each in found])
        ours = ("closed form", [rejected(detector, each) for each in found])
        for name, row in (ours, *baselines(detector, own, sets)):
            shares.setdefault(name, []).append([*map(np.mean, row)])
    rows = [[name, *map(percent, np.transpose(each))] for name, each in shares.items()]
    print_table(["scorer", "honest", *variants], [*rows, ["median images to alarm", *np.median(alarms, axis=0)]])


def _decoder_sets():
    own, honest = np.split(decoded("certified", 2000, 100), 2)
    return own, [honest, *(decoded(name, 300, 101 + place) for place, name in enumerate(SWAPS))]


def _decoder_row(name, own, sets, **parameters):
    seconds, detector = cpu_timed(lambda: enrolled(own, 0, 0.5, **parameters))
    found = [measures(detector, each) for each in sets]
    return [name, *(percent(rejected(detector, each)) for each in found), f"{seconds:.1f}"], detector, found


def networks(data):
    """The small network on three splits of the published samples, with its parts taken away, and on the decoders."""
    images, gans = published(data, "ddpm"), [published(data, name) for name in GANS]
    small, hits = network.PRESETS["network-small"], defaultdict(list)
    variants = {
        "network-small": (small, True),
        "without mining": (small, False),
        "without made-up traces": (replace(small, trace_weight=0), True),
        "without whitening too": (replace(network.SMALL_OF_VERSION_1, trace_weight=0), True),
    }
    for (name, (preset, mining)), seed in itertools.product(variants.items(), range(3)):
        with mock.patch.dict(network.PRESETS, {"network-small": preset}):
            detector = enrolled(images, seed, REAL_SHARE, scorer="network-small", mining=mining)
        hits[name].append(_rejections(map(detector.verify, gans)))
    _print_gans(hits)
    own, sets = _decoder_sets()
    rows = [_decoder_row(mining, own, sets, scorer="network-small", mining=mining)[0] for mining in (True, False)]
    print_table(["mining", "honest", *SWAPS, "CPU seconds to enrol"], rows)


def large(data):
    """The decoders at 256 pixels, on all nine photographs: 500 images are enrolled, 200 are honest, and 60 a swap."""
    own, honest = np.split(decoded("certified", 700, 140, "012345678", 256), [500])
    sets = [honest, *(decoded(name, 60, 141 + place, "012345678", 256) for place, name in enumerate(SWAPS))]
    rows = [_decoder_row(scorer, own, sets, scorer=scorer)[0] for scorer in ("closed-form", "network-small")]
    print_table(["scorer", "honest", *SWAPS, "CPU seconds to enrol"], rows)


def _saved(kind, quality):
    def deliver(image):
        image.save(file := io.BytesIO(), kind, quality=quality)
        return Image.open(file)

    return deliver


DELIVERIES = {
    "lossless": lambda image: image,
    **{f"JPEG {quality}": _saved("JPEG", quality) for quality in (95, 75)},
    **{f"WebP {quality}": _saved("WEBP", quality) for quality in (95, 75)},
    "16 colours": lambda image: image.quantize(16),
    "1 bit, dithered": lambda image: image.convert("1"),
}


def lossy(data):
    """Enrolled and swapped images share a delivery: the nine GANs, and the decoders' six swaps at 256 pixels."""
    swaps = [decoded(name, 60, 141 + place, "012345678", 256) for place, name in enumerate(SWAPS)]
    settings = [
        (published(data, "ddpm"), [published(data, name) for name in GANS]),
        (decoded("certified", 700, 140, "012345678", 256)[:300], swaps),
    ]
    rows = []
    for name, deliver in DELIVERIES.items():
        rows.append([name])
        for own, others in settings:
            enrolment, *streams = ([deliver(Image.fromarray(image)) for image in each] for each in (own, *others))
            detector = enrolled(enrolment)
            audits = [detector.verify(stream) for stream in streams]
            share = percent([rejected(detector, audit.history.measures) for audit in audits])
            rows[-1] += [share, f"{sum(audit.alarm_after is None for audit in audits)} of {len(audits)}"]
    print_table(["delivery", "GANs: rejected", "no alarm", "decoders: rejected", "no alarm"], rows)


def latent(data):
    """Tiles of Stable Diffusion's ft-mse decoder: 400 are enrolled, and 176 come from it or ft-ema. Five splits."""
    certified, other = map(tiles, stable_diffusion())
    rows = []
    for period in (4, 8):
        found = []
        for seed in range(5):
            rng = np.random.default_rng(seed)
            own, rest = np.split(rng.permutation(len(certified)), [400])
            detector = enrolled(certified[own], seed, period=period)
            sets = [measures(detector, each[rest]) for each in (certified, other)]
            found.append([[rejected(detector, each), median_to_alarm(detector, each, rng)] for each in sets])
        shares, alarms = np.transpose(found)
        rows.append([period, *map(percent, shares), *np.median(alarms, axis=1)])
    print_table(["period", "honest", "ft-ema", "honest: images to alarm", "ft-ema: images to alarm"], rows)


def decoders(data):
    """1,000 images of 64 pixels are enrolled, half of them to calibrate; 1,000 more are honest, and 300 a swap."""
    own, sets = _decoder_sets()
    rows, rng = [], np.random.default_rng(0)
    for period in (4, 8):
        row, detector, found = _decoder_row(f"closed form, period {period}", own, sets, period=period)
        rows += [row, ["its median images to alarm", *(median_to_alarm(detector, each, rng) for each in found), ""]]
        if period == 4:
            rows += [[other, *map(percent, row), ""] for other, row in baselines(detector, own, sets)]
    with mock.patch.dict(closed_form.WEIGHTS, floor=0):
        rows.append(_decoder_row("closed form without the floor", own, sets)[0])
    print_table(["scorer", "honest", *SWAPS, "CPU seconds to enrol"], rows)


def _power_bets_alone(reference, found, seed):
    powers = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9])
    gains = np.log(
        powers * conformal.running_ranks(np.sort(reference[:, 0]), found[:, 0], seed)[:, None] ** (powers - 1)
    )
    return np.logaddexp.reduce(gains.cumsum(axis=0), axis=1) - np.log(len(powers))


def streams(data):
    """Streams of 1,000 decoder images, each with a calibration of its own, drawn from 1,700 that were not fitted."""
    images = decoded("certified", 2000, 100)
    detector, rng = enrolled(images[:300]), np.random.default_rng(0)
    honest, swapped = measures(detector, images[300:]), measures(detector, decoded("retrained", 300, 101))
    rows = []
    for held, (name, share, start, runs) in itertools.product(
        (99, 500),
        [
            ("honest", 0, 0, 2000),
            *((f"{share:.0%} swapped", share, 0, 100) for share in (0.3, 0.1, 0.03)),
            ("all after 900", 1, 900, 100),
        ],
    ):
        alarms = []
        for _ in range(runs):
            pool = rng.permutation(honest)
            reference, stream = pool[:held], pool[held : held + 1000]
            chosen = (rng.random(1000) < share) & (np.arange(1000) >= start)
            stream[chosen] = np.resize(rng.permutation(swapped), (chosen.sum(), 2))
            seed = int(rng.integers(2**32))
            alarms.append(
                [
                    images_to_alarm(test(reference, stream, seed))
                    for test in (conformal.stream_evidence, _power_bets_alone)
                ]
            )
        cells = [f"{100 * np.isfinite(each).mean():.2f}%, {np.median(each) - start:g}" for each in np.transpose(alarms)]
        rows.append([held, name, *cells])
    print_table(["calibration", "stream", "alarms, median images", "the same, power bets alone"], rows)


def evasion(data):
    """What a provider might do to its images. The GANs give 10 images each, and the retrained decoder 40."""
    ddpm, (own, sets) = published(data, "ddpm"), _decoder_sets()
    cases = [
        (enrolled(ddpm, 0, REAL_SHARE), ddpm, np.concatenate([published(data, name)[:10] for name in GANS])),
        (enrolled(own, 0, 0.5), own, sets[1][:40]),
    ]
    rows, rng = {}, np.random.default_rng(0)
    for detector, known, swapped in cases:
        for name, altered in evasions(detector, known, swapped):
            found = measures(detector, altered)
            error = np.sqrt(np.mean((altered - swapped.astype(float)) ** 2))
            cells = [percent(rejected(detector, found)), median_to_alarm(detector, found, rng), f"{error:.1f}"]
            rows.setdefault(name, [name]).extend(cells)
    columns = [f"{case}: {what}" for case in ("GANs", "decoder") for what in ("rejected", "alarm", "levels RMS")]
    print_table(["evasion", *columns], list(rows.values()))
    detector, rows = cases[1][0], []
    for name, altered in evasions(detector, own, sets[0][:100]):
        audit = detector.verify(altered)
        rows.append([name, percent(audit.rejected_share.value), Counter(filter(None, audit.reasons)).most_common(2)])
    print_table(["done to honest decoder images", "rejected", "reasons"], rows)
    for detector, _, swapped in cases:
        print("Reasons for the swap:", Counter(filter(None, detector.verify(swapped).reasons)).most_common())


def attacks(data):
    """White-box attacks on 45 GAN images that chose no setting. A result past the limit on LPIPS is thrown away."""
    ddpm, swapped = published(data, "ddpm"), np.concatenate([published(data, name)[-5:] for name in GANS])
    rows, rng = [], np.random.default_rng(0)
    for scorer in ("closed-form", "network-small"):
        detector, copy = (enrolled(ddpm, seed, REAL_SHARE, scorer=scorer) for seed in (0, 1))
        for name, results in {
            "none": [swapped],
            "the paper's": papers_attack(detector, swapped, rng),
            "adapted": adapted_attack(detector, swapped, rng),
            "adapted, on a detector from another split": adapted_attack(copy, swapped, rng),
        }.items():
            served, distances = swapped.copy(), []
            for altered in results:
                distances.append(lpips(swapped, altered))
                is_better = "another" in name or detector.score_samples(altered) > detector.score_samples(served)
                chosen = is_better & (distances[-1] <= MOST_LPIPS)
                served[chosen] = altered[chosen]
            found = measures(detector, served)
            share = share_interval(int((found[:, 0] > detector.threshold_).sum()), len(found))
            cells = f"{100 * share.value:.0f} ({100 * share.low:.0f} to {100 * share.high:.0f})"
            distortion = f"{np.median(distances):.4f}", percent(np.greater(distances, MOST_LPIPS))
            rows.append([scorer, name, cells, median_to_alarm(detector, found, rng), *distortion])
    print_table(["scorer", "attack", "rejected", "images to alarm", "median LPIPS", "past the limit"], rows)


def speed(data):
    """The whole `fare verify` run, figures included, against Pillow's decoding of the folder, on one thread."""
    parts, rng, rows = decoded("certified", 2000, 100), np.random.default_rng(0), []

    def mosaic():
        return np.vstack([np.hstack(parts[rng.integers(len(parts), size=8)]) for _ in range(8)])

    sets = {64: (parts[:200], parts[500:1500]), 512: ([mosaic() for _ in range(50)], [mosaic() for _ in range(200)])}
    for (side, (own, served)), suffix in itertools.product(sets.items(), ("png", "jpg", "webp")):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for part, images in (("own", own), ("served", served)):
                (folder / part).mkdir()
                for place, image in enumerate(images):
                    Image.fromarray(image).save(folder / part / f"{place}.{suffix}", quality=90, method=0)
            made = enroll(EnrollOptions(images=folder / "own", out=folder, alpha=0.05, jobs=1))
            made.artifacts["detector"].write(folder / "detector")
            options = VerifyOptions(detector=folder / "detector", images=folder / "served", jobs=1)

            def decode(options=options):
                for file in options.images.iterdir():
                    np.asarray(Image.open(file))

            pairs = [(cpu_timed(decode)[0], cpu_timed(lambda options=options: verify(options))[0]) for _ in range(2)]
            decoding, verifying = 1000 * np.min(pairs, axis=0) / len(served)
            rows.append(
                [side, suffix, len(served), f"{decoding:.3f}", f"{verifying:.3f}", f"{verifying / decoding:.1f}"]
            )
    print_table(["side", "format", "images", "decode, ms an image", "verify", "ratio"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", SeatrialWarning)
    parts = (real, hub, latent, decoders, large, networks, content, streams, lossy, evasion, attacks, speed)
    run_parts(__doc__, {part.__name__.replace("_", "-"): part for part in parts})
