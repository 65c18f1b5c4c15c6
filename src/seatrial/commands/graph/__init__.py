"""`seatrial graph`: which columns of a table depend directly on which."""

from pathlib import Path

from seatrial.commands.contract import Command
from seatrial.commands.graph.options import GraphOptions
from seatrial.core.result import Result


def run(options: GraphOptions) -> Result:
    from seatrial.commands.graph.recover import recover

    return recover(options)


def demo(folder: Path, seed: int) -> GraphOptions:
    from seatrial.commands.graph.plant import write_plant

    write_plant(folder / "plant.csv", folder / "true-edges.csv", seed)
    return GraphOptions(data=folder / "plant.csv", reference=folder / "true-edges.csv")


COMMAND = Command(
    options=GraphOptions,
    run=run,
    metrics={
        "edge_count": "Pairs of columns that stay dependent when all the others are held fixed.",
        "reference_f1": "Agreement with the reference's edges: twice those shared, over the sum of both counts.",
        "strongest_weight": "The largest size of an edge's weight: a partial correlation, or an Ising coupling.",
        "focus_weight": "The largest weight of an edge at the focus. Near 1, its neighbours together give it away.",
        "focus_separation": "How well the best single column predicts the focus on held-out rows. Near 1, it leaks it.",
        "detection_limit": "The partial correlation of a lone edge that these rows would show half the time.",
        "isolated_columns": "Columns with no edge, apart from those left out as constant or repeated.",
    },
    tables={
        "edges": "Each edge, the best supported first. Evidence over the threshold keeps an edge.",
        "columns": "Each column's number of edges, why it was left out, if it was, and its separation of the focus.",
        "differences": "The edges that only this graph has (new), or only the reference (missing).",
    },
    artifacts={"graphml": "The graph with its weights and evidence, for Gephi, Cytoscape or networkx."},
    imports=("seatrial.commands.graph.recover",),
    comparable_on=("family", "mode", "batch", "focus"),
    demo=demo,
)
