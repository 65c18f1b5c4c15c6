"""Point sets from any table, NPY, safetensors, PLY, PCD, OBJ, OFF or XYZ file, in the file's row order."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seatrial.core.arrays import FloatArray, require_finite
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, warn
from seatrial.core.files import shown
from seatrial.core.points import Gaps, Rows, most_rows_if_transposed, require_plain_orientation
from seatrial.core.wording import count
from seatrial.io.meshes import vertex_blocks, vertices_at_a_glance
from seatrial.io.point_columns import Part, own_columns, paired_columns, suffix_of, width_of
from seatrial.io.stored_arrays import StoredArray, find_array
from seatrial.io.tables import DataTable, TableFormat, read_chunks, read_table
from seatrial.io.tables.source import MAX_CELLS, TOO_LARGE, open_bytes, size_to_read_whole

if TYPE_CHECKING:
    from seatrial.data.chamfer import Chamfer
    from seatrial.data.procrustes import Transform

MAP_FORMAT, NEIGHBOURS_FORMAT = "seatrial.map/1", "seatrial.neighbours/1"


@dataclass(frozen=True, slots=True)
class PointFormat:
    """What the user stated about files of points."""

    table: TableFormat = field(default_factory=TableFormat)
    """Its `sheet` also chooses among the arrays of a file."""
    drop: Sequence[str] = ()
    """The columns to leave out. Those without names go by their number."""
    transposed: bool | None = None
    """Whether arrays and tables hold one point a column. `None` asks where their shape leaves it open."""
    skip_missing: bool = False
    """Leave out the points that have a NaN, instead of refusing them."""
    by_position: bool = False
    """Pair the columns of tables that share no name."""


@dataclass(frozen=True, slots=True)
class PointSet:
    name: str
    values: FloatArray
    """(n, d), finite, float32 or float64. Read-only where it is mapped from the file."""
    gaps: Gaps = field(default_factory=Gaps)

    def place(self, row: int) -> str:
        """For `named_as_files`."""
        return f"{self.name}, row {self.gaps.file_rows(row)}"


def read_points(path: str | PathLike[str], stated: PointFormat | None = None) -> PointSet:
    """Read one point a row."""
    return read_point_sets([path], stated or PointFormat())[0]


def read_parts(paths: Sequence[str | PathLike[str]], stated: PointFormat) -> list[tuple[Path, Part]]:
    """Each file's table or array, with one point a row and all of its columns."""
    wholes = [(path, _whole(path, stated)) for path in map(Path, paths)]
    if stated.transposed is None and len(paths) > 1:
        _ask_if_transposed([(path, [part]) for path, part in wholes])
    return wholes


def read_point_sets(paths: Sequence[str | PathLike[str]], stated: PointFormat) -> list[PointSet]:
    """Read sets of one dimension. Columns of the same names are put in the first file's order."""
    files = read_parts(paths, stated)
    return _reported(_point_sets(files, own_columns(files, stated.drop), stated)[0])


def read_clouds(paths: Sequence[Path], stated: PointFormat) -> list[PointSet]:
    """As `read_point_sets`, but the second file may hold embeddings of another width than the others."""
    from seatrial.data.procrustes.clouds import may_be_two_encoders

    files = read_parts(paths, stated)
    own = own_columns(files, stated.drop)
    if not may_be_two_encoders(width_of(files[0][1], own[0]), width_of(files[1][1], own[1])):
        return _reported(_point_sets(files, own, stated)[0])
    [x, *further], _ = _point_sets([files[0], *files[2:]], [own[0], *own[2:]], stated)
    [y], _ = _point_sets(files[1:2], own[1:2], stated)
    return _reported([x, y, *further])


def _reported(sets: list[PointSet]) -> list[PointSet]:
    for points in sets:
        _report_gaps(points.name, points.gaps, len(points.values))
    return sets


