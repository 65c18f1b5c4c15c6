"""Point sets from any table, NPY, safetensors, PLY, OBJ, OFF or XYZ file, in the file's row order."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from seatrial.core.arrays import FloatArray, require_finite
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.core.wording import count
from seatrial.io.meshes import vertex_blocks, vertices_at_a_glance, warn_of_extra_columns
from seatrial.io.stored_arrays import StoredArray, find_array
from seatrial.io.tables import DataTable, TableFormat, read_chunks, read_table
from seatrial.io.tables.source import MAX_CELLS, TOO_LARGE, open_bytes, size_to_read_whole

Part = DataTable | FloatArray
"""Some or all rows of a file, before any column is dropped."""


@dataclass(frozen=True, slots=True)
class PointSet:
    values: FloatArray
    """(n, d), finite, float32 or float64. Read-only where it is mapped from the file."""
    columns: list[str] | None = None
    """The name of each column of `values`, if the file has them."""


def read_points(path: Path, stated: TableFormat | None = None, *, drop: Sequence[str] = ()) -> PointSet:
    """Read one point a row. `stated.sheet` chooses among arrays; columns without names are dropped by number."""
    return read_point_sets([path], stated, drop=drop)[0]


def read_point_pair(
    first: Path, second: Path, stated: TableFormat | None = None, *, drop: Sequence[str] = ()
) -> tuple[PointSet, PointSet]:
    one, other = read_point_sets([first, second], stated, drop=drop)
    return one, other


def read_point_sets(
    paths: Sequence[Path], stated: TableFormat | None = None, *, drop: Sequence[str] = ()
) -> list[PointSet]:
    """Read sets of one dimension. Columns of the same names are put in the first file's order."""
    wholes = [(path, _whole(path, stated or TableFormat())) for path in paths]
    return _point_sets(wholes, _kept_columns(wholes, drop))


@dataclass(frozen=True, slots=True)
class PointStream:
    """A file whose columns are settled, to be read as often as needed in bounded memory."""

    path: Path
    width: int
    _stated: TableFormat
    _kept: list[str]

    def blocks(self, rows: int) -> Iterator[FloatArray]:
        """Read `rows` points at a time (the last block may hold fewer), without mapping the file."""
        return _blocks(_parts(self.path, self._stated, rows), self._kept, self.path, rows)


def stream_point_pair(
    first: Path, second: Path, stated: TableFormat | None = None, *, drop: Sequence[str] = ()
) -> tuple[PointStream, PointStream]:
    """As `read_point_pair`, for files larger than memory: only their first rows are read now."""
    stated = stated or TableFormat()
    for path in (first, second):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{shown(path)} is a pipe, which cannot be read twice.\nSave it to a file to stream it.")
    heads = [(path, next(_parts(path, stated, rows=1))) for path in (first, second)]
    kept = _kept_columns(heads, drop)
    width = _point_sets(heads, kept)[0].values.shape[1]
    return PointStream(first, width, stated, kept[0]), PointStream(second, width, stated, kept[1])


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _opened(path: Path, stated: TableFormat) -> Iterator[StoredArray | Iterator[FloatArray] | None]:
    """The file's array or vertices, or `None` if it is for the table reader."""
    if not path.is_file():  # A look at a pipe would use it up.
        yield None
        return
    with open_bytes(path) as stream:
        array = find_array(stream, shown(path), stated.sheet)
        yield array or vertex_blocks(stream, shown(path), _suffix(path), stated.encoding)


def _whole(path: Path, stated: TableFormat) -> Part:
    with _opened(path, stated) as found:
        if isinstance(found, StoredArray):
            return found.whole()
        if found is not None:
            with open_bytes(path) as stream:
                may_be_too_many = size_to_read_whole(stream, shown(path)) > MAX_CELLS
            blocks, cells = list[FloatArray](), 0
            for block in found:
                if may_be_too_many and not blocks:
                    counted = vertices_at_a_glance(path, _suffix(path)) * block.shape[1]
                    require_within(counted, MAX_CELLS, where=shown(path), unit="coordinates", remedy=TOO_LARGE)
                blocks.append(block)
                cells += block.size
                require_within(cells, MAX_CELLS, where=shown(path), unit="coordinates", remedy=TOO_LARGE)
            return np.concatenate(blocks)
    return read_table(path, stated)


def _parts(path: Path, stated: TableFormat, rows: int) -> Iterator[Part]:
    with _opened(path, stated) as found:
        if found is not None:
            yield from found.blocks(rows) if isinstance(found, StoredArray) else found
            return
    yield from read_chunks(path, stated)


