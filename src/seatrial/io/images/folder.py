"""The images below a folder, decoded one at a time when they are asked for."""

import os
import re
from collections.abc import Iterator
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing
from seatrial.core.files import require_exists, shown
from seatrial.core.limits import require_within
from seatrial.io.images.decode import HEAD_BYTES, UnreadableError, decode, opener
from seatrial.io.images.delivery import Delivery
from seatrial.io.spelling import natural_key

MAX_FILES = 1_000_000
# Formats that we do not read are here too: such a file is an image that went unjudged, not a stray.
_IMAGE_NAME = re.compile(
    r"\.(a?png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|j2k|p[bgpn]m|tga|exr|hdr|qoi|dds|dng|psd|svg)$",
    re.IGNORECASE,
)
_LITTER = {"__MACOSX", "@eaDir"}


class ImageFolder:
    """A sequence of (h, w, 3) arrays of bytes, in the natural order of their names: 9.png comes before 10.png.

    A file that cannot be decoded gives `None`, and its cause is kept in `problems`. An enormous one raises
    `InputError`. Hidden files and folders are passed over, and other files that are no images are listed in `strays`.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        path = Path(path)
        require_exists(path)
        self._root = path if path.is_dir() else path.parent
        self.names: list[str] = []
        self.strays: list[str] = []
        self.problems: dict[int, str] = {}
        self.deliveries: dict[int, Delivery] = {}
        for name in _names_below(path, "", set()) if path.is_dir() else [path.name] * path.is_file():
            (self.names if _IMAGE_NAME.search(name) or _starts_as_image(self._root / name) else self.strays).append(
                name
            )
            if (found := len(self.names) + len(self.strays)) > MAX_FILES:
                require_within(found, MAX_FILES, where=shown(path), unit="files", remedy="Give a part of them.")
        if not self.names:
            others = f", only {listing(self.strays, 3)}" if self.strays else ""
            raise InputError(f"{shown(path)}: found no images{others}.\nGive a folder of PNG, JPEG or WebP files.")
        self.names.sort(key=lambda name: (natural_key(name), name))
        self.strays.sort()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, place: int) -> NDArray[np.uint8] | None:
        place = range(len(self))[place]
        try:
            pixels, self.deliveries[place] = decode(self._root / self.names[place])
        except UnreadableError as error:
            self.problems[place] = str(error)
            return None
        return pixels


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
            return opener(stream.read(HEAD_BYTES)) is not None
    except OSError:
        return False
