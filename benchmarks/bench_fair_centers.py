"""Fair centers against brute force, an exact integer program and plain farthest-first.

The data folder holds tabular/german_credit.csv and tabular/adult_income.csv. Times are CPU seconds on one thread.
"""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import cpu_timed, print_table, run_parts
from numba import njit
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from seatrial.core.errors import InputError
from seatrial.data.fair_centers import FairCenters


def load(data: Path, name: str, columns: list[str]):
    table = pd.read_csv(data / "tabular" / f"{name}.csv").drop(columns="default", errors="ignore")
    points = np.ascontiguousarray(table.select_dtypes("number"), dtype=float)
    # Loading the compiled kernels is no part of any timing.
    FairCenters(3).fit(points[:200], groups=table[columns][:200])
    return points, table[columns]


def in_stream(estimator: FairCenters, points, groups, clients=None, size: int = 50_000) -> FairCenters:
    return estimator.fit_stream(
        lambda: ((points[at : at + size], groups[at : at + size]) for at in range(0, len(points), size)),
        clients=None if clients is None else lambda: [clients],
    )


def tiny(_: Path) -> None:
    """Cases with ties, copies, separate clients and overlapping groups, against every k-subset."""
    modes = {"bare": (0, False), "default": (1, False), "bare stream": (0, True), "stream": (1, True)}
    found, impossible = {mode: [] for mode in modes}, 0
    wrong = dict.fromkeys(modes, 0)
    for seed in range(1000):
        rng = np.random.default_rng([1, seed])
        cloud = rng.normal(size=(30, 2)).round(rng.choice([0, 6]))
        points, clients = cloud[: rng.integers(3, 11)], cloud[10:] if seed % 2 else None
        groups, k = rng.integers(3, size=(len(points), rng.integers(1, 3))), rng.integers(min(5, len(points))) + 1
        lows = {(at, label): rng.choice([0, 0, 1]) for at, labels in enumerate(groups.T) for label in set(labels)}
        bounds = {group: (low, low + rng.integers(4)) for group, low in lows.items()}
        table = cdist(points if clients is None else clients, points)
        fair = {
            rows: table[:, rows].min(axis=1).max()
            for rows in itertools.combinations(range(len(points)), k)
            if all(low <= (groups[rows, at] == label).sum() <= high for (at, label), (low, high) in bounds.items())
        }
        impossible += not fair
        for mode, (effort, stream) in modes.items():
            fit = FairCenters(k, bounds=bounds, scale=False, effort=effort)
            try:
                in_stream(fit, points, groups, clients, 4) if stream else fit.fit(
                    points, groups=groups, clients=clients
                )
            except InputError:
                wrong[mode] += bool(fair)
                continue
            radius, best = fair.get(tuple(fit.center_indices_), np.inf), min(fair.values(), default=np.inf)
            chain = [fit.lower_bound_, best, radius, fit.radius_, (3.3 if stream else 3) * fit.lower_bound_]
            wrong[mode] += any(left > right * (1 + 1e-9) for left, right in itertools.pairwise(chain))
            found[mode].append((radius <= best * (1 + 1e-9), radius / fit.lower_bound_ if radius else 1.0))
    print(f"1,000 cases, {impossible} of them impossible")
    print_table(
        ["mode", "violations", "share at the optimum", "worst radius / bound"],
        [[mode, wrong[mode], np.mean(each, axis=0)[0], np.max(each, axis=0)[1]] for mode, each in found.items()],
    )


def exact_radius(points, labels, quotas: pd.DataFrame, start: FairCenters) -> float:
    """Bisect the distances with a set-cover integer program (HiGHS), within the bare approximation's bracket.

    It starts from a few clients and adds those that a solution leaves out, as exact p-center codes do. With every
    client in the program from the start, HiGHS is slower.
    """
    table, k = cdist(points, points), start.n_clusters
    members = np.array([labels == group for group in quotas["group"]])
    rules = [LinearConstraint(members, quotas["least"], quotas["most"]), LinearConstraint(np.ones(len(points)), k, k)]
    clients = list(start.center_indices_)

    def radius_within(limit: float) -> float | None:
        while True:
            cover = LinearConstraint(csr_array(table[clients] <= limit), 1)
            answer = milp(np.zeros(len(points)), constraints=[cover, *rules], integrality=1, bounds=Bounds(0, 1))
            if answer.x is None:
                return None
            nearest = table[:, answer.x > 0.5].min(axis=1)
            if nearest.max() <= limit:
                return nearest.max()
            clients.extend(row for row in np.argsort(-nearest)[:k] if nearest[row] > limit)

    radii = np.unique(table[(table >= start.lower_bound_ * (1 - 1e-9)) & (table <= start.radius_ * (1 + 1e-9))])
    failed, passed = -1, len(radii) - 1
    while passed - failed > 1:
        middle = (failed + passed) // 2
        radius = radius_within(radii[middle])
        failed, passed = (middle, passed) if radius is None else (failed, np.searchsorted(radii, radius))
    return float(radii[passed])


