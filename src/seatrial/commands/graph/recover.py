"""From the table's file to the result."""

from collections.abc import Hashable
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd

from seatrial.commands.graph.focus import focus_weight, twins_of
from seatrial.commands.graph.options import GraphOptions
from seatrial.commands.graph.pictures import evidence_figure, network_figure
from seatrial.core.errors import InputError, listing
from seatrial.core.estimate import SHARE
from seatrial.core.limits import require_within
from seatrial.core.result import Artifact, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.data.graph import GraphRecovery, separations
from seatrial.data.graph.intake import MAX_COLUMNS, MIN_ROWS, GapError, TextError
from seatrial.io.graphs import Edge, read_edges, write_graphml
from seatrial.io.tables import DataTable, read_table

_GIVES_AWAY = 0.99


def recover(options: GraphOptions) -> Result:
    table = read_table(options.data, options.table_format())
    columns = table.without([*options.drop, *filter(None, [options.batch])])
    focus = table.find(options.focus) if options.focus else None
    if focus and focus not in columns:
        raise InputError(f'--focus "{focus}" is also given to --drop or --batch.\nGive it to one of them.')
    require_within(len(columns), MAX_COLUMNS, where=table.name, unit="columns", remedy="Keep those that matter most.")
    frame = table.frame(columns)
    if focus and focus not in frame:
        raise InputError(f'{table.name}: --focus "{focus}" holds lists.\nName a column of single values.')
    # Such text has no edges. Refusing it would have the user drop the very columns that most often leak a label.
    texts = [name for name, kind in frame.dtypes.items() if focus and kind == "str" and frame[name].nunique() > 2]
    fitted, reference = _fit(table, frame, texts, options)
    edges, graph = fitted.edges_, fitted.to_networkx()

    metrics = {"edge_count": Metric.of(len(edges))}
    degrees = dict(sorted(graph.degree, key=lambda entry: -entry[1])) | dict.fromkeys(texts, 0)
    left_out = dict.fromkeys(fitted.constants_, "constant")
    left_out |= {copy: f"repeats {original}" for copy, original in fitted.duplicates_.items()}
    isolated = nx.number_of_isolates(graph) - len(left_out)
    left_out |= dict.fromkeys(texts, "text")
    alone = separations(frame, focus, seed=options.seed) if focus else {}
    of_focus = {"focus_separation": map(alone.get, degrees)} if focus else {}
    tables = {
        "edges": Table.of(**edges),
        "columns": Table.of(column=degrees, edges=degrees.values(), left_out=map(left_out.get, degrees), **of_focus),
    }
    node = focus if focus in graph else None
    headline = _headline(graph, node, fitted)
    leaks = [name for name in alone if alone[name] >= _GIVES_AWAY]
    if leaks and not twins_of(focus, fitted):
        headline += f'; "{focus}" can be read from {"each of " * (len(leaks) > 1)}{listing(leaks, 4)} alone'
    if reference is not None:
        new = [(source, target) for source, target in graph.edges if not reference.has_edge(source, target)]
        missing = [(source, target) for source, target in reference.edges if not graph.has_edge(source, target)]
        shared, both = len(edges) - len(new), len(edges) + len(reference.edges)
        metrics["reference_f1"] = Metric.of(2 * shared / both if both else 1.0, better="higher", range=SHARE)
        rows = [[*edge, change] for change, changed in (("new", new), ("missing", missing)) for edge in changed]
        tables["differences"] = Table(columns=["source", "target", "change"], rows=rows)
        headline += f"; the graph has {shared:,} of the reference's {count(len(reference.edges), 'edge')}"
        headline += f" and {count(len(new), 'other')}" if new else " and no other"
    metrics["strongest_weight"] = Metric.of(max(edges["weight"].abs(), default=0.0))
    if focus:
        metrics["focus_weight"] = focus_weight(graph, focus, fitted)
        metrics["focus_separation"] = (
            Metric.of(max(alone.values()), range=SHARE)
            if alone
            else Metric.undefined(f'"{focus}" is constant, or the only column')
        )
    metrics["detection_limit"] = Metric.of(fitted.detection_limit_, better="lower")
    metrics["isolated_columns"] = Metric.of(isolated)
    return Result(
        headline=headline + ".",
        metrics=metrics,
        remedy=_remedy(leaks),
        tables={name: each.shared() for name, each in tables.items()},
        figures=[network_figure(graph, node, options.seed), evidence_figure(fitted)] if len(edges) else [],
        artifacts={"graphml": Artifact("graph.graphml", lambda path: write_graphml(graph, path))},
    )


