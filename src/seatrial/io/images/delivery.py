"""How an image was stored, as far as that touches its pixels. A lossless WebP and a PNG do not differ in this."""

import io
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from PIL import Image, JpegImagePlugin

_COLOURS = {"1": "black and white", "L": "grey", "LA": "grey", "I;16": "grey", "P": "palette", "CMYK": "CMYK"}
_SUBSAMPLING = {0: ", 4:4:4", 1: ", 4:2:2", 2: ", 4:2:0"}
_PNG_DEPTH = 24  # The byte of the header that holds the bits of a sample.
_FIXED_SIZES = 16


@dataclass(frozen=True, slots=True)
class Delivery:
    """These words are stored with a detector and compared, so they cannot be reworded."""

    width: int
    height: int
    colour: str
    compression: str

    @property
    def size(self) -> str:
        return f"{self.width} x {self.height}"


def delivery_of(image: Image.Image, content: bytes, transparent: bool) -> Delivery:
    colour, compression = _COLOURS.get(image.mode, "colour"), "lossless"
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        compression = _jpeg_name(_tables(image)) + _SUBSAMPLING.get(JpegImagePlugin.get_sampling(image), "")
    elif image.format == "WEBP":
        compression = "lossless" if _is_lossless_webp(content) else "lossy WebP"
    elif content[_PNG_DEPTH] == 16:
        colour = f"16-bit {colour}"
    return Delivery(image.width, image.height, colour + " with transparency" * transparent, compression)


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


def _is_lossless_webp(content: bytes) -> bool:
    """Whether the first chunk of pixels is of the lossless kind."""
    place = 12
    while (kind := content[place : place + 4]) not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(content[place + 4 : place + 8], "little")
        place += 24 if kind == b"ANMF" else 8 + size + size % 2  # A frame's chunks follow its own header.
    return kind == b"VP8L"


def _tables(image: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(table) for _, table in sorted(image.quantization.items()))


@cache
def _standard_tables(quality: int) -> tuple[tuple[int, ...], ...]:
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    return _tables(Image.open(file))


@lru_cache(maxsize=256)
def _jpeg_name(tables: tuple[tuple[int, ...], ...]) -> str:
    for quality in range(100, 0, -1):
        if set(tables) <= set(_standard_tables(quality)) and tables[0] == _standard_tables(quality)[0]:
            return f"JPEG quality {quality}"
    return f"JPEG with tables {zlib.crc32(repr(tables).encode()):08x}"
