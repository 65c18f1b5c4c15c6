"""Which of the given images an enrolment uses, for what, and at what size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from seatrial.core.errors import InputError
from seatrial.core.wording import count
from seatrial.models.fare.conformal import least_calibration, reachable_alpha
from seatrial.models.fare.copies import originals, sketch
from seatrial.models.fare.pixels import as_pixels, digest, lot, map_places

LEAST_FITTED, LEAST_SIDE = 30, 24
_SMALL_SHARE = 0.02  # A few thumbnails must not shrink the crop of every other image.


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
    def survey(place: int) -> tuple[bytes, tuple[int, int], bytes] | None:
        if (image := images[place]) is None:
            return None
        pixels = as_pixels(image, f"image {place}")
        return digest(pixels), (pixels.shape[0], pixels.shape[1]), sketch(pixels)

    roles = ["unreadable"] * len(images)
    distinct: dict[bytes, tuple[int, tuple[int, int]]] = {}
    sketches = {}
    for place, found in enumerate(map_places(survey, len(images), jobs, "Reading")):
        if found is not None:
            roles[place] = "duplicate" if found[0] in distinct else "too small"
            distinct.setdefault(found[0], (place, found[1]))
            sketches[place] = found[2]
    sizes = [size for _, size in distinct.values() if min(size) >= LEAST_SIDE] or [(LEAST_SIDE, LEAST_SIDE)]
    height, width = map(int, np.quantile(sizes, _SMALL_SHARE, axis=0, method="lower").clip(max=most_side))
    shuffled = (distinct[identity] for identity in sorted(distinct, key=lambda identity: lot(identity, seed)))
    large = [place for place, size in shuffled if size[0] >= height and size[1] >= width]
    # A held-out copy of a fitted image scores too well, which sets the threshold too low.
    usable = [large[first] for first in np.unique(originals([sketches[place] for place in large]))]
    for place in large:
        roles[place] = "near copy"
    needed = least_calibration(alpha)
    if len(usable) < needed + LEAST_FITTED:
        raise InputError(_too_few(len(usable), len(images), alpha))
    held = min(max(needed, round(share * len(usable))), len(usable) - LEAST_FITTED)
    for order, place in enumerate(usable):
        roles[place] = "calibration" if order < held else "fitted"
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
