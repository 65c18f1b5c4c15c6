"""Which images count, and what an enrolment uses each for.

Near copies show the same picture, as one prompt and seed give twice. They are one draw, not several.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from seatrial.core.errors import InputError, listing
from seatrial.core.wording import count
from seatrial.models.fare.conformal import least_calibration, reachable_alpha
from seatrial.models.fare.pixels import Pixels, as_pixels, digest, files_of, lot, map_indices

LEAST_FITTED, LEAST_SIDE = 30, 24
_SMALL_SHARE = 0.02  # A few thumbnails must not shrink the crop of every other image.
SKETCH_BYTES = 32
UNKNOWN = bytes(SKETCH_BYTES)
"""The sketch of an image of which a history kept none. It is a copy of nothing."""
_SIDE, _BAND_BYTES = 16, 2
_MOST_APART = SKETCH_BYTES // _BAND_BYTES - 1  # Bits. Two sketches so near agree on at least one whole band.
_BITS = 8 * SKETCH_BYTES
_STRIPE = 220  # Thumbnails that differ by 1 level, as a root mean square, then differ in about `_MOST_APART` bits.
# Sketches are stored, so their randomness comes from a hash, which no library's upgrade can change.
_RANDOM = np.frombuffer(hashlib.shake_128(b"fare").digest(_BITS * (_SIDE**2 + 1)), np.uint8).reshape(_BITS, -1)
_DIRECTIONS, _OFFSETS = np.where(_RANDOM[:, 1:] < 128, 1, -1).astype(np.float32) / _STRIPE, _RANDOM[:, 0] / 128


@dataclass(frozen=True, slots=True)
class Selection:
    crop: tuple[int, int]
    fitted: list[int]
    held_out: list[int]
    roles: list[str]
    digests: list[bytes]


def select(
    images: Sequence[Any], *, alpha: float, share: float, most_side: int, seed: int, jobs: int | None
) -> Selection:
    def survey(index: int) -> tuple[bytes, tuple[int, int], bytes] | None:
        if (image := images[index]) is None:
            return None
        pixels = as_pixels(image, f"image {index}")
        return digest(pixels), (pixels.shape[0], pixels.shape[1]), sketch(pixels)

    roles = ["unreadable"] * len(images)
    distinct: dict[bytes, tuple[int, tuple[int, int]]] = {}
    sketches = {}
    for index, seen in enumerate(map_indices(survey, len(images), jobs, "Reading")):
        if seen is not None:
            roles[index] = "duplicate" if seen[0] in distinct else "too small"
            distinct.setdefault(seen[0], (index, seen[1]))
            sketches[index] = seen[2]
    sizes = [size for _, size in distinct.values() if min(size) >= LEAST_SIDE] or [(LEAST_SIDE, LEAST_SIDE)]
    height, width = map(int, np.quantile(sizes, _SMALL_SHARE, axis=0, method="lower").clip(max=most_side))
    shuffled = (distinct[identity] for identity in sorted(distinct, key=lambda identity: lot(identity, seed)))
    large = [index for index, size in shuffled if size[0] >= height and size[1] >= width]
    # A held-out copy of a fitted image scores too well, which sets the threshold too low.
    usable = [large[first] for first in np.unique(originals([sketches[index] for index in large]))]
    for index in large:
        roles[index] = "near copy"
    needed = least_calibration(alpha)
    if len(usable) < needed + LEAST_FITTED:
        files = files_of(images)
        broken = [files.names[index] for index in sorted(files.problems)]
        unreadable = f"\nUnreadable: {listing(broken, 5)}." if broken else ""
        raise InputError(f"images: {_too_few(len(usable), len(images), alpha)}{unreadable}")
    held = min(max(needed, round(share * len(usable))), len(usable) - LEAST_FITTED)
    for order, index in enumerate(usable):
        roles[index] = "calibration" if order < held else "fitted"
    return Selection((height, width), usable[held:], usable[:held], roles, sorted(distinct))


def _too_few(usable: int, given: int, alpha: float) -> str:
    needed, spare = least_calibration(alpha), usable - LEAST_FITTED
    lost = (
        f" The other {given - usable:,} are copies or near copies, unreadable or too small." if usable < given else ""
    )
    otherwise = f", or raise alpha to {reachable_alpha(spare):g}" if spare >= 4 else ""
    return (
        f"too few images: a false-alarm rate of {alpha:g} needs {needed + LEAST_FITTED:,} ({needed:,} to calibrate and "
        f"{LEAST_FITTED} to fit), and found {usable:,}.{lost}\n"
        f"Add {count(needed - spare, 'image')} of at least {LEAST_SIDE} pixels a side{otherwise}."
    )


def sketch(pixels: Pixels) -> bytes:
    """Whether a thumbnail lies in an odd or an even stripe along each of many random directions."""
    green = Image.fromarray(pixels[:, :, 1]).convert("F")
    small = np.asarray(green.resize((_SIDE, _SIDE), Image.Resampling.BOX)).ravel()
    return np.packbits((_DIRECTIONS @ small + _OFFSETS) % 2 >= 1).tobytes()


def originals(sketches: Sequence[bytes]) -> NDArray[np.intp]:
    """For each image, the index of an earlier original that it nearly copies, or else its own."""
    bits = [int.from_bytes(each, "big") for each in sketches]
    by_band: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    firsts = np.arange(len(sketches))
    for index, each in enumerate(sketches):
        if each == UNKNOWN:
            continue
        bands = [by_band[start, each[start : start + _BAND_BYTES]] for start in range(0, SKETCH_BYTES, _BAND_BYTES)]
        near = (other for band in bands for other in band if (bits[other] ^ bits[index]).bit_count() <= _MOST_APART)
        firsts[index] = next(near, index)
        if firsts[index] == index:
            for band in bands:
                band.append(index)
    return firsts
