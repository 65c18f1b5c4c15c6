"""Algorithm-based fault tolerance (Huang and Abraham, 1984): the sum of a strip of Y can be predicted from X."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seatrial.core.errors import InputError
from seatrial.engines.full_precision import without_autocast
from seatrial.models.faults import masks
from seatrial.models.faults.rounding import QUANTIZED, rounding_of
from seatrial.models.faults.sites import Site
from seatrial.models.faults.tiles import Indices, as_index, elements, erase, put

Repair = Literal["strip", "tile", "recompute"]

_PARTIAL_SUMS = 4
"""Roundings allowed for partial sums as large as the output: 16 of them, whose errors add up at random."""


class Checksums:
    """Checks one site. A strip is one row of one tile."""

    def __init__(self, site: Site, tile: tuple[int, int]) -> None:
        if site.runner is not site.layer:
            raise InputError(f'checksums cannot see the input of "{site.name}".\nLeave that site out.')
        self.site, self.tile = site, tile
        self.are_weights_fixed = False
        """A promise that spares summing them again at each call."""
        self._made_for: Any = None

    def residuals(self, inputs: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
        """For each strip (sequences, rows, across): how far its sum is from the checksum, and how far rounding goes."""
        site, wide = self.site, torch.promote_types(product.dtype, torch.float32)
        kind = {"has_bias": site.bias is not None, "is_convolution": site.is_convolution}
        rounding = rounding_of(product.dtype, product.device.type, **kind)
        coarse = rounding.coarse
        if not site.is_dense:  # An adapter's product is rounded apart from that of its base.
            coarse += QUANTIZED if site.is_quantized else 2 * rounding.outer
        with torch.no_grad(), without_autocast(product.device.type):
            self._refresh(inputs, product, wide)
            # Under autocast, what was multiplied is the input rounded to the output's type.
            expected, lengths = self._predicted(inputs.to(product.dtype).to(wide), product)
            strips = self._strips(product.to(wide))
            gap = (strips.sum(-1) - (expected + self._bias_sums)).abs()
            sizes = torch.linalg.vector_norm(strips, 1, dim=-1) + self._bias_sizes
            reach = lengths * (rounding.inner * self._norms + coarse * self._spreads)
            floor = rounding.inner * self._bias_sizes + torch.finfo(product.dtype).tiny
            return gap, reach + (rounding.outer + _PARTIAL_SUMS * coarse) * sizes + floor

    def wrong(self, inputs: Tensor, product: Tensor) -> Tensor:
        """For each strip, whether it is."""
        gap, reach = self.residuals(inputs, product)
        return ~((gap <= reach) & gap.isfinite())

    def repaired(self, inputs: Tensor, product: Tensor, how: Repair) -> tuple[Tensor, Tensor | int]:
        """The product with its wrong strips mended, and their number."""
        wrong, site = self.wrong(inputs, product), self.site
        if masks.is_on_host(product):
            strips = np.nonzero(wrong.numpy())
            return self._repair(inputs, product, strips, how) if len(strips[0]) else product, len(strips[0])
        if how == "tile":
            return masks.replaced(product, site.bias, masks.tiles_of(wrong, self.tile[0]), self.tile), wrong.sum()
        values = site.bias if how == "strip" else self._again(inputs, product)
        return masks.replaced(product, values, wrong, (1, self.tile[1])), wrong.sum()

    def _repair(self, inputs: Tensor, product: Tensor, strips: Indices, how: Repair) -> Tensor:
        if how == "tile":
            tiles = np.unique(np.stack([strips[0], strips[1] // self.tile[0], strips[2]]), axis=1)
            return erase(product, self.site.bias, tuple(tiles), self.tile)
        if how == "strip":
            return erase(product, self.site.bias, strips, (1, self.tile[1]))
        indices = elements(strips, product.shape, (1, self.tile[1]))
        index = as_index(indices)
        if self.site.is_convolution:
            return put(product, index, self._again(inputs, product)[index])
        rows, which = np.unique(indices[0] * product.shape[1] + indices[1], return_inverse=True)
        again = self.site.layer.forward(inputs.reshape(-1, inputs.shape[-1])[as_index((rows,))])
        return put(product, index, again[as_index((which, indices[2]))])

    def _again(self, inputs: Tensor, product: Tensor) -> Tensor:
        """`forward` runs no hooks, so the second try is free of faults."""
        return self.site.columns_last(self.site.layer.forward(inputs)).reshape(product.shape)

    def _predicted(self, inputs: Tensor, product: Tensor) -> tuple[Tensor, Tensor]:
        """Each strip's sum without the bias, and the length of each row of X."""
        if not self.site.is_convolution:
            rows = inputs.reshape(*product.shape[:2], -1)
            return rows @ self._sums, torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        layer = self.site.base
        inputs = inputs.reshape(-1, *inputs.shape[-1 - len(layer.kernel_size) :])
        sums = layer._conv_forward(inputs, self._sums, None)
        if layer.groups > 1:
            across = sums.new_zeros(len(sums), len(self._norms), *sums.shape[2:])
            sums = across.index_add_(1, self._strip_of_part, sums)
        # Winograd's and Fourier's methods spread rounding over the image, so each patch counts as its longest can be.
        squares = inputs.square().unflatten(1, (layer.groups, -1)).sum(2).flatten(1)
        longest = (squares.amax(1, keepdim=True) * math.prod(layer.kernel_size)).sqrt()
        lengths = longest.expand(-1, math.prod(sums.shape[2:]))
        return sums.movedim(1, -1).reshape(*product.shape[:2], -1), lengths.reshape(*product.shape[:2], 1)

    def _refresh(self, inputs: Tensor, product: Tensor, wide: torch.dtype) -> None:
        """Sum the weights, again if they may have changed since."""
        state: Any = [product.dtype]
        if not self.are_weights_fixed:
            # Whether they did is known only where they are, and asking a device would mean waiting for it.
            state = [product.dtype, self.site.version()] if masks.is_on_host(product) else None
        if state is not None and state == self._made_for:
            return
        matrix = self.site.matrix(inputs).to(product.dtype).to(wide)
        bias = matrix.new_zeros(matrix.shape[1]) if self.site.bias is None else self.site.bias.to(product.dtype)
        sums, norms = self._strips(matrix).sum(-1), self._strips(matrix.square().sum(0).sqrt())
        self._sums, self._norms = self._summed_filters(matrix) if self.site.is_convolution else sums, norms.sum(-1)
        # Errors in W are independent from column to column. One in X is common to all of a strip's columns.
        self._spreads = torch.maximum(norms.square().sum(-1), sums.square().sum(0)).sqrt()
        biases = self._strips(bias.to(wide))
        self._bias_sums, self._bias_sizes, self._made_for = biases.sum(-1), biases.abs().sum(-1), state

    def _summed_filters(self, matrix: Tensor) -> Tensor:
        """A filter for each part of a strip that lies in one group of channels: only those read the same input."""
        layer, channels = self.site.base, torch.arange(matrix.shape[1], device=matrix.device)
        size, width = len(channels) // layer.groups, min(self.tile[1], len(channels))
        parts = max((start + size - 1) // width - start // width + 1 for start in range(0, len(channels), size))
        group, strip = channels // size, channels // width
        part = group * parts + strip - group * size // width
        self._strip_of_part = channels.new_zeros(layer.groups * parts).index_put_((part,), strip)
        filters = matrix.new_zeros(layer.groups * parts, len(matrix)).index_add_(0, part, matrix.T)
        return filters.view(len(filters), -1, *layer.kernel_size)

    def _strips(self, values: Tensor) -> Tensor:
        width = min(self.tile[1], values.shape[-1])
        short = -values.shape[-1] % width
        return (functional.pad(values, (0, short)) if short else values).unflatten(-1, (-1, width))
