"""Batched matrix products, which are most of a step's time."""

import torch
from torch import Tensor

# With fewer multiplications, oneDNN's set-up costs about what it saves.
_LARGE = 1 << 24


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. torch's default BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast."""
    is_large = left.shape[1] * left.shape[2] * right.shape[2] >= _LARGE
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and _has_wide_onednn()):
        return left @ right
    # The operator that torch's compiler calls. The public way into oneDNN copies both factors.
    linear = torch.ops.mkldnn._linear_pointwise
    # Given a slice, it would fall back on a loop that is far slower.
    right = right if right.mT.is_contiguous() else right.contiguous()
    parts = [linear(rows, each.T, None, "none", [], "") for rows, each in zip(left.contiguous(), right, strict=True)]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def _has_wide_onednn() -> bool:
    is_there = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return is_there and torch.backends.cpu.get_cpu_capability() == "AVX512"
