"""The faults of `tiles`, drawn and applied on an accelerator.

A list of failed tiles has a length that the host would have to wait for. So here every tile has a place in a mask, and
no shape depends on a value. Nothing is in float64, which some devices lack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from seatrial.models.faults.tiles import GOLDEN, MIXERS, Faults, Keys, flipped, put


@dataclass(frozen=True, slots=True)
class Mask:
    """One product's faults. Each tensor has an entry for each tile: (sequences, down, across)."""

    failed: Tensor
    hits: Tensor
    details: tuple[Tensor, ...]
    """For bit flips the row, the column and the bit; for noise the keys."""


def is_on_host(values: Tensor) -> bool:
    return values.device.type == "cpu"


def keyed(keys: Tensor, counter: Tensor | int) -> Tensor:
    """`tiles.keyed` in signed integers, whose products wrap around to the same bits.

    >>> hex(keyed(torch.tensor(0), 0).item() % 2**64)
    '0xe220a8397b1dcdaf'
    """
    mixed = keys + (_signed((counter + 1) * GOLDEN) if isinstance(counter, int) else (counter + 1) * _signed(GOLDEN))
    for shift, factor in MIXERS:
        mixed = (mixed ^ _top(mixed, 64 - shift)) * _signed(factor)
    return mixed ^ _top(mixed, 33)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _top(keys: Tensor, bits: int) -> Tensor:
    """The highest bits, as a number that is not negative."""
    return (keys >> (64 - bits)) & (2**bits - 1)


def draw_masks(sites: Keys, windows: Tensor, product: Tensor, faults: Faults) -> list[Mask]:
    """For each site's key, the mask of a product of this shape. Many at once take no more kernels than one."""
    device = product.device
    own, windows = (
        each.to(device, non_blocking=device.type == "cuda") for each in (torch.from_numpy(sites.view("i8")), windows)
    )
    (height, width), (rows, columns) = faults.tile, product.shape[1:]
    down, across = torch.arange(-(-rows // height), device=device), torch.arange(-(-columns // width), device=device)
    keys = keyed(keyed(keyed(own[:, None], windows)[..., None], down)[..., None], across)
    failed = _top(keys, 52) < math.ceil(faults.rate * 2**52 - 0.5)
    details: Sequence[Tensor] = [keys] if faults.kind == "noise" else []
    if faults.kind == "bitflip":
        top, left = down[:, None] * height, across * width
        details = [
            top + _below(keyed(keys, 1), (rows - top).clamp(max=height)),
            left + _below(keyed(keys, 2), (columns - left).clamp(max=width)),
            _below(keyed(keys, 0), 8 * product.element_size()),
        ]
    each_site = zip(failed, failed.sum((1, 2, 3)), *details, strict=True)
    return [Mask(tiles, hits, tuple(rest)) for tiles, hits, *rest in each_site]


def _below(keys: Tensor, end: Tensor | int) -> Tensor:
    return (_top(keys, 40) * end) >> 40


def corrupt(product: Tensor, bias: Tensor | None, mask: Mask, faults: Faults) -> Tensor:
    """`product` (sequences, rows, columns) with the tiles of `mask` failed."""
    if faults.kind == "erase":
        return replaced(product, bias, mask.failed, faults.tile)
    if faults.kind == "bitflip":
        row, column, bit = mask.details
        index = torch.arange(len(product), device=product.device)[:, None, None], row, column
        sound = product[index]
        return put(product, index, torch.where(mask.failed, flipped(sound.detach(), bit), sound))
    row, column = (torch.arange(size, device=product.device) for size in product.shape[1:])
    keys = keyed(keyed(mask.details[0][:, row // faults.tile[0]], row[:, None])[..., column // faults.tile[1]], column)
    centred = (2 * _top(keys, 24) + 1 - 2**24).float() / 2**24
    size = torch.linalg.vector_norm(product.detach().float(), dim=-1, keepdim=True) / math.sqrt(product.shape[2])
    noisy = product + faults.noise * math.sqrt(2) * size * centred.erfinv()
    return replaced(product, noisy, mask.failed, faults.tile)


def replaced(product: Tensor, values: Tensor | None, chosen: Tensor, tile: tuple[int, int]) -> Tensor:
    """`product` with the `chosen` tiles taken from `values`: a bias, another product, or without one zero."""
    (_, rows, columns), (_, down, across) = product.shape, chosen.shape
    height, width = min(tile[0], rows), min(tile[1], columns)
    other = 0 if values is None else values.to(product.dtype).expand_as(product)
    if rows % height or columns % width:
        each = chosen.repeat_interleave(height, 1)[:, :rows].repeat_interleave(width, 2)[..., :columns]
        return torch.where(each, other, product)
    by_tile = (-1, down, height, across, width)
    other = other.view(by_tile) if isinstance(other, Tensor) else other
    return torch.where(chosen[:, :, None, :, None], other, product.view(by_tile)).reshape(product.shape)


def tiles_of(strips: Tensor, height: int) -> Tensor:
    """The tiles that hold any of the chosen strips (sequences, rows, across)."""
    height = min(height, strips.shape[1])
    return functional.pad(strips, (0, 0, 0, -strips.shape[1] % height)).unflatten(1, (-1, height)).any(2)
