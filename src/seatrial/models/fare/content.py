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

from seatrial.core.estimate import Estimate
from seatrial.models.fare import conformal
from seatrial.models.fare.features import PLANES
from seatrial.models.fare.pixels import Floats, Pixels

KNOWN_IMAGES, SIZE = 2000, 13
_NEIGHBOURS, _FAMILIAR_SHARE = 3, 0.95
_LEVEL = 0.05  # Of the test for a change. Finding one never lets a stream pass, so it can be lenient.


def describe_content(image: Pixels) -> Floats:
    """The colours, contrast and edges of a thumbnail, which is too coarse to hold the generator's traces."""
    block = max(4, min(image.shape[:2]) // 32)
    planes = np.einsum("pc,yxc->pyx", PLANES, np.asarray(Image.fromarray(image).reduce(block), np.float64), order="C")
    corner = planes[:, 1:, 1:]
    down, across = ((corner - other).reshape(3, -1) ** 2 for other in (planes[:, :-1, 1:], planes[:, 1:, :-1]))
    edges, planes = down + across + 1, planes.reshape(3, -1)
    direction = np.log((down[:1] + 1) / (across[:1] + 1)).mean(axis=1)
    contrasts = np.log(planes.std(axis=1) + 1), np.log(edges).mean(axis=1), np.log(edges.mean(axis=1))
    return np.concatenate([planes.mean(axis=1), *contrasts, direction])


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
    def limit(self) -> float:
        """The highest novelty that is familiar."""
        return float(np.quantile(self.reference, _FAMILIAR_SHARE))

    def has_changed(self, novelties: Floats, seed: int) -> bool:
        """Whether a stream is more novel than a fresh sample of the enrolled content would be."""
        evidence = conformal.log_evidence(np.sort(self.reference), novelties, seed)
        return conformal.stream_p_value(evidence) <= _LEVEL

    def could_explain(self, novelties: Floats, above: NDArray[np.bool_], honest_rate: Estimate) -> bool:
        """Whether a change of content can be the whole cause of an alarm, given which images are past the threshold.

        Any change voids the stream's test, so a swap must show in single familiar images. Where those are the fewer,
        they are borderline themselves.
        """
        familiar = above[novelties <= self.limit]
        if len(familiar) < len(above) / 2:
            return True
        return not conformal.least_swapped_share(int(familiar.sum()), len(familiar), honest_rate)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {f"content.{key}": array for key, array in vars(self).items()}

    @classmethod
    def restore(cls, state: Mapping[str, Any], calibration_count: int) -> "Content | None":
        """`None` for a detector of version 1, which kept no content."""
        if "content.known" not in state:
            return None
        shapes = {"whitening": (SIZE, SIZE), "known": (-1, SIZE), "reference": (calibration_count,)}
        return cls(**{key: np.asarray_chkfinite(state[f"content.{key}"]).reshape(shapes[key]) for key in shapes})
