"""The commands that are about releases and about seatrial itself, not about one method."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from seatrial.cli import VERBS, command_list
from seatrial.cli.parsing import parse, stated_out
from seatrial.cli.single import Presentation, page_of, run_and_show
from seatrial.commands import registry
from seatrial.commands.options import Arguments, Options, Positional
from seatrial.core.errors import PASSED, InputError, suggestion
from seatrial.core.files import make_folder, shown, write_text, write_texts
from seatrial.core.gates import Verdict
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.io.documents import parse_toml
from seatrial.io.results import SUITE_FILE, load
from seatrial.report import terminal
from seatrial.suite.file import suite_schema
from seatrial.suite.gate import judge
from seatrial.suite.out_folder import (
    REPORT_FILE,
    SUITE_REPORTS,
    claimed,
    note_written,
    require_ours,
    suite_reports,
    unless_refused,
    written_to,
)
from seatrial.suite.runner import Settings, preview, run_suite
from seatrial.suite.shared import shared_outcome


class CheckArguments(Settings):
    set: list[str] = Field(default=[])
    """KEY=VALUE replaces a default; ID.KEY=VALUE sets one check's option. Repeatable."""
    dry_run: bool = False
    """Validate the suite and show what would run."""
    seed: int | None = Field(default=None, ge=0, lt=2**32)
    """The seed of every check that does not state its own."""
    jobs: int | None = Field(default=None, ge=1)
    """How many cores each check may use (default: all, or its share of a cluster's)."""
    as_json: bool = Field(default=False, alias="json")
    """Print results.json, and nothing else, on standard output."""
    quiet: bool = False
    """Print no progress and no summary."""


def check(words: Sequence[str]) -> int:
    with unless_refused(None if "--dry-run" in words else stated_out(words) or CheckArguments().out, SUITE_FILE):
        if (parsed := parse("check", VERBS["check"], words, CheckArguments)) is None:
            return PASSED
        given: CheckArguments = parsed[0]
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError(
                "a suite runs each check in one process.\n"
                "Start it without torchrun, and give a large model's check a device_map."
            )
        overrides = dict(map(_assignment, given.set)) | given.model_dump(include={"seed", "jobs"}, exclude_none=True)
    if given.dry_run:
        plan = preview(given, overrides)
        if given.as_json:
            print(json.dumps({"checks": plan}))
        elif not given.quiet:
            terminal.show_plan(plan)
        return PASSED

    # CI runners cancel a job with SIGTERM; it deserves the same orderly stop as Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_silent = given.as_json or given.quiet
    try:
        # Ray prints the loss of a worker on standard output.
        with redirect_stdout(sys.stderr if is_silent else sys.stdout), terminal.progress(given.quiet):
            outcome = run_suite(given, overrides, (lambda _: None) if is_silent else terminal.show_check)
    finally:
        signal.signal(signal.SIGTERM, previous)
    if given.as_json:
        print((outcome if given.show_data else shared_outcome(outcome)).model_dump_json(ensure_ascii=True))
    if is_silent:
        terminal.show_errors(outcome)
    else:
        terminal.show_verdict(outcome, shown(given.out / REPORT_FILE))
    return outcome.exit_status


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f'--set: expected KEY=VALUE, found "{text}".\nFor example: --set model=models/candidate')
    # Scalars stay text, for the option's own type to read: a revision such as 1.10 must not become 1.1.
    if value.startswith(("[", "{")):
        return key.strip(), parse_toml(f"value = {value}", f"--set {key}", 'Write a list as ["a", "b"].')["value"]
    return key.strip(), value


def list_commands(words: Sequence[str]) -> int:
    if parse("list", VERBS["list"], words, Arguments) is not None:
        print(f"{command_list()}\n\nTry one on example data with `seatrial demo NAME`.")
    return PASSED


def schema(words: Sequence[str]) -> int:
    if parse("schema", VERBS["schema"], words, Arguments) is not None:
        print(json.dumps(suite_schema(), indent=2))
    return PASSED


class DemoArguments(Options):
    name: Annotated[str | None, Positional] = None
    """The method. Without one, the demos are listed."""


def demo(words: Sequence[str]) -> int:
    if (parsed := parse("demo", VERBS["demo"], words, DemoArguments, Presentation)) is None:
        return PASSED
    given, presentation = parsed
    if given.name is None:
        print(f"Run `seatrial demo NAME`, and add --out DIR to keep its inputs and its report.\n\n{command_list()}")
        return PASSED
    entries = registry.entries().values()
    entry = next((each for each in entries if each.name.split()[0] == given.name and each.load().demo), None)
    if entry is None or (make_inputs := entry.load().demo) is None:
        others = {each.name.split()[0] for each in entries} - {given.name}
        raise InputError(f'there is no demo "{given.name}".\n{suggestion(given.name, sorted(others))}')
    entry.require_extra()
    with ExitStack() as stack:
        folder = given.out / "inputs" if given.out else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if given.out:
            if folder.exists() and folder.name not in written_to(given.out):
                raise InputError(
                    f"{shown(folder)} is not seatrial's, and the demo writes there.\nChoose another --out."
                )
            make_folder(given.out, "--out")
            note_written(given.out, written_to(given.out) | {folder.name})
        make_folder(folder, "--out")
        with terminal.progress(presentation.quiet):
            options = make_inputs(folder, given.seed).with_scratch(folder / "run")
        return run_and_show(entry, options.model_copy(update=given.model_dump(exclude={"name"})), presentation)


class ReportArguments(Arguments):
    results: Annotated[Path, Positional]
    """A result.json or results.json, or the folder that holds it."""
    show_data: bool = False
    """Draw the raw rows, prompts and replies that the JSON holds."""


def report(words: Sequence[str]) -> int:
    if (parsed := parse("report", VERBS["report"], words, ReportArguments)) is None:
        return PASSED
    path: Path = parsed[0].results
    stored, folder = load(path), path if path.is_dir() else path.parent
    make_folder(folder, "folder")
    drawn = SUITE_REPORTS[1:] if isinstance(stored, SuiteOutcome) else (REPORT_FILE,)
    require_ours(folder, drawn, "Move it, or copy the JSON to a folder of its own.")
    with claimed(folder):
        if isinstance(stored, SuiteOutcome):
            write_texts(suite_reports(stored if parsed[0].show_data else shared_outcome(stored), folder))
        else:
            entry = registry.entries().get(stored.command)
            verdict = stored.verdict or judge("", entry.question if entry else stored.command, None, stored, [])
            judged = {name: getattr(verdict, name) for name in Verdict.model_fields}
            check = CheckOutcome(id=stored.command, command=stored.command, result=stored, **judged)
            write_text(folder / REPORT_FILE, page_of(check, parsed[0].show_data))
    print(f"Report: {shown(folder / REPORT_FILE)}")
    return PASSED
