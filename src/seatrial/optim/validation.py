"""Settings, weights and gradients that the step cannot take, refused before it changes anything."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, get_args

import torch
from torch import Tensor

from seatrial.core.errors import InputError, suggestion
from seatrial.optim.sorting import Treatment
from seatrial.optim.update import working_dtype

LARGEST_NORM = 1e18
"""The state holds sums of squared gradients, which must fit in float32."""


def require_whole(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} must be a whole number of at least 1, found {value!r}.")


def require_settings(group: Mapping[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise InputError(f"{name} must be a finite number of at least 0, found {group[name]!r}.")
    betas = group["betas"]
    if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"betas must be two numbers of at least 0 and below 1, found {betas!r}.")
    for name in ("refresh_every", "max_block"):
        require_whole(name, group[name])
    if group.get("treatment") not in (None, *get_args(Treatment)):
        named = str(group["treatment"])
        raise InputError(f'unknown treatment "{named}".\n{suggestion(named, get_args(Treatment))}')


def require_unsharded(weight: Tensor) -> None:
    # The marks of FSDP 2 and tensor parallelism, of FSDP 1, and of DeepSpeed's ZeRO-3.
    if any(hasattr(weight, mark) for mark in ("device_mesh", "_is_flat_param", "_fsdp_flattened", "ds_id")):
        raise InputError(
            "FOAM needs whole matrices, and found a sharded parameter (FSDP, tensor parallelism or ZeRO-3).\n"
            "Train with DistributedDataParallel, or use AdamW."
        )


def require_intact(group: Mapping[str, Any]) -> None:
    if len(group["params"]) != len(group["treatments"]):
        raise InputError(
            "a group's parameters were replaced after FOAM was built, as ZeRO does when it flattens them.\n"
            "Add parameters with add_param_group, and train with DistributedDataParallel."
        )


def require_steppable(weight: Tensor) -> None:
    require_unsharded(weight)
    if weight.grad.layout != torch.strided:
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} has a sparse gradient.\n"
            "Build its embedding with sparse=False, or give it to torch.optim.SparseAdam."
        )
    if weight.is_complex():
        raise InputError(
            f"a parameter of shape {tuple(weight.shape)} is complex, and FOAM takes real ones.\n"
            "Give it to torch.optim.AdamW."
        )


def all_finite(gradients: Sequence[Tensor]) -> bool:
    """Whether the state can take these gradients. It waits once for each device and type."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        kinds.setdefault((gradient.device, working_dtype(gradient)), []).append(gradient)
    return all(
        bool(torch.stack(torch._foreach_norm(alike, 2, dtype=dtype)).max() < LARGEST_NORM)
        for (_, dtype), alike in kinds.items()
    )
