"""Running a check in a process of its own, so that a crash, a leak or a hang stops nothing else."""

import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from seatrial.core.errors import FAILED, OUR_FAULT, PASSED
from seatrial.core.progress import report_progress
from seatrial.suite.loaded_code import Manifest

_POLL_SECONDS = 0.2


@dataclass(eq=False)
class CheckError(Exception):
    """A check that gave no result."""

    message: str
    exit_status: int


def import_path() -> str:
    """The PYTHONPATH under which another process sees the packages that we see."""
    return os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)


def run_isolated(
    command: str,
    options: Mapping[str, Any],
    *,
    label: str,
    cwd: Path,
    timeout: float | None,
    cluster: str | None,
    records_code: bool,
    checkpoints: Path | None = None,
) -> Manifest | None:
    """Run a command, which leaves its files in `options["out"]`. Returns the code that it ran, if that is known."""
    job: dict[str, Any] = {"command": command, "options": options, "cluster": cluster, "records_code": records_code}
    job["checkpoints"] = checkpoints
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "seatrial.suite.worker"],  # -P: never the scripts that lie beside the suite.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": import_path()},
        start_new_session=True,  # Its own process group, so that whatever it starts ends with it.
    )
    assert worker.stdin is not None
    messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_relay, args=(worker.stdout, messages), daemon=True).start()
    try:
        with suppress(BrokenPipeError):
            print(json.dumps(job, default=str), file=worker.stdin, flush=True)
        ending = _await_ending(worker, messages, label, timeout)
    finally:
        _stop(worker)
        with suppress(BrokenPipeError):
            worker.stdin.close()
    if ending["status"] != PASSED:
        raise CheckError(ending["problem"], ending["status"])
    return ending["code"]


def _relay(stream: IO[str], messages: "queue.SimpleQueue[dict[str, Any]]") -> None:
    with stream:
        for line in stream:
            with suppress(ValueError):
                messages.put(json.loads(line))


def _await_ending(
    worker: "subprocess.Popen[str]", messages: "queue.SimpleQueue[dict[str, Any]]", label: str, timeout: float | None
) -> dict[str, Any]:
    deadline = time.monotonic() + (timeout or math.inf)
    while time.monotonic() < deadline:
        exit_code = worker.poll()  # Before the wait, so that its last message is never missed.
        try:
            message = messages.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if exit_code is not None:
                raise CheckError(_death(exit_code), OUR_FAULT) from None
            continue
        if "status" in message:
            return message
        step, done, total = message["progress"]
        report_progress(f"{label}: {step}", done, total)
    raise CheckError(
        f"The check was stopped at its timeout of {timeout:g} s.\nRaise `timeout`, or give it less to do.", FAILED
    )


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The check's process exited with status {exit_code} before it had a result."
    hint = "\nThe system may have run out of memory: give it less data, or fewer --jobs." if exit_code == -9 else ""
    return f"The check's process died of signal {-exit_code} ({signal.strsignal(-exit_code)}).{hint}"


def _stop(worker: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(worker.pid, signal.SIGKILL)
        else:
            worker.kill()
    worker.wait()
