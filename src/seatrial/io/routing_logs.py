"""Routing logs: one row for each time that a model answered a query."""

import json
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.arrays import require_finite
from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.files import shown
from seatrial.federated.routing.log import MAX_COST
from seatrial.io.tables import DataTable, TableFormat, read_table


def read_routing_logs(
    files: Sequence[str | PathLike[str]],
    stated: TableFormat,
    *,
    vectors: str | None = None,
    exclude: Sequence[str] = (),
) -> pd.DataFrame:
    """`query`, `model`, `quality`, `cost` and `client`; `task` if a file has it; and the column `vectors` as `vector`.

    A file without a `client` column is one client, named after it.
    """
    paths = list(map(Path, files))
    if repeated := [path for path, times in Counter(path.resolve() for path in paths).items() if times > 1]:
        raise InputError(f"{shown(repeated[0])} is given twice, and its records would count twice.\nGive it once.")
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else [shown(path) for path in paths]
    parts = [_read(read_table(path, stated), name, vectors) for path, name in zip(paths, names, strict=True)]
    if vectors:
        _require_one_width(parts, paths)
    log = pd.concat(parts, ignore_index=True)
    models = sorted(log["model"].unique())
    if unknown := [name for name in exclude if name not in models]:
        raise InputError(f'There is no model "{clipped(unknown[0])}" to exclude.\n{suggestion(unknown[0], models)}')
    if set(exclude) >= set(models):
        raise InputError("Every model of the log is excluded.\nKeep at least one.")
    return log[~log["model"].isin(exclude)].reset_index(drop=True)


def _read(table: DataTable, client: str, vectors: str | None) -> pd.DataFrame:
    columns: dict[str, Any] = {name: table.labels(name) for name in ("query", "model")}
    if not len(table):
        raise InputError(f"{table.name} has no records.\nGive one row for each time that a model answered a query.")
    columns["quality"] = _within(table, "quality", 1, "from 0 to 1", "Scale the scores: divide percentages by 100.")
    columns["cost"] = _within(table, "cost", MAX_COST, "from 0 to 1e15", "Give what the answer cost, in any one unit.")
    columns["client"] = table.labels("client") if table.lookup("client") else client
    if table.lookup("task"):
        columns["task"] = table.labels("task", allow_missing=True)
    if vectors:
        with np.errstate(over="ignore"):
            single = _vectors(table, table.find(vectors)).astype(np.float32)
        if single.size:
            require_finite(single, f'{table.name}, "{vectors}" as float32')
        columns["vector"] = list(single)
    # As objects, the records of one query share its text.
    return pd.DataFrame(columns | {"query": pd.Series(columns["query"], dtype=object)})


def _within(table: DataTable, column: str, most: float, span: str, advice: str) -> NDArray[np.float64]:
    values = table.numbers([column])
    if values.shape[1] != 1:
        raise InputError(f'{table.name}, column "{column}": expected one number in each cell, found lists.')
    if (outside := (values[:, 0] < 0) | (values[:, 0] > most)).any():
        row = int(outside.argmax())
        raise InputError(f"{table.place(row, column)}: expected a number {span}, found {values[row, 0]:g}.\n{advice}")
    return values[:, 0]


def _vectors(table: DataTable, column: str) -> NDArray[np.float64]:
    """Lists in Parquet or JSON Lines; in CSV, their JSON text."""
    if table.is_numeric(column):
        return table.numbers([column])
    rows: list[NDArray[np.float64]] = []
    for row, cell in enumerate(table.labels(column)):
        try:
            vector = np.array(json.loads(cell), np.float64)
        except (ValueError, TypeError, OverflowError, RecursionError):
            vector = np.empty(0)
        if (
            vector.ndim != 1
            or not len(vector)
            or not np.isfinite(vector).all()
            or (rows and len(vector) != len(rows[0]))
        ):
            raise InputError(
                f"{table.place(row, column)}: expected a list of {len(rows[0]) if rows else 'finite'} numbers, "
                f'found "{clipped(cell)}".\nWrite each vector as [0.1, 0.2], or save the log as Parquet.'
            )
        rows.append(vector)
    return np.stack(rows)


def _require_one_width(parts: list[pd.DataFrame], paths: Sequence[Path]) -> None:
    widths = [len(part["vector"].iloc[0]) for part in parts]
    for path, width in zip(paths, widths, strict=True):
        if width != widths[0]:
            raise InputError(
                f"{shown(path)} has vectors of {width} numbers, and {shown(paths[0])} of {widths[0]}.\n"
                "Embed all logs with one model."
            )
