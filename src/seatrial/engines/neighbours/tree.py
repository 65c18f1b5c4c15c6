"""Few columns, in plain torch: a beam search down the boxes of a k-d tree."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from seatrial.engines.neighbours.exact import distances_between, take

_FAN = 16


class TreeScreen:
    """Each level keeps a query's nearest boxes. The nearest of those that were dropped bounds all the other rows."""

    def __init__(self, y: Tensor, shown: Tensor, p: float):
        self._p, self._columns = p, y.shape[2]
        shown = shown & y.isfinite().all(2)
        order = _kd_order(y, shown)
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


def _kd_order(y: Tensor, shown: Tensor) -> Tensor:
    """Cuts every node in four across its widest column, a level at a time. Rows that are not `shown` come last.

    Morton order is quicker to make, but its boxes overlap so much that a narrow beam misses most queries in a volume.
    """
    clouds, size, columns = y.shape
    nodes, width = 1, _FAN << ((size - 1) // _FAN).bit_length()
    points = pad(y.masked_fill(~shown[..., None], torch.inf), (0, 0, 0, width - size), value=torch.inf)
    order = torch.arange(width, device=y.device).expand(clouds, -1)
    while width > _FAN:
        points = points.view(clouds, nodes, width, columns)
        extents = points.nan_to_num(posinf=-torch.inf).amax(2, keepdim=True) - points.amin(2, keepdim=True)
        places = points.take_along_dim(extents.argmax(3, keepdim=True), 3).argsort(dim=2, stable=True)
        points, order = points.take_along_dim(places, 2), order.reshape_as(places).gather(2, places)
        parts = min(4, width // _FAN)
        nodes, width = nodes * parts, width // parts
    return order.reshape(clouds, -1)[:, :size]
