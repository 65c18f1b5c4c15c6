"""`seatrial chamfer`: how far one point set lies from another, and which points carry the distance."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from seatrial.commands.contract import Command
from seatrial.commands.neighbours import SearchOptions
from seatrial.commands.options import PointOptions, Positional
from seatrial.core.arguments import named_as_files
from seatrial.core.errors import clipped, warn
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Result
from seatrial.data.chamfer.meanings import METRICS, TABLES

_CELLS_A_READ = 1 << 18
_MEMORY_MB = 256
_DRIFT_ONLY = ("tolerance", "max_rows")
_DISTANCE_ONLY = ("eps", "exact", "symmetric", "squared", "sketch", "stream", "memory_mb", "missing")


class ChamferOptions(SearchOptions, PointOptions):
    """Sums, over the rows of A, the distance to the nearest row of B. With --drift, tests whether they differ."""

    a: Annotated[Path, Positional]
    """The points to measure from, one a row."""
    b: Annotated[Path, Positional]
    """The points among which their neighbours are sought."""
    drift: bool = False
    """Test whether the batch A comes from the source of the reference B. Tables may have text columns and gaps."""
    tolerance: float = Field(default=0.4, gt=0, lt=1)
    """With --drift, the effect size that must not be missed. With too few rows for that, p_value is undefined."""
    max_rows: int = Field(default=10_000, ge=100, le=50_000)
    """With --drift, how many rows to draw from a file that has more."""
    metric: str = "l2"
    """The distance between two rows: l1 (manhattan), l2 (euclidean), one between such as l1.5, or angular (radians)."""
    eps: float = Field(default=0.01, gt=0, lt=1)
    """The relative error to stay within, 95 times in 100."""
    exact: bool = False
    """Find every row's neighbour, instead of estimating."""
    symmetric: bool = False
    """Add the distance from B to A."""
    squared: bool = False
    """Square each row's distance before summing."""
    sketch: Literal["gaussian", "toeplitz", "stable"] | None = None
    """Estimate through this sketch (default: whichever path is quickest)."""
    stream: bool = False
    """Read the files in blocks, several times over, for sets larger than memory."""
    memory_mb: float = Field(default=_MEMORY_MB, gt=0)
    """About how many megabytes to work in when streaming, beside the program itself."""
    top: int = Field(default=10, ge=1)
    """How many of the farthest rows to list."""

    @field_validator("metric")
    @classmethod
    def _is_known(cls, name: str) -> str:
        name = {"manhattan": "l1", "euclidean": "l2"}.get(name.lower(), name)
        # The method's own parser loads NumPy, which validating a suite must not.
        if not re.fullmatch(r"angular|l(1(\.\d+)?|2(\.0+)?)", name.lower()):
            raise ValueError(
                f'unknown metric "{clipped(name)}". Choose l1, l2, one between them such as l1.5, or angular '
                "(which ranks as cosine does)."
            )
        return name.lower()

    @classmethod
    def unfit_defaults(cls, own: Mapping[str, Any], defaults: Mapping[str, Any]) -> set[str]:
        other_mode = _DISTANCE_ONLY if {**defaults, **own}.get("drift") else _DRIFT_ONLY
        return {*other_mode, *super().unfit_defaults(own, defaults)}

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        others = _DISTANCE_ONLY if self.drift else _DRIFT_ONLY
        if given := self._changed(*others):
            flag = f"--{given[0].replace('_', '-')}"
            raise ValueError(f"{flag} has no effect {'with' if self.drift else 'without'} --drift. Leave it out.")
        self._require_the_cpu_for("drift", "stream", "sketch")
        if self.drift and self.metric not in ("l2", "angular"):
            raise ValueError(f"--drift takes the metric l2 or angular, found {self.metric}.")
        return self


def run(options: ChamferOptions) -> Result:
    return _test_drift(options) if options.drift else _measure(options)


def _test_drift(options: ChamferOptions) -> Result:
    from seatrial.data.chamfer import drift_test
    from seatrial.io.drift_samples import read_samples

    batch, reference = read_samples(options.a, options.b, options.point_format())
    with named_as_files(batch=shown(options.a), reference=shown(options.b)):
        drift = drift_test(batch, reference, **options.named("metric", "tolerance", "max_rows", "seed"))
    return drift.report(top=options.top, names=(options.a.name, options.b.name))


def _measure(options: ChamferOptions) -> Result:
    from seatrial.data.chamfer import chamfer, chamfer_stream
    from seatrial.io.points import read_point_sets, stream_point_sets, write_neighbours

    if options.memory_mb != _MEMORY_MB and not options.stream:
        warn("--memory-mb has no effect without --stream.")
    how = options.named("metric", "eps", "exact", "symmetric", "squared", "sketch", "seed", "jobs")
    sets: Any = (stream_point_sets if options.stream else read_point_sets)(
        [options.a, options.b], options.point_format()
    )
    with named_as_files(points=sets[0], reference=sets[1]):
        if options.stream:
            a, b = (partial(each.blocks, max(1, _CELLS_A_READ // each.width)) for each in sets)
            distance = chamfer_stream(a, b, memory_mb=options.memory_mb, **how)
        else:
            distance = chamfer(
                sets[0].values, sets[1].values, point_per="row", **how, **options.named("device", "kernel")
            )
    gaps = [each.gaps for each in sets]
    result = distance.report(top=options.top, names=(options.a.name, options.b.name), gaps=gaps)
    if any(way and len(way.rows) < way.count for way in (distance.forward, distance.backward)):
        return result
    return result.replace(
        artifacts={"neighbours": Artifact("neighbours.npz", partial(write_neighbours, distance, gaps))}
    )


def demo(folder: Path, seed: int) -> ChamferOptions:
    import numpy as np

    from seatrial.datasets import make_drifted_embeddings

    for name, points in zip(("production", "training"), make_drifted_embeddings(seed), strict=True):
        np.save(folder / f"{name}.npy", points)
    return ChamferOptions(a=folder / "production.npy", b=folder / "training.npy")


COMMAND = Command(
    options=ChamferOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={"neighbours": "If every row was solved: each row's neighbour and distance, as arrays in an NPZ file."},
    imports=("seatrial.io.points", "seatrial.data.chamfer.distance", "seatrial.data.chamfer.report"),
    comparable_on=("metric", "symmetric", "squared", "drop", "drift"),
    sample_figures={"mean": ("a", "expected_mean")},
    budget="give A more rows; for a distance that was estimated, lower `eps` or set `exact`",
    demo=demo,
)
