"""Finished checks, each a folder named by its key. An entry appears whole or not at all."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import InputError
from seatrial.core.files import make_folder, remove, remove_abandoned, replacing, write_text
from seatrial.io.digest import digest


@dataclass(frozen=True, slots=True)
class Cache:
    folder: Path

    def prepare(self) -> None:
        is_new = not self.folder.exists()
        make_folder(self.folder, "--cache-dir, or give --no-cache")
        if is_new:
            write_text(self.folder / ".gitignore", "*\n")
        remove_abandoned(self.folder)

    def holds(self, key: str) -> bool:
        """Whether the entry is there and is as it was stored. A damaged one is simply run again."""
        entry = self.folder / key
        try:
            return (entry / "sha256").read_text() == digest(entry / "files")
        except (OSError, ValueError):
            return False

    def restore(self, key: str, target: Path) -> None:
        shutil.copytree(self.folder / key / "files", target)

    def store(self, key: str, files: Path) -> None:
        try:
            remove(self.folder / key)
            with replacing(self.folder / key) as entry:
                shutil.copytree(files, entry / "files")
                (entry / "sha256").write_text(str(digest(entry / "files")))
        except OSError as error:
            if not self.holds(key):  # Another run may have stored the same entry first.
                raise InputError(f"The result could not be cached ({error}).") from error
