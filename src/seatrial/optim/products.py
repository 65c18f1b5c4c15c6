"""Batched matrix products, which are most of a step's time."""

from functools import cache

import torch
from torch import Tensor

# With fewer multiplications, oneDNN's set-up costs about what it saves.
_LARGE = 1 << 24


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. torch's default BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast."""
    is_large = left.shape[1] * left.shape[2] * right.shape[2] >= _LARGE
    if not (is_large and left.is_cpu and left.dtype == torch.float32 and _has_onednn() and _is_amd_with_avx512()):
        return left @ right
    # The operator that torch's compiler calls. The public way into oneDNN copies both factors.
    linear = torch.ops.mkldnn._linear_pointwise
    # Given a slice, it would fall back on a loop that is far slower.
    right = right if right.mT.is_contiguous() else right.contiguous()
    parts = [linear(rows, each.T, None, "none", [], "") for rows, each in zip(left.contiguous(), right, strict=True)]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def _has_onednn() -> bool:
    return torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")


@cache
def _is_amd_with_avx512() -> bool:
    """On Intel's processors the default BLAS is the faster. Only AMD's have SSE4a; an older torch cannot say."""
    has_sse4a = hasattr(torch.cpu, "get_capabilities") and bool(torch.cpu.get_capabilities().get("sse4a"))
    return has_sse4a and torch.backends.cpu.get_cpu_capability() == "AVX512"
