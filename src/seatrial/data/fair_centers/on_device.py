"""The same passes on a device. It finds the pairs, and their keys are summed as `scans` sums them, to the last bit."""

import numpy as np
import torch
from torch import Tensor

from seatrial.data.fair_centers.passes import Passes, Traversal
from seatrial.data.fair_centers.scans import Floats, Rows, paired_keys
from seatrial.engines.neighbours import Backend, Index
from seatrial.engines.neighbours.exact import distances_between, scratch_bytes


class DevicePasses(Passes):
    def __init__(self, squared: bool, backend: Backend, *tables: Floats):
        """`tables` are copied to the device once. Other arrays go there whenever they are passed."""
        super().__init__(squared)
        self._backend, self._p = backend, 2.0 if squared else 1.0
        self._tables = {
            key: (table, backend.tensor(table)) for key, table in {id(each): each for each in tables}.items()
        }

    def nearest(self, points: Floats, centers: Floats) -> tuple[Rows, Floats]:
        owners = self._search(self._tensor(points), self._tensor(centers))
        return owners, paired_keys(points, centers, owners, self.squared)

    def assign(self, points: Floats, centers: Floats, enough: float, owners: Rows) -> Floats:
        keys = paired_keys(points, centers, owners, self.squared)
        far = np.flatnonzero(keys > enough)
        found = self._search(self._tensor(points)[self._tensor(far)], self._tensor(centers))
        found_keys = paired_keys(points[far], centers, found, self.squared)
        nearer = found_keys < keys[far]
        owners[far[nearer]], keys[far[nearer]] = found[nearer], found_keys[nearer]
        return keys

    def nearest_of_types(self, points: Floats, types: Rows, type_count: int, pivots: Floats) -> tuple[Floats, Rows]:
        keys, rows = np.full((len(pivots), type_count), np.inf), np.zeros((len(pivots), type_count), np.int64)
        table, queries = self._tensor(points), self._tensor(pivots)
        by_type = self._tensor(types).argsort(stable=True).split(np.bincount(types).tolist())
        for kind, members in enumerate(by_type):
            if len(members):
                rows[:, kind] = members[self._search(queries, table[members])].cpu().numpy()
                keys[:, kind] = paired_keys(pivots, points, rows[:, kind].copy(), self.squared)
        return keys, rows

    def weight_within(self, points: Floats, others: Floats, weights: Rows, limit: float) -> Rows:
        """A proof rests on these counts, so every pair is summed a column at a time, in float64."""
        columns, amounts, totals = self._tensor(others).T.contiguous(), self._tensor(weights), []
        for part in self._tensor(points).split(max(1, scratch_bytes(columns.device) // (32 * len(others) or 1))):
            keys = part.new_zeros((len(part), len(others)))
            for ours, theirs in zip(part.T, columns, strict=True):
                gaps = ours[:, None] - theirs
                keys += gaps.mul_(gaps) if self.squared else gaps.abs_()
            totals.append(torch.where(keys <= limit, amounts, 0).sum(1))
        return torch.cat(totals).cpu().numpy()

    def traversal(self, points: Floats) -> Traversal:
        table, seen = self._tensor(points), 0
        distances = torch.full_like(table[:, 0], torch.inf)

        def farthest_from(centers: Floats) -> tuple[int, float]:
            nonlocal seen
            step = max(1, scratch_bytes(table.device) // (16 * table.shape[1]))
            for center in self._tensor(centers[seen:]):
                for part, least in zip(table.split(step), distances.split(step), strict=True):
                    least.clamp_(max=distances_between(part, center, self._p))
            seen, row = len(centers), int(distances.argmax())
            return row, float(Passes.nearest(self, points[[row]], centers)[1][0])

        return farthest_from

    def _search(self, queries: Tensor, reference: Tensor) -> Rows:
        return Index(reference[None], self._backend, p=self._p).search(queries[None])[1].flatten().cpu().numpy()

    def _tensor(self, values: Floats | Rows) -> Tensor:
        return self._tables[id(values)][1] if id(values) in self._tables else self._backend.tensor(values)
