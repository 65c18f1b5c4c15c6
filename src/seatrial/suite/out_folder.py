"""The `--out` folder. It serves one run at a time, and its last result is set aside until a new one is whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from seatrial.core.errors import InputError
from seatrial.core.files import make_folder, remove, shown
from seatrial.io.results import RESULT_FILE, SUITE_FILE, previous
from seatrial.suite.report_files import REPORT_FILE, SUITE_REPORTS, is_ours, require_ours

LOCK_FILE = ".seatrial-lock"
_DRAWN = {SUITE_FILE: SUITE_REPORTS[1:], RESULT_FILE: (REPORT_FILE,)}


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    make_folder(folder, "--out")
    lock = FileLock(folder / LOCK_FILE, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing to {shown(folder)}.\nWait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def set_aside(folder: Path, stored: str) -> None:
    """So that the result called `stored`, and its reports, cannot be taken for new ones.

    A result that is already aside is the last whole one, and stays. Somebody else's file of these names stops the run.
    """
    path = folder / stored
    require_ours(folder, (previous(path).name, _incomplete(path).name))
    if is_ours(path):
        path.replace(_incomplete(path) if previous(path).exists() else previous(path))
    for name in _DRAWN[stored]:
        if is_ours(folder / name):
            remove(folder / name)
    require_ours(folder, (stored, *_DRAWN[stored]))
    if stored == RESULT_FILE and is_ours(folder / SUITE_FILE):  # Which `report` and `load` would prefer.
        set_aside(folder, SUITE_FILE)


def drop_aside(folder: Path, stored: str) -> None:
    remove(previous(folder / stored))
    remove(_incomplete(folder / stored))


def _incomplete(path: Path) -> Path:
    return path.with_name(f"{path.stem}.incomplete{path.suffix}")


@contextmanager
def unless_refused(folder: Path | None, stored: str) -> Iterator[None]:
    """A command that is refused before it starts must not leave the last verdict standing as its own."""
    try:
        yield
    except InputError:
        if folder and is_ours(folder / stored):
            with suppress(InputError, OSError), claimed(folder):
                set_aside(folder, stored)
        raise
