"""Few columns, in Triton: sorted tiles of queries walk a tree of boxes, in float64, with no wait for the device.

Both clouds go into Morton order. 32 rows make a leaf and 32 leaves a group, each with its bounding box. One warp takes
32 queries, and opens the nearest box that any of them still needs, until none is left.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seatrial.engines.neighbours.exact import Found

_FAN = tl.constexpr(32)
_CLOSED = tl.constexpr(2**31 - 1)
_SAMPLE, _KEYS_AT_ONCE = tl.constexpr(128), tl.constexpr(512)
_INF = tl.constexpr(float("inf"))
# Without fused multiply-adds, a sum has the bits that brute force gives it, so the same rows tie.
SEARCH_OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


@triton.jit(do_not_specialize=["size"])
def keys_kernel(points: tl.tensor, lengths: tl.tensor, keys: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Morton keys, on a grid over twice the box of a sample. Padding comes last."""
    bits: tl.constexpr = min(62 // COLUMNS, 20)
    blocks = tl.cdiv(size, _KEYS_AT_ONCE)
    cloud = (tl.program_id(0) // blocks).to(tl.int64)
    rows = (tl.program_id(0) % blocks).to(tl.int64) * _KEYS_AT_ONCE + tl.arange(0, _KEYS_AT_ONCE)
    length = tl.load(lengths + cloud)
    points += cloud * size * COLUMNS
    columns = tl.arange(0, 4)
    sampled = (2 * tl.arange(0, _SAMPLE) + 1) * length // (2 * _SAMPLE)
    sample = tl.load(points + sampled[:, None] * COLUMNS + columns, columns[None, :] < COLUMNS, 0).to(tl.float64)
    sample = tl.where(tl.abs(sample) < _INF, sample, 0)
    low, high = tl.min(sample, 0), tl.max(sample, 0)
    width = tl.max(high - low, 0)
    is_real = (rows < length)[:, None] & (columns < COLUMNS)[None, :]
    values = tl.load(points + rows[:, None] * COLUMNS + columns, is_real, 0).to(tl.float64)
    shares = (values - (low + high)[None, :] / 2) * (0.5 / tl.where(width > 0, width, 1)) + 0.5
    cells = (tl.where(is_real & (shares > 0), tl.minimum(shares, 1), 0) * (2**bits - 1)).to(tl.int64)
    spread = tl.zeros_like(cells)
    for bit in tl.static_range(bits):
        spread |= (cells & (1 << bit)) << (bit * (COLUMNS - 1))
    key = tl.sum(spread << columns[None, :], 1)
    tl.store(keys + cloud * size + rows, tl.where(rows < length, key, 1 << 62), rows < size)


@triton.jit(do_not_specialize=["size", "group_count"])
def boxes_kernel(
    y: tl.tensor,
    order: tl.tensor,
    lengths: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    leaves: tl.tensor,
    groups: tl.tensor,
    size: tl.tensor,
    group_count: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Gathers a group's rows, column by column, and finds its boxes. Padding and NaN become infinitely far."""
    group = tl.program_id(0).to(tl.int64)
    cloud, fan = group // group_count, tl.arange(0, _FAN)
    slots = fan[:, None] * _FAN + fan[None, :]
    places = group % group_count * _FAN * _FAN + slots
    is_real = places < tl.load(lengths + cloud)
    indices = tl.load(order + cloud * size + places, is_real, 0)
    tl.store(rows + group * _FAN * _FAN + slots, indices.to(tl.int32))
    for column in tl.static_range(COLUMNS):
        values = tl.load(y + (cloud * size + indices) * COLUMNS + column, is_real, 0).to(tl.float64)
        is_finite = is_real & (tl.abs(values) < _INF)
        lows, highs = tl.where(is_finite, values, _INF), tl.where(is_finite, values, -_INF)
        tl.store(points + ((group * _FAN + fan[:, None]) * COLUMNS + column) * _FAN + fan[None, :], lows)
        low, high = tl.min(lows, 1), tl.max(highs, 1)
        tl.store(leaves + ((group * _FAN + fan) * COLUMNS + column) * 2, low)
        tl.store(leaves + ((group * _FAN + fan) * COLUMNS + column) * 2 + 1, high)
        tl.store(groups + (group * COLUMNS + column) * 2, tl.min(low, 0))
        tl.store(groups + (group * COLUMNS + column) * 2 + 1, tl.max(high, 0))


@triton.jit
def _power(gaps: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """l1 or l2 only: with other powers in float64, the kernel spills its registers."""
    return gaps * gaps if P == 2 else tl.abs(gaps)


@triton.jit
def _members() -> tl.tensor:
    """(members, queries): the numbers of a leaf's rows, or of a node's boxes.

    Loads that are this wide, and not consecutive, make Triton give each thread one query and all the members. With any
    other layout, every thread holds every query, which spills, and each minimum crosses the warp.
    """
    return tl.broadcast_to(tl.arange(0, _FAN)[:, None] ^ 1, (_FAN, _FAN))


@triton.jit
def _rank(sums: tl.tensor) -> tl.tensor:
    """Integers in the order of these sums. Rounding may make unequal sums equal, which only opens more boxes."""
    return sums.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _tickets(query: tl.tuple, boxes: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """(boxes, queries): the rank of the distance between them, with the box's number in its lowest bits."""
    members = _members()
    corners = boxes + members * 2 * COLUMNS
    sums = tl.zeros((_FAN, _FAN), tl.float64)
    for column in tl.static_range(COLUMNS):
        below, above = tl.load(corners + 2 * column) - query[column], query[column] - tl.load(corners + 2 * column + 1)
        gaps = tl.where(below > above, below, above)
        sums += _power(tl.where(gaps > 0, gaps, 0), P)
    return tl.where(members < count, _rank(sums) & -_FAN | members, _CLOSED)


@triton.jit
def _next(tickets: tl.tensor, best: tl.tensor) -> tl.tensor:
    """The least ticket of a box that could hold a row as near as some query's best. The margin covers the numbers."""
    least = tl.min(tickets, 0)
    return tl.min(tl.where(least <= _rank(best) + 2 * _FAN, least, _CLOSED), 0)


@triton.jit
def _closed(tickets: tl.tensor, ticket: tl.tensor) -> tl.tensor:
    return tl.where(_members() == ticket % _FAN, _CLOSED, tickets)


@triton.jit(do_not_specialize=["size", "group_count"])
def search_kernel(
    x: tl.tensor,
    order: tl.tensor,
    x_lengths: tl.tensor,
    y_lengths: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    leaves: tl.tensor,
    groups: tl.tensor,
    distances: tl.tensor,
    neighbours: tl.tensor,
    size: tl.tensor,
    group_count: tl.tensor,
    COLUMNS: tl.constexpr,
    P: tl.constexpr,
) -> None:
    tiles, fan = tl.cdiv(size, _FAN), tl.arange(0, _FAN)
    cloud = (tl.program_id(0) // tiles).to(tl.int64)
    places = (tl.program_id(0) % tiles).to(tl.int64) * _FAN + fan
    slots = cloud * size + tl.load(order + cloud * size + places, places < size, 0)
    is_live = places < tl.load(x_lengths + cloud)
    query = ()  # type: tuple[tl.tensor, ...]
    for column in tl.static_range(COLUMNS):
        values = tl.load(x + slots * COLUMNS + column, is_live, 0).to(tl.float64)
        is_live &= tl.abs(values) < _INF
        query += (tl.where(is_live, values, 0)[None, :],)
    best, neighbour = tl.where(is_live, _INF, -1).to(tl.float64), tl.zeros((_FAN,), tl.int32)

    first_group = cloud * group_count
    filled = tl.cdiv(tl.load(y_lengths + cloud), _FAN * _FAN).to(tl.int32)
    runs = tl.cdiv(filled, _FAN)
    # Start with the run of groups that holds the nearest box, so that the others are mostly ruled out at sight.
    home, closest = 0, _CLOSED
    for run in range(tl.where(runs > 1, runs, 0)):
        boxes = groups + (first_group + run * _FAN) * 2 * COLUMNS
        ticket = _next(_tickets(query, boxes, filled - run * _FAN, COLUMNS, P), best)
        home, closest = tl.where(ticket < closest, run, home), tl.minimum(ticket, closest)

    for turn in range(runs):
        start = (home + turn) % runs * _FAN
        group_tickets = _tickets(query, groups + (first_group + start) * 2 * COLUMNS, filled - start, COLUMNS, P)
        group = _next(group_tickets, best)
        while group < _CLOSED:
            first_leaf = (first_group + start + group % _FAN) * _FAN
            leaf_tickets = _tickets(query, leaves + first_leaf * 2 * COLUMNS, _FAN, COLUMNS, P)
            leaf = _next(leaf_tickets, best)
            while leaf < _CLOSED:
                first_row = (first_leaf + leaf % _FAN) * _FAN
                sums = tl.zeros((_FAN, _FAN), tl.float64)
                for column in tl.static_range(COLUMNS):
                    theirs = tl.load(points + first_row * COLUMNS + column * _FAN + _members())
                    sums += _power(query[column] - theirs, P)
                least = tl.min(sums, 0)
                row = tl.min(tl.where(sums == least[None, :], tl.load(rows + first_row + _members()), _CLOSED), 0)
                is_nearer = (least < best) | (least == best) & (row < neighbour)
                best, neighbour = tl.where(is_nearer, least, best), tl.where(is_nearer, row, neighbour)
                leaf_tickets = _closed(leaf_tickets, leaf)
                leaf = _next(leaf_tickets, best)
            group_tickets = _closed(group_tickets, group)
            group = _next(group_tickets, best)

    best = tl.where(is_live, best, _INF)
    if P == 2:
        best = tl.sqrt(best)
    tl.store(distances + slots, best, places < size)
    tl.store(neighbours + slots, neighbour.to(tl.int64), places < size)


class TritonTree:
    def __init__(self, y: Tensor, lengths: Tensor, p: float):
        self._lengths, self._p, (clouds, size, columns) = lengths, p, y.shape
        fan = _FAN.value
        self._group_count = triton.cdiv(size, fan * fan)
        groups, y = clouds * self._group_count, y.contiguous()
        self._tree = (
            y.new_empty((groups * fan, columns, fan), dtype=torch.float64),
            y.new_empty((groups * fan, fan), dtype=torch.int32),
            y.new_empty((groups * fan, columns, 2), dtype=torch.float64),
            y.new_empty((groups + fan, columns, 2), dtype=torch.float64),  # A last run is read whole.
        )
        with torch.cuda.device_of(y):
            boxes_kernel[(groups,)](
                y, _morton_order(y, lengths), lengths, *self._tree, size, self._group_count, columns
            )

    def search(self, x: Tensor, lengths: Tensor) -> Found:
        (clouds, size, columns), x = x.shape, x.contiguous()
        distances, neighbours = (x.new_empty((clouds, size, 1), dtype=each) for each in (torch.float64, torch.int64))
        with torch.cuda.device_of(x):
            inputs = x, _morton_order(x, lengths), lengths, self._lengths, *self._tree
            search_kernel[(clouds * triton.cdiv(size, _FAN.value),)](
                *inputs, distances, neighbours, size, self._group_count, columns, self._p, **SEARCH_OPTIONS
            )
        return distances, neighbours


def _morton_order(points: Tensor, lengths: Tensor) -> Tensor:
    clouds, size, columns = points.shape
    keys = points.new_empty((clouds, size), dtype=torch.int64)
    keys_kernel[(clouds * triton.cdiv(size, _KEYS_AT_ONCE.value),)](points, lengths, keys, size, columns)
    return keys.argsort()
