"""One FOAM step for matrices of equal shape, taken together. The letters are those of docs/methods/foam.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from seatrial.optim import covariance
from seatrial.optim.basis import first_basis, next_basis
from seatrial.optim.blocks import Blocks
from seatrial.optim.products import product

State = dict[str, Any]

EARLY_REFRESHES = 9
"""The basis moves most at the start, so each of the first steps refreshes it."""
FLOOR = 1e-7
"""The least column moment, as a share of the largest. Without it, rounding in empty directions is divided by eps."""
LARGEST = 10.0
"""No entry of the rotated update exceeds this. A factored moment can be far too low where a rare row meets a rare
column, which Adam's dense one never is."""


def state_shapes(blocks: Blocks) -> dict[str, tuple[int, ...]]:
    number, outputs, width = blocks
    return {
        "momentum": (number, outputs, width),  # M
        "covariance": (number, covariance.packed_size(width)),  # R
        "basis": (number, width, width),  # Q'
        "rows": (1, outputs),  # r
        "columns": (number, width),  # c
    }


def directions(gradients: Sequence[Tensor], states: Sequence[State], settings: Mapping[str, Any]) -> Tensor:
    """Advance the states, which are all at the same step, and give the updates (matrices, blocks, outputs, width)."""
    step, (beta1, beta2) = states[0]["step"], settings["betas"]
    shape = (len(states), *gradients[0].shape)
    gradient = _joined(gradients).to(states[0]["momentum"].dtype)
    moments = {key: _joined([state[key] for state in states]) for key in state_shapes(Blocks(*shape[1:]))}
    momentum, packed, basis, rows, columns = moments.values()

    covariance.accumulate(packed, gradient, beta2)
    refreshed = _due(states, settings["refresh_every"], shape[1])
    for part in refreshed:
        _refresh(packed[part], basis[part], momentum[part], step)
    rotated = product(gradient, basis.mT)  # H
    momentum.lerp_(rotated, 1 - beta1)
    ahead = momentum.lerp(rotated, 1 - beta1) if settings["nesterov"] else momentum
    squares = rotated.square_()
    rows.lerp_(squares.view(shape).sum((1, 3)), 1 - beta2)
    columns.lerp_(squares.sum(1), 1 - beta2)
    for part in refreshed:
        # R and c decay alike, so this is the moment that the new basis would have gathered all along.
        columns[part] = covariance.along(packed[part], basis[part])

    if len(states) > 1:
        for key, joined in moments.items():
            if refreshed or key != "basis":
                torch._foreach_copy_([state[key] for state in states], joined.chunk(len(states)))

    row_roots, column_roots = factor_roots(rows, columns.view(shape[0], shape[1], -1) / (1 - beta2**step))
    tiny = torch.finfo(rows.dtype).tiny
    correction = 1 - beta1 ** (step + 1 if settings["nesterov"] else step)
    scale = torch.mul(row_roots * correction, column_roots, out=squares.view(shape)).view_as(momentum)
    update = torch.div(ahead, scale.add_(settings["eps"] * correction + tiny), out=scale).clamp_(-LARGEST, LARGEST)
    return product(update, basis).view(shape)


def factor_roots(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors whose product is sqrt(V), from r (matrices, outputs) and c (matrices, blocks, width)."""
    shares = rows / rows.sum(-1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    floored = columns.maximum(FLOOR * columns.amax(-1, keepdim=True))
    return shares.sqrt_()[:, None, :, None], floored.sqrt_()[:, :, None, :]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A matrix on its own is worked on in place."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _due(states: Sequence[State], every: int, blocks: int) -> list[slice]:
    """The blocks to refresh now. Matrices take turns, so that no step is much slower than the others."""
    step = states[0]["step"]
    if step <= EARLY_REFRESHES or every == 1:
        return [slice(None)]
    turns = (place for place, state in enumerate(states) if (step + state["turn"]) % every == 0)
    return [slice(place * blocks, (place + 1) * blocks) for place in turns]


def _refresh(packed: Tensor, basis: Tensor, momentum: Tensor, step: int) -> None:
    outputs, width = momentum.shape[1:]
    whole = covariance.unpacked(packed, width)
    if step == 1:
        basis.copy_(first_basis(whole))
        return
    renewed = next_basis(whole, basis)
    if outputs < width:
        momentum.copy_(product(product(momentum, basis), renewed.mT))
    else:
        momentum.copy_(product(momentum, product(basis, renewed.mT)))
    basis.copy_(renewed)
