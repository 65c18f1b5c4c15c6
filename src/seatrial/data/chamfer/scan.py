"""Exact nearest neighbours in any dimension: screen every pair, then measure the few that could be nearest."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from seatrial.core.arrays import FloatArray
from seatrial.core.parallel import blas_threads, thread_map
from seatrial.data.chamfer.metric import Lengths, Rows, lengths_between
from seatrial.data.chamfer.screens import ProductScreen, Screen, pair_cost, screen_for

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_SCORES_AT_ONCE = 1 << 19
_CELLS_AT_ONCE = 1 << 18
_WORTH_A_THREAD_NS = 5e5


@dataclass(frozen=True, slots=True)
class Nearest:
    """The nearest reference row found so far for each query."""

    lengths: Lengths
    neighbours: Rows

    @classmethod
    def unknown(cls, count: int) -> "Nearest":
        return cls(np.full(count, np.inf), np.zeros(count, np.intp))

    def __getitem__(self, part: slice) -> "Nearest":
        return Nearest(self.lengths[part], self.neighbours[part])

    def offer(self, queries: Rows, lengths: Lengths, neighbours: Rows) -> None:
        """Keep the better of each query's answers. No query may be named twice."""
        better = lengths < self.lengths[queries]
        self.lengths[queries[better]], self.neighbours[queries[better]] = lengths[better], neighbours[better]


def scan(queries: FloatArray, reference: FloatArray, p: float, jobs: int) -> Nearest:
    count, columns = queries.shape
    jobs = max(1, min(jobs, int(count * len(reference) * pair_cost(columns, p) / _WORTH_A_THREAD_NS)))
    block_rows = int(np.clip(_CELLS_AT_ONCE // columns, 512, 8192))
    # Each thread prepares the blocks that it reads, so few queries are better shared out by reference row.
    by_query = count >= 1024 * jobs or count > len(reference)
    parts = even_slices(count, jobs if by_query else 1)
    segments = even_slices(len(reference), 1 if by_query else jobs)

    def search(task: tuple[slice, slice]) -> Nearest:
        mine, segment = queries[task[0]], reference[task[1]]
        partial = Nearest.unknown(len(mine))
        for span in even_slices(len(segment), -(-len(segment) // block_rows)):
            block = segment[span]
            screen, numbers = screen_for(block, p), task[1].start + np.arange(span.start, span.stop)
            for chunk in slices(len(mine), min(4096, max(256, _SCORES_AT_ONCE // len(block)))):
                _improve(partial[chunk], mine[chunk], block, numbers, screen, p)
        return partial

    tasks = [(part, segment) for part in parts for segment in segments]
    nearest = Nearest.unknown(count)
    for (part, _), partial in zip(tasks, product_map(search, tasks, jobs), strict=True):
        nearest.offer(np.arange(part.start, part.stop), partial.lengths, partial.neighbours)
    return nearest


def _improve(
    nearest: Nearest,
    queries: FloatArray,
    block: FloatArray,
    numbers: Rows,
    screen: Screen,
    p: float,
    last: bool = False,
) -> None:
    scores, centred = screen.scores(queries)
    winners = scores.argmin(axis=1)
    # Comparisons are negated so that a score lost to overflow (NaN) is measured, not skipped.
    beaten = scores[np.arange(len(queries)), winners] > screen.limits(centred, nearest.lengths)
    rows = np.flatnonzero(~beaten & (nearest.lengths > 0))
    if not len(rows):
        return
    winners = winners[rows]
    nearest.offer(rows, lengths_between(queries[rows], block[winners], p), numbers[winners])

    scores[rows, winners] = np.inf
    limits = screen.limits(centred[rows], nearest.lengths[rows])
    runners_up = (scores if len(rows) == len(scores) else scores[rows]).min(axis=1)
    close = ~(runners_up > limits) & (nearest.lengths[rows] > 0)
    if not close.any():
        return
    rows = rows[close]
    rivals = ~(scores[rows, : len(block)] > np.nextafter(limits[close].astype(scores.dtype), np.inf)[:, None])
    if last or np.count_nonzero(rivals) <= 32 * len(rows) + 256:
        asked, candidates = np.divmod(np.flatnonzero(rivals), len(block))
        for some in slices(len(asked), max(1, _CELLS_AT_ONCE // block.shape[1])):
            who, whom = rows[asked[some]], candidates[some]
            lengths = lengths_between(queries[who], block[whom], p)
            order = np.lexsort((lengths, who))
            best = order[np.diff(who[order], prepend=-1) > 0]
            nearest.offer(who[best], lengths[best], numbers[whom[best]])
        return
    # A crowd of rivals is either copies of one row, or a cluster too far from the middle for float32.
    crowd = np.flatnonzero(rivals.any(axis=0))
    crowd = crowd[distinct_rows(block[crowd])]
    finer = ProductScreen(block[crowd], np.float64) if p == 2 else screen_for(block[crowd], p)
    again = Nearest(nearest.lengths[rows], nearest.neighbours[rows])
    _improve(again, queries[rows], block[crowd], numbers[crowd], finer, p, last=True)
    nearest.offer(rows, again.lengths, again.neighbours)


def distinct_rows(points: FloatArray) -> Rows:
    """The first index of each different row, in order."""
    whole_rows = np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
    return np.sort(np.unique(whole_rows, return_index=True)[1])


def product_map(function: Callable[[Item], Answer], items: Iterable[Item], jobs: int) -> list[Answer]:
    """`thread_map` with BLAS held to one thread a call, so that the steps between products run in parallel too."""

    def quietly(item: Item) -> Answer:
        # A score that overflows float32 is allowed for where it is used.
        with np.errstate(over="ignore", invalid="ignore"):
            return function(item)

    with blas_threads(1):
        return thread_map(quietly, items, jobs=jobs)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def even_slices(count: int, parts: int) -> list[slice]:
    return slices(count, max(1, -(-count // parts)))
