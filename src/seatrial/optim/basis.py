"""The eigenbasis of the inputs' covariance: found once, then followed by one power iteration at a time.

A basis holds its vectors as rows (it is Q'), which is the order in memory that LAPACK works in.
"""

import torch
from torch import Tensor

from seatrial.optim.products import product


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


def _traces(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(-1).clamp_min(torch.finfo(matrices.dtype).tiny)[:, None, None]


def _for_lapack(matrices: Tensor) -> Tensor:
    """Apple's GPUs have no eigensolver."""
    return matrices.cpu() if matrices.device.type == "mps" else matrices
