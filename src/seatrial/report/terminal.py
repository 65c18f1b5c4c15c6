"""Results and progress in the terminal. Users' text is always passed as text, never as markup."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as Grid
from rich.text import Text

from seatrial.core.errors import clipped
from seatrial.core.progress import listening
from seatrial.core.result import Table
from seatrial.core.verdict import CheckOutcome, SuiteOutcome
from seatrial.core.wording import count
from seatrial.report import text as words

_HEAD_ROWS, _HEAD_COLUMNS = 8, 7
_LOG_EVERY_SECONDS = 20
_bar_consoles: list[Console] = []


def _console(stream: IO[str] | None = None) -> Console:
    stream = stream or sys.stdout
    # A console of its own would write on the progress bar's line; the bar's console writes above it.
    # The bar wraps both streams, and in some versions of rich the wrapper denies being a terminal.
    if _bar_consoles and getattr(stream, "rich_proxied_file", stream).isatty():
        return _bar_consoles[-1]
    return Console(file=stream, highlight=False, width=None if stream.isatty() else 120)


def _text(text: str, style: str = "") -> Text:
    return Text(words.printable(text), style)


def _say(console: Console, text: Text | str, indent: int = 0) -> None:
    text = _text(text) if isinstance(text, str) else text
    for line in text.wrap(console, console.width - indent):
        line.rstrip()
        console.print(Text(" " * indent) + line)


def show_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        _console(sys.stderr).print(Text("warning: ", "yellow") + _text(warning), soft_wrap=True)


def show_gates(check: CheckOutcome, stream: IO[str] | None = None) -> None:
    for gate in check.gates:
        status = words.gate_status(gate, check)
        _say(_console(stream), Text(f"{status}: ", f"bold {words.LOOKS[status].colour}") + _text(gate.message))
    if check.gates and not check.strict:
        _say(_console(stream), _text(words.NOT_STRICT, "dim"))


def show_result(outcome: CheckOutcome, report: str | None) -> None:
    """One command's sentence, metrics, first table and next step."""
    console, result = _console(), outcome.result
    assert result is not None
    _say(console, _text(result.headline, "bold"))
    values = {name: words.value_text(metric) for name, metric in result.metrics.items()}
    left, right = (max(map(len, column), default=0) for column in (values, values.values()))
    console.print()
    for name, metric in result.metrics.items():
        figure = _text(f"{name:<{left}}  ") + _text(f"{values[name]:>{right}}  ", "bold")
        _say(console, figure + _text(words.interval_text(metric), "dim"), 2)
    console.print()
    for name, table in list(result.tables.items())[:1]:
        if table.rows:
            _show_head(console, name, table.shown())
    show_gates(outcome)
    if step := words.next_step(outcome):
        _say(console, Text("Next: ", "bold") + _text(step))
    console.print(
        _text(f"Report: {report}") if report else Text("Add --out DIR for the full report.", "dim"), soft_wrap=True
    )


def _show_head(console: Console, name: str, table: Table) -> None:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, cell in zip(table.columns[:_HEAD_COLUMNS], table.rows[0], strict=False):
        grid.add_column(_text(column), justify="left" if isinstance(cell, str) else "right", overflow="fold")
    for row in table.rows[:_HEAD_ROWS]:
        grid.add_row(*(_text(clipped(words.cell_text(cell), 40)) for cell in row[:_HEAD_COLUMNS]))
    shown = f"first {_HEAD_ROWS} of " if len(table.rows) > _HEAD_ROWS else ""
    _say(console, _text(f"{name} ({shown}{count(len(table.rows), 'row')})", "dim"), 2)
    console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    console.print()


def show_check(check: CheckOutcome) -> None:
    """A suite's check, as it finishes."""
    console = _console()
    took = "cached" if check.cached else words.seconds_text(check.result.provenance.seconds) if check.result else ""
    label = Text(f"{words.LOOKS[check.status].symbol} {check.status:<10}", f"bold {words.LOOKS[check.status].colour}")
    _say(console, label + _text(check.name, "bold") + _text(f"  [{check.id}] {took}", "dim"))
    if check.result:
        _say(console, check.result.headline, 12)
    for problem in words.problems(check):
        _say(console, _text(problem, words.LOOKS[check.status].colour), 12)
    if check.status in ("failed", "warned") and (step := words.next_step(check)):
        _say(console, f"Next: {step}", 12)
    show_warnings(
        [f"{check.id}: {warning}" for warning in (check.result.warnings if check.result else []) + check.notes]
    )


def show_errors(outcome: SuiteOutcome) -> None:
    for check in outcome.checks:
        if check.status == "error":
            _console(sys.stderr).print(_text(f"error: {check.id}: {check.error}"), soft_wrap=True)


def show_verdict(outcome: SuiteOutcome, report: str) -> None:
    console, (status, word) = _console(), words.verdict(outcome)
    _say(console, Text(f"\n{word}. ", f"bold {words.LOOKS[status].colour}") + _text(words.tally(outcome)))
    console.print(_text(f"Report: {report}"), soft_wrap=True)


def show_plan(plan: Sequence[Mapping[str, object]]) -> None:
    grid = Grid(*plan[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for step in plan:
        grid.add_row(
            *(_text(", ".join(cell) if isinstance(cell, list) else words.cell_text(cell)) for cell in step.values())
        )
    _console().print(grid, f"\nThe suite is valid: {count(len(plan), 'check')}. Nothing was run.")


def progress(quiet: bool) -> AbstractContextManager[None]:
    """Show the current step on standard error: a bar in a terminal, and a line now and then in a log."""
    if quiet:
        return listening(lambda *_: None)
    return _progress_bar() if sys.stderr.isatty() else listening(_log_progress, every=_LOG_EVERY_SECONDS)


def _log_progress(label: str, done: int, total: int | None) -> None:
    print(words.printable(f"{label}: {done:,} of {total:,}" if total else f"{label}…"), file=sys.stderr)


@contextmanager
def _progress_bar() -> Iterator[None]:
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

    step = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), step, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True, highlight=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("working", total=None)

        def update(label: str, done: int, total: int | None) -> None:
            bar.tasks[0].total = total  # `update` takes None to mean "as before".
            bar.update(task, description=words.printable(label), completed=done)

        _bar_consoles.append(console)
        try:
            with listening(update):
                yield
        finally:
            _bar_consoles.pop()