@dataclass(slots=True)
class PointStream:
    """A file whose columns are settled, to be read as often as needed in bounded memory."""

    path: Path
    width: int
    _stated: PointFormat
    _kept: list[str]
    _skipped: dict[int, Rows] = field(default_factory=dict)
    _reported: bool = False

    @property
    def name(self) -> str:
        return shown(self.path)

    def place(self, row: int) -> str:
        return f"{self.name}, row {self.gaps.file_rows(row)}"

    @property
    def gaps(self) -> Gaps:
        """As far as the file has been read."""
        return Gaps(np.unique(np.concatenate([*self._skipped.values()]))) if self._skipped else Gaps()

    def blocks(self, rows: int) -> Iterator[FloatArray]:
        """Read `rows` points at a time (the last block may hold fewer), without mapping the file."""
        return _blocks(self._values(rows), rows)

    def _values(self, rows: int) -> Iterator[FloatArray]:
        read = 0
        for part in _parts(self.path, self._stated, rows):
            points = _point_set(part, self._kept, self.name, self._stated.skip_missing, first_row=read)
            if (width := points.values.shape[1]) != self.width:
                raise InputError(
                    f"{self.name}, row {read}: found {count(width, 'number')} where the first row has "
                    f"{self.width}.\nGive every row the same length."
                )
            if len(points.gaps.rows):
                self._skipped[read] = read + points.gaps.rows
            read += len(part)
            yield points.values
        if not self._reported:
            self._reported = True
            _report_gaps(self.name, self.gaps, read - len(self.gaps.rows))


def stream_point_sets(paths: Sequence[str | PathLike[str]], stated: PointFormat) -> list[PointStream]:
    """As `read_point_sets`, for files larger than memory: only their first rows are read now."""
    for path in (files := list(map(Path, paths))):
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{shown(path)} is a pipe, which cannot be read twice.\nSave it to a file to stream it.")
    if stated.transposed is None:
        _ask_if_transposed([(path, _parts(path, stated, 1)) for path in files])
    firsts = [(path, next(_parts(path, stated, 1))) for path in files]
    heads, kept = _point_sets(firsts, own_columns(firsts, stated.drop), stated)
    return [PointStream(path, heads[0].values.shape[1], stated, each) for path, each in zip(files, kept, strict=True)]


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
    require_plain_orientation(shapes)


def _report_gaps(name: str, gaps: Gaps, points: int) -> None:
    if not points:
        raise InputError(f"{name}: every point has a missing coordinate.\nGive at least one whole point.")
    if left_out := len(gaps.rows):
        warn(f"{name}: left out {left_out:,} of {count(points + left_out, 'point')}, for a missing coordinate.")


@contextmanager
def _opened(path: Path, stated: PointFormat) -> Iterator[StoredArray | Iterator[FloatArray] | None]:
    """The file's array or vertices, or `None` if it is for the table reader."""
    if not path.is_file():  # A look at a pipe would use it up.
        yield None
        return
    with open_bytes(path) as stream:
        array = find_array(stream, shown(path), stated.table.sheet)
        if array and stated.transposed:
            array = replace(array, rows=array.width, width=array.rows, by_column=not array.by_column)
        yield array or vertex_blocks(stream, shown(path), suffix_of(path), stated.table.encoding)


def _whole(path: Path, stated: PointFormat) -> Part:
    with _opened(path, stated) as content:
        if isinstance(content, StoredArray):
            return content.whole()
        if content is not None:
            with open_bytes(path) as stream:
                may_be_too_many = size_to_read_whole(stream, shown(path)) > MAX_CELLS
                expected = vertices_at_a_glance(stream, suffix_of(path)) if may_be_too_many else 0
            blocks, rows = [], 0
            for block in content:
                blocks.append(block)
                rows += len(block)
                cells = max(rows, expected) * block.shape[1]
                require_within(cells, MAX_CELLS, where=shown(path), unit="coordinates", remedy=TOO_LARGE)
            return np.concatenate(blocks)
    table = read_table(path, stated.table)
    # Columns that have names are coordinates, however the other file was saved.
    return table.numbers(allow_missing=True).T if stated.transposed and _is_numbered(table) else table


def _is_numbered(table: DataTable) -> bool:
    return all(map(str.isdecimal, table.columns))


