"""Getting one check's result, from the cache or by running it, on whichever machine a back end chose."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from seatrial.commands import registry
from seatrial.commands.options import Options, validated
from seatrial.core.errors import BAD_INPUT, InputError, gathered_warnings
from seatrial.core.files import remove, replacing
from seatrial.core.result import Input, Result
from seatrial.io.results import RESULT_FILE, load
from seatrial.suite.cache import Cache, cache_key, import_context
from seatrial.suite.execute import digests, hash_inputs, with_provenance
from seatrial.suite.isolation import CheckError, run_isolated

UNFINISHED = "checks.unfinished"
"""Beside `checks`: the checkpoints of each check that has not ended."""
_SAME_RUN = {"out", "jobs", "device", "device_map", "max_memory", "prompts_at_once", "show_replies"}
_SAME_RUN |= {"micro_batch", "activation_checkpointing", "checkpoint_seconds"}
"""A check that ran out of memory may change these, and still go on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    id: str
    command: str
    values: Mapping[str, Any]
    """The command's options, with absolute paths."""
    inputs: Mapping[str, Input]
    recorded: Mapping[str, Any]
    """The options as the result shows them."""
    folder: Path
    cwd: Path
    timeout: float | None
    cache: Cache | None
    wants_gpu: bool


@dataclass(frozen=True, slots=True)
class Finished:
    result: Result
    cached: bool


Ending = Finished | CheckError


class Backend(Protocol):
    capacity: int
    """How many jobs may be under way at once."""

    def start(self, job: Job) -> None: ...

    def next_ending(self) -> tuple[str, Ending]:
        """Wait for one of the started jobs."""


class OneByOne:
    """The local back end: each check has the whole machine."""

    capacity = 1

    def start(self, job: Job) -> None:
        self._job = job

    def next_ending(self) -> tuple[str, Ending]:
        return self._job.id, carry_out(self._job)


def carry_out(job: Job, cluster: str | None = None) -> Ending:
    """Fill the job's folder. `cluster` is the address of a Ray cluster for the check's independent runs."""
    try:
        with replacing(job.folder) as folder, gathered_warnings():
            return _fill(folder, job, cluster)
    except CheckError as error:
        return error
    except InputError as error:
        return CheckError(str(error), BAD_INPUT)


@contextmanager
def _checkpoint_folder(job: Job, options: Options) -> Iterator[Path]:
    """It stays if the check does not end. It is named after the inputs, so that a changed check starts anew."""
    settings = {name: value for name, value in options.recorded().items() if name not in _SAME_RUN}
    name = hashlib.sha256(json.dumps([job.command, settings, digests(job.inputs)], sort_keys=True).encode()).hexdigest()
    own = job.folder.parent.with_name(UNFINISHED) / job.id
    yield own / name[:16]
    remove(own)
    with suppress(OSError):
        own.parent.rmdir()


def _fill(folder: Path, job: Job, cluster: str | None) -> Finished:
    entry, cache = registry.find(job.command), job.cache
    options = validated(entry.load().options, job.values)
    key = cache_key(entry, options, job.inputs) if cache else None
    context, code = import_context(options, job.cwd), None
    cached = bool(cache and key and cache.holds(key, context))
    if cache and key and cached:
        cache.restore(key, folder)
    else:
        folder.mkdir()
        values = {**job.values, "out": str(folder)}
        with _checkpoint_folder(job, options) as checkpoints:
            where: dict[str, Any] = {"cwd": job.cwd, "cluster": cluster, "checkpoints": checkpoints}
            code = run_isolated(job.command, values, label=job.id, timeout=job.timeout, records_code=bool(key), **where)
        if digests(hash_inputs(options)) != digests(job.inputs):
            raise InputError(
                "An input changed while the check was reading it, or is another file on the machine that ran it.\n"
                "Run it again when the files are at rest."
            )

    result = load(folder / RESULT_FILE)
    assert isinstance(result, Result)
    # The same content may have been cached under other paths.
    result = with_provenance(result, inputs=job.inputs, options=job.recorded)
    # An endpoint's undefined metric may be a passing outage.
    is_outage = getattr(options, "base_url", None) and any(metric.value is None for metric in result.metrics.values())
    if cache and key and code and not is_outage:
        try:
            cache.store(key, folder, code, context)
        except InputError as error:
            result = result.replace(warnings=[*result.warnings, str(error)])
    return Finished(result, cached)
