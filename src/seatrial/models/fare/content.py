"""What an image shows, coarsely, and whether the enrolment showed anything like it.

A generator's traces vary with the content, so an honest image unlike all enrolled ones can score as a swap does.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from seatrial.models.fare import conformal
from seatrial.models.fare.features import PLANES, kernel
from seatrial.models.fare.pixels import Floats, Pixels

KNOWN_IMAGES, SIZE = 2000, 13
NAMES = (
    *(
        f"{plane}: {what}"
        for what in ("mean", "contrast", "typical edge", "mean edge")
        for plane in ("brightness", "red-blue", "purple-green")
    ),
    "edge direction",
)
_NEIGHBOURS, _FAMILIAR_SHARE, _DECIMALS = 3, 0.95, 6
_LEVEL = 0.05  # Of the test for a change. Finding one never lets a stream pass, so it can be lenient.
_AROUND_ALARM = 500  # The images on each side of an alarm in which a shift of content is sought.


def describe_content(image: Pixels) -> Floats:
    """The colours, contrast and edges of a thumbnail, which is too coarse to hold the generator's traces."""
    block = max(4, min(image.shape[:2]) // 32)
    return _describe(np.array(Image.fromarray(image).reduce(block)))


@kernel
def _describe(thumbnail: Pixels) -> Floats:
    """The numbers of `NAMES`. All but the planes' means are logarithms."""
    height, width, _ = thumbnail.shape
    values, numbers, edges = np.empty((height, width)), np.zeros(SIZE), (height - 1) * (width - 1)
    for plane in range(3):
        red, green, blue = PLANES[plane, 0], PLANES[plane, 1], PLANES[plane, 2]
        mean = variance = logs = total = 0.0
        for y in range(height):
            for x in range(width):
                values[y, x] = red * thumbnail[y, x, 0] + green * thumbnail[y, x, 1] + blue * thumbnail[y, x, 2]
                mean += values[y, x] / values.size
        for y in range(height):
            for x in range(width):
                variance += (values[y, x] - mean) ** 2 / values.size
                if x and y:
                    down, across = (values[y, x] - values[y - 1, x]) ** 2, (values[y, x] - values[y, x - 1]) ** 2
                    logs += np.log(down + across + 1)
                    total += down + across + 1
                    if not plane:
                        numbers[12] += np.log((down + 1) / (across + 1)) / edges
        numbers[plane], numbers[3 + plane] = mean, np.log(np.sqrt(variance) + 1)
        numbers[6 + plane], numbers[9 + plane] = logs / edges, np.log(total / edges)
    return numbers


@dataclass(frozen=True)
class Content:
    """The enrolled content. An image's novelty is its mean distance from the nearest fitted images."""

    whitening: Floats
    known: Floats
    """The fitted images' descriptions, whitened."""
    reference: Floats
    """The novelty of each calibration image."""

    @classmethod
    def fit(cls, fitted: Floats, held_out: Floats) -> "Content":
        scale = fitted.std(axis=0) + 1e-3
        variances, axes = np.linalg.eigh(np.cov(fitted / scale, rowvar=False))
        whitening = axes / np.sqrt(variances + 0.01) / scale[:, None]
        known = fitted @ whitening
        return cls(whitening, known, cls(whitening, known, np.empty(0)).novelty(held_out))

    def novelty(self, descriptions: Floats) -> Floats:
        white = np.einsum("ij,jk->ik", descriptions.reshape(-1, SIZE), self.whitening)
        return np.mean(KDTree(self.known).query(white, _NEIGHBOURS)[0], axis=1)

    @property
    def descriptions(self) -> Floats:
        """Of the fitted images. Rounded, so that a number that never varies, such as grey images' colour, ties."""
        return (self.known @ np.linalg.inv(self.whitening)).round(_DECIMALS)

    @property
    def limit(self) -> float:
        """The highest novelty that is familiar."""
        return float(np.quantile(self.reference, _FAMILIAR_SHARE))

    def is_novel(self, novelties: Floats, seed: int) -> bool:
        """Whether a stream is more novel than a fresh sample of the enrolled content would be."""
        return _p_value(self.reference, novelties, seed) <= _LEVEL

    def has_shifted(self, descriptions: Floats, seed: int) -> bool:
        """Whether any one number runs higher or lower than enrolled, as when a stream keeps to one known subject."""
        known, seen = self.descriptions.T, descriptions.round(_DECIMALS).T
        pairs = ((sign * known[number], sign * seen[number]) for number in range(SIZE) for sign in (1, -1))
        return any(_p_value(*pair, seed) <= _LEVEL / (2 * SIZE) for pair in pairs)

    def explains_alarm(
        self, descriptions: Floats, measures: Floats, reference: Floats, alpha: float, seed: int
    ) -> bool:
        """Whether a stream raises an alarm of which its content can be the whole cause.

        Any change of content voids the stream's test, so a swap must then show in single familiar images.
        `measures` and `reference` are as in `conformal.stream_evidence`.
        """
        evidence = conformal.stream_evidence(reference, measures, seed)
        if (alarm := conformal.alarm_after(evidence.max(axis=0), alpha)) is None:
            return False
        novelties = self.novelty(descriptions)
        familiar = novelties <= self.limit
        # Where the familiar images are the fewer, those near the limit belong to the new content.
        witnesses = familiar if familiar.mean() >= 0.5 else novelties <= np.median(self.reference)
        failed = measures[witnesses, 0] > conformal.threshold(np.sort(reference[:, 0]), alpha)
        honest_rate = conformal.false_alarm_rate(len(reference), alpha)
        if conformal.least_swapped_share(int(failed.sum()), len(failed), honest_rate):
            return False
        # A handful of unfamiliar images can raise the alarm, and be too few for the tests of content.
        without = conformal.stream_evidence(reference[self.reference <= self.limit], measures[familiar], seed)
        return (
            (conformal.stream_p_value(without) > max(alpha, _LEVEL) and not familiar.all())
            or self.is_novel(novelties, seed)
            or self.has_shifted(descriptions[max(0, alarm - _AROUND_ALARM) : alarm + _AROUND_ALARM], seed)
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {f"content.{key}": array for key, array in vars(self).items()}

    @classmethod
    def restore(cls, state: Mapping[str, Any], calibration_count: int) -> "Content | None":
        """`None` for a detector of version 1, which kept no content."""
        if "content.known" not in state:
            return None
        shapes = {"whitening": (SIZE, SIZE), "known": (-1, SIZE), "reference": (calibration_count,)}
        return cls(**{key: np.asarray_chkfinite(state[f"content.{key}"]).reshape(shapes[key]) for key in shapes})


def _p_value(reference: Floats, values: Floats, seed: int) -> float:
    return conformal.stream_p_value(conformal.log_evidence(np.sort(reference), values, seed))
