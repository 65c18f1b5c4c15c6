"""Images as 8-bit RGB: taking them from callers, their identity, how their files stored them, and altering them."""

import hashlib
import io
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from seatrial.core.arrays import as_numpy
from seatrial.core.errors import InputError
from seatrial.core.parallel import thread_map
from seatrial.core.progress import report_progress

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float64]
Answer = TypeVar("Answer")
DIGEST_BYTES = 16
_TASK, _TASKS_A_REPORT = 8, 64
_FIXED_SIZES = 16


def as_pixels(image: Any, name: str) -> Pixels:
    """An (h, w, 3) array of bytes from an array, tensor or Pillow image. Alpha is dropped, and floats span 0 to 1."""
    if hasattr(image, "getbands") and image.mode in ("1", "P", "PA", "CMYK", "YCbCr", "HSV"):
        image = image.convert("RGBA")
    pixels = as_numpy(image)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    elif pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4 or pixels.size == 0:
        raise InputError(
            f"{name}: expected height, width and up to 4 channels, found shape {pixels.shape}.\n"
            "Give a list of images, also if there is only one."
        )
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    elif pixels.dtype != np.uint8:
        top = {"f": 1, "i": 255, "u": 255}.get(pixels.dtype.kind)
        if top is None or not 0 <= pixels.min() <= pixels.max() <= top:
            found = f"{pixels.dtype} values" + (f" from {pixels.min()} to {pixels.max()}" if top else "")
            raise InputError(
                f"{name}: expected integers from 0 to 255 or floats from 0 to 1, found {found}.\n"
                "Scale the image as it would be for saving."
            )
        pixels = rounded(pixels.astype(np.float32) * (255 // top))
    return pixels[:, :, :3] if pixels.shape[2] >= 3 else pixels[:, :, :1].repeat(3, axis=2)


def as_sequence(images: Any) -> Sequence[Any]:
    """The images by position. A sequence is left as it is, since it may load them only when asked."""
    if isinstance(images, str | bytes) or not (hasattr(images, "__iter__") or hasattr(images, "__getitem__")):
        raise InputError(
            f"images: expected a list of images, found a {type(images).__name__}.\n"
            "Open a folder with seatrial.io.images.ImageFolder."
        )
    if getattr(images, "ndim", None) == 3 and images.shape[2] <= 4:
        raise InputError("images: expected a list of images, found one image.\nPut it in a list.")
    by_position = hasattr(images, "__getitem__") and hasattr(images, "__len__") and not hasattr(images, "iloc")
    return images if by_position else list(images)


def rounded(levels: NDArray[Any]) -> Pixels:
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def digest(pixels: Pixels) -> bytes:
    """The same for the same pixels, whatever file held them."""
    hashed = hashlib.sha256(repr(pixels.shape).encode())
    hashed.update(np.ascontiguousarray(pixels).data)
    return hashed.digest()[:DIGEST_BYTES]


def lot(identity: bytes, seed: int) -> bytes:
    """A sort key that shuffles images in a way that neither their names nor their first order affects."""
    return hashlib.sha256(b"%d:%b" % (seed, identity)).digest()


def map_indices(work: Callable[[int], Answer], count: int, jobs: int | None, label: str) -> list[Answer]:
    """`work(index)` for each index on several threads, each of which holds one image at a time."""
    answers: list[Answer] = []
    tasks = [range(start, min(start + _TASK, count)) for start in range(0, count, _TASK)]
    for first in range(0, len(tasks), _TASKS_A_REPORT):
        report_progress(label, len(answers), count)
        for part in thread_map(lambda task: [*map(work, task)], tasks[first : first + _TASKS_A_REPORT], jobs=jobs):
            answers += part
    report_progress(label, count, count)
    return answers


@dataclass(frozen=True, slots=True)
class Delivery:
    """How a file stored an image. These words are stored with a detector, so they cannot be reworded."""

    width: int
    height: int
    colour: str
    compression: str

    @property
    def size(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(eq=False, repr=False)
class Files:
    """What a reader knows about its images besides their pixels. A report names and compares files by it."""

    names: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """The files that are no images."""
    problems: dict[int, str] = field(default_factory=dict)
    """By index, why an image could not be read."""
    deliveries: dict[int, Delivery] = field(default_factory=dict)
    """By index, how each image that was read had been stored."""


def files_of(images: Sized) -> Files:
    """Images from memory are named by their indices."""
    return images if isinstance(images, Files) else Files([*map(str, range(len(images)))])


class Expected:
    """The deliveries that were enrolled."""

    def __init__(self, deliveries: Iterable[Delivery]) -> None:
        known = set(deliveries)
        self._sizes = {(each.width, each.height) for each in known}
        self._widths, self._heights = sorted(each.width for each in known), sorted(each.height for each in known)
        self.words = {key: sorted({getattr(each, key) for each in known}) for key in ("size", "colour", "compression")}

    def changes(self, delivery: Delivery) -> dict[str, str]:
        """What is new about a delivery. Where sizes varied freely, only one outside their range is."""
        if not self._sizes:
            return {}
        new = {
            key: word for key in ("colour", "compression") if (word := getattr(delivery, key)) not in self.words[key]
        }
        usual = (delivery.width, delivery.height) in self._sizes or (
            len(self._sizes) > _FIXED_SIZES
            and self._widths[0] <= delivery.width <= self._widths[-1]
            and self._heights[0] <= delivery.height <= self._heights[-1]
        )
        return new if usual else {"size": delivery.size} | new


def _blur(image: Pixels, sigma: float, _: int) -> Pixels:
    return rounded(gaussian_filter(image, sigma, radius=2, axes=(0, 1), output=np.float32))


def _noise(image: Pixels, levels: float, seed: int) -> Pixels:
    return rounded(image + levels * np.random.default_rng(seed).standard_normal(image.shape, np.float32))


def _jpeg(image: Pixels, quality: float, _: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file))


def _rescale(image: Pixels, area: float, _: int) -> Pixels:
    height, width = image.shape[:2]
    top, left = (side * (1 - area**0.5) / 2 for side in (height, width))
    box = (left, top, width - left, height - top)
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR, box))


ALTER: dict[str, Callable[[Pixels, float, int], Pixels]] = {
    "blur": _blur,
    "noise": _noise,
    "JPEG": _jpeg,
    "rescaling": _rescale,
}
"""Each takes an image, a strength and a seed."""
CONTRADICTIONS = {"blur": 1.0, "noise": 2.0, "JPEG": 75.0, "rescaling": 0.9}
"""The paper's strengths."""
LADDERS = {"blur": (0.3, 0.4, 0.6, 1.0), "noise": (0.3, 0.5, 1.0, 2.0), "JPEG": (100.0, 95.0, 75.0)}
"""The strengths, weakest first, at which an enrolment is tried out."""


def contradictions(image: Pixels, seed: int) -> list[Pixels]:
    """Slightly altered images, which a detector must not accept: they tighten its region."""
    return [ALTER[name](image, strength, seed) for name, strength in CONTRADICTIONS.items()]
