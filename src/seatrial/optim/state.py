"""The optimizer's state: its shapes and its size, and taking a `state_dict` back in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from seatrial.core.checks import refuse_later, require_whole
from seatrial.core.errors import InputError
from seatrial.optim.sorting import Treatment, sort_parameters
from seatrial.optim.update import Blocks, State, state_shapes, working_dtype

DEFAULT_MAX_BLOCK = 2048
FORMAT = "seatrial.foam/1"
"""Kept in each parameter group, since wrappers pass on nothing but "state" and "param_groups"."""

_SAME_MODEL = "Build the model and the optimizer as they were when it was saved."


def state_bytes(model: nn.Module, *, max_block: int = DEFAULT_MAX_BLOCK) -> int:
    """What `FOAM(model, max_block=max_block)` holds once every trainable parameter has had a gradient.

    It follows from the shapes alone, so `model` may be on the meta device. `max_block` is as in `FOAM`.

    >>> state_bytes(nn.Linear(8, 2, bias=False)) == 4 * (2 * 8 + 2 * 8 * 8 + 2 + 8)
    True
    """
    require_whole(1, max_block=max_block)
    return _total(sort_parameters(model), max_block)


def max_block_within(model: nn.Module, budget: float) -> int:
    """The largest `max_block`, of 2,048 and its halvings, with which the state of `model` fits in `budget` bytes."""
    sorted_weights, max_block = sort_parameters(model), DEFAULT_MAX_BLOCK
    while (needed := _total(sorted_weights, max_block)) > budget:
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


def _total(sorted_weights: dict[Tensor, Treatment], max_block: int) -> int:
    return sum(
        working_dtype(weight).itemsize * sum(map(math.prod, tensor_shapes(weight, treatment, max_block).values()))
        for weight, treatment in sorted_weights.items()
        if weight.requires_grad
    )


def restored(stored: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[Tensor, State]:
    """Each weight's state, copied to its device. torch's own loader would round it to the weight's type."""
    saved_groups = stored.get("param_groups") or [{}]
    for saved in saved_groups:
        if saved.get("format") != FORMAT:
            refuse_later(saved.get("format"), "the state", FORMAT)
            raise InputError(
                "this is not the state of a FOAM optimizer.\n"
                "To switch optimizers in the middle of a run, load the weights alone, and warm the rate up again."
            )
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if theirs != ours:
        raise InputError(f"the state is for groups of {theirs} parameters, and these have {ours}.\n{_SAME_MODEL}")
    states = {}
    for saved, group in zip(saved_groups, groups, strict=True):
        for key, treatment, weight in zip(saved["params"], saved["treatments"], group["params"], strict=True):
            if state := stored["state"].get(key):
                shapes = {name: tuple(each.shape) for name, each in state.items() if isinstance(each, Tensor)}
                width = shapes["basis"][-1] if "basis" in shapes else 1
                if (treatment != "adamw" and weight.ndim < 2) or shapes != tensor_shapes(weight, treatment, width):
                    raise InputError(
                        f"the state of parameter {key} does not fit its shape, {tuple(weight.shape)}.\n{_SAME_MODEL}"
                    )
                copies = {name: state[name].to(weight.device, working_dtype(weight), copy=True) for name in shapes}
                states[weight] = state | {name: copy.contiguous() for name, copy in copies.items()}
    return states
