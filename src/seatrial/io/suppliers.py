"""The tables of fair-centers, whole or in chunks, and which of their columns the distance is measured on."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import shown
from seatrial.data.fair_centers.scans import Rows
from seatrial.data.fair_centers.space import LATITUDE, LONGITUDE
from seatrial.io.tables import DataTable, TableFormat, read_chunks, read_table


class ChunkedTable:
    """A table that can be gone through again: from memory, or with `stream` from its file."""

    def __init__(self, path: Path, stated: TableFormat, stream: bool):
        if stream and not (path.is_file() or path.is_dir()):
            raise InputError(f"{shown(path)}: --stream reads its input several times.\nGive a file, not a pipe.")
        self._path, self._stated, self._stream = path, stated, stream
        self.head = self._latest = next(read_chunks(path, stated)) if stream else read_table(path, stated)
        self.name = self.head.name

    def __iter__(self) -> Iterator[DataTable]:
        for table in read_chunks(self._path, self._stated) if self._stream else [self.head]:
            self._latest = table
            yield table

    def place(self, row: int) -> str:
        """Where a row of the latest chunk is, for a message."""
        return self._latest.place(row - self._latest.first_row)

    def chunks(self, features: list[str], groups: list[str]) -> Iterator[tuple[pd.DataFrame, object]]:
        """The numbers of `features`, and the labels in those of `groups` that the table has."""
        for table in self:
            values = table.numbers(features)
            # A feature of lists gives one column an entry.
            names = features if values.shape[1] == len(features) else list(table.frame(features))
            labels = {name: table.labels(name, allow_missing=True) for name in groups if table.lookup(name)}
            yield pd.DataFrame(values, columns=names, copy=False), labels or None

    def cells(self, column: str, rows: Rows) -> pd.Series:
        """The text in one column of these rows, which are in rising order."""
        cells: list[str | None] = []
        for table in self:
            if len(own := rows[(rows >= table.first_row) & (rows < table.first_row + len(table))]):
                cells.extend(table.labels(column, allow_missing=True)[own - table.first_row])
        return pd.Series(cells, name=self.head.find(column), dtype=object)


def feature_columns(
    table: DataTable, named: Sequence[str], drop: Sequence[str], used: Sequence[str], on_earth: bool
) -> list[str]:
    """Those `named`; else a latitude and a longitude, if `on_earth`; else all numbers but those `used` otherwise."""
    others = table.without([*used, *drop])
    if named:
        dropped = set(map(table.find, drop))
        features = [name for name in dict.fromkeys(map(table.find, named)) if name not in dropped]
    elif on_earth and all(pair := [next(filter(None, map(table.lookup, each)), "") for each in (LATITUDE, LONGITUDE)]):
        features = pair
    else:
        features = [name for name in others if table.is_numeric(name)]
        texts = [name for name in others if name not in features]
        _require_plain_choice(table, features, texts)
        if features and texts:
            warn(f"{table.name}: only numbers place a row, so the distance leaves out {listing(texts)}.")
    if not features:
        raise InputError(f"{table.name}: no column of numbers is left to measure distance on.\nKeep at least one.")
    return features


def _require_plain_choice(table: DataTable, features: list[str], texts: list[str]) -> None:
    """Refuse to guess where "every numeric column" would take in an id, or pass over a measurement."""
    for name in features if len(table) > 20 else []:
        if (np.diff(table.numbers([name]), axis=0) == 1).all():
            raise InputError(
                f'{table.name}: column "{name}" counts the rows, so it may be an id and no part of the distance.\n'
                f'Give --label "{name}" or --drop "{name}" if so, or else name the distance\'s columns with --column.'
            )
    for name in (name for name in texts if name not in table.stated_text):
        parsed = table.parsed(name)
        if np.isfinite(parsed.values).sum() > len(parsed.unreadable) > 0:
            raise InputError(
                f"{table.place(int(parsed.unreadable[0]), name)}: found text in a column that is mostly numbers.\n"
                f'Mend the cell, or leave the column out of the distance with --drop "{name}".'
            )
