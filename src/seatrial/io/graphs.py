"""The files of graph: the table and a list of edges in, GraphML out."""

import re
from os import PathLike
from pathlib import Path

import networkx as nx
import pandas as pd

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing
from seatrial.core.wording import count
from seatrial.data.graph.intake import MAX_COLUMNS, MIN_ROWS
from seatrial.io.tables import DataTable, TableFormat, read_table

Edge = tuple[str, str]

GRAPHML_FORMAT = "seatrial.graph/1"
_ONLY_A_HEADER = re.compile(rb"(\xef\xbb\xbf)?source,target(,\w+)*\s*", re.IGNORECASE)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def graph_frame(table: DataTable, left_out: list[str], focus: str | None) -> pd.DataFrame:
    """The table without the columns `left_out`, which must leave the `focus` and enough for a graph."""
    if focus not in [None, *(columns := table.without(left_out))]:
        raise InputError(f'--focus "{focus}" is also given to --drop or --batch.\nGive it to one of them.')
    require_within(len(columns), MAX_COLUMNS, where=table.name, unit="columns", remedy="Keep those that matter most.")
    frame = table.frame(columns)
    if focus and focus not in frame:
        raise InputError(f'{table.name}: --focus "{focus}" holds lists.\nName a column of single values.')
    if len(frame) < MIN_ROWS or frame.shape[1] < 2:
        raise InputError(
            f"{table.name}: found {count(len(frame), 'row')} and {count(frame.shape[1], 'column')} to use.\n"
            f"Give at least {MIN_ROWS} rows and 2 columns."
        )
    return frame


def read_reference(path: Path, stated: TableFormat, table: DataTable, used: set[str]) -> list[Edge]:
    """The edges among the `used` columns of `table`, in its spelling."""

    def column(name: str) -> str:
        # Our own CSV files put an apostrophe before a name that a spreadsheet would run.
        if spelling := name if name in used else table.lookup(name) or table.lookup(name.removeprefix("'")):
            return spelling
        raise InputError(
            f'{path.name} has an edge at "{name}", which is not a column of {table.name}.\n'
            "Mend the name, or remove the edge."
        )

    edges = [(column(source), column(target)) for source, target in read_edges(path, stated.for_side_table())]
    return [edge for edge in edges if used.issuperset(edge)]


def read_edges(path: str | PathLike[str], stated: TableFormat | None = None) -> list[Edge]:
    """The `source` and `target` of each row. A header alone, as an empty graph is written, has no edges."""
    path = Path(path)
    if path.is_file() and path.stat().st_size < 200 and _ONLY_A_HEADER.fullmatch(path.read_bytes()):
        return []
    table = read_table(path, stated)
    if not (table.lookup("source") and table.lookup("target")):
        raise InputError(
            f'{table.name}: expected the columns "source" and "target", found {listing(table.columns, 6)}.\n'
            "Give a table with one edge a row, under that header."
        )
    return list(zip(table.labels("source"), table.labels("target"), strict=True))


def write_graphml(graph: nx.Graph, path: Path) -> None:
    """Characters that XML cannot hold are written as escapes, such as \\x01, so that names stay apart."""
    safe = nx.relabel_nodes(graph, lambda name: _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], name))
    safe.graph["format"] = GRAPHML_FORMAT
    nx.write_graphml_xml(safe, path)
