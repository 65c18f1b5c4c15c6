"""Images from callers as 8-bit RGB, with their identity and their position in a seeded order."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import as_numpy
from seatrial.core.errors import InputError
from seatrial.core.parallel import thread_map
from seatrial.core.progress import report_progress

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float64]
Answer = TypeVar("Answer")
DIGEST_BYTES = 16
_TASK, _TASKS_A_REPORT = 8, 64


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
    found = hashlib.sha256(repr(pixels.shape).encode())
    found.update(np.ascontiguousarray(pixels).data)
    return found.digest()[:DIGEST_BYTES]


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
