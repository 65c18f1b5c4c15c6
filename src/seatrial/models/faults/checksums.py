"""Algorithm-based fault tolerance (Huang and Abraham, 1984): the sum of a strip of Y can be predicted from X."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seatrial.core.errors import InputError
from seatrial.models.faults.sites import Site
from seatrial.models.faults.tiles import Indices, as_index, elements, erase, put

Repair = Literal["strip", "tile", "recompute"]

_SLACK = 8
"""Roundings allowed for the accumulation. The worst case grows with the width, but real errors mostly cancel."""


class Checksums:
    """Checks one site. A strip is one row of one tile."""

    def __init__(self, site: Site, tile: tuple[int, int]) -> None:
        if not site.is_plain:
            raise InputError(f'checksums cover linear layers only, and "{site.name}" is not one.\nLeave that site out.')
        self.site, self.tile = site, tile
        self._made_for: Any = None

    def residuals(self, inputs: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
        """For each strip (sequences, rows, across): how far its sum is from the checksum, and how far rounding goes."""
        wide = torch.promote_types(product.dtype, torch.float32)
        with torch.no_grad(), torch.autocast(product.device.type, enabled=False):
            self._refresh(product.dtype, wide)
            # Under autocast, what was multiplied is the input rounded to the output's type.
            rows = inputs.to(product.dtype).to(wide).reshape(*product.shape[:2], -1)
            strips = self._strips(product.to(wide))
            gap = (strips.sum(-1) - (rows @ self._sums + self._bias_sums)).abs()
            inner, outer = _roundings(product, has_bias=self.site.layer.bias is not None)
            reach = inner * torch.linalg.vector_norm(rows, dim=-1, keepdim=True) * self._norms
            reach += outer * (strips.abs().sum(-1) + self._bias_sizes) + inner * self._bias_sizes
            return gap, reach + torch.finfo(product.dtype).tiny

    def flag(self, inputs: Tensor, product: Tensor) -> Indices:
        """The strips that are wrong."""
        gap, reach = self.residuals(inputs, product)
        sound = (gap <= reach) & gap.isfinite()
        return np.nonzero(~sound.cpu().numpy())

    def repair(self, inputs: Tensor, product: Tensor, strips: Indices, how: Repair) -> Tensor:
        if how == "tile":
            tiles = np.unique(np.stack([strips[0], strips[1] // self.tile[0], strips[2]]), axis=1)
            return erase(product, self.site.layer.bias, tuple(tiles), self.tile)
        if how == "strip":
            return erase(product, self.site.layer.bias, strips, (1, self.tile[1]))
        indices = elements(strips, product.shape, (1, self.tile[1]))
        rows, which = np.unique(indices[0] * product.shape[1] + indices[1], return_inverse=True)
        # `forward` runs no hooks, so the second try is free of faults.
        again = self.site.layer.forward(inputs.reshape(-1, inputs.shape[-1])[as_index((rows,), product)])
        return put(product, as_index(indices, product), again[as_index((which, indices[2]), product)])

    def _refresh(self, dtype: torch.dtype, wide: torch.dtype) -> None:
        """Sum the weights, again if they have changed since."""
        layer = self.site.layer
        held = [each for each in (layer.weight, layer.bias) if each is not None]
        # A fused optimizer does not raise a tensor's version, so a sample of the values is compared too.
        samples = [each.flatten()[:: 1 + each.numel() // 61].tolist() for each in held]
        state = [dtype, samples, *((each.data_ptr(), each.is_inference() or each._version) for each in held)]
        if state == self._made_for:
            return
        matrix = self.site.matrix.to(dtype).to(wide)
        bias = matrix.new_zeros(matrix.shape[1]) if layer.bias is None else layer.bias.to(dtype).to(wide)
        self._sums = self._strips(matrix).sum(-1)
        self._norms = self._strips(matrix.square().sum(0).sqrt()).sum(-1)
        self._bias_sums, self._bias_sizes = self._strips(bias).sum(-1), self._strips(bias.abs()).sum(-1)
        self._made_for = state

    def _strips(self, values: Tensor) -> Tensor:
        width = min(self.tile[1], values.shape[-1])
        short = -values.shape[-1] % width
        return (functional.pad(values, (0, short)) if short else values).unflatten(-1, (-1, width))


def _roundings(product: Tensor, *, has_bias: bool) -> tuple[float, float]:
    """The relative errors that a sound product may have: from accumulating, and from rounding its output."""
    unit = torch.finfo(product.dtype).eps / 2
    if product.element_size() < 4:
        # Some kernels round once before they add the bias, and once after.
        return _SLACK * 2.0**-24, 1.01 * unit * (2 if has_bias else 1)
    if product.is_cuda and product.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return 2.0**-10, _SLACK * unit
    return _SLACK * unit, _SLACK * unit
