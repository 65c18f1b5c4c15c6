"""`seatrial check`: validate, run each check or find it in the cache, judge it, and write the reports."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from seatrial._version import __version__
from seatrial.commands.options import Arguments, Positional, validated
from seatrial.commands.registry import require_extra
from seatrial.core.errors import BAD_INPUT, FAILED, INTERRUPTED, PASSED, InputError, gathered_warnings, suggestion
from seatrial.core.files import make_folder, remove, remove_abandoned, replacing, shown, write_text, write_texts
from seatrial.core.gates import Status
from seatrial.core.progress import report_progress
from seatrial.core.result import Result
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.io.results import RESULT_FILE, SUITE_FILE, file_names, load, previous, write_table
from seatrial.suite.baseline import FIRST_RELEASE, Comparison, compare, lost_checks
from seatrial.suite.cache import Cache, cache_key, forget_environment, import_context
from seatrial.suite.checks import Check, Reference
from seatrial.suite.execute import hash_inputs
from seatrial.suite.file import Suite, read_suite
from seatrial.suite.gate import judge
from seatrial.suite.isolation import CheckError
from seatrial.suite.job import Backend, Ending, Job, OneByOne
from seatrial.suite.out_folder import (
    REPORT_FILE,
    claimed,
    drop_aside,
    is_ours,
    set_aside,
    suite_reports,
    unless_refused,
)
from seatrial.suite.shared import error_file, shared_outcome
from seatrial.suite.worse import TABLES as WORSE_TABLES

Place = str | PathLike[str]
OnFinished = Callable[[CheckOutcome], None]


class Settings(Arguments):
    """What the command and the function `check` share."""

    suite: Annotated[Path, Positional] = Path("seatrial.toml")
    """The suite file."""
    out: Path = Path("seatrial-report")
    """The folder for report.html, results.json, summary.md, junit.xml and each check's files."""
    baseline: Path | None = None
    """The --out folder of the last release, which `regress` compares with."""
    first_release: bool = False
    """State that there is no baseline yet, so that `regress` rules do not fail for the lack of one."""
    acknowledge: list[str] = Field(default=[])
    """State that the check with this id was added, removed or given other items since the baseline. Repeatable."""
    only: list[str] = Field(default=[])
    """Run just the check with this id, and those it takes artifacts from. Repeatable."""
    strict: bool = True
    """Fail the checks whose intervals cross their thresholds."""
    show_data: bool = False
    """Put raw rows, prompts and replies in the reports and results.json too."""
    cache: bool = True
    """Reuse the results of checks whose options, inputs and libraries have not changed."""
    cache_dir: Path | None = None
    """Where the cache is (default: .seatrial-cache beside the suite)."""
    backend: Literal["local", "ray"] = "local"
    """Run the checks one by one, or side by side on a Ray cluster."""
    address: str | None = None
    """The Ray cluster, as HOST:PORT or "auto" (default: start one on this machine)."""


def check(
    suite: Place,
    *,
    out: Place = "seatrial-report",
    baseline: Place | None = None,
    first_release: bool = False,
    acknowledge: str | Sequence[str] = (),
    only: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    strict: bool = True,
    show_data: bool = False,
    cache: bool = True,
    cache_dir: Place | None = None,
    backend: Literal["local", "ray"] = "local",
    address: str | None = None,
) -> SuiteOutcome:
    """Run a suite as `seatrial check` does, and write its reports to `out`.

    The outcome is true if the gate passed, and `outcome["id"]` is one check. An invalid suite raises `InputError`.
    It holds each result whole, with the raw data that the files leave out unless `show_data` is set.

    Args:
        suite: The suite file.
        out: The folder for the reports and each check's files.
        baseline: The `out` folder of the last release, which `regress` rules compare with.
        first_release: State that there is no baseline yet, so that those rules do not fail for the lack of one.
        acknowledge: The ids of checks that were added, removed or given other items since the baseline.
        only: Run just the checks with these ids, and those that they take artifacts from.
        overrides: Options to replace, as the flag `--set` does: by "KEY" for a default, or "ID.KEY" for one check.
        strict: Fail the checks whose intervals cross their thresholds.
        cache: Reuse the results of checks whose options, inputs and code have not changed.
        cache_dir: Where the cache is (default: .seatrial-cache beside the suite).
        backend: Run the checks one by one, or side by side on a Ray cluster.
        address: That cluster, as HOST:PORT or "auto" (default: start one on this machine).
    """
    given = {
        "suite": fspath(suite),
        "out": fspath(out),
        "baseline": None if baseline is None else fspath(baseline),
        "first_release": first_release,
        "acknowledge": [acknowledge] if isinstance(acknowledge, str) else acknowledge,
        "only": [only] if isinstance(only, str) else only,
        "strict": strict,
        "show_data": show_data,
        "cache": cache,
        "cache_dir": None if cache_dir is None else fspath(cache_dir),
        "backend": backend,
        "address": address,
    }
    values = {key: fspath(each) if isinstance(each, PathLike) else each for key, each in (overrides or {}).items()}
    with unless_refused(Path(out), SUITE_FILE):
        settings = validated(Settings, given)
    outcome = run_suite(settings, values, lambda _: None)
    if outcome.exit_status == INTERRUPTED:
        raise KeyboardInterrupt
    return outcome


