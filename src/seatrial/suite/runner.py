"""`seatrial check`: validate, run each check or find it in the cache, judge it, and write the reports."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from seatrial._version import __version__
from seatrial.commands.execute import gathered_warnings, hash_inputs, recorded_options
from seatrial.commands.options import Options
from seatrial.core.errors import InputError
from seatrial.core.exits import BAD_INPUT, FAILED, INTERRUPTED, PASSED
from seatrial.core.files import make_folder, remove, remove_abandoned, replacing, shown, write_text
from seatrial.core.progress import report_progress
from seatrial.core.result import Input, Result
from seatrial.core.verdict import CheckOutcome, Status, SuiteOutcome
from seatrial.io.results import RESULT_FILE, SUITE_FILE, file_names, load
from seatrial.report.files import REPORT_FILE, SUITE_REPORTS, is_ours, remove_old_reports, write_suite_reports
from seatrial.suite.baseline import compare
from seatrial.suite.cache import Cache
from seatrial.suite.checks import Check, Reference
from seatrial.suite.file import Suite, read_suite
from seatrial.suite.fingerprint import cache_key, forget_environment
from seatrial.suite.gate import judge
from seatrial.suite.isolation import CheckError, run_isolated

Place = str | PathLike[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    suite: Path
    out: Path
    baseline: Path | None = None
    only: Sequence[str] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    cache: bool = True
    cache_dir: Path | None = None


def check(
    suite: Place,
    *,
    out: Place = "seatrial-report",
    baseline: Place | None = None,
    only: str | Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    strict: bool = False,
    cache: bool = True,
    cache_dir: Place | None = None,
) -> SuiteOutcome:
    """Run a suite as `seatrial check` does, and write its reports to `out`. `overrides` is the flag `--set`.

    The outcome is true if the gate passed, and `outcome["id"]` is one check. An invalid suite raises `InputError`.
    """
    outcome = run_suite(
        Settings(
            suite=Path(suite),
            out=Path(out),
            baseline=None if baseline is None else Path(baseline),
            only=[only] if isinstance(only, str) else only,
            overrides={
                key: fspath(each) if isinstance(each, PathLike) else each for key, each in (overrides or {}).items()
            },
            strict=strict,
            cache=cache,
            cache_dir=None if cache_dir is None else Path(cache_dir),
        )
    )
    if outcome.exit_status == INTERRUPTED:
        raise KeyboardInterrupt
    return outcome


def run_suite(settings: Settings, on_finished: Callable[[CheckOutcome], None] | None = None) -> SuiteOutcome:
    started, clock = datetime.now(UTC), time.perf_counter()
    _require_apart(settings)
    remove_old_reports(settings.out, SUITE_REPORTS)
    run = _Run(settings)
    run.prepare_folders()
    try:
        for each in run.checks:
            run.outcomes[each.id] = run.outcome_of(each)
            if on_finished:
                on_finished(run.outcomes[each.id])
    except KeyboardInterrupt:
        message = "The run was interrupted before this check finished. Run it again to resume."
        run.outcomes = {
            each.id: run.outcomes.get(each.id) or _unfinished(each, "skipped", message, INTERRUPTED)
            for each in run.checks
        }
    exit_status = max(each.exit_status for each in run.outcomes.values())
    outcome = SuiteOutcome(
        name=run.suite.name,
        passed=exit_status == PASSED,
        exit_status=exit_status,
        checks=list(run.outcomes.values()),
        strict=settings.strict,
        left_out=[each.id for each in run.suite.checks if each.id not in run.outcomes],
        baseline=settings.baseline and shown(settings.baseline),
        version=__version__,
        started=started.isoformat(timespec="seconds"),
        seconds=time.perf_counter() - clock,
    )
    report_progress("writing the report", 0)
    write_text(settings.out / SUITE_FILE, outcome.model_dump_json() + "\n")
    write_suite_reports(outcome, settings.out)
    return outcome


def preview(settings: Settings) -> list[dict[str, Any]]:
    """Validate as a run would, touch nothing, and say what each check would do."""
    _require_apart(settings)
    run, plan = _Run(settings), []
    for each in run.checks:
        key = None if each.references else run.key(each, each.options(), hash_inputs(each.options()))
        plan.append(
            {
                "id": each.id,
                "command": each.entry.name,
                "gates": [f"{rule.metric} {rule}" for rules in (each.thresholds, each.allowances) for rule in rules],
                "needs": list(dict.fromkeys(reference.check_id for reference in each.references)),
                "cached": None if each.references else bool(key and run.cache and run.cache.holds(key)),
            }
        )
    return plan


def _require_apart(settings: Settings) -> None:
    out = settings.out.resolve()
    if settings.baseline and settings.baseline.resolve() in (out, out / SUITE_FILE):
        raise InputError(
            f"--baseline and --out are both {shown(settings.out)}, which the run would erase.\nChoose another --out."
        )


def _unfinished(each: Check, status: Status, message: str, exit_status: int) -> CheckOutcome:
    return CheckOutcome(
        id=each.id, name=each.name, command=each.entry.name, status=status, exit_status=exit_status, error=message
    )


class _Run:
    """One pass over a validated suite."""

    def __init__(self, settings: Settings):
        forget_environment()
        self.settings = settings
        self.suite: Suite = read_suite(settings.suite, settings.overrides)
        self.checks = self.suite.selected(settings.only)
        self.folder = settings.out.absolute() / "checks"
        self.cache = Cache(settings.cache_dir or self.suite.folder / ".seatrial-cache") if settings.cache else None
        self.outcomes: dict[str, CheckOutcome] = {}
        baseline = None if settings.baseline is None else load(settings.baseline)
        if isinstance(baseline, Result):
            raise InputError(
                f"{settings.baseline} is one command's result.\nGive the --out folder of a `seatrial check`."
            )
        self.baseline = baseline

    def prepare_folders(self) -> None:
        """Clear the checks' old files, and only those."""
        old = [self.folder / each.id for each in self.checks if (self.folder / each.id).exists()]
        if foreign := [folder for folder in old if not is_ours(folder / RESULT_FILE)]:
            raise InputError(f"{shown(foreign[0])} is not seatrial's, and would be overwritten.\nChoose another --out.")
        if self.folder.is_dir() and not self.settings.only:
            # A folder with a report is the --out of a single command, and may hold the only copy of a trained model.
            others = [folder for folder in self.folder.iterdir() if not (folder / REPORT_FILE).exists()]
            old += [folder for folder in others if is_ours(folder / RESULT_FILE)]
        for path in (path for each in self.checks for _, path in each.options().input_paths()):
            if any(path.resolve().is_relative_to(folder.resolve()) for folder in old):
                raise InputError(
                    f"{shown(path)} is an input, and this run would erase it.\n"
                    'Refer to it as "@id/name", or choose another --out.'
                )
        make_folder(self.folder, "--out")
        if self.cache:
            self.cache.prepare()
        for folder in old:
            remove(folder)
        remove_abandoned(self.folder)
        remove_abandoned(self.settings.out)

    def key(self, each: Check, options: Options, inputs: Mapping[str, Input]) -> str | None:
        return cache_key(each.entry, options, inputs) if self.cache else None

    def outcome_of(self, each: Check) -> CheckOutcome:
        report_progress(each.id, 0)
        for reference in each.references:
            if self.outcomes[reference.check_id].result is None:
                return _unfinished(each, "skipped", f'It needs "{reference.check_id}", which did not finish.', FAILED)
        try:
            with replacing(self.folder / each.id) as folder, gathered_warnings():
                result, cached = self._result_of(each, folder)
        except CheckError as error:
            return _unfinished(each, "error", str(error), error.exit_status)
        except InputError as error:
            return _unfinished(each, "error", str(error), BAD_INPUT)
        command = each.entry.load()
        comparison = compare(each.id, result, self.baseline, command.comparable_on)
        outcome = judge(
            each.id,
            each.name,
            command,
            result,
            each.thresholds,
            each.allowances,
            comparison,
            strict=self.settings.strict,
        )
        return outcome.model_copy(update={"cached": cached})

    def _result_of(self, each: Check, folder: Path) -> tuple[Result, bool]:
        """Fill `folder` with the check's files, from the cache if it has them."""
        options = each.options(self._locate)
        inputs = hash_inputs(options)
        key = self.key(each, options, inputs)
        cached = bool(self.cache and key and self.cache.holds(key))
        if self.cache and key and cached:
            self.cache.restore(key, folder)
        else:
            folder.mkdir()
            values = each.filled(self._locate) | {"out": str(folder)}
            run_isolated(each.entry.name, values, label=each.id, cwd=self.suite.folder, timeout=each.timeout)
            if hash_inputs(options) != inputs:
                raise InputError(
                    "An input changed while the check was reading it.\nRun it again when the files are at rest."
                )

        result = load(folder / RESULT_FILE)
        assert isinstance(result, Result)
        # The same content may have been cached under other paths.
        provenance = result.provenance.model_copy(update={"inputs": inputs, "options": recorded_options(options)})
        result = result.model_copy(update={"provenance": provenance})
        # An endpoint's undefined metric may be a passing outage.
        is_outage = getattr(options, "base_url", None) and any(
            metric.value is None for metric in result.metrics.values()
        )
        if self.cache and key and not cached and not is_outage:
            try:
                self.cache.store(key, folder)
            except InputError as error:
                result = result.model_copy(update={"warnings": [*result.warnings, str(error)]})
        write_text(folder / RESULT_FILE, result.model_dump_json() + "\n")
        return result, cached

    def _locate(self, reference: Reference) -> Path:
        result = self.outcomes[reference.check_id].result
        assert result is not None
        if reference.name not in (files := file_names(result)):
            raise InputError(
                f'"{reference.check_id}" made no "{reference.name}" in this run.\nSee its options and its warnings.'
            )
        return self.folder / reference.check_id / files[reference.name]
