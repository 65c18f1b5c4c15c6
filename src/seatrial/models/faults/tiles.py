"""The fault model: which tiles of a product fail, and what becomes of them. `masks` does the same off the CPU."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri
from torch import Tensor

from seatrial.core.checks import require_choice, require_range
from seatrial.core.errors import InputError

Kind = Literal["erase", "bitflip", "noise"]
Keys = NDArray[np.uint64]
Indices = tuple[NDArray[np.intp], ...]
"""The sequence, row and column of some tiles or elements."""

GOLDEN, MIXERS = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
"""The constants of SplitMix64."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, slots=True, kw_only=True)
class Faults:
    """How the hardware fails."""

    rate: float = 0.02
    """The chance that a tile fails."""
    kind: Kind = "erase"
    """`erase` zeroes the tile's product and keeps the bias, `bitflip` flips one bit of one element, `noise` adds."""
    tile: tuple[int, int] = (16, 16)
    """The rows and the columns of a tile: tokens by features, or in a convolution positions by channels."""
    noise: float = 1.0
    """The deviation of `noise`, as a multiple of the root mean square of the element's row."""
    sites: tuple[str, ...] = ()
    """Globs of the layers that fail. With none, all but a language model's output head."""

    def __post_init__(self) -> None:
        require_range(0, 1, rate=self.rate)
        require_range(0, noise=self.noise)
        require_choice(Kind, kind=self.kind)
        if np.shape(self.tile) != (2,) or min(self.tile) < 1:
            raise InputError(f"tile must be two sizes of at least 1, found {self.tile}.\nGive (tokens, columns).")
        object.__setattr__(self, "sites", (self.sites,) if isinstance(self.sites, str) else tuple(self.sites))


def keyed(keys: ArrayLike, counter: ArrayLike) -> Keys:
    """The `counter`-th output of SplitMix64 seeded with each key; the arguments broadcast.

    Every random choice is a chain of these, so none depends on the batch, the device or the other sites.

    >>> hex(keyed(0, 0)[0])
    '0xe220a8397b1dcdaf'
    """
    steps = np.array(counter, dtype=np.uint64, ndmin=1) + 1
    mixed: Keys = np.asarray(keys, dtype=np.uint64) + steps * GOLDEN
    for shift, factor in MIXERS:
        mixed = (mixed ^ (mixed >> shift)) * factor
    return mixed ^ (mixed >> np.uint64(31))


def _uniform(keys: Keys) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    return ((keys >> np.uint64(12)) + 0.5) * 2.0**-52


def tile_keys(sequences: Keys, shape: tuple[int, ...], tile: tuple[int, int]) -> Keys:
    """A key for each tile (sequences, down, across) of a product (sequences, rows, columns)."""
    down, across = (np.arange(-(-size // side)) for size, side in zip(shape[1:], tile, strict=True))
    return keyed(keyed(sequences[:, None], down)[:, :, None], across)


def failing(keys: Keys, rate: float) -> NDArray[np.bool_]:
    """A tile that fails at one rate also fails at every higher one, which keeps a sweep smooth."""
    return _uniform(keys) < rate


def elements(tiles: Indices, shape: tuple[int, ...], tile: tuple[int, int]) -> Indices:
    """Every element of the given tiles. Those at the edges are smaller."""
    sequence, down, across = (part[:, None, None] for part in tiles)
    rows = down * tile[0] + np.arange(min(tile[0], shape[1]))[:, None]
    columns = across * tile[1] + np.arange(min(tile[1], shape[2]))
    inside = (rows < shape[1]) & (columns < shape[2])
    return tuple(np.broadcast_to(part, inside.shape)[inside] for part in (sequence, rows, columns))


def corrupt(product: Tensor, bias: Tensor | None, tiles: Indices, keys: Keys, faults: Faults) -> Tensor:
    """`product` (sequences, rows, columns) with the tiles failed. Only their elements are touched."""
    if faults.kind == "bitflip":
        return _flip_one_bit(product, tiles, keys[tiles], faults.tile)
    if faults.kind == "erase":
        return erase(product, bias, tiles, faults.tile)
    sequence, row, column = indices = elements(tiles, product.shape, faults.tile)
    own = keyed(keyed(keys[sequence, row // faults.tile[0], column // faults.tile[1]], row), column)
    normal = torch.from_numpy(ndtri(_uniform(own)).astype(np.float32))
    index = as_index(indices)
    size = torch.linalg.vector_norm(product.detach().float(), dim=-1)[index[:2]] / math.sqrt(product.shape[2])
    return put(product, index, product[index] + faults.noise * size * normal)


def erase(product: Tensor, bias: Tensor | None, tiles: Indices, tile: tuple[int, int]) -> Tensor:
    if torch.is_grad_enabled() or product.shape[1] % tile[0] or product.shape[2] % tile[1]:
        index = as_index(elements(tiles, product.shape, tile))
        return put(product, index, product.new_zeros(()) if bias is None else bias.index_select(0, index[2]))
    # Whole tiles need one index each, and not one for each element.
    index = as_index(tiles)
    by_tile = product.unfold(1, tile[0], tile[0]).unfold(2, tile[1], tile[1])
    put(by_tile, index, product.new_zeros(()) if bias is None else bias.view(-1, 1, tile[1]).index_select(0, index[2]))
    return product


def _flip_one_bit(product: Tensor, tiles: Indices, keys: Keys, tile: tuple[int, int]) -> Tensor:
    indices = [tiles[0]]
    for axis in (1, 2):
        first = tiles[axis] * tile[axis - 1]
        extent = np.minimum(tile[axis - 1], product.shape[axis] - first)
        indices.append(first + (_uniform(keyed(keys, axis)) * extent).astype(np.intp))
    bits = (_uniform(keyed(keys, 0)) * 8 * product.element_size()).astype(np.int64)
    index = as_index(tuple(indices))
    return put(product, index, flipped(product.detach()[index], torch.from_numpy(bits)))


def flipped(values: Tensor, bits: Tensor) -> Tensor:
    """Each value with one bit inverted, counted from the lowest.

    >>> flipped(torch.tensor([1.0, 1.0]), torch.tensor([31, 23])).tolist()
    [-1.0, 0.5]
    """
    integers = values.view(_INTEGERS[values.element_size()])
    return (integers ^ (1 << bits).to(integers.dtype)).view(values.dtype)


def as_index(indices: Indices) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.array(indices)).unbind()


def put(product: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
    """In place where no gradient is recorded: the product is the layer's fresh output, which nobody else has seen."""
    write = product.index_put if torch.is_grad_enabled() else product.index_put_
    return write(index, values.to(product.dtype))