def _remedy(leaks: list[Hashable]) -> str | None:
    if not leaks:
        return None
    return f"Find out whether the label is known before {listing(leaks, 4)}. Retrain without what comes after it."


def _fit(
    table: DataTable, frame: pd.DataFrame, texts: list[str], options: GraphOptions
) -> tuple[GraphRecovery, nx.Graph | None]:
    if len(frame) < MIN_ROWS or frame.shape[1] < 2:
        raise InputError(
            f"{table.name}: found {count(len(frame), 'row')} and {count(frame.shape[1], 'column')} to use.\n"
            f"Give at least {MIN_ROWS} rows and 2 columns."
        )
    # A table that is all text has no edges. The estimator needs a column, and an empty one adds none.
    frame = frame.drop(columns=texts) if len(texts) < frame.shape[1] else frame.iloc[:, :1].isna() * np.nan
    reference = _reference(options.reference, options, table, list(frame)) if options.reference else None
    batch = table.labels(options.batch) if options.batch else None
    try:
        estimator = GraphRecovery(options.family, mode=options.mode, missing=options.missing, n_jobs=options.jobs)
        return estimator.fit(frame, batch=batch), reference
    except TextError as error:
        raise InputError(
            f"{table.name}: expected numbers or two values in each column, found other text in "
            f'{listing(error.columns)}.\nLeave such a column out with --drop "{error.columns[0]}", or, if it names '
            "each row's experiment or site, give it to --batch."
        ) from error
    except GapError as error:
        raise InputError(
            f"{table.place(error.row, str(error.column))}: the value is missing ({error.rows:,} of "
            f"{count(len(table), 'row')} with a gap in all).\nUse only the complete rows with --missing drop, or "
            f'leave the column out with --drop "{error.column}".'
        ) from error


def _reference(path: Path, options: GraphOptions, table: DataTable, columns: list[str]) -> nx.Graph:
    """The reference's edges in the table's spelling, without those of columns that the user left out."""
    used, edges = set(columns), list[Edge]()
    for names in read_edges(path, options.table_format().for_side_table()):
        source, target = (name if name in used else _column(name, table, path) for name in names)
        if source != target and {source, target} <= used:
            edges.append((source, target))
    return nx.Graph(edges)


def _column(name: str, table: DataTable, path: Path) -> str:
    # Our own CSV files put an apostrophe before a name that a spreadsheet would run.
    if found := table.lookup(name) or table.lookup(name.removeprefix("'")):
        return found
    raise InputError(
        f'{path.name} has an edge at "{name}", which is not a column of {table.name}.\n'
        "Mend the name, or remove the edge."
    )


def _headline(graph: nx.Graph, focus: str | None, fitted: GraphRecovery) -> str:
    columns, edges = count(len(graph), "column"), len(graph.edges)
    found = f"The {columns} have {count(edges, 'direct dependence')}"
    if twins := twins_of(focus, fitted):
        return f'{found}, and "{focus}" is repeated by {listing(twins, 4)}'
    if not edges:
        return (
            f"No two of the {columns} have a direct, monotone dependence that {count(fitted.n_samples_, 'row')} can "
            f"show (partial correlations from about {number(fitted.detection_limit_, 2)})"
        )
    if focus:
        neighbours = sorted(graph[focus], key=lambda other: -abs(graph[focus][other]["weight"]))
        return f'{found}, and "{focus}" ' + (
            f"depends directly on {listing(neighbours, 4)}" if neighbours else "has none"
        )
    *pair, weight = max(graph.edges(data="weight"), key=lambda edge: abs(edge[2]))
    return f"{found}, the strongest between {listing(pair[:1])} and {listing(pair[1:])} ({weight:.2f})"