def _parts(path: Path, stated: PointFormat, rows: int) -> Iterator[Part]:
    with _opened(path, stated) as content:
        if content is not None:
            yield from content.blocks(rows) if isinstance(content, StoredArray) else content
            return
    if stated.transposed and _is_numbered(next(read_chunks(path, stated.table))):
        yield _whole(path, stated)
    else:
        yield from read_chunks(path, stated.table)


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


def _point_sets(
    files: Sequence[tuple[Path, Part]], columns: list[list[str]], stated: PointFormat
) -> tuple[list[PointSet], list[list[str]]]:
    """The files' points, and the columns that each file gives to them."""
    kept = paired_columns(files, columns, stated.by_position)
    sets = [
        _point_set(part, own, shown(path), stated.skip_missing) for (path, part), own in zip(files, kept, strict=True)
    ]
    for points in sets:
        _require_one_width(sets[0], points)
    return sets, kept


def _point_set(part: Part, kept: list[str], name: str, skip_missing: bool, first_row: int = 0) -> PointSet:
    if isinstance(part, DataTable):
        values = _numbers(part, kept)
    else:
        values = part if len(kept) == part.shape[1] else part[:, [int(column) for column in kept]]
    try:
        require_finite(values, name, first_row)
    except InputError as error:
        if skip_missing:
            whole = np.isfinite(values).all(axis=1)
            return PointSet(name, values[whole], Gaps(np.flatnonzero(~whole)))
        cause = str(error).splitlines()[0]
        if isinstance(part, DataTable):
            row, column = np.argwhere(np.isnan(values))[0]
            cause = f"{part.place(row, kept[column] if len(kept) == values.shape[1] else None)}: the value is missing."
        raise InputError(f"{cause}\nFill it in, or leave out all such points with --missing drop.") from error
    return PointSet(name, values)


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


def _require_one_width(one: PointSet, other: PointSet) -> None:
    (rows, width), (other_rows, other_width) = one.values.shape, other.values.shape
    if width != other_width:
        turned = rows == other_width > 1 or other_rows == width > 1
        advice = (
            "Is one of them transposed? --point-per column turns all arrays."
            if turned
            else "Leave out what is no coordinate with --drop."
        )
        raise InputError(
            f"{one.name} has {count(width, 'dimension')}, and {other.name} has {other_width:,}.\n"
            f"Both need one row a point, and the same columns. {advice}"
        )


def read_pairs(path: Path, stated: TableFormat, x: PointSet, y: PointSet) -> Rows:
    """Known partners (k, 2), turned from rows of the two files into indices of their points."""
    from seatrial.data.procrustes.clouds import checked_pairs

    table = read_table(path, stated.for_side_table())
    of_x, of_y = (each.gaps.spread(np.arange(len(each.values)), -1) for each in (x, y))
    rows = checked_pairs(table.numbers(["x_row", "y_row"] if table.named else None), len(of_x), len(of_y), shown(path))
    pairs = np.column_stack([of_x[rows[:, 0]], of_y[rows[:, 1]]])
    if (pairs < 0).any():
        row = int((pairs < 0).any(axis=1).argmax())
        raise InputError(f"{table.place(row)}: one of the two points has a missing coordinate.\nRemove the pair.")
    return pairs


def write_map(transform: "Transform", path: Path) -> None:
    np.savez(path, format=MAP_FORMAT, rotation=transform.rotation, shift=transform.shift, scale=transform.scale)


def write_mapped(transform: "Transform", points: PointSet, path: Path) -> None:
    """The points under the map, with NaN in the rows that were left out of their file."""
    np.save(path, points.gaps.spread(transform(points.values), np.nan))


def write_neighbours(chamfer: "Chamfer", gaps: Sequence[Gaps], path: Path) -> None:
    """Each row's nearest row and its distance, numbered as in the two files, for a distance that solved all rows."""
    arrays: dict[str, Any] = {"format": NEIGHBOURS_FORMAT}
    for key, direction, (source, target) in (
        ("a_to_b", chamfer.forward, gaps),
        ("b_to_a", chamfer.backward, gaps[::-1]),
    ):
        if direction:
            arrays[f"{key}_row"] = source.spread(target.file_rows(direction.neighbours), -1)
            arrays[f"{key}_distance"] = source.spread(direction.distances, np.nan)
    np.savez(path, **arrays)
