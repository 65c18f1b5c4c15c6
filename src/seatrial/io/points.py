"""Point sets from any table, NPY, safetensors, PLY, PCD, OBJ, OFF or XYZ file, in the file's row order."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arrays import FloatArray, require_finite
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import shown
from seatrial.core.limits import require_within
from seatrial.core.orientation import most_rows_if_transposed, require_plain_orientation
from seatrial.core.points import Gaps
from seatrial.core.wording import count
from seatrial.data.chamfer.result import Chamfer
from seatrial.io.meshes import vertex_blocks, vertices_at_a_glance
from seatrial.io.pcd import pcd_blocks
from seatrial.io.point_columns import Part, kept_columns, suffix_of
from seatrial.io.stored_arrays import StoredArray, find_array
from seatrial.io.tables import DataTable, TableFormat, read_chunks, read_table
from seatrial.io.tables.source import MAX_CELLS, TOO_LARGE, open_bytes, size_to_read_whole

Rows = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class PointFormat:
    """What the user stated about files of points."""

    transposed: bool | None = None
    """Whether arrays and tables hold one point a column. `None` asks where their shape leaves it open."""
    skip_missing: bool = False
    """Leave out the points that have a NaN, instead of refusing them."""
    by_position: bool = False
    """Pair the columns of tables that share no name."""


@dataclass(frozen=True, slots=True)
class PointSet:
    values: FloatArray
    """(n, d), finite, float32 or float64. Read-only where it is mapped from the file."""
    columns: list[str] | None = None
    """The name of each column of `values`, if the file has them."""
    gaps: Gaps = field(default_factory=Gaps)


def read_points(
    path: str | PathLike[str],
    stated: TableFormat | None = None,
    *,
    drop: Sequence[str] = (),
    layout: PointFormat | None = None,
) -> PointSet:
    """Read one point a row. `stated.sheet` chooses among arrays; columns without names are dropped by number."""
    return read_point_sets([path], stated, drop=drop, layout=layout)[0]


def read_point_pair(
    first: str | PathLike[str],
    second: str | PathLike[str],
    stated: TableFormat | None = None,
    *,
    drop: Sequence[str] = (),
    layout: PointFormat | None = None,
) -> tuple[PointSet, PointSet]:
    one, other = read_point_sets([first, second], stated, drop=drop, layout=layout)
    return one, other


def read_point_sets(
    paths: Sequence[str | PathLike[str]],
    stated: TableFormat | None = None,
    *,
    drop: Sequence[str] = (),
    layout: PointFormat | None = None,
) -> list[PointSet]:
    """Read sets of one dimension. Columns of the same names are put in the first file's order."""
    layout = layout or PointFormat()
    wholes = [(path, _whole(path, stated or TableFormat(), bool(layout.transposed))) for path in map(Path, paths)]
    if layout.transposed is None and len(paths) > 1:
        _ask_if_transposed([(path, [part]) for path, part in wholes])
    sets = _point_sets(wholes, kept_columns(wholes, drop, layout.by_position), layout.skip_missing)
    for (path, _), points in zip(wholes, sets, strict=True):
        _report_gaps(path, points.gaps, len(points.values))
    return sets


@dataclass(slots=True)
class PointStream:
    """A file whose columns are settled, to be read as often as needed in bounded memory."""

    path: Path
    width: int
    _stated: TableFormat
    _layout: PointFormat
    _kept: list[str]
    _skipped: dict[int, Rows] = field(default_factory=dict)
    _reported: bool = False

    @property
    def gaps(self) -> Gaps:
        """As far as the file has been read."""
        return Gaps(np.unique(np.concatenate([*self._skipped.values()]))) if self._skipped else Gaps()

    def blocks(self, rows: int) -> Iterator[FloatArray]:
        """Read `rows` points at a time (the last block may hold fewer), without mapping the file."""
        return _blocks(self._values(rows), rows)

    def _values(self, rows: int) -> Iterator[FloatArray]:
        read = 0
        for part in _parts(self.path, self._stated, rows, bool(self._layout.transposed)):
            points = _point_set(part, self._kept, self.path, self._layout.skip_missing, first_row=read)
            if (width := points.values.shape[1]) != self.width:
                raise InputError(
                    f"{shown(self.path)}, row {read}: found {count(width, 'number')} where the first row has "
                    f"{self.width}.\nGive every row the same length."
                )
            if len(points.gaps.rows):
                self._skipped[read] = read + points.gaps.rows
            read += len(part)
            yield points.values
        if not self._reported:
            self._reported = True
            _report_gaps(self.path, self.gaps, read - len(self.gaps.rows))


