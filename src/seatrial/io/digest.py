"""The identity of a file or folder, by its content."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from seatrial.core.files import is_hub_dataset

_NOT_CONTENT = {".git", "__pycache__", ".seatrial-cache"}


def digest(path: Path) -> str | None:
    """SHA-256 of a file, or of a folder's names and files. `None` for a pipe, which reading would use up."""
    if is_hub_dataset(path):
        from seatrial.io.hub_datasets import as_parquet

        return hashlib.sha256(as_parquet(path)).hexdigest()
    if path.is_file():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    if not path.is_dir():
        return None
    total = hashlib.sha256()
    for file in files_below(path):
        total.update(os.fsencode(f"{file.relative_to(path).as_posix()}\0{digest(file)}\0"))
    return total.hexdigest()


def files_below(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file in a fixed order, through links (model folders are full of them) but not around a loop of them."""
    real = folder.resolve()
    if real in above:
        return
    for child in sorted(folder.iterdir()):
        if not child.is_dir():
            yield child
        elif child.name not in _NOT_CONTENT:
            yield from files_below(child, above | {real})
