"""Whether images lost their generator's faint traces on delivery, to compression or to a few levels of colour."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dct
from scipy.spatial import KDTree

from seatrial.models.fare.pixels import Delivery, Pixels

COMPRESSED, QUANTISED = "lossy compression", "too few levels of colour"
_STRAY_SHARE = 0.05
_FEW_LEVELS, _PALETTE = 32, 256
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_MIDDLE = 64
_GRID_RATIOS = {8: 0.7, 4: 0.5}  # By the side of JPEG's blocks and of WebP's, which is also a generator's own period.
_NO_DETAIL = 0.05  # Well under the noise of rounding to whole levels.


def loss_in_files(deliveries: Collection[Delivery]) -> str | None:
    """What erased the traces, by how the files were stored."""
    if sum(each.compression != "lossless" for each in deliveries) > _STRAY_SHARE * len(deliveries):
        return COMPRESSED
    is_bilevel = [each.colour.startswith("black and white") for each in deliveries]
    return QUANTISED if sum(is_bilevel) > _STRAY_SHARE * len(deliveries) else None


def loss_in_pixels(images: Sequence[Pixels]) -> str | None:
    """The same from a sample of one size, since a file may have been decoded, cropped, or saved again as a PNG."""
    if np.mean([_has_few_levels(each) or _has_palette(each) for each in images]) > 0.5:
        return QUANTISED
    top, left = (max(0, side - _MIDDLE) // 2 for side in images[0].shape[:2])
    lumas = np.array([each[top : top + _MIDDLE, left : left + _MIDDLE] @ _LUMA for each in images])
    return COMPRESSED if any(_grid_ratio(lumas, block) < limit for block, limit in _GRID_RATIOS.items()) else None


def _has_few_levels(pixels: Pixels) -> bool:
    """Few and far apart: a picture of low contrast has few as well, and keeps its traces."""
    channels = [np.flatnonzero(np.bincount(pixels[:, :, channel].ravel())) for channel in range(3)]
    is_spaced = any(np.ptp(levels) >= 3 * len(levels) for levels in channels)
    return is_spaced and max(map(len, channels)) <= _FEW_LEVELS


def _has_palette(pixels: Pixels) -> bool:
    """Few colours, which lie apart and come back. Those of a grey picture adjoin, and an enlarged one's only spread."""
    if (counted := Image.fromarray(pixels).getcolors(_PALETTE)) is None:
        return False
    colours, inner = np.array([colour for _, colour in counted]), pixels[1:, 1:]
    patches = ((inner != pixels[:-1, 1:]).any(axis=2) & (inner != pixels[1:, :-1]).any(axis=2)).sum()
    gaps = KDTree(colours).query(colours, k=[2], p=np.inf)[0]
    return bool(patches >= 2 * len(colours) and np.median(gaps) > 1)


def _grid_ratio(lumas: NDArray[np.float32], block: int) -> float:
    """A codec sets most fine cosine terms of its blocks to 0, which does not show in blocks that straddle them.

    This is the ratio of those terms, on the grid where it is least, since a crop moves the grid.
    """
    cosines, order, half = dct(np.eye(block, dtype=np.float32), norm="ortho"), np.arange(block), block // 2
    fine = np.kron(cosines, cosines)[:, np.add.outer(order, order).ravel() >= 0.75 * block]
    blocks = sliding_window_view(lumas, (block, block), axis=(1, 2))
    terms = blocks.reshape(*blocks.shape[:3], -1) @ fine
    # A border is flat without any codec.
    is_flat = np.abs(terms).max(axis=3) < _NO_DETAIL
    grids = [np.s_[:, row::block, column::block] for row, column in np.ndindex(block, block)]
    for grid in grids:
        terms[grid] -= np.median(terms[grid], axis=(0, 1, 2))  # A generator's own repeating pattern.
    detail = np.where(is_flat, np.nan, np.log(np.abs(terms) + _NO_DETAIL).mean(axis=3))
    # Blocks on both sides, since detail grows from a picture's edge to its middle.
    log_ratios = detail[:, half:-half, half:-half] - (detail[:, :-block, :-block] + detail[:, block:, block:]) / 2
    if any(np.isnan(log_ratios[grid]).all() for grid in grids):  # Enlarged pixels, not blocks.
        return 1.0
    return float(np.exp(min(np.nanmean(log_ratios[grid]) for grid in grids)))
