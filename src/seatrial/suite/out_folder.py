"""The `--out` folder. It serves one run at a time, and its last result is set aside until a new one is whole.

Each report carries a mark, so that a later run replaces only what we wrote.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from seatrial.core.errors import InputError
from seatrial.core.files import make_folder, remove, shown, write_text
from seatrial.core.result import Result
from seatrial.core.verdict import SuiteOutcome
from seatrial.io.results import RESULT_FILE, SUITE_FILE, file_names, load, previous

REPORT_FILE, SUMMARY_FILE, JUNIT_FILE = "report.html", "summary.md", "junit.xml"
SUITE_REPORTS = (SUITE_FILE, REPORT_FILE, SUMMARY_FILE, JUNIT_FILE)
WRITTEN_FILE = ".seatrial-files"
"""Tables and artifacts cannot carry a mark. This lists those of ours that the folder's result does not name."""
_MARKS = (b"<!-- written by seatrial -->", b'"seatrial.suite/', b'"seatrial.result/')
LOCK_FILE = ".seatrial-lock"
_DRAWN = {SUITE_FILE: SUITE_REPORTS[1:], RESULT_FILE: (REPORT_FILE,)}


def suite_reports(outcome: SuiteOutcome, folder: Path) -> dict[Path, str]:
    from seatrial.report.ci import junit, summary
    from seatrial.report.html import suite_page

    drawings = {JUNIT_FILE: junit, SUMMARY_FILE: summary, REPORT_FILE: suite_page}
    return {folder / name: draw(outcome) for name, draw in drawings.items()}


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        head = stream.read(200)
    return any(mark in head for mark in _MARKS)


def require_ours(folder: Path, names: tuple[str, ...], remedy: str = "Choose another --out.") -> None:
    for path in (folder / name for name in names):
        if path.exists() and not is_ours(path):
            raise InputError(f"{shown(path)} is not seatrial's, and the report would overwrite it.\n{remedy}")


def written_to(folder: Path) -> set[str]:
    """The tables, artifacts and demo inputs that earlier commands left in a folder."""
    record, names = folder / WRITTEN_FILE, set()
    if record.is_file():
        names.update(record.read_text(encoding="utf-8", errors="replace").splitlines())
    for stored in (folder / RESULT_FILE, previous(folder / RESULT_FILE)):
        with suppress(InputError):
            if is_ours(stored) and isinstance(result := load(stored), Result):
                names.update(file_names(result).values())
    return names


def note_written(folder: Path, names: set[str]) -> None:
    if names:
        write_text(folder / WRITTEN_FILE, "".join(f"{name}\n" for name in sorted(names)))
    else:
        (folder / WRITTEN_FILE).unlink(missing_ok=True)


def make_room(folder: Path, names: Iterable[str]) -> list[str]:
    """Rename the user's files of these names, and say so. Refusing would lose the work that was just done."""
    notes = []
    for path in (folder / name for name in sorted(set(names) - written_to(folder))):
        if path.exists():
            kept = next(free for n in count(1) if not (free := path.with_stem(f"{path.stem}.kept{n}")).exists())
            path.rename(kept)
            notes.append(f"{shown(path)} was not seatrial's, and was renamed to {kept.name} to make room.")
    return notes


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    make_folder(folder, "--out")
    try:
        held = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another run is writing to {shown(folder)}.\nWait for it, or choose another --out.") from None
    with held:
        yield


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
