"""The running mean R of G'G. It is symmetric, so only strips along its upper triangle are computed and kept.

A packed R is (blocks, packed_size(width)). The layout of the strips is part of the stored state's format.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from seatrial.optim.products import product

# Thinner or more strips save little more, and multiply less efficiently.
_THINNEST, _MOST = 128, 8


def packed_size(width: int) -> int:
    """
    >>> packed_size(100) / 100**2, packed_size(1024) / 1024**2
    (1.0, 0.5625)
    """
    return sum((end - start) * (width - start) for start, end in _bounds(width))


def accumulate(packed: Tensor, gradients: Tensor, decay: float) -> None:
    """R = decay R + (1 - decay) G'G, for `gradients` (blocks, outputs, width)."""
    for start, end, strip in _strips(packed, gradients.shape[-1]):
        strip.lerp_(product(gradients[..., start:end].mT, gradients[..., start:]), 1 - decay)


def unpacked(packed: Tensor, width: int) -> Tensor:
    whole = packed.new_empty(len(packed), width, width)
    for start, end, strip in _strips(packed, width):
        whole[:, start:end, start:] = strip
        whole[:, end:, start:end] = strip[..., end - start :].mT
    return whole


def along(packed: Tensor, directions: Tensor) -> Tensor:
    """q'Rq for each row q of `directions` (blocks, width, width)."""
    total = directions.new_zeros(directions.shape[:2])
    for start, end, strip in _strips(packed, directions.shape[-1]):
        mirrored = strip.clone()
        mirrored[..., end - start :] *= 2
        total += torch.linalg.vecdot(product(directions[..., start:], mirrored.mT), directions[..., start:end])
    return total.clamp_min_(0)


def _bounds(width: int) -> Iterator[tuple[int, int]]:
    strips = max(1, min(_MOST, width // _THINNEST))
    return pairwise(place * width // strips for place in range(strips + 1))


def _strips(packed: Tensor, width: int) -> Iterator[tuple[int, int, Tensor]]:
    used = 0
    for start, end in _bounds(width):
        size = (end - start) * (width - start)
        yield start, end, packed[:, used : used + size].unflatten(1, (end - start, width - start))
        used += size
