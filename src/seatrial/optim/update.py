"""One FOAM step for matrices of equal shape, taken together. The letters are those of docs/methods/foam.md."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seatrial.optim import covariance
from seatrial.optim.covariance import first_basis, next_basis, product

State = dict[str, Any]

EARLY_REFRESHES = 9
"""The basis moves most at the start, so each of the first steps refreshes it."""
FLOOR = 1e-7
"""The least column moment, as a share of the largest. Without it, rounding in empty directions is divided by eps."""
LARGEST = 10.0
"""No entry of the rotated update exceeds this. A factored moment can be far too low where a rare row meets a rare
column, which Adam's dense one never is."""


class Blocks(NamedTuple):
    """A weight as a matrix of outputs by inputs, with the inputs cut into equal blocks."""

    number: int
    outputs: int
    width: int
    """The inputs in each block. Zeros fill up the last, so that all can be multiplied in one batch."""

    @classmethod
    def of(cls, weight: Tensor, transposed: bool, max_block: int) -> "Blocks":
        """
        >>> Blocks.of(Tensor(3, 5, 2), transposed=False, max_block=4)
        Blocks(number=3, outputs=3, width=4)
        """
        outputs = weight.shape[1 if transposed else 0]
        inputs = weight.numel() // outputs
        number = math.ceil(inputs / max_block)
        return cls(number, outputs, math.ceil(inputs / number))

    def cut(self, values: Tensor, transposed: bool) -> Tensor:
        """A tensor of the weight's shape as (number, outputs, width); a view where that is possible."""
        matrix = (values.transpose(0, 1) if transposed else values).flatten(1)
        if missing := self.number * self.width - matrix.shape[1]:
            matrix = functional.pad(matrix, (0, missing))
        return matrix.unflatten(1, (self.number, self.width)).transpose(0, 1)

    def join(self, blocks: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """The inverse of `cut`."""
        matrix = blocks.transpose(0, 1).flatten(1)[:, : weight.numel() // self.outputs]
        if transposed:
            return matrix.reshape(weight.transpose(0, 1).shape).transpose(0, 1)
        return matrix.reshape(weight.shape)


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
    turns = (index for index, state in enumerate(states) if (step + state["turn"]) % every == 0)
    return [slice(index * blocks, (index + 1) * blocks) for index in turns]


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


def working_dtype(weight: Tensor) -> torch.dtype:
    """The state and the arithmetic of 16-bit weights stay in float32."""
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def widened(weight: Tensor) -> Tensor:
    """The weight itself if it is wide enough to be updated in place, and else a copy to hand to `store`."""
    return weight.to(working_dtype(weight))


def store(weight: Tensor, updated: Tensor, step: int, position: int) -> None:
    """Write back what `widened` gave.

    bfloat16 keeps 8 bits, so rounding to the nearest would drop every change below about 0.3% of a weight: all of
    weight decay, and most of fine-tuning. Rounding up or down at random keeps them on average. The draws follow from
    the step and the weight's position alone, so replicas and resumed runs agree bit for bit.
    """
    if updated is weight:
        return
    if weight.dtype == torch.bfloat16:
        # The CPU's generator uses 32 bits of its seed. This multiplier keeps nearby pairs apart within them.
        draws = torch.Generator(weight.device).manual_seed((step * 2_654_435_761 + position) % 2**32)
        noise = torch.randint(1 << 16, weight.shape, generator=draws, dtype=torch.int32, device=weight.device)
        updated.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16))
    weight.copy_(updated)
