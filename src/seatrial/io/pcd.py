"""The points of a PCD scan, the format of PCL, ROS and Open3D: ASCII, binary or compressed."""

import re
import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import IO, Any

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing
from seatrial.io.containers import MAX_BYTES, peek
from seatrial.io.meshes import Line, counted_vertices, cut_short, from_text
from seatrial.io.tables.source import TOO_LARGE

_START = re.compile(rb"(#[^\n]*\n)*VERSION [\d.]+\s+FIELDS ")
_END = re.compile(rb"^DATA \w+", re.MULTILINE)
_MAX_HEADER, _MAX_VALUES_A_POINT = 1 << 16, 1 << 16


def pcd_blocks(stream: IO[bytes], name: str, suffix: str, encoding: str | None) -> Iterator[FloatArray] | None:
    """The (n, 3) blocks of a PCD file, NaN points too. `None` for any other file."""
    head = peek(stream, _MAX_HEADER)
    if suffix != ".pcd" and not _START.match(head):
        return None
    end = _END.search(head)
    lines = head[: end.end()].decode("utf-8-sig", "replace").splitlines() if end else []
    header = _header(lines, name)
    if header.data != "ascii":
        return _binary(stream, header, name)
    starts = dict(zip(header.fields, accumulate(header.count, initial=0), strict=False))

    def after_header(rows: Iterator[Line], name: str) -> Iterator[FloatArray]:
        body = (row for row in rows if row[0] > len(lines))
        return counted_vertices(header.points, body, [starts[axis] for axis in "xyz"], name)

    return from_text(stream, name, encoding, after_header)


def _header(lines: list[str], name: str) -> Any:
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


def _binary(stream: IO[bytes], header: Any, name: str) -> Iterator[FloatArray]:
    from pypcd4 import PointCloud

    size = header.points * sum(size * count for size, count in zip(header.size, header.count, strict=True))
    require_within(size, MAX_BYTES, where=name, unit="unpacked bytes", remedy=TOO_LARGE)
    try:
        records = PointCloud.from_fileobj(stream).pc_data
        points = np.column_stack([records[axis] for axis in "xyz"])
    except (ValueError, KeyError, TypeError, RuntimeError, OverflowError, struct.error) as error:
        raise InputError(f"{name} is damaged, cut short or older than PCD 0.7.\nExport it again.") from error
    if len(points) < header.points:
        raise cut_short(name, header.points, len(points))
    yield points if points.dtype == np.float32 else points.astype(np.float64)
