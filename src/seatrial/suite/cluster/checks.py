"""Each check as a Ray task, started as soon as the checks that it refers to have finished."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import ray

from seatrial.core.errors import BAD_INPUT, OUR_FAULT
from seatrial.core.files import remove, temporary_name
from seatrial.core.progress import report_progress
from seatrial.suite.cache import forget_environment, source_digests
from seatrial.suite.cluster.connection import ATTEMPTS, connected
from seatrial.suite.isolation import CheckError
from seatrial.suite.job import Ending, Job, carry_out

_POLL_SECONDS = 0.5


@contextmanager
def on_ray(address: str | None, folder: Path, checks: int) -> Iterator["Cluster"]:
    """`folder` is where the checks write, which every node must see."""
    report_progress("connecting to Ray", 0)
    with connected(address):
        cluster = Cluster(temporary_name(folder / "beacon"), checks)
        cluster.beacon.touch()
        try:
            yield cluster
        finally:
            for task in cluster.tasks:
                ray.cancel(task, force=True)
            remove(cluster.beacon)


class Cluster:
    capacity = sys.maxsize

    def __init__(self, beacon: Path, checks: int):
        self.beacon, self.checks, self.done = beacon, checks, 0
        self.tasks: dict[ray.ObjectRef[Ending], str] = {}

    def start(self, job: Job) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = int(job.wants_gpu and any(node.get("GPU", 0) >= 1 for node in nodes))
        largest = max(int(node.get("CPU", 0)) for node in nodes if node.get("GPU", 0) >= gpus)
        # A task that no node can hold would wait for ever.
        share = job.values.get("jobs") or sum(int(node.get("CPU", 0)) for node in nodes) // self.checks
        cores = max(1, min(int(share), largest))
        job = replace(job, values={**job.values, "jobs": cores})
        task = ray.remote(_on_a_node).options(num_cpus=cores, num_gpus=gpus, max_retries=ATTEMPTS - 1, name=job.id)
        # A check that holds a GPU keeps its runs there.
        self.tasks[task.remote(job, self.beacon, source_digests("seatrial"), not gpus)] = job.id

    def next_ending(self) -> tuple[str, Ending]:
        report_progress("checks on Ray", self.done, self.checks)
        while not (ready := ray.wait(list(self.tasks), timeout=_POLL_SECONDS)[0]):
            pass  # Short waits let Ctrl-C through.
        self.done += 1
        check_id = self.tasks.pop(ready[0])
        try:
            return check_id, ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            advice = "Install the same seatrial, extras and plug-ins on every node."
            return check_id, CheckError(f"The check could not run on its node. {advice}\n{error}", OUR_FAULT)
        except ray.exceptions.RayError as error:
            return check_id, CheckError(f"Ray lost the check's worker {ATTEMPTS} times.\n{error}", OUR_FAULT)


def _on_a_node(job: Job, beacon: Path, source: list[str | None], spreads: bool) -> Ending:
    node = f"The node {ray.util.get_node_ip_address()}"
    if not (beacon.exists() and job.cwd.exists()):
        return CheckError(
            f"{node} does not see {beacon.parent if job.cwd.exists() else job.cwd}.\n"
            "Put the suite, its inputs and --out on storage that every node has at the same path.",
            BAD_INPUT,
        )
    forget_environment()
    if source_digests("seatrial") != source:
        return CheckError(f"{node} has another version of seatrial.\nInstall the same one on every node.", BAD_INPUT)
    return carry_out(job, ray.get_runtime_context().gcs_address if spreads else None)
