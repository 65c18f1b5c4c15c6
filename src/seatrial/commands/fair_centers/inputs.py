"""The suppliers' and clients' tables, whole or in chunks, and which of their columns place a row."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.commands.fair_centers.options import FairCentersOptions
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import shown
from seatrial.io.tables import DataTable, read_chunks, read_table

_COORDINATES = ("latitude", "lat"), ("longitude", "lon", "lng", "long")
Groups = dict[str, NDArray[np.object_]]


class Source:
    """A table that can be gone through again: from memory, or with `stream` from its file."""

    def __init__(self, path: Path, options: FairCentersOptions):
        if options.stream and not (path.is_file() or path.is_dir()):
            raise InputError(f"{shown(path)}: --stream reads its input several times.\nGive a file, not a pipe.")
        self._path, self._format, self._stream = path, options.table_format(), options.stream
        self.head = next(read_chunks(path, self._format)) if options.stream else read_table(path, self._format)

    def __iter__(self) -> Iterator[DataTable]:
        return read_chunks(self._path, self._format) if self._stream else iter([self.head])


class Inputs:
    def __init__(self, options: FairCentersOptions):
        self.suppliers = Source(options.data, options)
        self.clients = Source(options.clients, options) if options.clients else self.suppliers
        head, self._on_earth = self.suppliers.head, options.metric == "haversine"
        self.group_columns = list(dict.fromkeys(map(head.find, options.group)))
        self.label = head.find(options.label) if options.label else None
        self.features = _features(head, options, [*self.group_columns, *filter(None, [self.label])])
        for feature in self.features:
            self.clients.head.find(feature)
        self._last: tuple[DataTable, NDArray[np.float64]] | None = None

    def points(self, table: DataTable) -> NDArray[np.float64]:
        if self._last is None or self._last[0] is not table:
            self._last = table, table.numbers(self.features)
            if self._on_earth and (outside := np.abs(self._last[1][:, :2]) > (90, 360)).any():
                row, column = np.argwhere(outside)[0]
                raise InputError(
                    f"{table.place(row, self.features[column])}: {self._last[1][row, column]:g} is not a "
                    f"{_COORDINATES[column][0]} in degrees.\nMend it, or give --column LATITUDE --column LONGITUDE."
                )
        return self._last[1]

    def axes(self) -> list[str]:
        """The name of each column of `points`. A feature of lists gives one an entry."""
        return list(self.suppliers.head.frame(self.features).columns)

    def groups(self, table: DataTable) -> Groups:
        """The labels in those group columns that the table has. Clients need none."""
        return {name: table.labels(name, allow_missing=True) for name in self.group_columns if table.lookup(name)}


def _features(table: DataTable, options: FairCentersOptions, used: list[str]) -> list[str]:
    others = table.without([*used, *options.drop])
    if options.column:
        dropped = set(map(table.find, options.drop))
        features = [name for name in dict.fromkeys(map(table.find, options.column)) if name not in dropped]
    elif options.metric == "haversine" and all(named := [_first_of(table, names) for names in _COORDINATES]):
        features = [name for name in named if name]
    else:
        features = [name for name in others if table.is_numeric(name)]
        texts = [name for name in others if name not in features]
        _require_plain_choice(table, features, texts)
        if features and texts:
            warn(f"{table.name}: only numbers place a row, so the distance leaves out {listing(texts)}.")
    if not features:
        raise InputError(f"{table.name}: no column of numbers is left to measure distance on.\nKeep at least one.")
    if options.metric == "haversine":
        if len(features) != 2:
            raise InputError(
                f"{table.name}: the haversine distance needs a latitude and a longitude, found {listing(features)}.\n"
                "Name them, in that order: --column LATITUDE --column LONGITUDE."
            )
        if features[0].casefold() in _COORDINATES[1] or features[1].casefold() in _COORDINATES[0]:
            features.reverse()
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


def _first_of(table: DataTable, names: tuple[str, ...]) -> str | None:
    return next(filter(None, map(table.lookup, names)), None)