def run_suite(settings: Settings, overrides: Mapping[str, Any], on_finished: OnFinished) -> SuiteOutcome:
    _require_apart(settings)
    with unless_refused(settings.out, SUITE_FILE):
        run = _Run(settings, overrides)
    with claimed(settings.out):
        set_aside(settings.out, SUITE_FILE)
        run.prepare_folders()
        outcome = _finish(run, on_finished)
        report_progress("writing the report", 0)
        shared = outcome if settings.show_data else shared_outcome(outcome)
        write_texts({settings.out / SUITE_FILE: shared.model_dump_json() + "\n"} | suite_reports(shared, settings.out))
        if all(each.result or (each.status, each.exit_status) == ("skipped", FAILED) for each in run.outcomes.values()):
            run.drop_previous()
    return outcome


def _finish(run: "_Run", on_finished: OnFinished) -> SuiteOutcome:
    settings, started, clock = run.settings, datetime.now(UTC), time.perf_counter()
    with suppress(KeyboardInterrupt), run.backend() as backend:
        for finished in run.finish_each(backend):
            on_finished(finished)
    message = "The run was interrupted before this check finished. Run it again to resume."
    run.outcomes = {
        each.id: run.outcomes.get(each.id) or _unfinished(each, "skipped", message, INTERRUPTED) for each in run.checks
    }
    kept = {*(each.id for each in run.suite.checks), *settings.acknowledge}
    lost = [] if run.baseline is None else lost_checks(run.baseline, kept)
    for each in lost:
        on_finished(each)
    checks = [*run.outcomes.values(), *lost]
    exit_status = max(each.exit_status for each in checks)
    return SuiteOutcome(
        name=run.suite.name,
        passed=exit_status == PASSED,
        exit_status=exit_status,
        checks=checks,
        strict=settings.strict,
        left_out=[each.id for each in run.suite.checks if each.id not in run.outcomes],
        baseline=settings.baseline and shown(settings.baseline),
        first_release=settings.first_release,
        acknowledged=list(settings.acknowledge),
        version=__version__,
        started=started.isoformat(timespec="seconds"),
        seconds=time.perf_counter() - clock,
    )


