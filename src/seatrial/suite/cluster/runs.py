"""A joblib back end that runs each call as a Ray task.

Ray's own is a pool of actors, which fails the whole map when one dies. A task is simply run again.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from joblib.parallel import ParallelBackendBase

from seatrial.core.errors import InputError, gathered_warnings, warn
from seatrial.suite.cluster.connection import connected

ATTEMPTS = 3


class RayTasks(ParallelBackendBase):
    """Connects at its first call, since most checks have no runs to spread."""

    supports_retrieve_callback = True

    def __init__(self, address: str):
        super().__init__(nesting_level=0)
        self._address, self._connection = address, ExitStack()
        self._is_connected = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """`n_jobs` counts one machine's cores, and the runs are for the whole cluster's."""
        import ray

        if not self._is_connected:
            self._connection.enter_context(connected(self._address))
            self._is_connected = True
        return max(1, int(ray.cluster_resources().get("CPU", 1)))

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None] | None = None) -> "Future[Any]":
        import ray

        # The checks hold the cores while they wait for their runs, so a run that asked for one might never start.
        task = ray.remote(_run).options(num_cpus=0, max_retries=ATTEMPTS - 1, scheduling_strategy="SPREAD")
        future = task.remote(func).future()
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: "Future[Any]") -> Any:
        answer, cautions = out.result()
        if isinstance(answer, InputError):
            raise answer
        for caution in cautions:
            warn(caution)
        return answer

    def close(self) -> None:
        self._connection.close()


def _run(func: Callable[[], Any]) -> tuple[Any, list[str]]:
    with gathered_warnings() as cautions:
        try:
            return func(), cautions
        except InputError as error:  # Raised, it would come back wrapped in a traceback.
            return error, cautions
