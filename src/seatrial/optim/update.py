"""One FOAM step for matrices of equal shape, taken together. The letters are those of docs/methods/foam.md."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seatrial.engines.full_precision import full_precision
from seatrial.optim import covariance
from seatrial.optim.blocks import Blocks
from seatrial.optim.covariance import first_basis, next_basis, product

State = dict[str, Any]

MOMENTS = ("momentum", "covariance", "basis", "rows", "columns")
EARLY_REFRESHES = 9
"""The basis moves most at the start, so each of the first steps refreshes it."""
FLOOR = 1e-7
"""The least column moment, as a share of the largest. Without it, rounding in empty directions is divided by eps."""
LARGEST = 10.0
"""No entry of the rotated update exceeds this. A factored moment can be far too low where a rare row meets a rare
column, which Adam's dense one never is."""
DAMPING = 0.05
"""Flattening lifts no direction more than 1 + 1 / DAMPING times as much as the typical one."""


class Matrices(NamedTuple):
    """One matrix, or several experts of one stack. The tensors have a row for each block."""

    gradient: Tensor
    moments: dict[str, Tensor]
    """Views of the state's `MOMENTS`."""
    state: State


def state_shapes(blocks: Blocks) -> dict[str, tuple[int, ...]]:
    number, outputs, width = blocks
    return {
        "momentum": (number, outputs, width),  # M
        "covariance": (number, covariance.packed_size(width)),  # R
        "basis": (number, width, width),  # Q'
        "rows": (1, outputs),  # r
        "columns": (number, width),  # c
    }


