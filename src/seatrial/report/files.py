"""The report files of an output folder. Each carries a mark, so that a later run replaces only what we wrote."""

from pathlib import Path

from seatrial.core.errors import InputError
from seatrial.core.files import shown, write_text
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.io.results import SUITE_FILE

REPORT_FILE, SUMMARY_FILE, JUNIT_FILE = "report.html", "summary.md", "junit.xml"
SUITE_REPORTS = (SUITE_FILE, REPORT_FILE, SUMMARY_FILE, JUNIT_FILE)
_MARKS = (b"<!-- written by seatrial -->", b'"seatrial.suite/', b'"seatrial.result/')


def write_check_report(check: CheckOutcome, folder: Path) -> None:
    from seatrial.report.html import check_page

    write_text(folder / REPORT_FILE, check_page(check))


def write_suite_reports(outcome: SuiteOutcome, folder: Path) -> None:
    from seatrial.report.html import suite_page
    from seatrial.report.junit import junit
    from seatrial.report.markdown import summary

    write_text(folder / JUNIT_FILE, junit(outcome))
    write_text(folder / SUMMARY_FILE, summary(outcome))
    write_text(folder / REPORT_FILE, suite_page(outcome))


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        head = stream.read(200)
    return any(mark in head for mark in _MARKS)


def remove_old_reports(folder: Path, names: tuple[str, ...]) -> None:
    """So that an old report cannot be taken for the new one. Somebody else's file of that name stops the run."""
    foreign = [folder / name for name in names if (folder / name).exists() and not is_ours(folder / name)]
    for name in names:
        if folder / name not in foreign:
            (folder / name).unlink(missing_ok=True)
    if foreign:
        raise InputError(
            f"{shown(foreign[0])} is not seatrial's, and the report would overwrite it.\nChoose another --out."
        )
