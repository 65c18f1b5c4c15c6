"""Sets that do not fit in memory: the same bounds and queries, a block at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from seatrial.core.arrays import FloatArray, as_matrix, as_numpy, require_finite
from seatrial.core.errors import InputError
from seatrial.core.progress import report_progress
from seatrial.data.chamfer.cells import bound_cost
from seatrial.data.chamfer.metric import Lengths, Norm, Rows
from seatrial.data.chamfer.scan import Nearest, even_slices, slices
from seatrial.data.chamfer.screens import pair_cost
from seatrial.data.chamfer.search import CURVE_COLUMNS, Settings, search_for

Blocks = Callable[[], Iterable[ArrayLike]]
_READING_A_CELL_NS = 3.0
_BYTES_A_BOUND = 16
_FEWEST_IN_A_STRATUM = 10_000


class Stream:
    """A set that can be read again and again. The first reading checks it and counts its rows."""

    def __init__(self, blocks: Blocks, name: str, norm: Norm):
        if not callable(blocks):
            raise InputError(
                f"{name}: expected a function that yields the rows in blocks each time it is called.\n"
                "For an array in memory, use chamfer()."
            )
        self._blocks, self.name, self._norm = blocks, name, norm
        self.count, self.columns, self.dtype = 0, 0, np.dtype(np.float32)
        for raw in blocks():
            if not (block := as_numpy(raw)).size:
                continue
            if block.ndim == 2 and block.dtype.kind == "f":
                require_finite(block, name, self.count)
            block = norm.prepared(as_matrix(block, name), name, self.count)
            if self.columns not in (0, block.shape[1]):
                raise InputError(
                    f"{name}, row {self.count}: found {block.shape[1]} columns after {self.columns}.\n"
                    "Give every block the same columns."
                )
            self.count, self.columns = self.count + len(block), block.shape[1]
            self.dtype = np.result_type(self.dtype, block)
        if not self.count:
            raise InputError(f"{name} is empty.\nGive at least one row and one column.")

    def pieces(self) -> Iterator[tuple[int, FloatArray]]:
        """The caller's blocks, each with its first row's number."""
        start = 0
        for raw in self._blocks():
            if (block := as_numpy(raw)).size:
                if start + len(block) > self.count:
                    start = -1
                    break
                yield start, block.astype(self.dtype, copy=False).reshape(len(block), self.columns)
                start += len(block)
        if start != self.count:
            raise InputError(
                f"{self.name} had {self.count:,} rows at first, and another number when read again.\n"
                "Streaming reads a set several times: give a file that stays as it is, not a pipe or a spent iterator."
            )

    def blocks(self, size: int, wanted: Rows | range) -> Iterator[tuple[slice, FloatArray]]:
        """These rows, in blocks of `size`, each with its indices among them. A block lasts until the next is read."""
        buffer, done, held = np.empty((min(size, len(wanted)), self.columns), self.dtype), 0, 0
        for start, piece in self.pieces():
            if isinstance(wanted, range):
                rest = wanted[done + held :]
                piece = piece[rest.start - start : max(0, rest.stop - start) : rest.step] if rest else piece[:0]
            else:
                piece = piece[wanted[done + held : wanted.searchsorted(start + len(piece))] - start]
            while len(piece):
                taken = min(len(piece), len(buffer) - held)
                buffer[held : held + taken], piece, held = piece[:taken], piece[taken:], held + taken
                if held == len(buffer) or done + held == len(wanted):
                    if self._norm.angular:
                        for part in slices(held, 1024):
                            buffer[part] = self._norm.prepared(buffer[part], self.name)
                    yield slice(done, done + held), buffer[:held]
                    done, held = done + held, 0
            if done == len(wanted):
                return


def strata(points: Stream, reference: Stream, settings: Settings, memory: int) -> list["StreamSearch"]:
    """Searches over runs of `points`, each short enough that its bounds take at most half of the memory."""
    runs = even_slices(points.count, math.ceil(points.count / max(_FEWEST_IN_A_STRATUM, memory // 2 // _BYTES_A_BOUND)))
    for_blocks = max(memory // 2, memory - runs[0].stop * _BYTES_A_BOUND)
    return [StreamSearch(points, run, reference, settings, for_blocks) for run in runs]


class StreamSearch:
    """Holds a block of each set at a time. Rows are numbered from the start of `run`."""

    def __init__(self, points: Stream, run: slice, reference: Stream, settings: Settings, memory: int):
        self._points, self._run, self._reference, self._settings = points, range(points.count)[run], reference, settings
        self.count, columns = len(self._run), points.columns
        itemsize = max(points.dtype.itemsize, reference.dtype.itemsize)
        # Beside its own numbers, a row takes its sketch or its sorted copy, and some indices.
        self._size = max(256, memory // (2 * (columns * itemsize + min(200, 60 + 16 * columns))))
        self._parts = math.ceil(reference.count / self._size)

        held = min(self._size, self.count), min(self._size, reference.count)
        reading = _READING_A_CELL_NS * columns
        if columns <= CURVE_COLUMNS and not settings.sketch:
            self.query_cost, block_pair, reading = 2000.0 * self._parts, 60.0 * sum(held), reading + 40
        else:
            self.query_cost = reference.count * pair_cost(columns, settings.p)
            block_pair = bound_cost(*held, columns, settings.p)
        self.batch_cost = reading * (self.count + reference.count)
        self.tighten_cost = self._parts * (block_pair * self.count / held[0] + reading * self.count)

    def bounds(self) -> Lengths:
        """From one block of reference rows, taken evenly from the whole set. Ordinary data needs no more."""
        bounds = np.full(self.count, np.inf)
        self._lower(bounds, range(0, self._reference.count, self._parts))
        return bounds

    def tighten(self, bounds: Lengths) -> None:
        self._lower(bounds, range(self._reference.count))

    def _lower(self, bounds: Lengths, reference_rows: range) -> None:
        for _, block in self._reference.blocks(self._size, reference_rows):
            for part, chunk in self._points.blocks(self._size, self._run):
                search = search_for(chunk, block, self._settings)
                rows = part.start + search.original(np.arange(len(chunk)))
                bounds[rows] = np.minimum(bounds[rows], search.bounds())
                del search
                report_progress("Bounding distances", part.stop, self.count)

    def solve(self, rows: Rows | slice) -> Nearest:
        wanted = self._run[rows] if isinstance(rows, slice) else self._run.start + rows
        nearest = Nearest.unknown(len(wanted))
        for part, queries in self._points.blocks(self._size, wanted):
            for span, block in self._reference.blocks(self._size, range(self._reference.count)):
                search = search_for(queries, block, replace(self._settings, sketch=None))
                in_block = search.solve(slice(None))
                nearest[part].offer(
                    search.original(np.arange(len(queries))), in_block.lengths, span.start + in_block.neighbours
                )
                del search
        return nearest

    def original(self, rows: Rows) -> Rows:
        return rows
