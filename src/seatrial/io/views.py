"""The views of `multiview`: tables into parties."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.files import shown
from seatrial.federated.multiview.party import Party
from seatrial.io.tables import TableFormat, read_table


def view_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name without its endings, after as many folders as it takes to tell them apart.

    >>> view_names([Path("a/pix.csv.gz"), Path("b/fac.npy")]), view_names([Path("a/x.csv"), Path("b/x.csv")])
    (['pix', 'fac'], ['a/x', 'b/x'])
    """
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - a link keeps its own name
    for index, path in enumerate(whole):
        if path in whole[:index]:
            raise InputError(f"{shown(paths[index])} is given twice.\nGive each view once.")
    for depth in range(1, max(len(path.parts) for path in whole) + 1):
        files = ["/".join(path.parts[-depth:]) for path in whole]
        for names in ([re.sub(r"(?<=[^/])\.[A-Za-z]\w*(\.(gz|bz2|xz|zst|zip))?$", "", name) for name in files], files):
            if len(set(names)) == len(names):
                return names
    raise AssertionError("whole paths differ")


def read_parties(
    files: Mapping[str, Path],
    stated: TableFormat,
    *,
    id_column: str | None,
    drop: Sequence[str],
    keep: Sequence[str],
    unscaled: Sequence[str],
) -> list[Party]:
    """One party for each of the `files`, by its name. A column that an option names must be in one of them."""
    for name in unscaled:
        if name not in files:
            raise InputError(f'--unscaled: there is no view "{name}".\n{suggestion(name, files)}')
    tables, parties = [read_table(path, stated) for path in files.values()], []
    for column in filter(None, [id_column, *drop, *keep]):
        if not any(table.lookup(column) for table in tables):
            tables[0].find(column)
    for name, table in zip(files, tables, strict=True):
        named_by = table.lookup(id_column) if id_column else None
        if id_column and not named_by:
            warn(f'{table.name} has no column "{id_column}", so none of its rows is paired.')
        others = table.without(filter(None, [named_by, *map(table.lookup, drop)]))
        features = [column for column in others if table.is_numeric(column)]
        if features and (texts := [column for column in others if column not in features]):
            advice = "" if named_by else " If one names the rows' objects, give it as --id."
            warn(f"{table.name}: only numbers place a row, so {listing(texts)} went unused.{advice}")
        rows, kept = table.numbers(features), set(map(table.lookup, keep))
        named = rows.shape[1] == len(features)  # Otherwise a column holds lists, such as embeddings.
        frame = pd.DataFrame(rows, columns=features if named else None, copy=False)
        ids = table.labels(named_by, allow_missing=True).tolist() if named_by else None
        measurements = kept if named else frame.columns
        parties.append(Party(name, frame, ids=ids, scale=name not in unscaled, keep=measurements, source=table.name))
    return parties
