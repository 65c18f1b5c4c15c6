"""A result's files: its JSON, its tables as CSV, and its artifacts."""

import csv
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError
from seatrial.core.files import replacing, require_exists, shown
from seatrial.core.result import Result, Table
from seatrial.core.verdict import SuiteOutcome
from seatrial.io.documents import read_document

RESULT_FILE, SUITE_FILE = "result.json", "results.json"
_FORMATS: dict[str, Any] = {"seatrial.result/1": Result, "seatrial.suite/1": SuiteOutcome}
_ADVICE = "Give the --out folder of a run."
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_HARMLESS = re.compile(r"[+-]?[\d.]*(e[+-]?\d+)?")


def previous(path: Path) -> Path:
    """Where a result waits to be replaced: `results.previous.json` for `results.json`."""
    return path.with_name(f"{path.stem}.previous{path.suffix}")


def file_names(result: Result) -> dict[str, str]:
    """The file of each table and artifact, by the name that a later check refers to."""
    return {name: f"{name}.csv" for name in result.tables} | {
        name: made.file for name, made in result.artifacts.items()
    }


def save_result(result: Result, folder: Path, pages: Mapping[str, str] | None = None) -> None:
    """Write the result's files and any `pages`, all or none. The JSON takes its place last."""
    with ExitStack() as stack:
        for name, text in {RESULT_FILE: result.model_dump_json() + "\n", **(pages or {})}.items():
            stack.enter_context(replacing(folder / name)).write_text(
                text, encoding="utf-8", errors="replace", newline=""
            )
        for name, table in result.tables.items():
            write_table(table, stack.enter_context(replacing(folder / f"{name}.csv")))
        for artifact in result.artifacts.values():
            if artifact.write:
                artifact.write(stack.enter_context(replacing(folder / artifact.file)))


def write_table(table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        rows: Iterable[list[Any]] = [table.columns, *table.rows]
        csv.writer(stream).writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def load(path: str | PathLike[str]) -> Result | SuiteOutcome:
    """Open the `result.json` of a command or the `results.json` of a suite, at the file's or folder's `path`."""
    path = Path(path)
    require_exists(path)
    if path.is_dir():
        held = [path / name for name in (SUITE_FILE, RESULT_FILE) if (path / name).is_file()]
        if not held and (aside := sorted(path.glob("result*.previous.json"))):
            raise InputError(f"The last run in {shown(path)} did not finish.\nThe one before it is {shown(aside[0])}.")
        if not held:
            raise InputError(f"{shown(path)} holds no {SUITE_FILE} or {RESULT_FILE}.\n{_ADVICE}")
        path = held[0]
    # No limit: whatever a release wrote must open again.
    return read_document(path, _FORMATS, "a result of seatrial", _ADVICE, most_bytes=None)
