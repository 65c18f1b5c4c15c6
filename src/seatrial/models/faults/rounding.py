"""How far a sound product may lie from the exact one, by its type and by the shortcuts that torch is set to take."""

from dataclasses import dataclass
from typing import Any

import torch

_SLACK = 8
"""Roundings allowed for the accumulation. The worst case grows with the width, but real errors mostly cancel."""
_CUT_OPERANDS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
"""The last place of a float32 operand that a kernel shortens. Some kernels truncate, and do not round."""
QUANTIZED = 2.0**-6
"""Seven deviations of the error from rounding a row of inputs to 8 bits."""


@dataclass(frozen=True, slots=True)
class Rounding:
    """Relative errors."""

    inner: float
    """From accumulating in 32 bits or more."""
    outer: float
    """From rounding the output."""
    coarse: float
    """From operands that are cut short, or partial sums that are kept in 16 bits. 0 if neither can happen."""


def rounding_of(dtype: torch.dtype, device: str, *, has_bias: bool, is_convolution: bool) -> Rounding:
    unit, coarse = torch.finfo(dtype).eps / 2, 0.0
    if dtype != torch.float64:
        # The checksum is a product in float32, whatever the type of the one that it checks.
        backends: Any = torch.backends
        if device == "cpu":
            setting = backends.mkldnn.conv if is_convolution else backends.mkldnn.matmul
        else:
            setting = backends.cudnn.conv if is_convolution else backends.cuda.matmul
        coarse = _CUT_OPERANDS.get(setting.fp32_precision, 0.0)
    if dtype.itemsize >= 4:
        return Rounding(_SLACK * unit, _SLACK * unit, coarse)
    if device != "cpu":
        coarse += unit * _narrow_sums(dtype, is_convolution=is_convolution)
    # Some kernels round once before they add the bias, and once after.
    return Rounding(_SLACK * 2.0**-24, 1.01 * unit * (2 if has_bias else 1), coarse)


def _narrow_sums(dtype: torch.dtype, *, is_convolution: bool) -> int:
    """cuBLAS may split a long sum and add up the parts in 16 bits, or in float16 accumulate all of it so."""
    matmul = torch.backends.cuda.matmul
    if is_convolution:  # cuDNN has no such switches.
        return 1
    if dtype == torch.bfloat16:
        return int(matmul.allow_bf16_reduced_precision_reduction)
    return 4 if matmul.allow_fp16_accumulation else int(matmul.allow_fp16_reduced_precision_reduction)
