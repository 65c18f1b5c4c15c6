"""Few columns, in plain torch: a beam search down a tree of boxes over the rows in Morton order."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from seatrial.engines.neighbours.exact import distances_between, take
from seatrial.engines.neighbours.rounding import Frame

_FAN = 16
_HALF_BITS = 10


class TreeScreen:
    """Each level keeps a query's nearest boxes. The nearest of those that were dropped bounds all the other rows."""

    def __init__(self, y: Tensor, shown: Tensor, frame: Frame, p: float):
        self._p, self._columns = p, y.shape[2]
        shown = shown & y.isfinite().all(2)
        order = _morton_keys(frame.rounded(y, torch.float32)).masked_fill_(~shown, 1 << 62).argsort()
        self._leaves = _grouped(order[..., None], y.shape[1])[..., 0]
        points, hidden = take(y, order), ~take(shown, order)[..., None]
        # A box is its low corner and minus its high one, so that one minimum merges boxes.
        boxes = _grouped(torch.cat([points, -points], 2).masked_fill_(hidden, torch.inf), torch.inf).amin(2)
        self._levels = [_grouped(boxes, torch.inf)]
        """From the root down: (N, nodes, `_FAN`, 2 D), the boxes of each node's children."""
        while self._levels[0].shape[1] > 1:
            self._levels.insert(0, _grouped(self._levels[0].amin(2), torch.inf))

    def bytes_per_query(self, count: int) -> int:
        return count * (40 * self._columns + 32)

    def nominate(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        beam, children, x = count // _FAN, torch.arange(_FAN, device=x.device), x[:, :, None]
        nodes = torch.zeros((*x.shape[:2], 1), dtype=torch.int64, device=x.device)
        floor = torch.full(x.shape[:2], torch.inf, dtype=torch.float64, device=x.device)
        for level, below in zip(self._levels, [*self._levels[1:], self._leaves], strict=True):
            low, minus_high = take(level, nodes).flatten(2, 3).chunk(2, 3)
            nodes = (nodes[..., None] * _FAN + children).flatten(2)
            gaps = distances_between(x, x.maximum(low).minimum(-minus_high), self._p)
            # Boxes that only fill up a node come last, even after empty ones and for a query of NaN.
            gaps = gaps.nan_to_num_(torch.finfo(gaps.dtype).max).masked_fill_(nodes >= below.shape[1], torch.inf)
            kept = min(beam, below.shape[1], nodes.shape[2] - (_FAN - 1 if level.shape[1] > 1 else 0))
            gaps, places = gaps.topk(min(kept + 1, nodes.shape[2]), largest=False)
            if kept < nodes.shape[2]:
                floor = floor.minimum(gaps[..., kept])
            nodes = nodes.gather(2, places[..., :kept])
        return take(self._leaves, nodes).flatten(2), floor


def _grouped(values: Tensor, filler: float) -> Tensor:
    """(N, P, C) as (N, groups, `_FAN`, C)."""
    return pad(values, (0, 0, 0, -values.shape[1] % _FAN), value=filler).unflatten(1, (-1, _FAN))


def _morton_keys(scaled: Tensor) -> Tensor:
    """Interleaves the coordinates' bits, half of them at a time, through a table."""
    columns, device = scaled.shape[2], scaled.device
    half = min(_HALF_BITS, 31 // columns)
    cells = ((scaled / 512 + 0.5) * 4**half).clamp_(0, 4**half - 1).long()
    bits = torch.arange(half, device=device)
    spread = ((torch.arange(2**half, device=device)[:, None] >> bits & 1) << bits * columns).sum(1)
    keys = spread[cells >> half] << half * columns | spread[cells & 2**half - 1]
    return (keys << torch.arange(columns, device=device)).sum(2)