def stream_point_pair(
    first: str | PathLike[str],
    second: str | PathLike[str],
    stated: TableFormat | None = None,
    *,
    drop: Sequence[str] = (),
    layout: PointFormat | None = None,
) -> tuple[PointStream, PointStream]:
    """As `read_point_pair`, for files larger than memory: only their first rows are read now."""
    first, second, stated, layout = Path(first), Path(second), stated or TableFormat(), layout or PointFormat()
    for path in (first, second):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{shown(path)} is a pipe, which cannot be read twice.\nSave it to a file to stream it.")
    if layout.transposed is None:
        _ask_if_transposed([(path, _parts(path, stated, 1, transposed=False)) for path in (first, second)])
    heads = [(path, next(_parts(path, stated, 1, bool(layout.transposed)))) for path in (first, second)]
    kept = kept_columns(heads, drop, layout.by_position)
    width = _point_sets(heads, kept, layout.skip_missing)[0].values.shape[1]
    return PointStream(first, width, stated, layout, kept[0]), PointStream(second, width, stated, layout, kept[1])


def _ask_if_transposed(files: Sequence[tuple[Path, Iterable[Part]]]) -> None:
    """One file that is plainly a point a row settles it, since the others must be as wide."""
    shapes = {}
    for path, parts in files:
        rows = width = 0
        for part in parts:
            if isinstance(part, DataTable) and not _is_numbered(part):
                return
            rows, width = rows + len(part), len(part.columns) if isinstance(part, DataTable) else part.shape[1]
            if rows > most_rows_if_transposed(width):
                return
        shapes[shown(path)] = rows, width
    require_plain_orientation(shapes, "--point-per column", "--point-per row")


def _report_gaps(path: Path, gaps: Gaps, points: int) -> None:
    if not points:
        raise InputError(f"{shown(path)}: every point has a missing coordinate.\nGive at least one whole point.")
    if left_out := len(gaps.rows):
        warn(f"{shown(path)}: left out {left_out:,} of {count(points + left_out, 'point')}, for a missing coordinate.")


@contextmanager
def _opened(path: Path, stated: TableFormat, transposed: bool) -> Iterator[StoredArray | Iterator[FloatArray] | None]:
    """The file's array or vertices, or `None` if it is for the table reader."""
    if not path.is_file():  # A look at a pipe would use it up.
        yield None
        return
    with open_bytes(path) as stream:
        array = find_array(stream, shown(path), stated.sheet)
        if array and transposed:
            array = replace(array, rows=array.width, width=array.rows, by_column=not array.by_column)
        file = stream, shown(path), suffix_of(path), stated.encoding
        yield array or pcd_blocks(*file) or vertex_blocks(*file)


def _whole(path: Path, stated: TableFormat, transposed: bool) -> Part:
    with _opened(path, stated, transposed) as found:
        if isinstance(found, StoredArray):
            return found.whole()
        if found is not None:
            with open_bytes(path) as stream:
                may_be_too_many = size_to_read_whole(stream, shown(path)) > MAX_CELLS
            blocks, cells = list[FloatArray](), 0
            for block in found:
                if may_be_too_many and not blocks:
                    counted = vertices_at_a_glance(path, suffix_of(path)) * block.shape[1]
                    require_within(counted, MAX_CELLS, where=shown(path), unit="coordinates", remedy=TOO_LARGE)
                blocks.append(block)
                cells += block.size
                require_within(cells, MAX_CELLS, where=shown(path), unit="coordinates", remedy=TOO_LARGE)
            return np.concatenate(blocks)
    table = read_table(path, stated)
    # Columns that have names are coordinates, however the other file was saved.
    return table.numbers(allow_missing=True).T if transposed and _is_numbered(table) else table


