"""`seatrial chamfer`: how far one point set lies from another, and which points carry the distance."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, field_validator

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional
from seatrial.commands.point_sets import PointOptions
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.files import shown
from seatrial.core.result import Result

if TYPE_CHECKING:
    from seatrial.core.arrays import FloatArray
    from seatrial.data.chamfer import Chamfer
    from seatrial.io.points import Gaps, PointSet, PointStream

_CELLS_A_READ = 1 << 18
_MEMORY_MB = 256


class ChamferOptions(PointOptions):
    """Sums, over the rows of A, the distance to the nearest row of B."""

    a: Annotated[Path, Positional]
    """The points to measure from, one a row."""
    b: Annotated[Path, Positional]
    """The points among which their neighbours are sought."""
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


def run(options: ChamferOptions) -> Result:
    from seatrial.commands.chamfer.present import present

    if options.memory_mb != _MEMORY_MB and not options.stream:
        warn("--memory-mb has no effect without --stream.")
    return present(options, *_measure(options))


def _measure(options: ChamferOptions) -> "tuple[Chamfer, tuple[FloatArray, FloatArray] | None, list[Gaps]]":
    from seatrial.data.chamfer import chamfer, chamfer_stream
    from seatrial.io.points import read_point_pair, stream_point_pair

    names = ("metric", "eps", "exact", "symmetric", "squared", "sketch", "seed", "jobs")
    how: dict[str, Any] = {name: getattr(options, name) for name in names}
    files = options.a, options.b, options.table_format()
    if options.stream:
        streams = stream_point_pair(*files, drop=options.drop, layout=options.point_format())
        a, b = (partial(each.blocks, max(1, _CELLS_A_READ // each.width)) for each in streams)
        with _files_named(options, streams):
            return chamfer_stream(a, b, memory_mb=options.memory_mb, **how), None, [each.gaps for each in streams]
    sets = read_point_pair(*files, drop=options.drop, layout=options.point_format())
    points, reference = (each.values for each in sets)
    with _files_named(options, sets):
        return chamfer(points, reference, point_per="row", **how), (points, reference), [each.gaps for each in sets]


@contextmanager
def _files_named(options: ChamferOptions, sets: "Sequence[PointSet | PointStream]") -> Iterator[None]:
    """The method knows the sets by its arguments' names, and the user by their files."""
    try:
        yield
    except InputError as error:
        for name, path, each in zip(("points", "reference"), (options.a, options.b), sets, strict=True):
            if place := re.match(rf"{name}, row (\d+)", str(error)):
                row = each.gaps.file_rows(int(place[1]))
                raise InputError(f"{shown(path)}, row {row}{str(error)[place.end() :]}") from error
            if re.match(rf"{name}( is empty| had )", str(error)):
                raise InputError(shown(path) + str(error).removeprefix(name)) from error
        raise


def demo(folder: Path, seed: int) -> ChamferOptions:
    """Embeddings from production beside those of the training set. One in a hundred is about something new."""
    import numpy as np

    rng = np.random.default_rng(seed)
    topics = rng.normal(size=(12, 64)) * np.geomspace(4, 0.3, 64)
    training, production = topics[rng.integers(12, size=(2, 20_000))] + 0.4 * rng.normal(size=(2, 20_000, 64))
    production[rng.choice(20_000, 200, replace=False)] = 2.5 * topics[0] + rng.normal(size=(200, 64))
    np.save(folder / "production.npy", production.astype(np.float32))
    np.save(folder / "training.npy", training.astype(np.float32))
    return ChamferOptions(a=folder / "production.npy", b=folder / "training.npy")


COMMAND = Command(
    options=ChamferOptions,
    run=run,
    metrics={
        "distance": "The sum, over the rows of A, of the distance to the nearest row of B; both ways if symmetric.",
        "mean": "The mean distance to the nearest row; if symmetric, the two directions' means added.",
        "largest": "The largest distance of any one row from the other set: the Hausdorff distance.",
        "a_to_b": "If symmetric: the mean from A to B.",
        "b_to_a": "If symmetric: the mean from B to A.",
    },
    tables={"farthest": "The rows that lie farthest from the other set, and each one's share of the distance."},
    artifacts={"neighbours": "If every row was solved: each row's neighbour and distance, as arrays in an NPZ file."},
    imports=("seatrial.io.points", "seatrial.data.chamfer", "seatrial.commands.chamfer.present"),
    comparable_on=("metric", "symmetric", "squared", "drop"),
    budget="lower `eps`, or set `exact`",
    demo=demo,
)
