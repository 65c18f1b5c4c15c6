"""The verifier's factorisation on a torch device. It shares no code with the search there.

A GPU's Cholesky and triangular solves may invert blocks, for which LAPACK's error bound does not hold. So nothing is
assumed of them: whatever L they give, L L' is positive semidefinite, and its distance from the matrix is measured with
ordinary products.
"""

from collections.abc import Sequence
from typing import Any

import torch

_LARGEST_SHIFT = 1000


def factors_on(
    device: Any,
    weights: Sequence[Any],
    shifts: Sequence[int],
    roots: Sequence[Any],
    slopes: Sequence[tuple[float, float]],
    slack: float,
    residual: float,
) -> bool:
    """Whether the matrix of `verify_chain`, less `slack` times I, is within `residual` of some L L' in norm.

    `residual` is at most half of `slack`. The other half covers the rounding of the products that measure it.
    """
    scales = [torch.tensor(each, device=device) for each in roots]
    factor, on_diagonal, beside = None, [], [scales[0].new_zeros(())]
    for k, (weight, shift, (low, high)) in enumerate(zip(weights, shifts, slopes, strict=True)):
        block = torch.tensor(weight.ravel().reshape(weight.shape), device=device).double()
        while shift:
            part = max(-_LARGEST_SHIFT, min(_LARGEST_SHIFT, shift))
            block, shift = block * 2.0**part, shift - part
        block = block * scales[k] / scales[k + 1][:, None]
        solved = block.T
        if factor is not None:
            solved = torch.linalg.solve_triangular(factor, block.T, upper=False)
            beside.append(abs(low + high) / 2 * torch.linalg.matrix_norm(factor @ solved - block.T))
        rest = (solved.T @ solved) * -(((low + high) / 2) ** 2)
        if low:
            rest += (low * high) * (block @ block.T)
        rest.diagonal().add_(1 - slack)
        factor = torch.linalg.cholesky_ex(rest).L
        on_diagonal.append(torch.linalg.matrix_norm(factor @ factor.T - rest))
    # A row of blocks has one on the diagonal and two beside it. NaN fails the comparison.
    return bool(torch.stack(on_diagonal).max() + 2 * torch.stack(beside).max() <= residual)
