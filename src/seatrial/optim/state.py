"""The optimizer's state: its shapes and its size, and the way into and out of a `state_dict`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from seatrial.core.checks import refuse_later, require_whole
from seatrial.core.errors import InputError
from seatrial.engines.sharding import is_shard
from seatrial.optim.blocks import WIDEST_BLOCK, Blocks
from seatrial.optim.rounding import working_dtype
from seatrial.optim.shards import Route, as_sharded, assembled, from_owners, own_part, split_of
from seatrial.optim.sorting import STACKED, Treatment, fits, sort_parameters
from seatrial.optim.update import State, state_shapes

FORMAT, _FIRST_FORMAT = "seatrial.foam/2", "seatrial.foam/1"
"""Kept in each parameter group, since wrappers pass on nothing but "state" and "param_groups"."""

_SAME_MODEL = "Build the model and the optimizer as they were when it was saved."


def state_bytes(model: nn.Module, *, max_block: int | None = None) -> int:
    """What `FOAM(model, max_block=max_block)` holds once every trainable parameter has had a gradient.

    It follows from the shapes alone, so `model` may be on the meta device. `max_block` is as in `FOAM`. For a sharded
    model it is the sum over the shards.

    >>> state_bytes(nn.Linear(8, 2, bias=False)) == 4 * (2 * 8 + 2 * 8 * 8 + 2 + 8)
    True
    """
    if max_block is not None:
        require_whole(1, max_block=max_block)
    return _total(sort_parameters(model), max_block)


def max_block_within(model: nn.Module, budget: float) -> int:
    """The largest `max_block`, of 2,048 and its halvings, with which the state of `model` fits in `budget` bytes."""
    sorted_weights, max_block = sort_parameters(model), WIDEST_BLOCK
    while (needed := _total(sorted_weights, max_block)) > budget:
        if max_block == 16:
            raise InputError(
                f"even with max_block=16 the state takes {needed:,} bytes, and the budget is {budget:,.0f}.\n"
                "Raise the budget, or train fewer weights."
            )
        max_block //= 2
    return max_block


def tensor_shapes(weight: Tensor, treatment: Treatment, max_block: int | None) -> dict[str, tuple[int, ...]]:
    """The tensors in the state of one whole weight, but for its counter."""
    if treatment == "adamw" or weight.numel() == 0:
        return dict.fromkeys(("exp_avg", "exp_avg_sq"), tuple(weight.shape))
    stack = weight.shape[: treatment in STACKED]
    return {key: (*stack, *shape) for key, shape in state_shapes(Blocks.of(weight, treatment, max_block)).items()}


def _total(sorted_weights: dict[Tensor, Treatment], max_block: int | None) -> int:
    return sum(
        working_dtype(weight).itemsize * sum(map(math.prod, tensor_shapes(weight, treatment, max_block).values()))
        for weight, treatment in sorted_weights.items()
        if weight.requires_grad
    )


def fresh(weight: Tensor, treatment: Treatment, max_block: int | None, route: Route | None, turn: int) -> State:
    """The state before the first step. `step` counts the calls, and `skipped` those of them that the device masked."""
    nothing = own_part(weight).new_zeros((), dtype=working_dtype(weight))
    shapes = tensor_shapes(weight, treatment, max_block)
    tensors = {key: _held(nothing.expand(shape), weight, route) for key, shape in shapes.items()}
    return tensors | {"step": 0, "turn": turn, "skipped": nothing}


def _held(values: Tensor, weight: Tensor, route: Route | None) -> Tensor:
    """A copy of what this process keeps of a whole tensor of the state."""
    if route:
        # An empty stack keeps the keys and the shapes alike in all processes, which checkpoints rely on.
        values = values if route.is_mine else values[None][:0]
    elif split := split_of(weight):
        values = split.shard(values, split.group.rank())
    return own_part(weight).new_empty(values.shape, dtype=working_dtype(weight)).copy_(values)


def exported(state: State, weight: Tensor, treatment: Treatment, route: Route | None) -> State:
    """A sharded weight's state as DTensors of the shapes that one process would hold. Every process must ask."""
    if not state or not (split := split_of(weight)):
        return state
    shapes = tensor_shapes(weight, treatment, state["basis"].shape[-1] if "basis" in state else None)
    if route is None:
        return state | {key: as_sharded(state[key], shape, weight) for key, shape in shapes.items()}
    routes = [Route(shape, split._replace(dim=shape.index(max(shape))), route.owner) for shape in shapes.values()]
    parts = from_owners([state[key] for key in shapes] if route.is_mine else [], routes, state["basis"])
    return state | {
        key: as_sharded(part.clone(), each.shape, weight, each.split.dim)
        for key, part, each in zip(shapes, parts, routes, strict=True)
    }


def migrated(stored: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`stored` in today's format, if it is FOAM's and is for such `groups`."""
    saved_groups = stored.get("param_groups") or [{}]
    for saved in saved_groups:
        if saved.get("format") not in (FORMAT, _FIRST_FORMAT):
            refuse_later(saved.get("format"), "the state", FORMAT)
            raise InputError(
                "this is not the state of a FOAM optimizer.\n"
                "To switch optimizers in the middle of a run, load the weights alone, and warm the rate up again."
            )
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if theirs != ours:
        raise InputError(f"the state is for groups of {theirs} parameters, and these have {ours}.\n{_SAME_MODEL}")
    listed = {key for group in saved_groups for key in group["params"]}
    if strays := [key for key in stored["state"] if key not in listed and str(key) in map(str, listed)]:
        raise InputError(
            f"the state's key {strays[0]!r} names no parameter: its numbers were turned into text.\n"
            'Restore them with state["state"] = {int(key): each for key, each in state["state"].items()}.'
        )
    # A run goes on as it began, and version 1 did not flatten.
    then = {"format": FORMAT, "flatten": False}
    return {**stored, "param_groups": [each if each["format"] == FORMAT else each | then for each in saved_groups]}


def restored(state: State, key: object, weight: Tensor, treatment: Treatment, route: Route | None) -> State:
    """One weight's stored state, copied to its device. torch's own loader would round it to the weight's type."""
    shapes = {name: tuple(each.shape) for name, each in state.items() if isinstance(each, Tensor) and name != "skipped"}
    width = shapes["basis"][-1] if "basis" in shapes else 1
    if not fits(weight, treatment) or shapes != (expected := tensor_shapes(weight, treatment, width)):
        raise InputError(f"the state of parameter {key} does not fit its shape, {tuple(weight.shape)}.\n{_SAME_MODEL}")
    copies = {}
    for name in expected:
        values = state[name]
        if route is None and is_shard(values) and is_shard(weight) and _placed(values) == _placed(weight):
            copies[name] = _held(own_part(values), own_part(weight), None)
        else:
            copies[name] = _held(assembled(values), weight, route)
    skipped = own_part(weight).new_full((), float(state.get("skipped", 0)), dtype=working_dtype(weight))
    return state | copies | {"skipped": skipped}


def _placed(values: Any) -> tuple[Any, Any]:
    return values.device_mesh, values.placements
