"""`seatrial graph`: which columns of a table depend directly on which."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from seatrial.commands.contract import Command
from seatrial.commands.options import Positional, TableOptions
from seatrial.core.arguments import named_as_files
from seatrial.core.result import Artifact, Result, Table
from seatrial.data.graph.meanings import METRICS, TABLES


class GraphOptions(TableOptions):
    """Finds the pairs of columns that stay dependent when all the others are held fixed. There is nothing to tune."""

    data: Annotated[Path, Positional]
    """The table: independent rows of numbers and categories."""
    family: Literal["auto", "gaussian", "copula", "ising"] = "auto"
    """copula takes ranks, gaussian the values as they are, ising two-valued columns; auto is ising or else copula."""
    mode: Literal["balanced", "strict"] = "balanced"
    """balanced makes the fewest mistakes of both kinds; strict gives up weak edges to have hardly a false one."""
    batch: str | None = None
    """The column that names each row's experiment, site or day. Rows are compared only within their batch."""
    drop: list[str] = Field(default=[])
    """Leave this column out. Repeatable."""
    missing: Literal["refuse", "drop"] = "refuse"
    """Refuse a table with a gap, or drop its incomplete rows. Among three or more categories a gap is one more."""
    focus: str | None = None
    """A column, such as the target, whose neighbours are named and drawn. Each column is tested for leaking it."""
    reference: Path | None = None
    """Edges to compare with: a table with the columns source and target, such as an earlier run's edges.csv."""


def run(options: GraphOptions) -> Result:
    from seatrial.data.graph import GraphRecovery
    from seatrial.io.graphs import graph_frame, read_reference, write_graphml
    from seatrial.io.tables import read_table

    table = read_table(options.data, stated := options.table_format())
    focus = table.find(options.focus) if options.focus else None
    frame = graph_frame(table, [*options.drop, *filter(None, [options.batch])], focus)
    reference = read_reference(options.reference, stated, table, set(frame)) if options.reference else None
    fitted = GraphRecovery(**options.named("family", "mode", "missing"), n_jobs=options.jobs, random_state=options.seed)
    with named_as_files(X=table):
        fitted.fit(frame, batch=table.labels(options.batch) if options.batch else None, focus=focus)
    graphml = Artifact("graph.graphml", lambda path: write_graphml(fitted.to_networkx(), path))
    return fitted.report(reference=reference).replace(artifacts={"graphml": graphml})


def demo(folder: Path, seed: int) -> GraphOptions:
    from seatrial.datasets import make_plant_readings
    from seatrial.io.results import write_table

    for name, frame in zip(("plant", "true-edges"), make_plant_readings(seed), strict=True):
        write_table(Table.of(**frame), folder / f"{name}.csv")
    return GraphOptions(data=folder / "plant.csv", reference=folder / "true-edges.csv")


COMMAND = Command(
    options=GraphOptions,
    run=run,
    metrics=METRICS,
    tables=TABLES,
    artifacts={"graphml": "The graph with its weights and evidence, for Gephi, Cytoscape or networkx."},
    imports=("seatrial.io.graphs", "seatrial.data.graph.estimator", "seatrial.data.graph.report"),
    comparable_on=("family", "mode", "batch", "focus"),
    demo=demo,
)
