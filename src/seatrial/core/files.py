"""Writing files so that a reader sees the old one or the new one, never half of either."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from seatrial.core.errors import InputError

PARTIAL_PREFIX = ".partial-"
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def explaining_full_disk(what: object = "the output", remedy: str = "choose another --out") -> Iterator[None]:
    """By the system's words, since torch, safetensors and shutil each raise an error of their own around them."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if cause := next((words for words in _NO_ROOM if words in str(error)), None):
            raise InputError(f"{what} could not be written: {cause}.\nFree some space, or {remedy}.") from error
        raise


def temporary_name(path: Path) -> Path:
    """A name beside `path` that `remove_abandoned` clears once this process is gone."""
    return path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, with the same suffix, for a file or folder that takes `path`'s place on success."""
    partial = temporary_name(path)
    try:
        with explaining_full_disk(shown(path)):
            yield partial
        if partial.is_dir() and path.is_dir():
            # A folder cannot be renamed over another, so the old one steps aside first.
            retired = path.rename(partial.with_name(partial.name + ".old"))
            partial.rename(path)
            remove(retired)
        else:
            partial.replace(path)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    write_texts({path: text})


def write_texts(texts: Mapping[Path, str]) -> None:
    """All of the files or none. The first takes its place last."""
    with ExitStack() as stack:
        for path, text in texts.items():
            # A file name that is not valid UTF-8 reaches us as lone surrogates.
            stack.enter_context(replacing(path)).write_text(text, encoding="utf-8", errors="replace", newline="")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files of processes that were killed before they could."""
    for partial in folder.glob(f"{PARTIAL_PREFIX}*"):
        owner = re.match(r"(\d{1,9})-[0-9a-f]{8}-", partial.name.removeprefix(PARTIAL_PREFIX))
        if owner and os.name == "posix":
            try:
                os.kill(int(owner[1]), 0)
            except ProcessLookupError:
                remove(partial)
            except PermissionError:
                pass  # Alive, and somebody else's.


def make_folder(path: Path, flag: str) -> None:
    """Create a folder that the user named with `flag`, and find out now if it cannot be written."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot create this folder ({error.strerror}).\nChoose another {flag}.") from error
    if not os.access(path, os.W_OK):
        raise InputError(f"{path}: cannot write to this folder.\nChoose another {flag}.")


def shown(path: str | os.PathLike[str]) -> str:
    """A path as the user would type it: relative to the working folder, if it lies inside."""
    path, here = Path(path), Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def is_hub_dataset(path: str | os.PathLike[str]) -> bool:
    """Whether this is a name such as hf:OWNER/NAME, and no file's."""
    return os.fspath(path).startswith("hf:") and not os.path.exists(path)  # noqa: PTH110 - it never raises


def require_exists(path: Path) -> None:
    """Refuse a missing file, with the nearest name beside it."""
    if not (os.path.exists(path) or is_hub_dataset(path)):  # noqa: PTH110 - unlike Path.exists, it never raises
        import difflib

        siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []  # noqa: PTH208
        near = difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75)
        advice = f'Did you mean "{shown(path.with_name(near[0]))}"?' if near else "Check the path."
        raise InputError(f"{shown(path)}: no such file or folder.\n{advice}")


def cache_home() -> Path:
    """The user's folder for what seatrial can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial"
