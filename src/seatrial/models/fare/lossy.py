"""Whether images lost their generator's faint traces on delivery, to compression or to a few levels of colour."""

from collections.abc import Collection, Iterable

import numpy as np
from scipy.fft import dctn

from seatrial.models.fare.pixels import Delivery, Pixels

COMPRESSED, QUANTISED = "lossy compression", "too few levels of colour"
_STRAY_SHARE = 0.05
_FEW_LEVELS = 32
_BLOCK, _SIDE = 8, 256
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FINE = np.add.outer(np.arange(_BLOCK), np.arange(_BLOCK)) >= 6
_JPEG_RATIO = 0.75
_NO_DETAIL = 0.05  # Well under the noise of rounding to whole levels.


def loss_in_files(deliveries: Collection[Delivery]) -> str | None:
    """What erased the traces, by how the files were stored."""
    if sum(each.compression != "lossless" for each in deliveries) > _STRAY_SHARE * len(deliveries):
        return COMPRESSED
    is_bilevel = [each.colour.startswith("black and white") for each in deliveries]
    return QUANTISED if sum(is_bilevel) > _STRAY_SHARE * len(deliveries) else None


def loss_in_pixels(images: Iterable[Pixels]) -> str | None:
    """The same from a sample's pixels, since a JPEG may have been decoded, or saved again as a PNG."""
    corners = (image[:_SIDE, :_SIDE] for image in images)
    coarse, log_ratio = np.mean([(_has_few_levels(each), _log_grid_ratio(each)) for each in corners], axis=0)
    return QUANTISED if coarse > 0.5 else COMPRESSED if log_ratio < np.log(_JPEG_RATIO) else None


def _has_few_levels(pixels: Pixels) -> bool:
    """Few and far apart: a picture of low contrast has few as well, and keeps its traces."""
    channels = [np.unique(pixels[:, :, channel]) for channel in range(3)]
    is_spaced = any(np.ptp(levels) >= 3 * len(levels) for levels in channels)
    return is_spaced and max(map(len, channels)) <= _FEW_LEVELS


def _log_grid_ratio(pixels: Pixels) -> float:
    """JPEG sets most fine cosine terms of its blocks to 0, which does not show in blocks that straddle them."""
    luma, half = pixels @ _LUMA, _BLOCK // 2
    rows, columns = ((side - _BLOCK - half) // _BLOCK for side in luma.shape)

    def log_detail(offset: int) -> float:
        blocks = luma[offset:, offset:][: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK)
        terms = dctn(blocks.swapaxes(1, 2), axes=(2, 3), norm="ortho")[:, :, _FINE]
        return float(np.log(np.abs(terms) + _NO_DETAIL).mean())

    # Blocks on both sides, since detail grows from a picture's edge to its middle.
    return log_detail(_BLOCK) - (log_detail(_BLOCK - half) + log_detail(_BLOCK + half)) / 2
