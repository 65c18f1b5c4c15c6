"""The code that a check really ran. A user's function or pickle imports modules that no option names."""

import hashlib
import os
import re
import sys
import sysconfig
import time
import traceback
from collections.abc import Iterable, Mapping
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    PathFinder,
    SourceFileLoader,
)
from pathlib import Path
from types import CodeType
from typing import Any, TypedDict

from seatrial.io.digest import digest

_STANDARD_LIBRARY, _SEATRIAL = Path(sysconfig.get_path("stdlib")), Path(__file__).parent.parent
_INSTALLED = {"site-packages", "dist-packages"}
_OUTSIDE_NAMES = {"open", "Path", "__file__", "environ", "getenv", "glob", "listdir", "scandir", "walk"}
_OUTSIDE_EVENTS = {"socket.connect", "subprocess.Popen", "os.system", "sqlite3.connect"}
_PATH_OR_ADDRESS = re.compile(r"\S*(/\w\S*|\w\.[A-Za-z]\w{0,11})")


class Manifest(TypedDict):
    files: dict[str, str | None]
    """Each module that ran, with its digest."""
    folders: dict[str, str]
    """The folders of the user's own modules, with a digest of all their source: another process may import more."""
    modules: list[str]
    """The names of the top-level modules that were imported."""


class Recorder:
    """Notes the code that this process runs from now on. It cannot be switched off."""

    def __init__(self) -> None:
        self._started, self._ran, self._reached_outside = time.time(), list[CodeType](), set[str]()
        sys.addaudithook(self._note)
        sys.path_hooks.insert(0, _own_source_finder)
        sys.path_importer_cache.clear()

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(details[0], CodeType) and not details[0].co_filename.startswith("<"):
            self._ran.append(details[0])
        elif event in _OUTSIDE_EVENTS:
            self._reached_outside.update(frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))

    def manifest(self, command_package: str) -> Manifest | None:
        """`None` if the result may rest on more than code, or a module changed meanwhile.

        The command's own package is trusted to declare its inputs.
        """
        loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
        files = set(filter(_is_recorded, _files([*(code.co_filename for code in self._ran), *loaded])))
        own = {path for path in files if not _is_installed(path)}
        package = sys.modules[command_package]
        declared = [Path(place) for place in getattr(package, "__path__", [package.__file__])]
        undeclared = {str(path) for path in own if not any(map(path.is_relative_to, declared))}
        if (
            any(path.stat().st_mtime > self._started for path in own)
            or undeclared & {str(path) for path in _files(self._reached_outside)}
            or any(_may_read(code) for code in self._ran if os.path.abspath(code.co_filename) in undeclared)  # noqa: PTH100
        ):
            return None
        return Manifest(
            files={str(path): digest(path) for path in sorted(files)},
            folders={str(folder): _source_digest(folder) for folder in sorted({path.parent for path in own})},
            modules=sorted(
                {name for name in list(sys.modules) if name.isidentifier()} - {"__main__", *sys.stdlib_module_names}
            ),
        )


class _SourceOnlyLoader(SourceFileLoader):
    """Python trusts cached bytecode after an edit that keeps the file's size, within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _own_source_finder(folder: str) -> FileFinder:
    path = Path(folder).absolute()
    if not path.is_dir() or _is_installed(path) or not _is_recorded(path):
        raise ImportError("left to the usual finders")
    return FileFinder(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceOnlyLoader, SOURCE_SUFFIXES))


def is_unchanged(manifest: Mapping[str, Any]) -> bool:
    return all(_source_digest(Path(name)) == known for name, known in manifest["folders"].items()) and all(
        digest(Path(name)) == known for name, known in manifest["files"].items()
    )


def search_path() -> list[str]:
    """Importing Ray or setuptools adds the folder of its vendored packages, which its own version already fixes."""
    return [entry for entry in sys.path if "site-packages" not in Path(entry).parts[:-1]]


def origins(modules: Iterable[str]) -> list[str | None]:
    """Where the import path leads for each name now."""
    PathFinder.invalidate_caches()
    places = search_path()
    return [found.origin if (found := PathFinder.find_spec(name, places)) else None for name in modules]


def _may_read(constant: object) -> bool:
    """Whether code names a file, an address or the environment. What a compiled library opens cannot be watched."""
    if isinstance(constant, CodeType):
        return not _OUTSIDE_NAMES.isdisjoint(constant.co_names) or _may_read(constant.co_consts)
    if isinstance(constant, tuple | frozenset):
        return any(map(_may_read, constant))
    if not isinstance(constant, str) or len(constant) > 4096 or not constant.strip("./"):
        return False
    return bool(_PATH_OR_ADDRESS.fullmatch(constant)) or os.path.exists(constant)  # noqa: PTH110 - it never raises


def _files(names: Iterable[object]) -> set[Path]:
    return {Path(os.path.abspath(name)) for name in names if isinstance(name, str) and os.path.isfile(name)}  # noqa: PTH100, PTH113


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


def _is_recorded(path: Path) -> bool:
    """The cache key already holds Python's version and seatrial's source."""
    return not path.is_relative_to(_SEATRIAL) and (_is_installed(path) or not path.is_relative_to(_STANDARD_LIBRARY))


def _source_digest(folder: Path) -> str:
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    sources = sorted([*folder.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))])
    return hashlib.sha256(os.fsencode("".join(f"{path}\0{digest(path)}\0" for path in sources))).hexdigest()
