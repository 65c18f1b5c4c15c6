"""The vertices of PLY, PCD, OBJ, OFF and XYZ files, in file order and unmerged, a block at a time.

Faces are never parsed: they are most of a file, and the part on which mesh libraries reject it.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice
from typing import IO, Any

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, clipped, listing, warn
from seatrial.core.points import most_rows_if_transposed
from seatrial.io.containers import MAX_BYTES, peek
from seatrial.io.tables.source import BLOCK_CHARACTERS, TOO_LARGE, open_text, read_lines

Line = tuple[int, str]
"""A line's number, counted from 1, and its text."""

_BLOCK_ROWS, _BLOCK_BYTES = 1 << 16, 16 << 20
_MAX_PLY_HEADER, _MAX_PCD_HEADER, _MAX_VALUES_A_POINT = 1 << 20, 1 << 16, 1 << 16
_PLY_START = re.compile(rb"(\xef\xbb\xbf)?\s*ply\s+(format|comment)\s", re.IGNORECASE)
_PLY_TYPES = {
    spelling: code
    for code, spellings in {
        "i1": "char int8", "u1": "uchar uint8", "i2": "short int16", "u2": "ushort uint16", "i4": "int int32",
        "u4": "uint uint32", "i8": "int64", "u8": "uint64", "f4": "float float32", "f8": "double float64",
    }.items()
    for spelling in spellings.split()
}  # fmt: skip
_OFF = "(?:ST)?C?N?OFF"
_OFF_HEADER = re.compile(rf"(?:{_OFF})?\s*(\d{{1,15}})\s+\d+(\s+\d+)?", re.ASCII)
_MOLECULE = re.compile(r"\s*(\d{1,15})[ \t]*\n[^\n]*\n[ \t]*[A-Za-z]{1,3}\d*([ \t]+\S+){3}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?|\d+\.|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_ROW_COUNT = re.compile(r"\s*(\d{1,15})[ \t]*\n[ \t]*\S+[ \t]+\S", re.ASCII)
_COUNTED = re.compile(rb"(?:^element vertex |^POINTS |\A\w{0,4}OFF\s*|\A(?=\d+\r?\n))(\d{1,15})", re.MULTILINE)
_PCD_START = re.compile(rb"(#[^\n]*\n)*VERSION [\d.]+\s+FIELDS ")


def vertex_blocks(stream: IO[bytes], name: str, suffix: str, encoding: str | None) -> Iterator[FloatArray] | None:
    """The (n, 3) blocks of a file in one of these formats. `None` for any other, and for XYZ saved as a table."""
    head, lines = peek(stream, _MAX_PCD_HEADER), _lines(stream, name, encoding)
    if suffix == ".pcd" or _PCD_START.match(head):
        return _pcd(stream, head, lines, name)
    if suffix == ".ply" or _PLY_START.match(head):
        return _ply(stream, lines, name)
    reader = {".obj": _obj, ".off": _off, ".xyz": _xyz}.get(suffix)
    if reader is None:
        return None
    blocks = reader(lines, name)
    if (first := next(blocks, None)) is not None:
        return chain([first], blocks)
    if suffix == ".xyz":
        return None
    raise InputError(f"{name} has no vertices.\nGive a mesh or point cloud with at least one.")


def vertices_at_a_glance(stream: IO[bytes], suffix: str) -> int:
    """At least how many vertices a file states, or has lines for, without parsing them."""
    if counted := _COUNTED.search(peek(stream, 1 << 16)):
        return int(counted[1])
    mark = b"\nv " if suffix == ".obj" else b"\n"
    return sum(block.count(mark) for block in iter(lambda: stream.read(BLOCK_CHARACTERS), b""))


def _lines(stream: IO[bytes], name: str, encoding: str | None) -> Iterator[Line]:
    """Nothing is read until the first is asked for."""
    with open_text(stream, name, encoding) as text:
        blocks = iter(lambda: read_lines(text, name, 1 << 20), "")
        yield from enumerate(chain.from_iterable(block.removesuffix("\n").split("\n") for block in blocks), 1)


def _content(lines: Iterable[Line]) -> Iterator[Line]:
    return ((at, kept) for at, line in lines if (kept := line.partition("#")[0].strip()))


def _obj(lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    return _parsed((each for each in lines if each[1].lstrip()[:2] in ("v ", "v\t", "v")), (1, 2, 3), name)


def _off(lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    lines = _content(lines)
    at, header = next(lines, (1, ""))
    if re.fullmatch(_OFF, header):  # Else the counts share its line, as in ModelNet.
        at, header = next(lines, (at, header))
    if not (counts := _OFF_HEADER.fullmatch(header)):
        raise InputError(
            f'{name}, line {at}: expected "OFF" and the counts of vertices and faces, found "{clipped(header)}".\n'
            "Save it as a text OFF file of 3-D vertices, or as PLY."
        )
    return _parsed(_exactly(int(counts[1]), lines, name), (0, 1, 2), name)


def _xyz(lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    head = list(islice(lines, 200))
    start, lines = "\n".join(line for _, line in head), chain(head, lines)
    columns: Sequence[int] = (1, 2, 3)
    if counted := _MOLECULE.match(start):
        rows: Iterator[Line] = islice(lines, start[: counted.end(1)].count("\n") + 2, None)
    else:
        counted = _ROW_COUNT.match(start)
        sample = [line.split() for _, line in _content(head)][bool(counted) :]
        width = len(sample[0]) if sample else 0
        if width < 2 or not all(len(cells) == width and all(map(_NUMBER.fullmatch, cells)) for cells in sample):
            if not counted:
                return  # A header or other separators: the table reader's work.
            width = max(width, 3)
        check_extra_columns(name, width, [cells[:4] for cells in sample])
        rows, columns = islice(_content(lines), bool(counted), None), range(min(width, 3))
    yield from _counted_vertices(int(counted[1]), rows, columns, name) if counted else _parsed(rows, columns, name)


def _counted_vertices(count: int, lines: Iterator[Line], columns: Sequence[int], name: str) -> Iterator[FloatArray]:
    """The vertices of a file that states their number, and holds nothing after them."""
    rows = _content(lines)
    yield from _parsed(_exactly(count, rows, name), columns, name)
    if extra := next(rows, None):
        raise InputError(
            f"{name}, line {extra[0]}: the file goes on after the {count:,} points that it promises.\n"
            "Mend the count, or save each frame to a file of its own."
        )


def check_extra_columns(name: str, width: int, first_rows: Sequence[Sequence[object]]) -> None:
    """XYZ puts colours and normals after the coordinates. Refuse a file whose first rows speak against that."""
    if width <= 3:
        return
    whole = [
        all(re.fullmatch(r"-?\d+([.,]0*)?", str(cell)) for cell in each) for each in zip(*first_rows, strict=False)
    ]
    if whole[:4] == [True, False, False, False]:
        raise InputError(
            f"{name} has {width} columns, and the first looks like an id, not like x.\n"
            "Name the file .txt, and leave out what is no coordinate with --drop, as in --drop 0."
        )
    if width > 12 and len(first_rows) <= most_rows_if_transposed(width):
        raise InputError(
            f"{name} has {width:,} columns, and XYZ holds one point a row.\n"
            "If each column is a point, name the file .txt and give --point-per column."
        )
    warn(f"{name} has {width} columns; the first three were taken as x, y and z. To use all, name it .txt.")


def _exactly(count: int, lines: Iterator[Line], name: str, even: bool = True) -> Iterator[Line]:
    """The next `count` lines. If they are to be `even`, the last must be as wide as the first, and so is no face."""
    seen, first, last = 0, "", (0, "")
    for last in islice(lines, count):
        seen, first = seen + 1, first or last[1]
        yield last
    if seen < count:
        raise _cut_short(name, count, seen)
    if even and len(last[1].split()) != len(first.split()):
        raise InputError(
            f'{name}, line {last[0]}: expected the last of {count:,} vertices, found "{clipped(last[1])}".\n'
            "Mend the count in the header, or export the file again."
        )


def _parsed(lines: Iterator[Line], columns: Sequence[int], name: str) -> Iterator[FloatArray]:
    while block := list(islice(lines, _BLOCK_ROWS)):
        try:
            yield np.loadtxt([line for _, line in block], usecols=columns, ndmin=2)
        except ValueError:
            yield np.array([_vertex(line, columns, name) for line in block])


def _vertex(line: Line, columns: Sequence[int], name: str) -> list[float]:
    # Exporters that follow the machine's locale write decimal commas, and never group thousands.
    cells = line[1].replace(",", ".").replace("\u2212", "-").split()
    try:
        return [float(cells[column]) for column in columns]
    except (ValueError, IndexError):
        raise InputError(
            f'{name}, line {line[0]}: expected the {len(columns)} coordinates of a vertex, found "{clipped(line[1])}".'
            "\nMend the line, or export the file again."
        ) from None


@dataclass(slots=True)
class _Element:
    name: str
    count: int
    types: dict[str, str | None] = field(default_factory=dict)
    """The NumPy code of each property, or `None` for a list."""

    def record(self, byte_order: str, name: str) -> np.dtype[np.void]:
        if None in self.types.values():
            raise InputError(
                f'{name}: the element "{clipped(self.name)}" holds lists, which hide where the vertices lie.\n'
                "Export it again with the vertices first and without lists, or as ASCII PLY."
            )
        return np.dtype([(key, f"{byte_order}{code}") for key, code in self.types.items()])


def _ply(stream: IO[bytes], lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    head = peek(stream, _MAX_PLY_HEADER)
    end = re.search(rb"end_header[ \t]*(\r\n|\n|\r)", head)
    if end is None or b"format binary" not in head[: end.end()]:
        yield from _ascii_ply(lines, name)
        return
    *before, vertices = _ply_header(enumerate(head[: end.end()].decode("latin-1").splitlines(), 1), name)
    byte_order = ">" if b"format binary_big" in head[: end.end()] else "<"
    record = vertices.record(byte_order, name)
    try:
        stream.seek(end.end() + sum(each.count * each.record(byte_order, name).itemsize for each in before))
    except (OSError, OverflowError, ValueError) as error:  # Further than any file goes.
        raise _cut_short(name, vertices.count, 0) from error
    rows = min(_BLOCK_ROWS, _BLOCK_BYTES // record.itemsize)
    for start in range(0, vertices.count, rows):
        size = min(rows, vertices.count - start) * record.itemsize
        if len(data := stream.read(size)) < size:
            raise _cut_short(name, vertices.count, start + len(data) // record.itemsize)
        records = np.frombuffer(data, record)
        yield np.column_stack([records[axis] for axis in "xyz" if axis in vertices.types]).astype(np.float64)


def _ascii_ply(lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    *before, vertices = _ply_header(lines, name)
    indices = [list(vertices.types).index(axis) for axis in "xyz" if axis in vertices.types]
    if None in list(vertices.types.values())[: max(indices)]:
        raise InputError(f"{name}: a list comes before the coordinates of each vertex.\nExport it again without it.")
    rows = islice(_content(lines), sum(each.count for each in before), None)
    return _parsed(_exactly(vertices.count, rows, name, even=None not in vertices.types.values()), indices, name)


def _ply_header(lines: Iterator[Line], name: str) -> list[_Element]:
    """The elements up to the vertices, which come last."""
    elements: list[_Element] = []
    for at, line in lines:
        match line.removeprefix("\xef\xbb\xbf").lower().split():
            case ["end_header"]:
                break
            case ["element", kind, count] if count.isdecimal() and len(count) < 16:
                elements.append(_Element(kind, int(count)))
            case ["property", "list", _, _, key] if elements:
                elements[-1].types[key] = None
            case ["property", kind, key] if elements and kind in _PLY_TYPES and key not in elements[-1].types:
                elements[-1].types[key] = _PLY_TYPES[kind]
            case [] | ["ply" | "format" | "comment" | "obj_info", *_]:
                pass
            case _:
                raise InputError(f'{name}, line {at}: "{clipped(line)}" is no line of a PLY header.\nExport it again.')
    index = next((at for at, each in enumerate(elements) if each.name == "vertex" and each.count), None)
    if index is None:
        raise InputError(f"{name} has no vertices.\nGive a mesh or point cloud with at least one.")
    if not {"x", "y"} <= elements[index].types.keys():
        raise InputError(f"{name}: its vertices have {listing(elements[index].types)}.\nName the coordinates x, y, z.")
    return elements[: index + 1]


def _cut_short(name: str, promised: int, held: int) -> InputError:
    return InputError(f"{name} is cut short: it promises {promised:,} vertices and holds {held:,}.\nSave it again.")


def _pcd(stream: IO[bytes], head: bytes, lines: Iterator[Line], name: str) -> Iterator[FloatArray]:
    """The format of PCL, ROS and Open3D: ASCII, binary or compressed. NaN points are kept."""
    end = re.search(rb"^DATA \w+", head, re.MULTILINE)
    header_lines = head[: end.end()].decode("utf-8-sig", "replace").splitlines() if end else []
    header = _pcd_header(header_lines, name)
    if header.data != "ascii":
        return _binary_pcd(stream, header, name)
    starts = dict(zip(header.fields, accumulate(header.count, initial=0), strict=False))
    body = islice(lines, len(header_lines), None)
    return _counted_vertices(header.points, body, [starts[axis] for axis in "xyz"], name)


def _pcd_header(lines: list[str], name: str) -> Any:
    from pypcd4 import MetaData

    try:
        # The versions differ in nothing that is read here.
        header = MetaData.parse_header([line for line in lines if not line.startswith("VERSION")])
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{name}: expected a PCD header with FIELDS, SIZE, TYPE, COUNT, WIDTH, POINTS and DATA.\n"
            "Export it again, or save it as PLY."
        ) from error
    if not len(header.fields) == len(header.size) == len(header.type) == len(header.count):
        raise InputError(f"{name}: FIELDS, SIZE, TYPE and COUNT differ in length.\nExport it again.")
    if not set("xyz") <= set(header.fields):
        raise InputError(f"{name}: its points have {listing(header.fields)}.\nName the coordinates x, y, z.")
    if not header.points:
        raise InputError(f"{name} has no points.\nGive a scan with at least one.")
    remedy = "Save only x, y and z."
    require_within(sum(header.count), _MAX_VALUES_A_POINT, where=name, unit="values a point", remedy=remedy)
    return header


def _binary_pcd(stream: IO[bytes], header: Any, name: str) -> Iterator[FloatArray]:
    from pypcd4 import PointCloud

    size = header.points * sum(size * count for size, count in zip(header.size, header.count, strict=True))
    require_within(size, MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
    try:
        records = PointCloud.from_fileobj(stream).pc_data
        points = np.column_stack([records[axis] for axis in "xyz"])
    except (ValueError, KeyError, TypeError, RuntimeError, OverflowError, struct.error) as error:
        raise InputError(f"{name} is damaged, cut short or older than PCD 0.7.\nExport it again.") from error
    if len(points) < header.points:
        raise _cut_short(name, header.points, len(points))
    yield points if points.dtype == np.float32 else points.astype(np.float64)
