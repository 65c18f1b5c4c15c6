"""Which columns of each file are coordinates, and which of one file's are which of another's."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from seatrial.core.arrays import FloatArray
from seatrial.core.errors import InputError, listing, suggestion
from seatrial.core.files import shown
from seatrial.io.meshes import check_extra_columns
from seatrial.io.tables import DataTable

Part = DataTable | FloatArray
"""Some or all rows of a file, before any column is dropped."""


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _names(part: Part) -> list[str]:
    return part.columns if isinstance(part, DataTable) else [str(index) for index in range(part.shape[1])]


def width_of(part: Part, columns: list[str]) -> int:
    """How many coordinates these columns hold."""
    if not isinstance(part, DataTable):
        return len(columns)
    return sum(part.numbers([name], allow_missing=True).shape[1] if part.is_list(name) else 1 for name in columns)


def _lookup(part: Part, column: str) -> str | None:
    if isinstance(part, DataTable):
        return part.lookup(column)
    return column if column in _names(part) else None


def kept_columns(files: Sequence[tuple[Path, Part]], drop: Sequence[str], by_position: bool) -> list[list[str]]:
    """The columns to use of each file, in one order."""
    return paired_columns(files, own_columns(files, drop), by_position)


def own_columns(files: Sequence[tuple[Path, Part]], drop: Sequence[str]) -> list[list[str]]:
    """The columns to use of each file, in its own order. A dropped column need be in only one of them."""
    for column in drop:
        if not any(_lookup(part, column) for _, part in files):
            known = chain.from_iterable(_names(part) for _, part in files)
            where = " or ".join(shown(path) for path, _ in files)
            raise InputError(f'--drop: there is no column "{column}" in {where}.\n{suggestion(column, known)}')
    kept = []
    for path, part in files:
        dropped = {_lookup(part, column) for column in drop}
        columns = [column for column in _names(part) if column not in dropped]
        if not columns:
            raise InputError(f"{shown(path)}: no column is left to use.\nKeep at least one.")
        if suffix_of(path) == ".xyz" and len(columns) > 3:
            axes = [column_name for axis in "xyz" if (column_name := _lookup(part, axis))]
            if len(axes) < 3 and isinstance(part, DataTable):
                check_extra_columns(
                    shown(path), len(columns), list(zip(*map(part.values, columns[:4]), strict=True))[:200]
                )
            columns = axes if len(axes) == 3 else columns[:3]
        kept.append(columns)
    return kept


def paired_columns(files: Sequence[tuple[Path, Part]], own: list[list[str]], by_position: bool) -> list[list[str]]:
    kept = list(own)
    named = [(at, part) for at, (_, part) in enumerate(files) if isinstance(part, DataTable) and part.named]
    for at, table in named[1:]:
        kept[at] = _in_order_of(named[0][1], kept[named[0][0]], table, kept[at], by_position)
    return kept


def _in_order_of(
    first: DataTable, wanted: list[str], second: DataTable, held: list[str], by_position: bool
) -> list[str]:
    twins = {column: twin for column in wanted if (twin := second.lookup(column))}
    if not twins:
        if len(wanted) == len(held) > 1 and not by_position:
            raise InputError(
                f"{first.name} has {listing(wanted, 4)}, and {second.name} has {listing(held, 4)}: no name in common.\n"
                "Rename the columns, or give --by-position if they come in the same order."
            )
        return held
    shared = set(twins.values())
    lone = {
        first.name: [column for column in wanted if column not in twins],
        second.name: [column for column in held if column not in shared],
    }
    if differences := [f"only {name} has {listing(columns, 6)}" for name, columns in lone.items() if columns]:
        raise InputError(
            f"The columns differ: {'; '.join(differences)}.\nRename them, or leave each out with --drop NAME."
        )
    return list(twins.values())
