"""Taking a `state_dict` back in, at full precision and only if it fits."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.core.formats import refuse_later
from seatrial.optim.memory import tensor_shapes
from seatrial.optim.precision import working_dtype
from seatrial.optim.update import State

FORMAT = "seatrial.foam/1"
"""Kept in each parameter group, since wrappers pass on nothing but "state" and "param_groups"."""

_SAME_MODEL = "Build the model and the optimizer as they were when it was saved."


def restored(stored: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> dict[Tensor, State]:
    """Each weight's state, copied to its device. torch's own loader would round it to the weight's type."""
    saved_groups = stored.get("param_groups") or [{}]
    for saved in saved_groups:
        _require_format(str(saved.get("format")))
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved_groups, groups))
    if theirs != ours:
        raise InputError(f"the state is for groups of {theirs} parameters, and these have {ours}.\n{_SAME_MODEL}")
    states = {}
    for saved, group in zip(saved_groups, groups, strict=True):
        for key, treatment, weight in zip(saved["params"], saved["treatments"], group["params"], strict=True):
            if state := stored["state"].get(key):
                found = {name: tuple(each.shape) for name, each in state.items() if isinstance(each, Tensor)}
                width = found["basis"][-1] if "basis" in found else 1
                if (treatment != "adamw" and weight.ndim < 2) or found != tensor_shapes(weight, treatment, width):
                    raise InputError(
                        f"the state of parameter {key} does not fit its shape, {tuple(weight.shape)}.\n{_SAME_MODEL}"
                    )
                copies = {name: state[name].to(weight.device, working_dtype(weight), copy=True) for name in found}
                states[weight] = state | {name: copy.contiguous() for name, copy in copies.items()}
    return states


def _require_format(version: str) -> None:
    if version == FORMAT:
        return
    refuse_later(version, "the state", FORMAT)
    raise InputError(
        "this is not the state of a FOAM optimizer.\n"
        "To switch optimizers in the middle of a run, load the weights alone, and warm the rate up again."
    )
