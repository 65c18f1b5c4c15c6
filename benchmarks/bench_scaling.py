"""CPU time and peak memory of each torch-free method and of the readers, at a usual size and at ten times it.

All input is generated, so the data folder is not used. One thread. Linux with glibc, for the memory figures.
"""

import ctypes
import gc
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from harness import cpu_timed, print_table, run_parts

from seatrial.core.wording import number

Job = Callable[[], object]
SCRATCH = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Case:
    about: str
    """What grows, with {} for the size."""
    usual: int
    prepare: Callable[[int], Job]
    """Makes the input, which is neither timed nor counted as memory."""
    needs: str = "10, 10"
    """How many times the time, and the memory, that the job itself asks for at ten times the size."""


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=shape)


def clustered(rows: int, width: int, seed: int = 0, clusters: int = 20) -> tuple[np.ndarray, np.ndarray]:
    labels = np.random.default_rng(seed).integers(clusters, size=rows)
    return 3 * normal(clusters, width, seed=99)[labels] + normal(rows, width, seed=seed), labels


def chamfer(rows: int, width: int) -> Job:
    from seatrial.data.chamfer import chamfer

    return partial(chamfer, clustered(rows, width)[0], clustered(rows, width, seed=1)[0], jobs=1)


def chamfer_stream(rows: int) -> Job:
    from seatrial.data.chamfer import chamfer_stream

    a, b = (np.split(clustered(rows, 64, seed)[0], rows // 1000) for seed in (0, 1))
    return partial(chamfer_stream, lambda: a, lambda: b, memory_mb=32, jobs=1)


def procrustes(rows: int, width: int) -> Job:
    from seatrial.data.procrustes import align

    x = np.random.default_rng(0).exponential(size=(rows, width)) * np.linspace(1, 3, width)
    y = np.random.default_rng(1).permutation(x @ np.linalg.qr(normal(width, width)).Q + 0.01 * normal(rows, width))
    return partial(align, x, y, jobs=1)


def fair_centers(rows: int, k: int) -> Job:
    from seatrial.data.fair_centers import FairCenters

    points, labels = clustered(rows, 8)
    return partial(FairCenters(k).fit, points, groups=labels % 4)


def graph(rows: int, columns: int) -> Job:
    from seatrial.data.graph import GraphRecovery

    chain = normal(rows, columns)
    for column in range(1, columns):
        chain[:, column] += 0.5 * chain[:, column - 1]
    return partial(GraphRecovery(n_jobs=1).fit, chain)


def lipschitz(layers: int, width: int, evaluations: int) -> Job:
    from seatrial.models.lipschitz import lipschitz_bound

    return partial(lipschitz_bound, list(normal(layers, width, width) / np.sqrt(width)), evaluations=evaluations)


def margin(rows: int, columns: int) -> Job:
    from seatrial.models.margin import descend, max_margin

    features = normal(rows, columns)
    labels = features @ normal(columns, seed=1) > 0
    return lambda: descend(max_margin(features, labels), steps=1000)


def shap(rows: int, explained: int) -> Job:
    from sklearn.ensemble import RandomForestClassifier

    from seatrial.models.shap import audit

    data = normal(rows, 10)
    target = data @ np.linspace(0, 1, 10) + normal(rows, seed=1) > 0
    forest = RandomForestClassifier(20, max_depth=6)
    return partial(audit, forest, data, target, rows=explained, models=2, jobs=1)


def fare(images: int) -> Job:
    from seatrial.models.fare import Detector

    pixels = list(np.random.default_rng(0).integers(256, size=(2 * images, 64, 64, 3), dtype=np.uint8))
    return lambda: Detector(n_jobs=1).fit(pixels[:images]).verify(pixels[images:])


def sentences(count: int) -> list[str]:
    words = np.random.default_rng(0).zipf(1.3, size=(count, 20)) % 5000
    return [" ".join(f"w{word}" for word in row) for row in words]


def routing(queries: int) -> Job:
    from seatrial.federated.routing import Router

    model, client, quality = (np.random.default_rng(most).integers(most, size=queries) for most in (5, 4, 2))
    log = pd.DataFrame({"query": sentences(queries), "model": model.astype(str), "client": client.astype(str)})
    return partial(Router().fit, log.assign(quality=quality, cost=1.0 + model))


def multiview(rows: int) -> Job:
    from seatrial.federated.multiview import MultiviewClustering

    views = {f"view {seed}": clustered(rows, 12, seed, clusters=6)[0] for seed in (0, 1)}
    return partial(MultiviewClustering(6).fit, views)


def expected_harm(records: int) -> Job:
    from seatrial.llm.expected_harm import expected_harm, inverse_calibration

    severity, cost, refused = (np.random.default_rng(most).integers(most, size=records) for most in (5, 6, 2))
    columns = (1 + severity, cost, refused)
    return lambda: (expected_harm(*columns), inverse_calibration(*columns))


def fpo_log(rounds: int) -> Job:
    from seatrial.llm.fpo import detect_collapse

    steps = np.arange(rounds).repeat(20)
    return partial(detect_collapse, steps, np.sin(3 * steps / rounds) + normal(len(steps)))


def fpo_simulation(rounds: int) -> Job:
    from seatrial.llm.fpo import simulate

    return partial(simulate, "best-of-n", rounds=rounds)


def confirmation_bias(episodes: int) -> Job:
    from seatrial.llm.confirmation_bias import ReferencePlayer, measure

    return lambda: measure(ReferencePlayer("obedient"), episodes=episodes)


def csv_pair(rows: int, columns: int) -> Job:
    from seatrial.io.points import PointFormat, read_point_sets

    paths = [Path(SCRATCH.name, f"{name}.csv") for name in "ab"]
    for path in paths:
        header = ",".join(f"{path.stem}{column}" for column in range(columns))
        np.savetxt(path, normal(rows, columns), "%.5f", ",", header=header, comments="")
    return partial(read_point_sets, paths, PointFormat(by_position=True))


def policy(records: int) -> Job:
    from seatrial.io.conversations import read_policy
    from seatrial.io.records import write_records

    path = Path(SCRATCH.name, "policy.jsonl")
    write_records(path, ({"prompt": text, "expect": "answer"} for text in sentences(records)))
    return partial(read_policy, path)


def long_scores(metrics: int) -> Job:
    from seatrial.io.scores import read_scores
    from seatrial.io.tables import TableFormat

    path, rows = Path(SCRATCH.name, "scores.csv"), np.arange(200 * metrics)
    pd.DataFrame({"metric": rows // 200, "id": rows % 200, "value": normal(len(rows))}).to_csv(path, index=False)
    return partial(read_scores, path, TableFormat())


CASES = {
    "chamfer": [
        Case("{} rows a set, 3 columns", 50_000, partial(chamfer, width=3), "12, 10"),
        Case("{} rows a set, 64 columns", 20_000, partial(chamfer, width=64), "12, 10"),
        Case("{} rows a set, streamed in 32 MB", 20_000, chamfer_stream, "10, 1"),
    ],
    "procrustes": [
        Case("{} rows, 3 columns", 5_000, partial(procrustes, width=3), "13, 10"),
        Case("{} rows, 32 columns", 2_000, partial(procrustes, width=32), "100, 10"),
    ],
    "fair-centers": [
        Case("{} rows, 20 centers", 10_000, partial(fair_centers, k=20)),
        Case("{} centers, 10,000 rows", 20, partial(fair_centers, 10_000), "10, 1"),
    ],
    "graph": [
        Case("{} rows, 100 columns", 5_000, partial(graph, columns=100)),
        Case("{} columns, 2,000 rows", 200, partial(graph, 2_000), "100, 100"),
    ],
    "lipschitz": [
        Case("{} layers of 64, 100 evaluations", 8, partial(lipschitz, width=64, evaluations=100), "11, 11"),
        Case("4 layers of {}, one sweep", 128, partial(lipschitz, 4, evaluations=0), "1,000, 100"),
    ],
    "margin": [
        Case("{} rows, 30 columns", 5_000, partial(margin, columns=30)),
        Case("{} columns, 2,000 rows", 50, partial(margin, 2_000), "100, 10"),
    ],
    "shap": [
        Case("{} training rows, 10 explained", 2_000, partial(shap, explained=10), "13, 10"),
        Case("{} explained rows", 10, partial(shap, 2_000)),
    ],
    "fare": [Case("{} images enrolled, as many verified", 300, fare)],
    "routing": [Case("{} queries", 5_000, routing)],
    "multiview": [Case("{} rows in each of 2 views", 2_000, multiview)],
    "expected-harm": [Case("{} records", 20_000, expected_harm)],
    "fpo": [
        Case("a log of {} rounds", 1_000, fpo_log),
        Case("{} simulated rounds", 300, fpo_simulation, "10, 1"),
    ],
    "confirmation-bias": [Case("{} episodes of a reference player", 16, confirmation_bias)],
    "readers": [
        Case("two CSV files of {} rows, 16 columns", 20_000, partial(csv_pair, columns=16)),
        Case("two CSV files of {} columns, 100 rows", 300, partial(csv_pair, 100)),
        Case("a policy of {} records", 5_000, policy),
        Case("a table of {} metrics, 200 items each", 200, long_scores),
    ],
}


def _status_megabytes(key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measured(job: Job) -> tuple[float, float]:
    """CPU seconds, and the most resident megabytes that the job adds to the process."""
    gc.collect()
    # Memory that was freed but kept would be used again unseen.
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak back to the present size.
    before = _status_megabytes("VmRSS")
    seconds, _ = cpu_timed(job)
    return seconds, _status_megabytes("VmHWM") - before


def row_of(case: Case) -> list[str]:
    figures = []
    for size in (case.usual, 10 * case.usual):
        job = case.prepare(size)
        cpu_timed(job)  # Imports and compiles. A larger input may reach other kernels.
        figures.append(measured(job))
    (seconds, memory), (more_seconds, more_memory) = figures
    growth = f"{number(more_seconds / seconds, 2)}, {number(more_memory / memory, 2) if memory >= 1 else '-'}"
    times = f"{number(seconds, 2)} → {number(more_seconds, 3)}"
    return [case.about.format(f"**{case.usual:,}**"), times, f"{memory:.0f} → {more_memory:.0f}", growth, case.needs]


def part(cases: list[Case], _: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        print_table(["Usual size", "CPU s", "Peak MB", "Growth", "The job needs"], [row_of(case) for case in cases])


if __name__ == "__main__":
    run_parts(__doc__, {name: partial(part, cases) for name, cases in CASES.items()})
