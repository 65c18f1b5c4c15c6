"""Where the work runs: the device, and the other processes of a torchrun launch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from seatrial.core.errors import InputError


def launch_group(device: torch.device | str) -> Any:
    """The `Accelerator` that joins the processes of a torchrun or `accelerate launch`; `None` for one process."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # A loss may leave some weights unused, and may run the model twice before one backward pass.
    wrapping = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    return Accelerator(cpu=torch.device(device).type == "cpu", mixed_precision="no", kwargs_handlers=[wrapping])


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or the best there is. Under torchrun, each process gets its own GPU."""
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name in (None, "auto") else torch.device(name)
    except RuntimeError as error:
        raise InputError(f'unknown device "{name}".\nGive one such as cpu, cuda, cuda:1 or mps.') from error
    if device.type != "cpu" and (device.type != best.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise InputError(f'torch finds no device "{name}" on this machine.\nLeave --device out to use {best.type}.')
    group = launch_group(device)
    return device if group is None else group.device


def device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch dropout on or off, and give every submodule its own mode back afterwards."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training
