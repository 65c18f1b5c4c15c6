"""Folders of images, read as they were delivered: never resized, rotated or colour-managed."""

import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing
from seatrial.core.files import require_exists, shown
from seatrial.io.spelling import natural_key
from seatrial.models.fare.pixels import Delivery, Files, Pixels

__all__ = ["ImageFolder", "write_images"]

MAX_FILES = 1_000_000
MAX_PIXELS, MAX_BYTES = 64_000_000, 512 << 20
HEAD_BYTES = 12
_TOO_LARGE = "Take it out of the folder, or crop it from the top left without resizing."
_COLOURS = {"1": "black and white", "L": "grey", "LA": "grey", "I;16": "grey", "P": "palette", "CMYK": "CMYK"}
_SUBSAMPLING = {0: ", 4:4:4", 1: ", 4:2:2", 2: ", 4:2:0"}
_PNG_DEPTH = 24  # The byte of the header that holds the bits of a sample.
# Formats that we do not read are here too: such a file is an image that went unjudged, not a stray.
_IMAGE_NAME = re.compile(
    r"\.(a?png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|j2k|p[bgpn]m|tga|exr|hdr|qoi|dds|dng|psd|svg)$",
    re.IGNORECASE,
)
_LITTER = {"__MACOSX", "@eaDir"}


class ImageFolder(Files):
    """The images below `path` as (h, w, 3) arrays of bytes, each decoded when it is asked for.

    They come in the natural order of their `names`: 9.png before 10.png. A file that cannot be decoded gives `None`,
    and its cause is kept in `problems`. An enormous one raises `InputError`. Hidden files and folders are passed over,
    and other files that are no images are listed in `strays`.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        path = Path(path)
        require_exists(path)
        self._root = path if path.is_dir() else path.parent
        super().__init__()
        for name in _names_below(path, "", set()) if path.is_dir() else [path.name] * path.is_file():
            is_image = _IMAGE_NAME.search(name) or _starts_as_image(self._root / name)
            (self.names if is_image else self.strays).append(name)
            if (found := len(self.names) + len(self.strays)) > MAX_FILES:
                require_within(found, MAX_FILES, where=shown(path), unit="files", remedy="Give a part of them.")
        if not self.names:
            others = f", only {listing(self.strays, 3)}" if self.strays else ""
            raise InputError(f"{shown(path)}: found no images{others}.\nGive a folder of PNG, JPEG or WebP files.")
        self.names.sort(key=lambda name: (natural_key(name), name))
        self.strays.sort()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Pixels | None:
        index = range(len(self))[index]
        try:
            pixels, self.deliveries[index] = _decode(self._root / self.names[index])
        except UnreadableError as error:
            self.problems[index] = str(error)
            return None
        return pixels


def write_images(images: Iterable[Pixels], folder: str | PathLike[str]) -> None:
    """Save `images`, (h, w, 3) arrays of bytes, as 0000.png, 0001.png and so on in `folder`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(Path(folder, f"{index:04}.png"), compress_level=1)


def _names_below(folder: Path, prefix: str, visited: set[Path]) -> Iterator[str]:
    """Through links, but into no folder twice. Pipes and devices, on which a read may hang, are left out."""
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    for entry in sorted(visible, key=lambda entry: entry.name):
        # A broken link stands for a file that is missing, which the user should hear of.
        if (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():  # noqa: PTH110 - it never raises
            yield prefix + entry.name
        elif entry.is_dir():
            yield from _names_below(Path(entry), f"{prefix}{entry.name}/", visited)


def _starts_as_image(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return _opener(stream.read(HEAD_BYTES)) is not None
    except OSError:
        return False


class UnreadableError(Exception):
    """Why a file gives no image. One such file does not stop the reading of a folder."""


def _opener(head: bytes) -> Callable[[io.BytesIO], Image.Image] | None:
    """The decoder for a file's first bytes. Names lie, and no other of Pillow's many decoders is ever tried."""
    if head.startswith(b"\x89PNG\r\n\x1a\n"):
        return PngImagePlugin.PngImageFile
    if head.startswith(b"\xff\xd8\xff"):
        return JpegImagePlugin.JpegImageFile
    return WebPImagePlugin.WebPImageFile if head[:4] + head[8:12] == b"RIFFWEBP" else None


def _decode(path: Path) -> tuple[Pixels, Delivery]:
    """The pixels (h, w, 3) of the first frame, and how they were stored."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            require_within(size, MAX_BYTES, where=shown(path), unit="bytes", remedy=_TOO_LARGE)
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableError(error.strerror) from error
    if (open_image := _opener(content)) is None:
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
        return pixels, _delivery_of(image, content, transparent)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise OSError, SyntaxError, ValueError, struct.error and more.
        raise UnreadableError(f"damaged or cut short: {error}") from error


def _as_rgb(image: Image.Image) -> tuple[Pixels, bool]:
    """Alpha is dropped, not blended, which would rewrite the pixels."""
    if image.mode.startswith("I"):  # Pillow keeps the high byte of 16-bit colour, so grey gets the same.
        return (np.asarray(image) >> 8).astype(np.uint8)[:, :, None].repeat(3, axis=2), False
    if image.has_transparency_data:
        pixels = np.asarray(image.convert("RGBA"))
        return np.ascontiguousarray(pixels[:, :, :3]), bool(pixels[:, :, 3].min() < 255)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), False


def _delivery_of(image: Image.Image, content: bytes, transparent: bool) -> Delivery:
    colour, compression = _COLOURS.get(image.mode, "colour"), "lossless"
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        compression = _jpeg_name(_tables(image)) + _SUBSAMPLING.get(JpegImagePlugin.get_sampling(image), "")
    elif image.format == "WEBP":
        compression = "lossless" if _is_lossless_webp(content) else "lossy WebP"
    elif content[_PNG_DEPTH] == 16:
        colour = f"16-bit {colour}"
    return Delivery(image.width, image.height, colour + " with transparency" * transparent, compression)


def _is_lossless_webp(content: bytes) -> bool:
    """Whether the first chunk of pixels is of the lossless kind."""
    offset = 12
    while (kind := content[offset : offset + 4]) not in (b"VP8 ", b"VP8L", b""):
        size = int.from_bytes(content[offset + 4 : offset + 8], "little")
        offset += 24 if kind == b"ANMF" else 8 + size + size % 2  # A frame's chunks follow its own header.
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
