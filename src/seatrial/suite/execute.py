"""Running a command: its inputs checked, its warnings gathered, and its provenance recorded."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

from seatrial._version import __version__
from seatrial.commands.options import Options
from seatrial.commands.registry import Entry
from seatrial.core.arguments import spelled_as_flags
from seatrial.core.errors import InputError, gathered_warnings
from seatrial.core.files import require_exists, shown
from seatrial.core.parallel import limit_threads
from seatrial.core.result import Input, Provenance, Result
from seatrial.core.sharing import with_replies
from seatrial.engines.memory import explaining_full_memory
from seatrial.io.digest import digest

_ENDPOINT_OPTIONS = {"request_fields": "request_field", "timeout": "request_timeout"}
_SIZES = ("micro_batch", "search_batch", "batch_size", "prompts_at_once", "context", "reply_tokens")
_SMALLER = {"dtype": "bfloat16", "quantize": "4bit", "device_map": "auto"}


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
        flags, advice = {**_ENDPOINT_OPTIONS, **command.renamed}, partial(_ways_to_save_memory, options)
        with spelled_as_flags(flags), explaining_full_memory(advice):
            result = command.run(options)
        seconds = time.perf_counter() - started
    assert result.artifacts.keys() <= command.artifacts.keys(), f"{entry.name} made an artifact it does not declare"
    if getattr(options, "show_replies", False):
        result = with_replies(result)
    return result.described(None if command.own_metrics else command.metrics, command.tables).replace(
        command=entry.name,
        warnings=list(dict.fromkeys(result.warnings + gathered)),
        provenance=Provenance(version=__version__, options=options.recorded(), seconds=seconds),
    )


def _ways_to_save_memory(options: Options) -> str:
    values = dict(options)
    sizes = [f"--{name.replace('_', '-')}" for name in _SIZES if name in values]
    unused = [
        f"--{name.replace('_', '-')} {value}" for name, value in _SMALLER.items() if values.get(name, value) != value
    ]
    if values.get("shard"):  # It goes with neither a quantized nor a spread model.
        unused = [each for each in unused if each.startswith("--dtype")]
    unused += ["--activation-checkpointing"] * (values.get("activation_checkpointing") is False)
    ways = [f"Lower {' or '.join(sizes)}."] * bool(sizes) + [f"Try {' or '.join(unused)}."] * bool(unused)
    return " ".join(ways) or "Give less data, or use a machine with more memory."


def with_provenance(result: Result, **changes: object) -> Result:
    return result.replace(provenance=result.provenance.model_copy(update=changes))


def digests(inputs: Mapping[str, Input]) -> dict[str, str | None]:
    return {name: each.sha256 for name, each in inputs.items()}


def hash_inputs(options: Options) -> dict[str, Input]:
    """Apart from `execute`, because only a result that is stored is worth reading every input again for."""
    with _readable_inputs(options):
        sides = [(f"side[{index}]", path) for index, path in enumerate(options.side_files())]
        return {name: Input(path=shown(path), sha256=digest(path)) for name, path in (*options.input_paths(), *sides)}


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
