"""A screen of all pairs in Triton, which stores no matrix of scores: on tensor cores in l2, in float32 otherwise.

Row j belongs to bucket j mod B. A program holds the best score, its row and the second best score of 64 buckets for a
tile of queries, and updates them elementwise, so its loop has no reduction and no branch. The buckets' best rows are
the nominees. No other row scores under the least of the second bests.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from seatrial.engines.neighbours.rounding import Frame
from seatrial.engines.neighbours.screens import Rounded

_LANES = 64
_PROGRAMS = 1024
"""Several for each multiprocessor of a large GPU. Few queries reach it through more buckets."""


@triton.jit
def _place(query_count: tl.tensor, segments: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """Programs that run at one time share a segment of rows, which therefore stays in the L2 cache."""
    program, tiles = tl.program_id(0), query_count // QUERIES
    queries = (program % tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    return (program // tiles // segments).to(tl.int64), program // tiles % segments, queries


@triton.jit
def _keep(scores: tl.tensor, tile: tl.tensor, best: tl.tensor, best_tile: tl.tensor, second: tl.tensor) -> tl.tuple:
    second = tl.minimum(second, tl.maximum(best, scores))
    return tl.minimum(best, scores), tl.where(scores < best, tile, best_tile), second


@triton.jit(do_not_specialize=["segments"])
def screen_kernel(
    x: tl.tensor,
    y: tl.tensor,
    heights: tl.tensor,
    lengths: tl.tensor,
    best_scores: tl.tensor,
    best_tiles: tl.tensor,
    second_scores: tl.tensor,
    query_count: tl.tensor,
    row_count: tl.tensor,
    segments: tl.tensor,
    COLUMNS: tl.constexpr,
    P: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`x` and `y` hold whole tiles: (N, rows, COLUMNS) in float16 for l2, else (N, COLUMNS, rows) in float32."""
    cloud, segment, queries = _place(query_count, segments, QUERIES)
    lanes, depths = tl.arange(0, LANES), tl.arange(0, DEPTH)
    x += cloud * query_count * COLUMNS
    y += cloud * row_count * COLUMNS
    heights += cloud * row_count
    if P == 2:
        x += queries[:, None] * COLUMNS + depths[None, :]
        if COLUMNS == DEPTH:
            resident = tl.load(x)
    else:
        x += queries[:, None]

    best = tl.full((QUERIES, LANES), float("inf"), tl.float32)
    second = tl.full((QUERIES, LANES), float("inf"), tl.float32)
    best_tile = tl.zeros((QUERIES, LANES), tl.int32) + segment
    tiles = tl.cdiv(tl.load(lengths + cloud), LANES).to(tl.int32)
    # Stages that are named here prefetch the heights too, not only the product's operand.
    for tile in tl.range(segment, tiles, segments, num_stages=3 if COLUMNS == DEPTH else None):
        first = tl.cast(tile, tl.int64) * LANES
        sums = tl.zeros((QUERIES, LANES), tl.float32)
        if P == 2:
            theirs = y + first * COLUMNS + (lanes[None, :] * COLUMNS + depths[:, None])
            if COLUMNS == DEPTH:
                sums = tl.dot(resident, tl.load(theirs), sums)
            else:
                for start in range(0, COLUMNS, DEPTH):
                    sums = tl.dot(tl.load(x + start), tl.load(theirs + start), sums)
        else:
            ours, theirs = x, y + first + lanes[None, :]
            for _ in tl.range(COLUMNS, loop_unroll_factor=2):
                gaps = tl.abs(tl.load(ours) - tl.load(theirs))
                if P == 1:
                    sums += gaps
                elif P == 1.5:
                    sums += gaps * tl.sqrt(gaps)
                else:
                    sums += tl.exp2(P * tl.log2(gaps))
                ours, theirs = ours + query_count, theirs + row_count
        scores = sums + tl.load(heights + first + lanes)[None, :]
        best, best_tile, second = _keep(scores, tile, best, best_tile, second)

    slots = (cloud * query_count + queries) * segments + segment
    tl.store(best_scores + slots[:, None] * LANES + lanes[None, :], best)
    tl.store(best_tiles + slots[:, None] * LANES + lanes[None, :], best_tile)
    tl.store(second_scores + slots, tl.min(second, 1))


def screen_settings(columns: int, p: float) -> dict[str, Any]:
    """The kernel's constants and launch options. A thread's share of four tiles must fit its registers."""
    if p != 2:
        return {"COLUMNS": columns, "P": p, "QUERIES": 32, "LANES": _LANES, "DEPTH": 1, "num_warps": 4}
    depth = max(16, triton.next_power_of_2(columns)) if columns <= 128 else 64
    tile = {"QUERIES": 128, "LANES": _LANES, "DEPTH": depth}
    return {"COLUMNS": triton.cdiv(columns, depth) * depth, "P": 2.0, **tile, "num_warps": 8, "num_stages": 3}


class TritonScreen(Rounded):
    def __init__(self, y: Tensor, lengths: Tensor, shown: Tensor, frame: Frame, p: float):
        super().__init__(frame, y.shape[2], p, torch.float16 if p == 2 else torch.float32)
        self._lengths, self._settings = lengths, screen_settings(y.shape[2], p)
        rounded, short = frame.rounded(y, self._dtype), -y.shape[1] % _LANES
        heights = self._heights(rounded) if p == 2 else torch.zeros_like(shown, dtype=torch.float32)
        self._row_heights = pad(heights.masked_fill_(~shown, torch.inf), (0, short), value=torch.inf).contiguous()
        self._targets = self._laid_out(rounded.neg_() if p == 2 else rounded, short)

    def bytes_per_query(self, count: int) -> int:
        return 8 * _LANES * self._segments(count) + 16 * self._columns

    def nominate(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rounded, (clouds, asked, _) = self._frame.rounded(x, self._dtype), x.shape
        queries = asked + -asked % self._settings["QUERIES"]
        tiles = clouds * queries // self._settings["QUERIES"]
        segments = self._segments(count, min(_PROGRAMS // tiles, 256))
        scores = x.new_empty((clouds, queries, segments * _LANES), dtype=torch.float32)
        best_tiles, seconds = torch.empty_like(scores, dtype=torch.int32), scores.new_empty((clouds, queries, segments))
        inputs = self._laid_out(rounded, queries - asked), self._targets, self._row_heights, self._lengths
        sizes = queries, self._row_heights.shape[1], segments
        with torch.cuda.device_of(x):
            screen_kernel[(tiles * segments,)](*inputs, scores, best_tiles, seconds, *sizes, **self._settings)
        scores, buckets = scores[:, :asked].topk(min(count + 1, scores.shape[2]), largest=False)
        rows = best_tiles.gather(2, buckets).long() * _LANES + buckets % _LANES
        score = scores[..., -1].minimum(seconds[:, :asked].amin(2))
        return rows[..., :-1], self._floor(rounded, score if self._p == 2 else score.double() ** (1 / self._p))

    def _segments(self, count: int, fewest: int = 1) -> int:
        """Enough buckets that a query's few best rows seldom share one, and no more than there are rows."""
        return min(max(8, count * count // 16, fewest), self._row_heights.shape[1] // _LANES)

    def _laid_out(self, rounded: Tensor, more_rows: int) -> Tensor:
        padded = pad(rounded, (0, self._settings["COLUMNS"] - self._columns, 0, more_rows))
        return (padded if self._p == 2 else padded.mT).contiguous()
