"""Tables into parties."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from seatrial.commands.multiview.options import ViewOptions
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.files import shown
from seatrial.federated.multiview.party import Party
from seatrial.io.tables import DataTable, read_table

ID_KEY_VARIABLE = "SEATRIAL_ID_KEY"


def view_names(paths: Sequence[Path]) -> list[str]:
    """Each file's name without its endings, after as many folders as it takes to tell them apart.

    >>> view_names([Path("a/pix.csv.gz"), Path("b/fac.npy")]), view_names([Path("a/x.csv"), Path("b/x.csv")])
    (['pix', 'fac'], ['a/x', 'b/x'])
    """
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - a link keeps its own name
    for place, path in enumerate(whole):
        if path in whole[:place]:
            raise InputError(f"{shown(paths[place])} is given twice.\nGive each view once.")
    for depth in range(1, max(len(path.parts) for path in whole) + 1):
        files = ["/".join(path.parts[-depth:]) for path in whole]
        for names in ([re.sub(r"(?<=[^/])\.[A-Za-z]\w*(\.(gz|bz2|xz|zst|zip))?$", "", name) for name in files], files):
            if len(set(names)) == len(names):
                return names
    raise AssertionError("whole paths differ")


def read_parties(
    paths: Sequence[Path], names: Sequence[str], options: ViewOptions, unscaled: Sequence[str] = ()
) -> list[Party]:
    for name in unscaled:
        if name not in names:
            raise InputError(f'--unscaled: there is no view "{name}".\n{suggestion(name, names)}')
    tables = [read_table(path, options.table_format()) for path in paths]
    for column in filter(None, [options.id_column, *options.drop, *options.keep]):
        if not any(table.lookup(column) for table in tables):
            tables[0].find(column)
    return [
        _party(table, name, options, options.scale and name not in unscaled)
        for table, name in zip(tables, names, strict=True)
    ]


def _party(table: DataTable, name: str, options: ViewOptions, scale: bool) -> Party:
    id_column = table.lookup(options.id_column) if options.id_column else None
    if options.id_column and not id_column:
        warn(f'{table.name} has no column "{options.id_column}", so none of its rows is paired.')
    others = table.without(filter(None, [id_column, *map(table.lookup, options.drop)]))
    features = [column for column in others if table.is_numeric(column)]
    if features and (texts := [column for column in others if column not in features]):
        advice = "" if id_column else " If one names the rows' objects, give it as --id."
        warn(f"{table.name}: only numbers place a row, so {listing(texts)} went unused.{advice}")
    rows = table.numbers(features)
    if rows.shape[1] == len(features) and len(rows) >= 20:
        ends = rows.max(axis=0) - rows.min(axis=0) == len(rows) - 1
        kept = set(map(table.lookup, options.keep))
        for column, values, spans in zip(features, rows.T, ends, strict=True):
            named = re.search(r"(?i)(^|[\W_])id$", column)
            if (spans or named) and column not in kept and (values % 1 == 0).all() and len(set(values)) == len(values):
                raise InputError(
                    f'{table.name}: "{column}" looks like an id, which as a measurement would distort the clusters.\n'
                    "Give it as --id if the views share it, as --drop if not, or as --keep if it is a measurement."
                )
    ids = table.labels(id_column, allow_missing=True).tolist() if id_column else None
    key = os.environ.get(ID_KEY_VARIABLE, "")
    return Party(name, rows, ids=ids, scale=scale, id_key=key, source=table.name)
