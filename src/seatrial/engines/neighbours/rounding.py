"""Rounded copies of the points, and what their distances prove about the true ones.

A screen sees x^ = round(x'), where x' is x centred, scaled and clamped to a box. Clamping moves no points apart, so
|x' - y'| is at most the true distance times the scale. Rounding moves a point by at most u |x'| + t, and
|y'| <= |x'| + |x' - y'|. So, by the triangle inequality in any lp,

    |x' - y'| >= (|x^ - y^| - 2 u |x'| - 2 t) / (1 + u).

The rounding therefore costs a share of the distance times the length, not of the squared length, as the usual bound on
a rounded product has it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from seatrial.engines.neighbours.exact import take

_SAMPLE = 255
_SPREAD = 128.0
"""The largest coordinate of a sample, once scaled. It leaves float16 room on both sides."""
_RANGES = {torch.float16: (2.0**-14, 2.0**15), torch.float32: (2.0**-50, 2.0**40), torch.float64: (2.0**-450, 2.0**450)}
"""Smaller coordinates become 0, and larger ones are clamped, so that no product underflows or overflows."""


def sum_error(columns: int, dtype: torch.dtype) -> float:
    """A bound on the relative error of a sum over the columns, in any order, with room for tensor cores.

    These truncate where IEEE arithmetic rounds, which loses up to `eps` of the largest term for each term.
    """
    return 4 * (columns + 4) * torch.finfo(dtype).eps


def power_error(columns: int, dtype: torch.dtype) -> float:
    """The same for a sum of powers, each of which may come from the hardware's approximate log2 and exp2."""
    return sum_error(columns, dtype) + 2048 * torch.finfo(dtype).eps


@dataclass(frozen=True, slots=True)
class Frame:
    """A centre (N, 1, D) and a scale (N, 1, 1) for each cloud. Poor ones cost time, never correctness."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, y: Tensor, lengths: Tensor) -> "Frame":
        rows = (2 * torch.arange(_SAMPLE, device=y.device) + 1) * lengths[:, None] // (2 * _SAMPLE)
        sample = take(y, rows).to(torch.promote_types(y.dtype, torch.float32)).nan_to_num(0, 0, 0)
        centre = sample.sort(1).values[:, _SAMPLE // 2, None]
        scale = _SPREAD / (sample - centre).abs().amax((1, 2), keepdim=True)
        # At the least scale, a difference that overflows is still past every clamp.
        reach = 2.0 ** (80 if sample.dtype == torch.float32 else 500)
        return cls(centre, scale.clamp(1 / reach, reach))

    def rounded(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """x^, in `dtype`. NaN becomes 0: such a row is at no finite distance, so any bound holds for it."""
        least, most = _RANGES[dtype]
        centre = self.centre.to(torch.promote_types(self.centre.dtype, dtype))
        moved = (points - centre).mul_(self.scale).clamp_(-most, most)
        return torch.where(moved.abs() >= least, moved, 0).to(dtype)

    def floor(self, apart: Tensor, length: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
        """The least true distance of a pair with |x^ - y^| >= `apart` and |x^| = `length`: (N, Q), in float64."""
        # Half an `eps` for the rounding itself. Centring and scaling round too, in float32 or better.
        unit = 0.51 * torch.finfo(dtype).eps + 2 * min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)
        slack = 2 * unit * length + 4 * columns * _RANGES[dtype][0]
        return (apart - slack) / ((1 + unit) * self.scale[:, 0].double())
