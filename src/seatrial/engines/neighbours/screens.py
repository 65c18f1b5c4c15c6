"""Screens in plain torch: score every pair in low precision, and nominate the best few."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from seatrial.engines.neighbours.exact import take
from seatrial.engines.neighbours.rounding import Frame, power_error, sum_error

_GROUP = 64


class Screen(Protocol):
    def bytes_per_query(self, count: int) -> int:
        """The memory that `nominate` takes for one query of one cloud."""

    def nominate(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Up to `count` distinct rows for each query (N, Q, C), and a distance (N, Q) that no other row is within."""


class Rounded:
    """What screens of all pairs share: the way from a score to a bound on the true distance.

    In l2 the score is (1 - e) |y^|^2 / 2 - x^.y^. Its sums err by less than e (|x^|^2 + |y^|^2) / 2, so twice the score
    plus (1 - e) |x^|^2 is at most |x^ - y^|^2. In other norms, the score is the distance itself.
    """

    def __init__(self, frame: Frame, columns: int, p: float, dtype: torch.dtype):
        self._frame, self._columns, self._p, self._dtype = frame, columns, p, dtype
        self._sums = torch.promote_types(dtype, torch.float32)
        self._error = (sum_error if p == 2 else power_error)(columns, self._sums)

    def _heights(self, rounded: Tensor) -> Tensor:
        return torch.linalg.vector_norm(rounded, dim=2, dtype=self._sums).square_().mul_((1 - self._error) / 2)

    def _floor(self, rounded: Tensor, score: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(rounded, self._p, dim=2, dtype=self._sums).double()
        if self._p == 2:
            apart = (2 * score.double() + (1 - self._error) * length.square()).clamp_(min=0).sqrt_()
        else:
            apart = (1 - self._error) * score.double()
        return self._frame.floor(apart, (1 + self._error) * length, self._columns, self._dtype)


class PairScreen(Rounded):
    """Scores a chunk of queries against all rows, on `device`. Only the rows that are `shown` (N, P) compete."""

    def __init__(self, y: Tensor, shown: Tensor, frame: Frame, p: float, dtype: torch.dtype, device: torch.device):
        super().__init__(frame, y.shape[2], p, dtype)
        short = _GROUP - y.shape[1] % _GROUP  # At least one, so that a score is always left over for the floor.
        targets, hidden = pad(frame.rounded(y, dtype), (0, 0, 0, short)), ~pad(shown, (0, short))
        if p == 2:
            # One more column carries the heights through the product, which spares a pass over the scores.
            heights = self._heights(targets).masked_fill_(hidden, torch.finfo(dtype).max / 4)
            targets = _widened(targets.neg_(), heights)
        else:
            targets.masked_fill_(hidden[..., None], torch.inf)
        self._targets = targets.to(device)

    def bytes_per_query(self, count: int) -> int:
        return self._targets.shape[1] * self._targets.element_size() * (1 if self._p == 2 else self._columns + 1)

    def nominate(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rounded, targets = self._frame.rounded(x, self._dtype), self._targets
        if self._p == 2:
            scores = _widened(rounded, torch.ones_like(rounded[..., 0])).to(targets.device) @ targets.mT
        else:
            scores = torch.linalg.vector_norm(rounded.to(targets.device)[:, :, None] - targets[:, None], self._p, dim=3)
        scores, rows = (each.to(x.device) for each in _lowest(scores, min(count + 1, scores.shape[2])))
        return rows[..., :-1], self._floor(rounded, scores[..., -1])


def _widened(points: Tensor, column: Tensor) -> Tensor:
    """With `column` added, and zeros up to the alignment that fast products need."""
    return torch.cat([points, pad(column[..., None], (0, 3 - points.shape[2] % 4))], 2)


def _lowest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` reads its input many times. The lowest scores lie in the groups with the lowest minima, which take one."""
    groups = scores.shape[2] // _GROUP
    if groups < 2 * count:
        return scores.topk(count, largest=False)
    firsts = scores.unflatten(2, (_GROUP, groups)).amin(2).topk(count, largest=False, sorted=False).indices
    rows = (firsts[..., None] + groups * torch.arange(_GROUP, device=scores.device)).flatten(2)
    values, places = scores.gather(2, rows).topk(count, largest=False)
    return values, rows.gather(2, places)


def first_copies(y: Tensor, shown: Tensor, k: int) -> Tensor:
    """`shown` without the rows that have `k` copies before them. They are no answer, and would crowd a screen."""
    weights = torch.arange(1, y.shape[2] + 1, device=y.device).double().sin()
    order = (y * weights).sum(2).masked_fill_(~shown, torch.inf).argsort(stable=True)
    # Padding comes after a cloud's own rows, so an equal row with a lower index is one of these.
    ordered = take(y, order)
    is_spare = (ordered[:, k:] == ordered[:, :-k]).all(2)
    for step in range(1, k):
        is_spare &= (ordered[:, k:] == ordered[:, step : step - k]).all(2)
    return shown & ~torch.zeros_like(shown).scatter_(1, order[:, k:], is_spare)
