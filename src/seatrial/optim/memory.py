"""The size of the state, from a model's shapes alone. A model on the meta device will do."""

import math

from torch import Tensor, nn

from seatrial.core.errors import InputError
from seatrial.optim.blocks import Blocks
from seatrial.optim.precision import working_dtype
from seatrial.optim.sorting import Treatment, sort_parameters
from seatrial.optim.update import state_shapes
from seatrial.optim.validation import require_whole

DEFAULT_MAX_BLOCK = 2048


def state_bytes(model: nn.Module, *, max_block: int = DEFAULT_MAX_BLOCK) -> int:
    """What `FOAM(model, max_block=max_block)` holds once every trainable parameter has had a gradient.

    >>> state_bytes(nn.Linear(8, 2, bias=False)) == 4 * (2 * 8 + 2 * 8 * 8 + 2 + 8)
    True
    """
    require_whole("max_block", max_block)
    return _total(sort_parameters(model), max_block)


def max_block_within(model: nn.Module, budget: float) -> int:
    """The largest `max_block`, of 2,048 and its halvings, with which the state takes at most `budget` bytes."""
    found, max_block = sort_parameters(model), DEFAULT_MAX_BLOCK
    while (needed := _total(found, max_block)) > budget:
        if max_block == 16:
            raise InputError(
                f"even with max_block=16 the state takes {needed:,} bytes, and the budget is {budget:,.0f}.\n"
                "Raise the budget, or train fewer weights."
            )
        max_block //= 2
    return max_block


def tensor_shapes(weight: Tensor, treatment: Treatment, max_block: int) -> dict[str, tuple[int, ...]]:
    """The tensors in one weight's state."""
    if treatment == "adamw" or weight.numel() == 0:
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), tuple(weight.shape))
    return state_shapes(Blocks.of(weight, treatment == "transposed", max_block))


def _total(found: dict[Tensor, Treatment], max_block: int) -> int:
    return sum(
        working_dtype(weight).itemsize * sum(map(math.prod, tensor_shapes(weight, treatment, max_block).values()))
        for weight, treatment in found.items()
        if weight.requires_grad
    )
