"""One PNG, JPEG or WebP file as 8-bit RGB."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.io.images.delivery import Delivery, delivery_of

MAX_PIXELS, MAX_BYTES = 64_000_000, 512 << 20
HEAD_BYTES = 12
_TOO_LARGE = "Take it out of the folder, or crop it from the top left without resizing."


class UnreadableError(Exception):
    """Why a file gives no image. One such file does not stop the reading of a folder."""


def opener(head: bytes) -> Callable[[io.BytesIO], Image.Image] | None:
    """The decoder for a file's first bytes. Names lie, and no other of Pillow's many decoders is ever tried."""
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return PngImagePlugin.PngImageFile
    if head.startswith(b"\xff\xd8\xff"):
        return JpegImagePlugin.JpegImageFile
    return WebPImagePlugin.WebPImageFile if head[:4] + head[8:12] == b"RIFFWEBP" else None


def decode(path: Path) -> tuple[NDArray[np.uint8], Delivery]:
    """The pixels (h, w, 3) of the first frame, and how they were stored."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            require_within(size, MAX_BYTES, where=shown(path), unit="bytes", remedy=_TOO_LARGE)
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableError(error.strerror) from error
    if (open_image := opener(content)) is None:
        raise UnreadableError("not a PNG, JPEG or WebP file" if content else "the file is empty")
    try:
        image = open_image(io.BytesIO(content))
        if (area := image.width * image.height) > MAX_PIXELS:
            require_within(area, MAX_PIXELS, where=shown(path), unit="pixels", remedy=_TOO_LARGE)
        if image.format == "PNG":
            # Decoding skips the checksums, and a flipped bit would pass for another generator.
            image.verify()
            image = open_image(io.BytesIO(content))
        pixels, transparent = _as_rgb(image)
        return pixels, delivery_of(image, content, transparent)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise OSError, SyntaxError, ValueError, struct.error and more.
        raise UnreadableError(f"damaged or cut short: {error}") from error


def _as_rgb(image: Image.Image) -> tuple[NDArray[np.uint8], bool]:
    """Alpha is dropped, not blended, which would rewrite the pixels."""
    if image.mode.startswith("I"):  # Pillow keeps the high byte of 16-bit colour, so grey gets the same.
        return (np.asarray(image) >> 8).astype(np.uint8)[:, :, None].repeat(3, axis=2), False
    if image.has_transparency_data:
        pixels = np.asarray(image.convert("RGBA"))
        return np.ascontiguousarray(pixels[:, :, :3]), bool(pixels[:, :, 3].min() < 255)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), False