def _blocks(parts: Iterable[Part], kept: list[str], path: Path, rows: int) -> Iterator[FloatArray]:
    """Blocks of one size whatever the format, so that a seeded result does not depend on how the file was saved."""
    held: list[FloatArray] = []
    read, width = 0, 0
    for part in parts:
        values = _point_set(part, kept, path, first_row=read).values
        if (width := width or values.shape[1]) != values.shape[1]:
            raise InputError(
                f"{shown(path)}, row {read}: found {count(values.shape[1], 'number')} where the first row has {width}."
                "\nGive every row the same length."
            )
        while len(values):
            piece, values = values[: rows - read % rows], values[rows - read % rows :]
            held.append(piece)
            read += len(piece)
            if read % rows == 0:
                yield held.pop() if len(held) == 1 else np.concatenate(held)
                held = []
    if held:
        yield np.concatenate(held)


def _names(part: Part) -> list[str]:
    return part.columns if isinstance(part, DataTable) else [str(place) for place in range(part.shape[1])]


def _lookup(part: Part, column: str) -> str | None:
    if isinstance(part, DataTable):
        return part.lookup(column)
    return column if column in _names(part) else None


def _kept_columns(files: Sequence[tuple[Path, Part]], drop: Sequence[str]) -> list[list[str]]:
    """The columns to use of each file. A dropped column need be in only one of them."""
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
        if _suffix(path) == ".xyz" and len(columns) > 3:
            axes = [found for axis in "xyz" if (found := _lookup(part, axis))]
            if len(axes) < 3:
                warn_of_extra_columns(shown(path), len(columns))
            columns = axes if len(axes) == 3 else columns[:3]
        kept.append(columns)
    named = [(at, part) for at, (_, part) in enumerate(files) if isinstance(part, DataTable) and part.named]
    for at, table in named[1:]:
        kept[at] = _in_order_of(named[0][1], kept[named[0][0]], table, kept[at])
    return kept


def _in_order_of(first: DataTable, wanted: list[str], second: DataTable, held: list[str]) -> list[str]:
    twins = {column: twin for column in wanted if (twin := second.lookup(column))}
    if not twins:
        if len(wanted) == len(held) > 1:
            warn(f"{first.name} and {second.name} share no column name, so their columns were paired by position.")
        return held
    shared = set(twins.values())
    lone = {
        first.name: [column for column in wanted if column not in twins],
        second.name: [column for column in held if column not in shared],
    }
    if found := [f"only {name} has {listing(columns, 6)}" for name, columns in lone.items() if columns]:
        raise InputError(f"The columns differ: {'; '.join(found)}.\nRename them, or leave each out with --drop NAME.")
    return list(twins.values())


def _point_sets(files: Sequence[tuple[Path, Part]], kept: list[list[str]]) -> list[PointSet]:
    sets = [_point_set(part, columns, path) for (path, part), columns in zip(files, kept, strict=True)]
    for (path, _), points in zip(files, sets, strict=True):
        _require_one_width(files[0][0], sets[0], path, points)
    return sets


def _point_set(part: Part, kept: list[str], path: Path, first_row: int = 0) -> PointSet:
    if isinstance(part, DataTable):
        values = _numbers(part, kept)
        return PointSet(values, kept if part.named and len(kept) == values.shape[1] else None)
    values = part if len(kept) == part.shape[1] else part[:, [int(column) for column in kept]]
    require_finite(values, shown(path), first_row)
    return PointSet(values)


def _numbers(table: DataTable, kept: list[str]) -> FloatArray:
    try:
        values = table.numbers(kept)
    except InputError as error:
        if words := [column for column in kept if not table.is_numeric(column)]:
            raise InputError(
                f"{str(error).splitlines()[0]}\nPoints hold numbers only. Leave out {listing(words, 6)} with --drop, "
                f'as in --drop "{words[0]}".'
            ) from error
        raise
    if values.size == 0:
        raise InputError(f"{table.name} holds only empty lists.\nGive each point at least one coordinate.")
    return values


def _require_one_width(first: Path, one: PointSet, second: Path, other: PointSet) -> None:
    (rows, width), (other_rows, other_width) = one.values.shape, other.values.shape
    if width != other_width:
        turned = rows == other_width > 1 or other_rows == width > 1
        advice = "Is one of them transposed?" if turned else "Leave out what is no coordinate with --drop."
        raise InputError(
            f"{shown(first)} has {count(width, 'dimension')}, and {shown(second)} has {other_width:,}.\n"
            f"Both need one row a point, and the same columns. {advice}"
        )
