"""The report files of an output folder. Each carries a mark, so that a later run replaces only what we wrote."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from seatrial.core.errors import InputError
from seatrial.core.files import shown, write_text
from seatrial.core.result import Result
from seatrial.core.verdict import SuiteOutcome
from seatrial.io.results import RESULT_FILE, SUITE_FILE, file_names, load, previous

REPORT_FILE, SUMMARY_FILE, JUNIT_FILE = "report.html", "summary.md", "junit.xml"
SUITE_REPORTS = (SUITE_FILE, REPORT_FILE, SUMMARY_FILE, JUNIT_FILE)
WRITTEN_FILE = ".seatrial-files"
"""Tables and artifacts cannot carry a mark. This lists those of ours that the folder's result does not name."""
_MARKS = (b"<!-- written by seatrial -->", b'"seatrial.suite/', b'"seatrial.result/')


def suite_reports(outcome: SuiteOutcome, folder: Path) -> dict[Path, str]:
    from seatrial.report.html import suite_page
    from seatrial.report.junit import junit
    from seatrial.report.markdown import summary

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
