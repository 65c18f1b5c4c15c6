"""Running a command: its inputs checked, its warnings gathered, and its provenance recorded."""

import os
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from seatrial._version import __version__
from seatrial.commands.options import Options
from seatrial.commands.registry import Entry
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.files import require_exists, shown
from seatrial.core.parallel import limit_threads
from seatrial.core.record import plain
from seatrial.core.result import Input, Metric, Provenance, Result, Table
from seatrial.core.sharing import with_replies
from seatrial.io.digest import digest

Part = TypeVar("Part", Metric, Table)


def execute(entry: Entry, options: Options) -> Result:
    entry.require_extra()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    command = entry.load()
    for _, path in options.input_paths():
        require_exists(path)
    for module in command.imports:
        import_module(module)
    with gathered_warnings() as gathered, limit_threads(options.jobs), _readable_inputs(options):
        started = time.perf_counter()
        result = command.run(options)
        seconds = time.perf_counter() - started
    assert result.artifacts.keys() <= command.artifacts.keys(), f"{entry.name} made an artifact it does not declare"
    if getattr(options, "show_replies", False):
        result = with_replies(result)
    return result.model_copy(
        update={
            "command": entry.name,
            "metrics": result.metrics if command.own_metrics else _described(result.metrics, command.metrics),
            "tables": _described(result.tables, command.tables),
            "warnings": list(dict.fromkeys(result.warnings + gathered)),
            "provenance": Provenance(version=__version__, options=recorded_options(options), seconds=seconds),
        }
    )


def with_inputs(result: Result, inputs: dict[str, Input]) -> Result:
    return result.model_copy(update={"provenance": result.provenance.model_copy(update={"inputs": inputs})})


def hash_inputs(options: Options) -> dict[str, Input]:
    """Apart from `execute`, because only a result that is stored is worth reading every input again for."""
    with _readable_inputs(options):
        paths = dict(options.input_paths()) | {
            f"side[{place}]": path for place, path in enumerate(options.side_files())
        }
        return {name: Input(path=shown(path), sha256=digest(path)) for name, path in paths.items()}


def recorded_options(options: Options) -> dict[str, Any]:
    # By its file's name alone, so that a baseline from another checkout is still comparable.
    specs = {str(each): str(each.at(Path(each.target).name)) for each in options.specs() if each.is_local}

    def record(value: Any) -> Any:
        if isinstance(value, str) and value in specs:
            return plain(specs[value])
        if isinstance(value, list | tuple):
            return [record(each) for each in value]
        if isinstance(value, dict):
            return {str(key): record(each) for key, each in value.items()}
        is_place = isinstance(value, Path) or (isinstance(value, str) and value.startswith(os.sep))
        return plain(shown(Path(value)) if is_place else value)

    return record(options.model_dump(exclude={"out"}))


@contextmanager
def gathered_warnings() -> Iterator[list[str]]:
    """Collect our own warnings; those of other libraries take their usual course."""
    gathered: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", SeatrialWarning)
        show = warnings.showwarning

        def gather(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
            if issubclass(category, SeatrialWarning):
                gathered.append(plain(str(message)))
            else:
                show(message, category, *where, **more)

        warnings.showwarning = gather
        yield gathered


@contextmanager
def _readable_inputs(options: Options) -> Iterator[None]:
    """A file that the system will not let us read is the user's to mend, whichever reader met it."""
    try:
        yield
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
        met = Path(error.filename) if isinstance(error.filename, str | Path) else None
        if met is None or not any(met.is_relative_to(path) for _, path in options.input_paths()):
            raise
        raise InputError(f"{shown(met)}: {error.strerror}.\nGive a file that can be read.") from error


def _described(parts: Mapping[str, Part], meanings: Mapping[str, str]) -> dict[str, Part]:
    assert parts.keys() <= meanings.keys(), f"not declared by the command: {sorted(parts.keys() - meanings.keys())}"
    return {name: part.model_copy(update={"about": meanings[name]}) for name, part in parts.items()}
