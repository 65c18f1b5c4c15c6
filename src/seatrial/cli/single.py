"""One command run by itself, from the command line or as a demo."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from pydantic import Field

from seatrial.cli.parsing import parse, stated_out
from seatrial.commands.contract import Command
from seatrial.commands.options import Arguments, Options
from seatrial.commands.registry import Entry
from seatrial.core.errors import PASSED
from seatrial.core.files import shown
from seatrial.core.result import Result
from seatrial.core.verdict import CheckOutcome
from seatrial.io.results import RESULT_FILE, file_names, previous, save_result
from seatrial.report import terminal
from seatrial.suite.execute import execute, hash_inputs, with_provenance
from seatrial.suite.gate import judge
from seatrial.suite.out_folder import (
    REPORT_FILE,
    claimed,
    drop_aside,
    make_room,
    note_written,
    set_aside,
    unless_refused,
    written_to,
)
from seatrial.suite.shared import shared_check
from seatrial.suite.thresholds import parse_requirements, require_known_metrics


class Presentation(Arguments):
    require: list[str] = Field(default=[])
    """A threshold such as "name >= 0.9"; the exit status is 1 unless the metric meets it. Repeatable."""
    strict: bool = True
    """Fail when a metric's interval crosses its threshold."""
    show_data: bool = False
    """Put raw rows, prompts and replies in report.html too."""
    as_json: bool = Field(default=False, alias="json")
    """Print the result as JSON, and nothing else, on standard output."""
    quiet: bool = False
    """Print no progress and no summary."""


def run_command(entry: Entry, words: Sequence[str]) -> int:
    command = entry.load()
    about = "\n\n".join(filter(None, [entry.question, " ".join((command.options.__doc__ or "").split())]))
    with unless_refused(stated_out(words), RESULT_FILE):
        parsed = parse(entry.name, about, words, command.options, Presentation, _outputs(command))
    return PASSED if parsed is None else run_and_show(entry, *parsed)


def run_and_show(entry: Entry, options: Options, presentation: Presentation) -> int:
    command, out = entry.load(), options.out
    with unless_refused(out, RESULT_FILE):
        thresholds = parse_requirements(presentation.require)
        if thresholds and not command.own_metrics:
            require_known_metrics([threshold.metric for threshold in thresholds], command.metrics)
    judged = partial(judge, entry.name, entry.question, command, thresholds=thresholds, strict=presentation.strict)
    if hasattr(options, "device") and int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK", "0") != "0":
        # Under torchrun every process does its share of the work, and only the first writes and prints.
        execute(entry, options)
        return PASSED  # On any other status, torchrun would kill the first while it saves.
    with claimed(out) if out else nullcontext():
        if out:
            tables = (f"{name}.csv" for name in command.tables)
            options.protect_inputs(RESULT_FILE, previous(out / RESULT_FILE).name, REPORT_FILE, *tables)
            set_aside(out, RESULT_FILE)
        with terminal.progress(presentation.quiet):
            result = execute(entry, options)
        if out or presentation.as_json:
            result = with_provenance(result, inputs=hash_inputs(options))
        if out:
            options.protect_inputs(*file_names(result).values())
            result = result.replace(warnings=result.warnings + make_room(out, _yet_to_write(result)))
        outcome = judged(result)
        if out:
            save_result(outcome.judged_result(), out, {REPORT_FILE: page_of(outcome, presentation.show_data)})
            note_written(out, written_to(out) - set(file_names(result).values()))
            drop_aside(out, RESULT_FILE)

    terminal.show_warnings(result.warnings)
    if presentation.as_json:
        print(outcome.judged_result().model_dump_json(ensure_ascii=True))
        terminal.show_gates(outcome, sys.stderr)
    elif not presentation.quiet:
        terminal.show_result(outcome, shown(out / REPORT_FILE) if out else None)
    return outcome.exit_status


def page_of(check: CheckOutcome, show_data: bool) -> str:
    from seatrial.report.html import check_page

    return check_page(check if show_data else shared_check(check))


def _yet_to_write(result: Result) -> list[str]:
    in_place = {artifact.file for artifact in result.artifacts.values() if artifact.write is None}
    return [name for name in file_names(result).values() if name not in in_place]


def _outputs(command: Command[Any]) -> str:
    sections = {"Metrics": command.metrics, "Tables": command.tables, "Artifacts": command.artifacts}
    return "\n\n".join(
        "\n".join([f"{title}:", *(f"  {name}: {about}" for name, about in parts.items())])
        for title, parts in sections.items()
        if parts
    )