def directions(batch: Sequence[Matrices], settings: Mapping[str, Any], accepted: Tensor | None) -> Sequence[Tensor]:
    """Advance the states, which are all at the same step, and give the updates, in the shapes of the gradients.

    Where `accepted` holds False, the states keep their values, and the updates are finite but mean nothing.
    """
    step, (beta1, beta2) = batch[0].state["step"], settings["betas"]
    moments = {key: _joined([each.moments[key] for each in batch]) for key in MOMENTS}
    momentum, packed, basis, rows, columns = moments.values()
    shape = (len(rows), len(momentum) // len(rows), *momentum.shape[1:])
    counts = [each.moments["rows"].shape[0] for each in batch]
    sizes = [count * shape[1] for count in counts]
    gradient = _joined([each.gradient for each in batch]).to(momentum.dtype)
    fast, slow = 1 - beta1, 1 - beta2
    if accepted is not None:
        gradient = torch.where(accepted, gradient, 0)
        fast, slow = accepted.to(momentum.dtype) * fast, accepted.to(momentum.dtype) * slow

    covariance.accumulate(packed, gradient, slow)
    refreshed = list(_due(batch, settings["refresh_every"]))
    along = [_refresh(packed[part], basis[part], momentum[part], step, accepted) for part in refreshed]
    rotated = product(gradient, basis.mT)  # H
    momentum.lerp_(rotated, fast)
    ahead = momentum.lerp(rotated, fast) if settings["nesterov"] else momentum
    squares = rotated.square_()
    rows.lerp_(squares.view(shape).sum((1, 3)), slow)
    columns.lerp_(squares.sum(1), slow)
    for part, renewed in zip(refreshed, along, strict=True):
        # R and c decay alike, so this is the moment that the new basis would have gathered all along.
        _assign(columns[part], renewed, accepted)

    if len(batch) > 1:
        for key, joined in moments.items():
            if refreshed or key != "basis":
                parts = joined.split_with_sizes(counts if key == "rows" else sizes)
                torch._foreach_copy_([each.moments[key] for each in batch], parts)

    skipped = [each.state["skipped"] for each, count in zip(batch, counts, strict=True) for _ in range(count)]
    taken = (step - torch.stack(skipped)).view(-1, 1, 1)
    row_roots, column_roots = factor_roots(rows, columns.view(shape[0], shape[1], -1) / _bias_correction(beta2, taken))
    correction = _bias_correction(beta1, taken + bool(settings["nesterov"]))[..., None]
    scale = torch.mul(row_roots * correction, column_roots, out=squares.view(shape))
    scale = scale.add_(settings["eps"] * correction + torch.finfo(rows.dtype).tiny).view_as(momentum)
    update = torch.div(ahead, scale, out=scale).clamp_(-LARGEST, LARGEST)  # U
    update = flattened(update.view(shape), basis) if settings["flatten"] else product(update, basis)
    return update.split_with_sizes(sizes)


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """1 - beta^steps. Close to 1, float32 keeps too little of beta for the plain formula, which ends at 0."""
    return 1 - beta**steps if beta < 0.9999 else -torch.expm1(steps * math.log(beta))


def factor_roots(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors whose product is sqrt(V), from r (matrices, outputs) and c (matrices, blocks, width)."""
    shares = rows / rows.sum(-1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    floored = columns.maximum(FLOOR * columns.amax(-1, keepdim=True))
    return shares.sqrt_()[:, None, :, None], floored.sqrt_()[:, :, None, :]


def flattened(update: Tensor, basis: Tensor) -> Tensor:
    """Turn `update` (matrices, blocks, outputs, width) back, with each singular value s as s / (s² + DAMPING typical).

    The moments and the basis lag behind the gradient, so a few directions would take much of the step, and limit the
    learning rate. The typical s² is the mean weighted by s², so that empty directions do not count. The Gram matrix is
    that of the shorter side: of a whole matrix's outputs, or of each block's inputs. The norm is kept.
    """
    count, number, outputs, width = update.shape
    update, tiny = update.flatten(0, 1), torch.finfo(update.dtype).tiny
    if is_tall := outputs > width:
        gram = product(update.mT, update)
    else:
        gram = product(update, update.mT).view(count, number, outputs, outputs).sum(1)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    energy = diagonal.sum(1, keepdim=True)
    gram /= energy.clamp_min(tiny)[..., None]
    # At a trace of 1 the sum of squares is at least 1 / size, unless the update is zero.
    diagonal.add_(_norms(gram, len(gram)).square_().clamp_min_(1 / gram.shape[1]), alpha=DAMPING)
    inverse = covariance.inverse(gram)
    if is_tall:
        result = product(update, product(inverse, basis))
    else:
        result = product(product(inverse[:, None].expand(-1, number, -1, -1).flatten(0, 1), update), basis)
    result.view(len(gram), -1).mul_(energy.sqrt_() / _norms(result, len(gram)).clamp_min_(tiny**0.5))
    return result


def _norms(values: Tensor, parts: int) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(values.view(parts, -1), dim=1, keepdim=True)
    return norms


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A matrix on its own is worked on in place."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _due(batch: Sequence[Matrices], every: int) -> Iterator[slice]:
    """The blocks to refresh now. Weights take turns, so that no step is much slower than the others."""
    step, start = batch[0].state["step"], 0
    if step <= EARLY_REFRESHES or every == 1:
        yield slice(None)
        return
    for each in batch:
        if (step + each.state["turn"]) % every == 0:
            yield slice(start, start + each.gradient.shape[0])
        start += each.gradient.shape[0]


def _refresh(packed: Tensor, basis: Tensor, momentum: Tensor, step: int, accepted: Tensor | None) -> Tensor:
    """Renew the basis, turn the momentum with it, and give diag(Q'RQ). TF32 would drown the small eigenvalues."""
    outputs, width = momentum.shape[1:]
    with full_precision(basis.device):
        whole = covariance.unpacked(packed, width)
        renewed = first_basis(whole) if step == 1 else next_basis(whole, basis)
        if step > 1 and outputs < width:
            _assign(momentum, product(product(momentum, basis), renewed.mT), accepted)
        elif step > 1:
            _assign(momentum, product(momentum, product(basis, renewed.mT)), accepted)
        _assign(basis, renewed, accepted)
        return covariance.along(packed, basis)


def _assign(home: Tensor, values: Tensor, accepted: Tensor | None) -> None:
    home.copy_(values if accepted is None else torch.where(accepted, values, home))