def preview(settings: Settings, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Validate as a run would, touch nothing, and say what each check would do."""
    _require_apart(settings)
    run, plan = _Run(settings, overrides), []
    for each in run.checks:
        needs = list(dict.fromkeys(reference.check_id for reference in each.references))
        gates = [f"{rule.metric} {rule}" for rules in (each.thresholds, each.allowances) for rule in rules]
        cached = None if needs else run.is_cached(each)
        plan.append({"id": each.id, "command": each.entry.name, "gates": gates, "needs": needs, "cached": cached})
    return plan


def _require_apart(settings: Settings) -> None:
    out = settings.out.resolve()
    if settings.baseline and settings.baseline.resolve() in (out, out / SUITE_FILE, previous(out / SUITE_FILE)):
        raise InputError(
            f"--baseline and --out are both {shown(settings.out)}, which the run would erase.\nChoose another --out."
        )


def _unfinished(each: Check, status: Status, message: str, exit_status: int) -> CheckOutcome:
    return CheckOutcome(
        id=each.id, name=each.name, command=each.entry.name, status=status, exit_status=exit_status, error=message
    )


class _Run:
    """One pass over a validated suite."""

    def __init__(self, settings: Settings, overrides: Mapping[str, Any]):
        forget_environment()
        if settings.backend == "ray":
            require_extra("ray", "--backend ray")
        elif settings.address is not None:
            raise InputError("--address names a Ray cluster.\nAdd --backend ray.")
        self.settings = settings
        self.suite: Suite = read_suite(settings.suite, overrides)
        self.checks = self.suite.selected(settings.only)
        self.folder = settings.out.absolute() / "checks"
        cache_dir = settings.cache_dir or self.suite.folder / ".seatrial-cache"
        self.cache = Cache(cache_dir.absolute()) if settings.cache else None
        self.outcomes: dict[str, CheckOutcome] = {}
        baseline = None if settings.baseline is None else load(settings.baseline)
        if isinstance(baseline, Result):
            raise InputError(
                f"{settings.baseline} is one command's result.\nGive the --out folder of a `seatrial check`."
            )
        self.baseline = baseline
        self._require_sensible_excuses()

    def _require_sensible_excuses(self) -> None:
        settings, baseline = self.settings, self.baseline
        if baseline is None:
            if settings.acknowledge:
                raise InputError("--acknowledge is about a change since the baseline.\nGive --baseline too.")
            return
        if settings.first_release:
            raise InputError(
                "--first-release says that there is no baseline, and --baseline gives one.\n"
                "For a check that is new since then, give --acknowledge ID instead."
            )
        known = [*(each.id for each in self.suite.checks), *(each.id for each in baseline.checks), *baseline.left_out]
        for check_id in settings.acknowledge:
            if check_id not in known:
                raise InputError(f'--acknowledge: no check has the id "{check_id}".\n{suggestion(check_id, known)}')

    def is_cached(self, each: Check) -> bool:
        options = each.options()
        key = self.cache and cache_key(each.entry, options, hash_inputs(options))
        return bool(self.cache and key and self.cache.holds(key, import_context(options, self.suite.folder)))

    def prepare_folders(self) -> None:
        """Set the checks' old files aside, and only those."""
        old = [self.folder / each.id for each in self.checks if (self.folder / each.id).exists()]
        if foreign := [folder for folder in old if not is_ours(folder / RESULT_FILE)]:
            raise InputError(f"{shown(foreign[0])} is not seatrial's, and would be overwritten.\nChoose another --out.")
        if self.folder.is_dir() and not self.settings.only:
            # A folder with a report is the --out of a single command, and may hold the only copy of a trained model.
            others = [folder for folder in self.folder.iterdir() if not (folder / REPORT_FILE).exists()]
            old += [folder for folder in others if is_ours(folder / RESULT_FILE)]
        for path in (path for each in self.checks for _, path in each.options().input_paths()):
            if any(path.resolve().is_relative_to(folder.resolve()) for folder in [*old, previous(self.folder)]):
                raise InputError(
                    f"{shown(path)} is an input, and this run would erase it.\n"
                    'Refer to it as "@id/name", or choose another --out.'
                )
        make_folder(self.folder, "--out")
        if self.cache:
            self.cache.prepare()
        for folder in old:
            # One that is already aside belongs to the last whole run.
            if (aside := previous(self.folder) / folder.name).exists():
                remove(folder)
            else:
                aside.parent.mkdir(exist_ok=True)
                folder.rename(aside)
        for message in self.settings.out.glob(error_file("*")):
            remove(message)
        remove_abandoned(self.folder)
        remove_abandoned(self.settings.out)

    def drop_previous(self) -> None:
        """Once every check has a new result, or lacks a rejected model. Files that nothing has replaced stay."""
        if not self.settings.only:
            drop_aside(self.settings.out, SUITE_FILE)
        for stored in previous(self.folder).glob(f"*/{RESULT_FILE}"):
            if is_ours(stored) and self._is_replaced(stored.parent.name):
                remove(stored.parent)
        with suppress(OSError):
            previous(self.folder).rmdir()

    def _is_replaced(self, check_id: str) -> bool:
        if not is_ours(stored := self.folder / check_id / RESULT_FILE):
            return all(each.id != check_id for each in self.suite.checks)
        return not getattr(load(stored), "rejected", None)

    def backend(self) -> AbstractContextManager[Backend]:
        if self.settings.backend == "local":
            return nullcontext(OneByOne())
        from seatrial.suite.cluster.checks import on_ray

        return on_ray(self.settings.address, self.folder, len(self.checks))

    def finish_each(self, backend: Backend) -> Iterator[CheckOutcome]:
        """Start the checks in order, as the back end has room and those that they refer to end."""
        waiting = list(self.checks)
        started: dict[str, Check] = {}
        while waiting or started:
            ready = (each for each in waiting if all(ref.check_id in self.outcomes for ref in each.references))
            if len(started) < backend.capacity and (each := next(ready, None)):
                waiting.remove(each)
                try:
                    backend.start(self._job(each))
                    started[each.id] = each
                    continue
                except CheckError as error:  # It refers to a check that gave no result.
                    outcome = _unfinished(each, "skipped", error.message, error.exit_status)
                except InputError as error:
                    outcome = _unfinished(each, "error", str(error), BAD_INPUT)
            else:
                check_id, ending = backend.next_ending()
                outcome = self._judged(started.pop(check_id), ending)
            self.outcomes[outcome.id] = outcome
            self._store(outcome)
            yield outcome

    def _store(self, outcome: CheckOutcome) -> None:
        if outcome.result:
            for name in outcome.result.tables.keys() & set(WORSE_TABLES):
                with replacing(self.folder / outcome.id / f"{name}.csv") as path:
                    write_table(outcome.result.tables[name], path)
            write_text(self.folder / outcome.id / RESULT_FILE, outcome.judged_result().model_dump_json() + "\n")
        elif outcome.status == "error":
            write_text(self.settings.out / error_file(outcome.id), f"{outcome.error}\n")

    def _job(self, each: Check) -> Job:
        for reference in each.references:
            if (result := self.outcomes[reference.check_id].result) is None:
                raise CheckError(f'It needs "{reference.check_id}", which did not finish.', FAILED)
            if result.rejected and reference.name not in file_names(result):
                raise CheckError(f'It needs "{reference.check_id}", which saved no model.', FAILED)
        report_progress(each.id, 0)
        with gathered_warnings():
            options = each.options(self._locate)
            inputs = hash_inputs(options)
        return Job(
            id=each.id,
            command=each.entry.name,
            values=each.filled(self._locate),
            inputs=inputs,
            recorded=options.recorded(),
            folder=self.folder / each.id,
            cwd=self.suite.folder,
            timeout=each.timeout,
            cache=self.cache,
            wants_gpu=getattr(options, "device", "cpu") != "cpu" and not getattr(options, "base_url", None),
        )

    def _judged(self, each: Check, ending: Ending) -> CheckOutcome:
        if isinstance(ending, CheckError):
            return _unfinished(each, "error", ending.message, ending.exit_status)
        command, result = each.entry.load(), ending.result
        comparison = FIRST_RELEASE if self.settings.first_release else Comparison()
        if self.baseline is not None:
            comparison = compare(
                each.id, result, self.baseline, command, acknowledged=each.id in self.settings.acknowledge
            )
        rules, strict = (each.thresholds, each.allowances), self.settings.strict
        outcome = judge(each.id, each.name, command, result, *rules, comparison, strict=strict, advisory=each.advisory)
        if result.rejected and (earlier := previous(self.folder) / each.id / "model").exists():
            outcome.notes.append(f"The model of an earlier run is kept in {shown(earlier)}.")
        return outcome.model_copy(update={"cached": ending.cached})

    def _locate(self, reference: Reference) -> Path:
        result = self.outcomes[reference.check_id].result
        assert result is not None
        if reference.name not in (files := file_names(result)):
            raise InputError(
                f'"{reference.check_id}" made no "{reference.name}" in this run.\nSee its options and its warnings.'
            )
        return self.folder / reference.check_id / files[reference.name]
