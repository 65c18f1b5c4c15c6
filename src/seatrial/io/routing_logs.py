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

from seatrial.core.arguments import named_as_files
from seatrial.core.arrays import require_finite
from seatrial.core.errors import InputError, clipped, suggestion
from seatrial.core.files import shown
from seatrial.federated.routing.log import as_frame, quality_and_cost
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
    widths = {len(part["vector"].iloc[0]): shown(path) for part, path in zip(parts, paths, strict=True) if vectors}
    if len(widths) > 1:
        lengths = ", ".join(f"{width} numbers in {name}" for width, name in widths.items())
        raise InputError(f"The logs' vectors differ in length: {lengths}.\nEmbed all logs with one model.")
    log = pd.concat(parts, ignore_index=True)
    models = sorted(log["model"].unique())
    if unknown := [name for name in exclude if name not in models]:
        raise InputError(f'There is no model "{clipped(unknown[0])}" to exclude.\n{suggestion(unknown[0], models)}')
    if set(exclude) >= set(models):
        raise InputError("Every model of the log is excluded.\nKeep at least one.")
    return log[~log["model"].isin(exclude)].reset_index(drop=True)


def _read(table: DataTable, client: str, vectors: str | None) -> pd.DataFrame:
    columns: dict[str, Any] = {name: table.labels(name) for name in ("query", "model")}
    # As objects, the records of one query share its text.
    columns["query"] = pd.Series(columns["query"], dtype=object)
    for column in ("quality", "cost"):
        if (values := table.numbers([column])).shape[1] > 1:
            raise InputError(f'{table.name}, column "{column}": expected one number in each cell, found lists.')
        columns[column] = values.ravel()
    with named_as_files(log=table):  # Once the files are joined, an error could not say where the row stands.
        quality_and_cost(as_frame(columns))
    columns["client"] = table.labels("client") if table.lookup("client") else client
    if table.lookup("task"):
        columns["task"] = table.labels("task", allow_missing=True)
    if vectors:
        with np.errstate(over="ignore"):
            single = _vectors(table, table.find(vectors)).astype(np.float32)
        if single.size:
            require_finite(single, f'{table.name}, "{vectors}" as float32')
        columns["vector"] = list(single)
    return pd.DataFrame(columns)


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
        is_vector = vector.ndim == 1 and len(vector) > 0 and np.isfinite(vector).all()
        if not is_vector or (rows and len(vector) != len(rows[0])):
            raise InputError(
                f"{table.place(row, column)}: expected a list of {len(rows[0]) if rows else 'finite'} numbers, "
                f'found "{clipped(cell)}".\nWrite each vector as [0.1, 0.2], or save the log as Parquet.'
            )
        rows.append(vector)
    return np.stack(rows)
