"""Graphs as files: a table of edges in, GraphML out."""

import re
from os import PathLike
from pathlib import Path

import networkx as nx

from seatrial.core.errors import InputError, listing
from seatrial.io.tables import TableFormat, read_table

Edge = tuple[str, str]

GRAPHML_FORMAT = "seatrial.graph/1"
_ONLY_A_HEADER = re.compile(rb"(\xef\xbb\xbf)?source,target(,\w+)*\s*", re.IGNORECASE)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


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
    safe = nx.relabel_nodes(graph, lambda name: _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], name))
    safe.graph["format"] = GRAPHML_FORMAT
    nx.write_graphml_xml(safe, path)
