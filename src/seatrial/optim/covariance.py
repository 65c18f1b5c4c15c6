"""The running mean R of G'G, its eigenbasis, and the batched products that are most of a step's time.

R is symmetric, so only strips along its upper triangle are computed and kept. A packed R is
(blocks, packed_size(width)), and the layout of the strips is part of the stored state's format.
A basis is found once, then followed by one power iteration at a time. It holds its vectors as rows (it is Q'), which is
the order in memory that LAPACK works in.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from seatrial.engines import onednn

# Thinner or more strips save little more, and multiply less efficiently.
_THINNEST, _MOST = 128, 8
# With fewer multiplications, oneDNN's set-up costs about what it saves.
_LARGE = 1 << 24


def packed_size(width: int) -> int:
    """
    >>> packed_size(100) / 100**2, packed_size(1024) / 1024**2
    (1.0, 0.5625)
    """
    return sum((end - start) * (width - start) for start, end in _bounds(width))


def accumulate(packed: Tensor, gradients: Tensor, share: float | Tensor) -> None:
    """R = (1 - share) R + share G'G, for `gradients` (blocks, outputs, width)."""
    for start, end, strip in _strips(packed, gradients.shape[-1]):
        strip.lerp_(product(gradients[..., start:end].mT, gradients[..., start:]), share)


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
    return pairwise(index * width // strips for index in range(strips + 1))


def _strips(packed: Tensor, width: int) -> Iterator[tuple[int, int, Tensor]]:
    used = 0
    for start, end in _bounds(width):
        size = (end - start) * (width - start)
        yield start, end, packed[:, used : used + size].unflatten(1, (end - start, width - start))
        used += size


def first_basis(covariance: Tensor) -> Tensor:
    """The eigenvectors of each matrix, largest first. A zero matrix, as at LoRA's first step, gets the identity."""
    scaled = _for_lapack(covariance / _traces(covariance))
    try:
        vectors = torch.linalg.eigh(-scaled).eigenvectors
    except torch.linalg.LinAlgError:
        vectors = None
    if vectors is None or not vectors.isfinite().all():
        vectors = torch.linalg.eigh(-scaled.cpu().double()).eigenvectors
    return vectors.mT.to(covariance)


def next_basis(covariance: Tensor, basis: Tensor) -> Tensor:
    images = product(basis, covariance.mT).div_(_traces(covariance))
    order = torch.linalg.vecdot(images, basis).argsort(dim=-1, descending=True, stable=True)
    firsts = torch.arange(len(order), device=order.device)[:, None] * order.shape[1]
    images = images.flatten(0, 1).index_select(0, (firsts + order).flatten()).view_as(basis)
    # QR, without the copy that would hold R.
    return torch.linalg.householder_product(*torch.geqrf(_for_lapack(images).mT)).mT.to(basis)


def inverse(matrices: Tensor) -> Tensor:
    """Of matrices that are well inside the positive definite ones, so that no failure need be waited for."""
    factors = torch.linalg.cholesky_ex(matrices).L
    if factors.is_cpu:
        return torch.cholesky_inverse(factors)
    # cholesky_inverse would read its status back.
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    halves = torch.linalg.solve_triangular(factors, identity.expand_as(factors), upper=False)
    return halves.mT @ halves


def _traces(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(-1).clamp_min(torch.finfo(matrices.dtype).tiny)[:, None, None]


def _for_lapack(matrices: Tensor) -> Tensor:
    """Apple's GPUs have no eigensolver."""
    return matrices.cpu() if matrices.device.type == "mps" else matrices


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. torch's default BLAS leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast."""
    is_large = left.shape[1] * left.shape[2] * right.shape[2] >= _LARGE
    suits_onednn = is_large and left.is_cpu and left.dtype == torch.float32
    if not (suits_onednn and torch.backends.mkldnn.enabled and _onednn_is_faster()):
        return left @ right
    # The operator that torch's compiler calls. The public way into oneDNN copies both factors.
    linear = torch.ops.mkldnn._linear_pointwise
    # Given a slice, it would fall back on a loop that is far slower.
    right = right if right.mT.is_contiguous() else right.contiguous()
    parts = [linear(rows, each.T, None, "none", [], "") for rows, each in zip(left.contiguous(), right, strict=True)]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


@cache
def _onednn_is_faster() -> bool:
    return onednn.suits_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"
