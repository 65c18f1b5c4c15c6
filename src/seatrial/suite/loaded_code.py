"""The code that a check really ran. A user's function or pickle imports modules that no option names."""

import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypedDict

import seatrial
from seatrial.io.digest import digest

_INSTALLED = {"site-packages", "dist-packages"}
_NOT_RECORDED = Path(sysconfig.get_path("stdlib")), Path(seatrial.__file__).parent
"""The cache key holds Python's version and seatrial's source."""


class Manifest(TypedDict):
    files: dict[str, str | None]
    """Each module that ran, and each file that the user's own modules read, with its digest."""
    folders: dict[str, str]
    """The folders of the user's own modules, with a digest of all their source: another process may import more."""
    modules: list[str]
    """The names of the top-level modules that were imported."""


class Recorder:
    """Notes the code that this process runs from now on, and the files that it reads. It cannot be switched off."""

    def __init__(self) -> None:
        self._started, self._ran, self._read = time.time(), set[str](), set[str]()
        sys.addaudithook(self._note)

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "exec":
            self._ran.add(getattr(details[0], "co_filename", ""))
        elif event == "open" and isinstance(details[0], str | Path) and not details[2] & (os.O_WRONLY | os.O_RDWR):
            self._read.add(os.fspath(details[0]))

    def manifest(self, keyed: Iterable[Path]) -> Manifest | None:
        """`keyed` are the inputs and the output folder. `None` if a file changed meanwhile, so what ran is unknown."""
        loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        code = {
            path for path in _files([*self._ran, *loaded]) if _is_installed(path) or not _is_below(path, _NOT_RECORDED)
        }
        code = {path for path in code if not path.is_relative_to(_NOT_RECORDED[1])}
        folders = {path.parent for path in code if not _is_installed(path)}
        near, skipped = [*folders, Path.cwd()] if folders else [], [*keyed, *_NOT_RECORDED]
        read = {
            path
            for path in _files(list(self._read))
            if _is_below(path, near) and not (_is_below(path, skipped) or _is_installed(path) or path.suffix == ".pyc")
        }
        # Installed packages are left out here: some write code as they run.
        if any(path.stat().st_mtime > self._started for path in code | read if not _is_installed(path)):
            return None
        return Manifest(
            files={str(path): digest(path) for path in sorted(code | read)},
            folders={str(folder): _source_digest(folder) for folder in sorted(folders)},
            modules=sorted({name for name in list(sys.modules) if name.isidentifier()} - sys.stdlib_module_names),
        )


def is_unchanged(manifest: Mapping[str, Any]) -> bool:
    return all(_source_digest(Path(name)) == known for name, known in manifest["folders"].items()) and all(
        digest(Path(name)) == known for name, known in manifest["files"].items()
    )


def origins(modules: Iterable[str]) -> list[str | None]:
    """Where the import path leads for each name now."""
    PathFinder.invalidate_caches()
    return [found.origin if (found := PathFinder.find_spec(name)) else None for name in modules]


def _files(names: Iterable[object]) -> set[Path]:
    return {Path(name).absolute() for name in names if isinstance(name, str) and os.path.isfile(name)}  # noqa: PTH113


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


def _is_below(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _source_digest(folder: Path) -> str:
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    sources = sorted([*folder.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))])
    return hashlib.sha256(os.fsencode("".join(f"{path}\0{digest(path)}\0" for path in sources))).hexdigest()
