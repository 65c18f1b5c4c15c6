"""The two ways in: sets in memory, and sets read in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_matrix, by_name
from seatrial.core.checks import require_choice, require_positive
from seatrial.core.errors import InputError, listing
from seatrial.core.estimate import Estimate
from seatrial.core.parallel import thread_map, worker_count
from seatrial.core.points import PointPer, by_rows
from seatrial.data.chamfer.cells import Sketch
from seatrial.data.chamfer.metric import Norm
from seatrial.data.chamfer.result import Chamfer, Direction
from seatrial.data.chamfer.sampling import Sampler, solve_all
from seatrial.data.chamfer.search import Search, Settings, exact_is_cheaper, probed_search
from seatrial.data.chamfer.stream import Blocks, Stream, strata
from seatrial.engines.neighbours import Kernel, choose_backend

PointSet = TypeVar("PointSet")
_ALPHA = 0.05


def chamfer(
    points: ArrayLike,
    reference: ArrayLike,
    *,
    metric: str = "l2",
    eps: float = 0.01,
    exact: bool = False,
    symmetric: bool = False,
    squared: bool = False,
    sketch: Sketch | None = None,
    point_per: PointPer | None = None,
    device: Any = None,
    kernel: Kernel | None = None,
    seed: int = 0,
    jobs: int | None = None,
) -> Chamfer:
    """The sum, over the rows of `points` (n, d), of the distance to the nearest row of `reference` (m, d).

    The answer is within a share `eps` of the truth 95 times in 100, for any data. It is exact if you ask for that,
    or if that is as quick. Data frames with the same column names are paired by name.

    Args:
        points: The rows to measure from: an array, a data frame or a tensor.
        reference: The rows among which their neighbours are sought.
        metric: "l1" (or "manhattan"), "l2" (or "euclidean"), one between such as "l1.5", or "angular" (in radians).
        eps: The relative error to stay within.
        exact: Find every row's neighbour, instead of estimating.
        symmetric: Add the distance from `reference` to `points`.
        squared: Square each row's distance before summing.
        sketch: Estimate through this sketch, whatever path would be quickest: "gaussian", "toeplitz" (the fast
            Johnson-Lindenstrauss transform) or "stable" (the lopsided embedding of lp in l1).
        point_per: "row", or "column" for sets saved as d x N. If it is not given, sets that short and wide are refused.
        device: Where to compute, such as "cuda" (default: where the tensors are). A `sketch` runs on the CPU only.
        kernel: "torch", or "triton" on CUDA. By default a CPU runs compiled code, and other devices torch.
        seed: Decides which rows are sampled.
        jobs: How many threads to use (default: all cores). The result does not depend on it.

    >>> result = chamfer([[0, 0], [3, 4]], [[0, 0], [0, -1]])
    >>> result.distance.value, result.mean.value, result.distance.interval
    (5.0, 2.5, 'exact')
    >>> result.forward.neighbours.tolist()
    [0, 0]
    """
    norm = Norm.named(metric, squared)
    settings = _settings(norm, eps, sketch, seed, jobs)
    check: Callable[..., Any] = as_matrix
    prepare: Callable[..., Any] = norm.prepared
    search: Callable[[Any, Any], Search] = partial(probed_search, settings=settings)
    threads = 1
    if backend := choose_backend(device, kernel, *(() if sketch else (points, reference))):
        if sketch:
            raise InputError(
                f"{argument('sketch')} is for the compiled CPU code.\n"
                f"Leave it out, or leave out {argument('device')} and {argument('kernel')}."
            )
        from seatrial.data.chamfer.on_device import DeviceSearch, checked, prepared

        check, prepare = checked, partial(prepared, norm=norm, backend=backend)
        search = partial(DeviceSearch, p=norm.p, backend=backend, rng=settings.rng)
    elif getattr(points, "nbytes", 0) > 1 << 22:
        threads = settings.jobs
    names = "points", "reference"
    given = points, reference if point_per == "column" else _in_column_order(reference, points)
    matrices = thread_map(lambda named: check(*named), list(zip(given, names, strict=True)), jobs=threads)
    if point_per is None and _column_names(points):
        point_per = "row"
    sets = by_rows(dict(zip(names, matrices, strict=True)), point_per)
    first, second = thread_map(lambda named: prepare(*named), list(zip(sets, names, strict=True)), jobs=threads)
    _require_same_columns(first.shape[1], second.shape[1])
    result = _measure(first, second, lambda a, b: [search(a, b)], norm, settings, eps, exact, symmetric)
    return replace(result, clouds=(sets[0], sets[1]))


def chamfer_stream(
    points: Blocks,
    reference: Blocks,
    *,
    memory_mb: float = 256,
    metric: str = "l2",
    eps: float = 0.01,
    exact: bool = False,
    symmetric: bool = False,
    squared: bool = False,
    sketch: Sketch | None = None,
    seed: int = 0,
    jobs: int | None = None,
) -> Chamfer:
    """`chamfer` for sets larger than memory. Each is a function that yields its rows in blocks, anew at every call.

    It works in about `memory_mb` megabytes. An exact answer takes about 60 more bytes for each row of `points`.
    `reference`, `metric`, `eps`, `exact`, `symmetric`, `squared`, `sketch`, `seed` and `jobs` are as in `chamfer`.

    >>> chamfer_stream(lambda: [[[0, 0]], [[3, 4]]], lambda: [[[0, 0], [0, -1]]]).distance.value
    5.0
    """
    norm = Norm.named(metric, squared)
    settings = _settings(norm, eps, sketch, seed, jobs)
    require_positive(memory_mb=memory_mb)
    first, second = Stream(points, "points", norm), Stream(reference, "reference", norm)
    _require_same_columns(first.columns, second.columns)
    memory = int(memory_mb * 2**20)
    return _measure(first, second, lambda a, b: strata(a, b, settings, memory), norm, settings, eps, exact, symmetric)


def _settings(norm: Norm, eps: float, sketch: Sketch | None, seed: int, jobs: int | None) -> Settings:
    require_positive(1, eps=eps)
    require_choice((None, *get_args(Sketch)), sketch=sketch)
    return Settings(norm.p, sketch, np.random.default_rng(seed), worker_count(jobs))


def _column_names(frame: Any) -> list[str]:
    names = list(getattr(frame, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def _in_column_order(frame: Any, model: Any) -> Any:
    """Data frames with named columns are paired by name, as files are."""
    names, wanted = _column_names(frame), _column_names(model)
    if not (names and wanted) or names == wanted or len(names) == len(wanted) == 1:
        return by_name(frame, getattr(model, "columns", ()))
    if sorted(names) != sorted(wanted) or len(set(names)) < len(names):
        raise InputError(
            f"The columns differ: points has {listing(wanted, 6)}, and reference has {listing(names, 6)}.\n"
            "Rename them, or pass arrays to pair the columns by position."
        )
    return frame[wanted]


def _require_same_columns(first: int, second: int) -> None:
    if first != second:
        raise InputError(f"points has {first} columns and reference has {second}.\nGive both sets the same columns.")


def _measure(
    first: PointSet,
    second: PointSet,
    searcher: Callable[[PointSet, PointSet], Sequence[Search]],
    norm: Norm,
    settings: Settings,
    eps: float,
    exact: bool,
    symmetric: bool,
) -> Chamfer:
    def measured(search: Search, alpha: float) -> Direction:
        if exact or (not settings.sketch and exact_is_cheaper(search, eps)):
            return solve_all(search, norm)
        return Sampler(search, norm, eps, alpha, settings.rng).run()

    def one_way(searches: Sequence[Search]) -> Direction:
        # The parts share the risk, so that any sum of their intervals holds 95 times in 100.
        alpha = _ALPHA / len(searches) / (2 if symmetric else 1)
        return _joined([measured(search, alpha) for search in searches])

    # A sum that overflows is refused once it is known.
    with np.errstate(over="ignore", invalid="ignore"):
        ways = [one_way(searcher(*pair)) for pair in [(first, second), (second, first)][: 1 + bool(symmetric)]]
    total, mean = _added([way.distance for way in ways]), _added([way.mean for way in ways])
    return Chamfer(total, mean, ways[0], ways[1] if symmetric else None, norm.name, norm.squared, eps)


def _joined(runs: list[Direction]) -> Direction:
    """One direction from those of consecutive runs of its rows."""
    if len(runs) == 1:
        return runs[0]
    starts = np.cumsum([0] + [run.count for run in runs])
    rows = np.concatenate([start + run.rows for start, run in zip(starts, runs, strict=False)])
    neighbours, distances, carried = (
        np.concatenate([getattr(run, name) for run in runs]) for name in ("neighbours", "distances", "carried")
    )
    total, ceiling = _added([run.distance for run in runs]), max(run.ceiling for run in runs)
    return Direction(total, int(starts[-1]), rows, neighbours, distances, carried, ceiling)


def _added(parts: list[Estimate]) -> Estimate:
    value, low, high = (sum(getattr(part, end) for part in parts) for end in ("value", "low", "high"))
    sampled = [part for part in parts if part.interval != "exact"]
    return Estimate(
        value, low, high, "confidence" if sampled else "exact", sum(part.n or 0 for part in sampled or parts)
    )
