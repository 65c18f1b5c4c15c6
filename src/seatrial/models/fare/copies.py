"""Near copies: images that show the same picture, as one prompt and seed give twice. They are one draw, not several."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from seatrial.models.fare.pixels import Pixels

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


def sketch(pixels: Pixels) -> bytes:
    """Whether a thumbnail lies in an odd or an even stripe along each of many random directions."""
    green = Image.fromarray(pixels[:, :, 1]).convert("F")
    small = np.asarray(green.resize((_SIDE, _SIDE), Image.Resampling.BOX)).ravel()
    return np.packbits((_DIRECTIONS @ small + _OFFSETS) % 2 >= 1).tobytes()


def originals(sketches: Sequence[bytes]) -> NDArray[np.intp]:
    """For each image, the place of an earlier original that it nearly copies, or else its own."""
    bits = [int.from_bytes(each, "big") for each in sketches]
    by_band: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    found = np.arange(len(sketches))
    for place, each in enumerate(sketches):
        if each == UNKNOWN:
            continue
        bands = [by_band[start, each[start : start + _BAND_BYTES]] for start in range(0, SKETCH_BYTES, _BAND_BYTES)]
        near = (other for band in bands for other in band if (bits[other] ^ bits[place]).bit_count() <= _MOST_APART)
        found[place] = next(near, place)
        if found[place] == place:
            for band in bands:
                band.append(place)
    return found