def _is_numbered(table: DataTable) -> bool:
    return all(map(str.isdecimal, table.columns))


def _parts(path: Path, stated: TableFormat, rows: int, transposed: bool) -> Iterator[Part]:
    with _opened(path, stated, transposed) as found:
        if found is not None:
            yield from found.blocks(rows) if isinstance(found, StoredArray) else found
            return
    if transposed and _is_numbered(next(read_chunks(path, stated))):
        yield _whole(path, stated, transposed)
    else:
        yield from read_chunks(path, stated)


def _blocks(parts: Iterable[FloatArray], rows: int) -> Iterator[FloatArray]:
    """Blocks of one size whatever the format, so that a seeded result does not depend on how the file was saved."""
    held: list[FloatArray] = []
    read = 0
    for values in parts:
        while len(values):
            piece, values = values[: rows - read % rows], values[rows - read % rows :]
            held.append(piece)
            read += len(piece)
            if read % rows == 0:
                yield held.pop() if len(held) == 1 else np.concatenate(held)
                held = []
    if held:
        yield np.concatenate(held)


def _point_sets(files: Sequence[tuple[Path, Part]], kept: list[list[str]], skip_missing: bool) -> list[PointSet]:
    sets = [_point_set(part, columns, path, skip_missing) for (path, part), columns in zip(files, kept, strict=True)]
    for (path, _), points in zip(files, sets, strict=True):
        _require_one_width(files[0][0], sets[0], path, points)
    return sets


def _point_set(part: Part, kept: list[str], path: Path, skip_missing: bool, first_row: int = 0) -> PointSet:
    if isinstance(part, DataTable):
        values = _numbers(part, kept)
        columns = kept if part.named and len(kept) == values.shape[1] else None
    else:
        values, columns = part if len(kept) == part.shape[1] else part[:, [int(column) for column in kept]], None
    try:
        require_finite(values, shown(path), first_row)
    except InputError as error:
        if skip_missing:
            whole = np.isfinite(values).all(axis=1)
            return PointSet(values[whole], columns, Gaps(np.flatnonzero(~whole)))
        cause = str(error).splitlines()[0]
        if isinstance(part, DataTable):
            row, column = np.argwhere(np.isnan(values))[0]
            cause = f"{part.place(row, kept[column] if len(kept) == values.shape[1] else None)}: the value is missing."
        raise InputError(f"{cause}\nFill it in, or leave out all such points with --missing drop.") from error
    return PointSet(values, columns)


def _numbers(table: DataTable, kept: list[str]) -> FloatArray:
    try:
        values = table.numbers(kept, allow_missing=True)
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
        advice = (
            "Is one of them transposed? --point-per column turns all arrays."
            if turned
            else "Leave out what is no coordinate with --drop."
        )
        raise InputError(
            f"{shown(first)} has {count(width, 'dimension')}, and {shown(second)} has {other_width:,}.\n"
            f"Both need one row a point, and the same columns. {advice}"
        )


def write_neighbours(chamfer: Chamfer, gaps: Sequence[Gaps], path: Path) -> None:
    """Each row's nearest row and its distance, numbered as in the two files, for a distance that solved all rows."""
    arrays: dict[str, Any] = {"format": "seatrial.neighbours/1"}
    for key, direction, (source, target) in (
        ("a_to_b", chamfer.forward, gaps),
        ("b_to_a", chamfer.backward, gaps[::-1]),
    ):
        if direction:
            arrays[f"{key}_row"] = source.spread(target.file_rows(direction.neighbours), -1)
            arrays[f"{key}_distance"] = source.spread(direction.distances, np.nan)
    np.savez(path, **arrays)
