"""`seatrial procrustes`: match two clouds that share no labels and no axes."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from seatrial.commands.contract import Command
from seatrial.commands.neighbours import SearchOptions
from seatrial.commands.options import PointOptions, Positional
from seatrial.core.arguments import named_as_files
from seatrial.core.errors import InputError
from seatrial.core.result import Artifact, Result, Table
from seatrial.data.procrustes.meanings import METRICS, TABLES


class ProcrustesOptions(SearchOptions, PointOptions):
    """Finds which row of Y is which row of X, and the rotation and shift that carry X onto Y."""

    x: Annotated[Path, Positional]
    """The cloud to move, one point a row."""
    y: Annotated[Path, Positional]
    """The cloud to move it onto. It may have more rows or fewer, and embeddings may have another width."""
    reflection: bool = True
    """Allow a map that mirrors."""
    scale: bool = False
    """Also fit one factor of scale, for clouds in different units."""
    pairs: Path | None = None
    """A table of rows known to be partners (x_row, y_row, counted from 0), to start from."""
    apply: Path | None = None
    """Map these further points as X is mapped, into applied.npy. Needs --out."""


def run(options: ProcrustesOptions) -> Result:
    from seatrial.data.procrustes import align
    from seatrial.io.points import read_clouds, read_pairs, write_map, write_mapped

    if options.apply and options.out is None:
        raise InputError("--apply has nowhere to write the mapped points.\nGive a folder with --out.")
    stated = options.point_format()
    if options.reflection and not options.apply:  # Another order of the columns is then just another map.
        stated = replace(stated, by_position=True)
    x, y, *further = read_clouds([options.x, options.y, *filter(None, [options.apply])], stated)
    pairs = read_pairs(options.pairs, stated.table, x, y) if options.pairs else None
    with named_as_files(x=x, y=y):
        how = options.named("reflection", "scale", "device", "kernel", "seed", "jobs")
        fit = align(x.values, y.values, pairs=pairs, point_per="row", **how)
    artifacts = {
        "map": Artifact("map.npz", partial(write_map, fit.transform)),
        "aligned": Artifact("aligned.npy", partial(write_mapped, fit.transform, x)),
    }
    for points in further:
        with named_as_files(points=points):
            fit.require_determined(points.values)
        artifacts["applied"] = Artifact("applied.npy", partial(write_mapped, fit.transform, points))
    return fit.report(names=(options.x.name, options.y.name), gaps=(x.gaps, y.gaps)).replace(artifacts=artifacts)


def demo(folder: Path, seed: int) -> ProcrustesOptions:
    import numpy as np

    from seatrial.datasets import make_seashell_scan
    from seatrial.io.results import write_table

    scan, shell = make_seashell_scan(seed)
    np.savetxt(folder / "shell.xyz", shell, fmt="%.6f")
    write_table(Table.of(**dict(zip("xyz", scan.T, strict=True))), folder / "scan.csv")
    return ProcrustesOptions(x=folder / "scan.csv", y=folder / "shell.xyz")


COMMAND = Command(
    options=ProcrustesOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={
        "map": "The rotation, shift and scale, as NumPy arrays: y = scale * x @ rotation + shift.",
        "aligned": "X under the map, in its own row order.",
        "applied": "The points of --apply under the map.",
    },
    imports=("seatrial.io.points", "seatrial.data.procrustes.report"),
    comparable_on=("reflection", "scale", "drop"),
    demo=demo,
)
