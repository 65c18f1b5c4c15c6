"""`seatrial procrustes`: match two clouds that share no labels and no axes."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional
from seatrial.commands.point_sets import PointOptions
from seatrial.core.errors import InputError
from seatrial.core.estimate import SHARE
from seatrial.core.files import shown
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import count, number

if TYPE_CHECKING:
    from seatrial.core.arrays import FloatArray
    from seatrial.data.procrustes import Alignment
    from seatrial.io.points import PointSet

MAP_FORMAT = "seatrial.map/1"
_DOUBTS = {
    "unclear": "No trustworthy match was found",
    "symmetric": "The shape is symmetric, so several matchings fit equally well",
    "few_rows": "There are too few rows to tell a match from chance",
    "misfit": "The clouds repeat themselves, and may be laid on each other wrongly",
    "contradicted": "The clouds and the known pairs disagree",
}


class ProcrustesOptions(PointOptions):
    """Finds which row of Y is which row of X, and the turn and shift that carry X onto Y."""

    x: Annotated[Path, Positional]
    """The cloud to move, one point a row."""
    y: Annotated[Path, Positional]
    """The cloud to move it onto. It may have more rows or fewer."""
    reflection: bool = True
    """Allow a map that mirrors."""
    scale: bool = False
    """Also fit one factor of scale, for clouds in different units."""
    pairs: Path | None = None
    """A table of rows known to be partners (x_row, y_row, counted from 0), to start from."""
    apply: Path | None = None
    """Map these further points as X is mapped, into applied.npy. Needs --out."""


def run(options: ProcrustesOptions) -> Result:
    import numpy as np

    from seatrial.commands.procrustes.figures import figures
    from seatrial.data.procrustes import align
    from seatrial.data.procrustes.clouds import checked_cloud
    from seatrial.io.points import read_point_sets

    if options.apply and options.out is None:
        raise InputError("--apply has nowhere to write the mapped points.\nGive a folder with --out.")
    paths = [options.x, options.y, *filter(None, [options.apply])]
    layout = options.point_format()
    if options.reflection and not options.apply:  # Another order of the columns is then just another map.
        layout = replace(layout, by_position=True)
    ours, theirs, *further = read_point_sets(paths, options.table_format(), drop=options.drop, layout=layout)
    x, y = ours.values, theirs.values
    fit = align(
        checked_cloud(x, shown(options.x)),
        checked_cloud(y, shown(options.y)),
        reflection=options.reflection,
        scale=options.scale,
        pairs=_read_pairs(options.pairs, options, ours, theirs) if options.pairs else None,
        point_per="row",
        seed=options.seed,
        jobs=options.jobs,
    )
    rows, transform = np.flatnonzero(fit.matching >= 0), fit.transform
    metrics = _metrics(fit, y)
    stored = {"format": MAP_FORMAT, "rotation": transform.rotation, "shift": transform.shift, "scale": transform.scale}
    artifacts = {
        "map": Artifact("map.npz", lambda path: np.savez(path, **stored)),  # type: ignore[arg-type]
        "aligned": Artifact("aligned.npy", lambda path: np.save(path, ours.gaps.spread(transform(x), np.nan))),
    }
    if further:
        _require_determined(fit, further[0], shown(paths[2]))
        applied = further[0].gaps.spread(transform(further[0].values), np.nan)
        artifacts["applied"] = Artifact("applied.npy", lambda path: np.save(path, applied))
    matching = Table.of(
        x_row=ours.gaps.file_rows(rows),
        y_row=theirs.gaps.file_rows(fit.matching[rows]),
        distance=fit.distances[rows],
        runner_up=fit.runner_up[rows],
        outlier=fit.outliers[rows],
    )
    return Result(
        headline=_headline(options, fit, len(rows), metrics["relative_residual"]),
        metrics=metrics,
        tables={"matching": matching.shared()},
        figures=figures(x, y, fit, options.x.name, options.y.name),
        remedy=_remedy(options, fit.doubt) if fit.doubt else None,
        artifacts=artifacts,
    )


def _read_pairs(path: Path, options: PointOptions, *clouds: "PointSet") -> Any:
    """The known pairs, from rows of the files to points of the clouds."""
    import numpy as np

    from seatrial.data.procrustes.clouds import checked_pairs
    from seatrial.io.tables import read_table

    table = read_table(path, options.table_format().for_side_table())
    ours, theirs = (each.gaps.spread(np.arange(len(each.values)), -1) for each in clouds)
    rows = checked_pairs(
        table.numbers(["x_row", "y_row"] if table.named else None), len(ours), len(theirs), shown(path)
    )
    known = np.column_stack([ours[rows[:, 0]], theirs[rows[:, 1]]])
    if (known < 0).any():
        row = int((known < 0).any(axis=1).argmax())
        raise InputError(f"{table.place(row)}: one of the two points has a missing coordinate.\nRemove the pair.")
    return known


def _require_determined(fit: "Alignment", further: "PointSet", name: str) -> None:
    import numpy as np

    if len(beyond := np.flatnonzero(~fit.determines(further.values))):
        raise InputError(
            f"{name}, row {further.gaps.file_rows(beyond[0])}: {count(len(beyond), 'point')} in all lie outside the "
            "dimensions that the clouds fill, where any map fits as well as another.\n"
            "Match clouds that fill those dimensions too, or leave these points out."
        )


def _metrics(fit: "Alignment", y: "FloatArray") -> dict[str, Metric]:
    import numpy as np
    from scipy.linalg import norm  # Unlike NumPy's, it does not overflow.

    paired = fit.matching >= 0
    inliers = paired & ~fit.outliers
    partners = y[fit.matching[inliers]].astype(np.float64, copy=False)
    partners -= partners.mean(axis=0)
    misses, spread = norm(fit.distances[inliers]), norm(partners.ravel())
    return {
        "rms_residual": Metric.of(fit.rms_residual, better="lower"),
        "relative_residual": Metric.of(misses / spread if spread else np.nan, better="lower"),
        "trusted": Metric.of(float(fit.trusted), better="higher", range=SHARE),
        "clear_share": Metric.of(fit.clear_share, better="higher", range=SHARE),
        "contrast": Metric.of(fit.contrast, better="higher"),
        "outlier_share": Metric.of(fit.outliers[paired].mean(), better="lower", range=SHARE),
        "scale": Metric.of(fit.transform.scale),
    }


def _headline(options: ProcrustesOptions, fit: "Alignment", pairs: int, relative: Metric) -> str:
    import numpy as np

    residual = number(fit.rms_residual, 3)
    if fit.doubt:
        return f"{_DOUBTS[fit.doubt]}: the best map found leaves a residual of {residual}."
    moves = "mirrored" if np.linalg.det(fit.transform.rotation) < 0 else "turned"
    moves += f" and scaled by {number(fit.transform.scale, 3)}" if options.scale else ""
    matched = f"{count(pairs - int(fit.outliers.sum()), 'row')} of {options.x.name}, {moves}, match {options.y.name}"
    if relative.value is None:
        return f"{matched}."
    return f"{matched} with a residual of {number(round(100 * relative.value, 4), 3)}% of its radius."


def _remedy(options: ProcrustesOptions, doubt: str) -> str:
    """Only what the user has not tried yet."""
    if doubt == "few_rows":
        return "Match more rows, or keep only the leading dimensions of each cloud."
    if doubt == "contradicted":
        return "Check that the rows in `--pairs` count from 0, with the row of X first. If they do, give more of them."
    by_pairs = f"give {'more ' * bool(options.pairs)}rows that you know to be partners with `--pairs FILE`."
    if doubt == "symmetric":
        mirrors = "rule out mirror images with `--no-reflection`, or " * options.reflection
        return f"To choose among the answers, {mirrors}{by_pairs}"
    units = "If the units differ, add `--scale`. " * (not options.scale)
    mirrors = "If one cloud may be a mirror image, leave out `--no-reflection`. " * (not options.reflection)
    return f"{units}{mirrors}If the clouds hold the same points, {by_pairs}"


def demo(folder: Path, seed: int) -> ProcrustesOptions:
    """A seashell, and a scan of it: turned, shifted, shuffled, noisy, with a fifth missing and stray points added."""
    import numpy as np
    from scipy.spatial.transform import Rotation

    from seatrial.io.results import write_table

    random = np.random.default_rng(seed)
    along, around = 6 * np.pi * random.random(2000) ** 0.4, 2 * np.pi * random.random(2000)
    size = np.exp(along / (2 * np.pi) * 0.55)
    ring = size * (0.62 + 0.5 * np.cos(around))
    shell = np.column_stack([ring * np.cos(along), ring * np.sin(along), size * (0.6 * np.sin(around) - 2.2)])
    seen = shell[:1600] + 0.008 * random.normal(size=(1600, 3))
    stray = shell.mean(axis=0) + 12 * random.normal(size=(100, 3))
    scan = Rotation.from_euler("xyz", [50, 110, 20], degrees=True).apply(np.vstack([seen, stray])) + np.array([4, 0, 9])
    np.savetxt(folder / "shell.xyz", shell, fmt="%.6f")
    x, y, z = random.permutation(scan).round(6).T
    write_table(Table.of(x=x, y=y, z=z), folder / "scan.csv")
    return ProcrustesOptions(x=folder / "scan.csv", y=folder / "shell.xyz")


COMMAND = Command(
    options=ProcrustesOptions,
    run=run,
    metrics={
        "rms_residual": "The root mean squared distance of all pairs, outliers too, in the units of Y.",
        "relative_residual": "The residual without the outliers, as a share of the radius of Y's matched rows.",
        "trusted": "1 if the matching can be trusted, else 0.",
        "clear_share": "The share of pairs whose squared distance is under half the runner-up's.",
        "contrast": "How far a typical partner leads its runner-up, as a multiple of chance. Trust needs 1.4 or more.",
        "outlier_share": "The share of pairs too far apart to be the same point. The map is fitted without them.",
        "scale": "The factor that carries X to the units of Y: 1 without --scale.",
    },
    tables={"matching": "Each pair of rows, its distance under the map, and that of the next best partner."},
    artifacts={
        "map": "The rotation, shift and scale, as NumPy arrays: y = scale * x @ rotation + shift.",
        "aligned": "X under the map, in its own row order.",
        "applied": "The points of --apply under the map.",
    },
    imports=("seatrial.data.procrustes", "seatrial.io.points", "seatrial.commands.procrustes.figures"),
    comparable_on=("reflection", "scale", "drop"),
    demo=demo,
)
