"""Finished checks, each a folder named by its key. An entry appears whole or not at all."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.errors import InputError
from seatrial.core.files import make_folder, remove, remove_abandoned, replacing, write_text
from seatrial.io.digest import digest
from seatrial.suite.loaded_code import Manifest, is_unchanged, origins


@dataclass(frozen=True, slots=True)
class Cache:
    folder: Path

    def prepare(self) -> None:
        is_new = not self.folder.exists()
        make_folder(self.folder, "--cache-dir, or give --no-cache")
        if is_new:
            write_text(self.folder / ".gitignore", "*\n")
        remove_abandoned(self.folder)

    def holds(self, key: str, context: list[str]) -> bool:
        """Whether the entry is as it was stored, and so is the code that made it. A damaged one is simply run again.

        `context` is the places beside which the user's own code looks for modules.
        """
        entry = self.folder / key
        try:
            record = json.loads((entry / "record.json").read_bytes())
            code = record["code"]
            return (
                (not code["folders"] or record["context"] == context)
                and record["origins"] == origins(code["modules"])
                and record["sha256"] == digest(entry / "files")
                and is_unchanged(code)
            )
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def restore(self, key: str, target: Path) -> None:
        shutil.copytree(self.folder / key / "files", target)

    def store(self, key: str, files: Path, code: Manifest, context: list[str]) -> None:
        try:
            remove(self.folder / key)
            with replacing(self.folder / key) as entry:
                shutil.copytree(files, entry / "files")
                record: dict[str, object] = {"sha256": digest(entry / "files"), "code": code, "context": context}
                record["origins"] = origins(code["modules"])
                (entry / "record.json").write_text(json.dumps(record))
        except (OSError, InputError) as error:
            if not self.holds(key, context):  # Another run may have stored the same entry first.
                raise InputError(f"The result could not be cached ({error.__cause__ or error}).") from error
