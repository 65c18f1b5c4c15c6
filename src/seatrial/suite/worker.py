"""The process in which one check runs: a job as JSON on standard input, messages as JSON lines on standard output."""

import json
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from seatrial.commands import registry
from seatrial.commands.options import validated
from seatrial.core.errors import BAD_INPUT, OUR_FAULT, PASSED, InputError, gathered_warnings
from seatrial.core.files import explaining_full_disk
from seatrial.core.parallel import spreading
from seatrial.core.progress import listening
from seatrial.io.results import save_result
from seatrial.suite.execute import execute
from seatrial.suite.loaded_code import Recorder


def main() -> None:
    # The check keeps neither stream: what it prints joins the log, and what it reads is empty.
    jobs, messages = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    job = json.loads(jobs.readline())
    folder = Path(job["options"]["out"])
    threading.Thread(target=_end_with_the_runner, args=(jobs, folder), daemon=True).start()

    def send(**message: Any) -> None:
        print(json.dumps(message), file=messages, flush=True)

    def send_progress(label: str, done: int, total: int | None) -> None:
        send(progress=[label, int(done), total and int(total)])

    status, problem, code = PASSED, None, None
    recorder = Recorder() if job["records_code"] else None
    try:
        with gathered_warnings():  # The runner has already named any broken plug-in.
            entry = registry.find(job["command"])
        options = validated(entry.load().options, job["options"])
        options._checkpoints = job["checkpoints"] and Path(job["checkpoints"])
        with listening(send_progress, every=0.1), _spreading_over(job["cluster"]), explaining_full_disk():
            save_result(execute(entry, options), folder)
        if recorder:
            code = recorder.manifest(entry.path.partition(":")[0].partition(".")[0])
    except InputError as error:
        status, problem = BAD_INPUT, str(error)
    except Exception as error:
        status, problem = OUR_FAULT, f"The check crashed with {error!r}.\n{traceback.format_exc()}"
    sys.stdout.flush()
    send(status=status, problem=problem, code=code)


@contextmanager
def _spreading_over(cluster: str | None) -> Iterator[None]:
    if cluster is None:
        yield
        return
    from seatrial.suite.cluster.connection import RayTasks

    with closing(RayTasks(cluster)) as tasks, spreading(tasks):
        yield


def _end_with_the_runner(jobs: IO[str], folder: Path) -> None:
    """The pipe closes however the runner ends, even by SIGKILL."""
    os.read(jobs.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    if hasattr(os, "killpg"):
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(OUR_FAULT)


if __name__ == "__main__":
    main()