def german(data: Path) -> None:
    points, groups = load(data, "german_credit", ["personal_status"])
    runs = [cpu_timed(partial(FairCenters(10, random_state=seed).fit, points, groups=groups)) for seed in range(5)]
    ours = float(np.median([seconds for seconds, _ in runs]))
    worst = max(fit.radius_ for _, fit in runs), min(fit.lower_bound_ for _, fit in runs)
    rows = [["seatrial (worst of 5 seeds, median time)", *worst, ours, 1.0]]
    start, scaled = FairCenters(10, effort=0).fit(points, groups=groups), points / points.std(axis=0)
    seconds, radius = cpu_timed(partial(exact_radius, scaled, groups.iloc[:, 0], start.groups_, start))
    rows.append(["MILP", radius, radius, seconds, seconds / ours])
    print_table(["method", "radius", "lower bound", "seconds", "times seatrial's"], rows)


def real(data: Path) -> None:
    rows = []
    for name, columns, k in (
        ("german_credit", ["personal_status"], 10),
        ("adult_income", ["race"], 10),
        ("adult_income", ["race", "sex"], 20),
        ("adult_income", ["race"], 50),
    ):
        points, groups = load(data, name, columns)
        bare_seconds, bare = cpu_timed(partial(FairCenters(k, effort=0, n_init=1).fit, points, groups=groups))
        seconds, fit = cpu_timed(partial(FairCenters(k).fit, points, groups=groups))
        stream, gap = in_stream(FairCenters(k), points, groups), f"{fit.radius_ / fit.lower_bound_ - 1:.1%}"
        row = [f"{name}, {' and '.join(columns)}, k = {k}", bare.radius_, bare_seconds, fit.radius_, fit.lower_bound_]
        rows.append([*row, gap, seconds, fit.price_of_fairness_.value, stream.radius_, stream.points_held_])
    print_table(["set-up", "bare", "seconds", "radius", "bound", "gap", "seconds", "price", "stream", "held"], rows)


def farthest_first_numpy(points, k: int) -> float:
    norms, nearest, row = np.einsum("ij,ij->i", points, points), np.full(len(points), np.inf), 0
    for _ in range(k):
        keys = points @ (-2 * points[row])
        keys += norms
        keys += norms[row]
        row = np.minimum(nearest, keys, out=nearest).argmax()
    return float(np.sqrt(nearest[row]))


@njit(fastmath=True)
def farthest_first_compiled(points, k: int) -> float:
    nearest, row = np.full(len(points), 1e300), 0
    for _ in range(k):
        center, greatest = points[row].copy(), -1.0
        for other in range(len(points)):
            key = 0.0
            for axis in range(len(center)):
                key += (points[other, axis] - center[axis]) ** 2
            nearest[other] = min(nearest[other], key)
            if nearest[other] > greatest:
                row, greatest = other, nearest[other]
    return np.sqrt(greatest)


def million_rows():
    rng = np.random.default_rng(0)
    points, groups = rng.normal(size=(1_000_000, 8)), rng.choice(5, 1_000_000, p=[0.5, 0.25, 0.15, 0.07, 0.03])
    FairCenters(3).fit(points[:200], groups=groups[:200])
    return points, groups


def million(_: Path) -> None:
    """Our time includes checking and scaling the input, labelling every row and the unconstrained answer."""
    points, groups = million_rows()
    plain = {
        "farthest-first, NumPy": cpu_timed(partial(farthest_first_numpy, points, 50), 3),
        "farthest-first, compiled": cpu_timed(partial(farthest_first_compiled, points, 50), 4),
    }
    fastest = min(seconds for seconds, _ in plain.values())
    rows = [[name, radius, "", seconds, seconds / fastest, ""] for name, (seconds, radius) in plain.items()]
    for name, (seconds, fit) in {
        "one bare start": cpu_timed(partial(FairCenters(50, effort=0, n_init=1).fit, points, groups=groups), 3),
        "stream": cpu_timed(partial(in_stream, FairCenters(50), points, groups)),
    }.items():
        rows.append([name, fit.radius_, fit.lower_bound_, seconds, seconds / fastest, getattr(fit, "points_held_", "")])
    print_table(["method", "radius", "bound", "seconds", "times the fastest plain", "held"], rows)


def million_polished(_: Path) -> None:
    points, groups = million_rows()
    seconds, fit = cpu_timed(partial(FairCenters(50).fit, points, groups=groups))
    print_table(["radius", "bound", "seconds"], [[fit.radius_, fit.lower_bound_, seconds]])


if __name__ == "__main__":
    parts = {"tiny": tiny, "german": german, "real": real, "million": million, "million-polished": million_polished}
    run_parts(__doc__, parts)
