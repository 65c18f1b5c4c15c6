"""Sets that stay on their device. Only one bound a row, and the answers for the rows that are solved, leave it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from seatrial.core.arrays import as_matrix, as_numpy
from seatrial.data.chamfer.metric import TINY, Lengths, Norm, Rows
from seatrial.data.chamfer.scan import Nearest
from seatrial.engines.full_precision import full_precision
from seatrial.engines.neighbours import Backend, Index
from seatrial.engines.neighbours.exact import distances_between, scratch_bytes
from seatrial.engines.neighbours.rounding import Frame

_CELLS, _WINDOW = 256, 512
_TRAINING_ROWS_A_CELL, _LLOYD_STEPS = 16, 2


def checked(values: Any, name: str) -> Any:
    """`as_matrix`, which leaves a tensor of floats where it is. Only a faulty one is copied, to word the error."""
    if isinstance(values, Tensor) and values.is_floating_point() and values.ndim in (1, 2) and values.numel():
        matrix = values.detach().reshape(len(values), -1)
        if torch.stack(matrix.aminmax()).isfinite().all():
            return matrix
    return as_matrix(values, name)


def prepared(points: Any, name: str, norm: Norm, backend: Backend) -> Tensor:
    """`Norm.prepared`, on the device."""
    rows = backend.tensor(points)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32)).contiguous()
    if not norm.angular and rows.dtype == torch.float32:
        return rows
    peaks = torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True)
    if not peaks.all() if norm.angular else 0 < peaks.max() < TINY:
        norm.prepared(as_numpy(rows), name)  # Raises.
    if not norm.angular:
        return rows
    rows = rows / peaks  # Or the squares could leave the range of their type.
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True))


class DeviceSearch:
    """Exact answers from the shared search, and bounds from a window of rows that sort next to each other."""

    def __init__(self, points: Tensor, reference: Tensor, p: float, backend: Backend, rng: np.random.Generator):
        self._points, self._reference, self._p, self._backend, self._rng = points, reference, p, backend, rng
        self._index = Index(reference[None], backend, p=p)
        self.count, columns = points.shape
        # In nanoseconds, guessed from an H100's data sheet. They decide whether and how to sample, never a bound.
        product = 3e-3 + 4e-5 * columns
        pair = (product if p == 2 else 3e-3 * columns) / (8 if backend.kernel == "triton" else 1)
        self.query_cost = 3e4 * product if self._index.prunes else 3e3 * product + len(reference) * pair
        self.batch_cost = 1e6 + 30 * product * len(reference)
        # The sampler's passes over the bounds are on the host, at about 15 ns a row.
        self.tighten_cost = 3e6 + (15 + 3 * _WINDOW * product) * self.count + 3 * _CELLS * product * len(reference)

    def bounds(self) -> Lengths:
        """Each is the true distance to some reference row, so a poor choice makes it loose and never too small."""
        points, reference = self._points, self._reference
        with full_precision(self._backend.device):
            mates = self._nearby_rows()
        step = max(1, scratch_bytes(points.device) // (24 * points.shape[1]))
        pairs = zip(points.split(step), mates.split(step), strict=True)
        return torch.cat([distances_between(ours, reference[rows], self._p) for ours, rows in pairs]).cpu().numpy()

    def tighten(self, bounds: Lengths) -> None:
        np.minimum(bounds, self.bounds(), out=bounds)

    def solve(self, rows: Rows | slice) -> Nearest:
        queries = self._points[rows if isinstance(rows, slice) else self._backend.tensor(rows)]
        lengths, neighbours = (each.flatten().cpu().numpy() for each in self._index.search(queries[None]))
        return Nearest(lengths, neighbours)

    def original(self, rows: Rows) -> Rows:
        return rows

    def _nearby_rows(self) -> Tensor:
        """Sort both sets by k-means cell, and within it along a random line. Tiles of points then search a window."""
        home, device = self._points.device, self._backend.device
        frame = Frame.of(self._reference[None], torch.tensor([len(self._reference)], device=home))
        points, reference = (
            frame.rounded(each[None], torch.float32)[0].to(device) for each in (self._points, self._reference)
        )
        drawn = self._rng.integers(len(reference), size=_CELLS * _TRAINING_ROWS_A_CELL)
        centres = _centres(reference[torch.from_numpy(drawn).to(device)])
        line = torch.from_numpy(self._rng.standard_normal(points.shape[1], np.float32)).to(device)
        keys, mates = _keys(reference, centres, line).sort(stable=True)
        keys_of_points, order = _keys(points, centres, line).sort(stable=True)

        window = min(_WINDOW, len(reference))
        size = int(np.clip(window * len(points) // (2 * len(reference)), 1, window // 2 + 1))
        tiles = (
            torch.arange(len(points) + -len(points) % size, device=device).clamp_(max=len(points) - 1).view(-1, size)
        )
        middles = torch.searchsorted(keys, keys_of_points[tiles[:, size // 2]])
        starts = (middles - window // 2).clamp_(0, len(reference) - window)
        heights, found = torch.linalg.vector_norm(reference, dim=1).square_() / 2, []
        step = max(1, scratch_bytes(device) // (4 * window * (2 * size + 2 * points.shape[1])))
        for rows, firsts in zip(order[tiles].split(step), starts.split(step), strict=True):
            near = mates[firsts[:, None] + torch.arange(window, device=device)]
            scores = torch.baddbmm(heights[near][:, None], points[rows], reference[near].mT, alpha=-1)
            found.append(near.gather(1, scores.argmin(2)).flatten())
        return torch.cat(found)[order.argsort()].to(home)


def _centres(training: Tensor) -> Tensor:
    centres = training[:_CELLS]
    for _ in range(_LLOYD_STEPS):
        members = (_labels(training, centres) == torch.arange(_CELLS, device=training.device)[:, None]).float()
        centres = (centres + members @ training) / (1 + members.sum(1, keepdim=True))
    return centres


def _labels(rows: Tensor, centres: Tensor) -> Tensor:
    heights, step = centres.square().sum(1) / 2, scratch_bytes(rows.device) // (4 * _CELLS)
    return torch.cat([torch.addmm(heights, part, centres.T, alpha=-1).argmin(1) for part in rows.split(step)])


def _keys(rows: Tensor, centres: Tensor, line: Tensor) -> Tensor:
    """Integers in the order of the rows' cells, and then of their places on the line."""
    bits = (rows @ line).view(torch.int32).long()
    return (_labels(rows, centres) << 32) + torch.where(bits < 0, -(2**31) - bits, bits)
