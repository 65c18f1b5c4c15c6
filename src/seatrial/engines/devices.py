"""Where and how a model runs: its device, dtype and batches, and the other processes of a torchrun launch."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError, warn
from seatrial.core.lockstep import in_lockstep
from seatrial.core.progress import report_progress
from seatrial.engines.memory import is_out_of_memory


def launch_group(device: torch.device | str) -> Any:
    """The `Accelerator` that joins the processes of a torchrun or `accelerate launch`; `None` for one process."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    from accelerate import Accelerator, DistributedDataParallelKwargs

    # A loss may leave some weights unused, and may run the model twice before one backward pass.
    wrapping = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    return Accelerator(cpu=torch.device(device).type == "cpu", mixed_precision="no", kwargs_handlers=[wrapping])


def choose_device(name: torch.device | str | None = None) -> torch.device:
    """The named device, or the best there is. Under torchrun, each process gets its own GPU."""
    if isinstance(name, torch.device):
        return name
    device = find_device(name)
    group = launch_group(device)
    return device if group is None else group.device


def find_device(name: torch.device | str | None) -> torch.device:
    """`choose_device` for work that one process does alone, so that it neither joins nor waits for the others."""
    if isinstance(name, torch.device):
        return name
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = best if name in (None, "auto") else torch.device(name)
    except RuntimeError as error:
        raise InputError(f'unknown device "{name}".\nGive one such as cpu, cuda, cuda:1 or mps.') from error
    if device.type != "cpu" and (device.type != best.type or (device.index or 0) >= torch.accelerator.device_count()):
        raise InputError(
            f'torch finds no device "{name}" on this machine.\nLeave {argument("device")} out to use {best.type}.'
        )
    return device


def choose_dtype(name: str, device: torch.device) -> str:
    """The `dtype` for `from_pretrained`, from a type's name or one of three words.

    "saved" is the checkpoint's type. "auto" is float32 on a CPU, where no score then depends on its batch, and "saved"
    elsewhere. "fastest" is bfloat16 where the hardware computes in it, and else float32.
    """
    if name == "fastest":
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        on_cpu = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bfloat16" if on_gpu or on_cpu else "float32"
    if name == "auto" and device.type == "cpu":
        return "float32"
    return "auto" if name == "saved" else name  # To Transformers, "auto" is the saved type.


def device_of(model: nn.Module) -> torch.device:
    """Where inputs go. Offloaded weights are placeholders, and a hook brings each layer's inputs to its device."""
    weights = (weight for weight in model.parameters() if not weight.is_meta)
    return next((weight.device for weight in weights), torch.device("cpu"))


def is_offloaded(model: nn.Module) -> bool:
    return any(weight.is_meta for weight in model.parameters())


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch dropout on or off, and give every submodule its own mode back afterwards."""
    before = [(module, module.training) for module in model.modules()]
    if any(was_training != training for _, was_training in before):  # Setting a module's attribute is slow.
        model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            if module.training != was_training:
                module.training = was_training


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's CPU generator for a block. Afterwards it, and that of `device`, are as they were."""
    gpus = [] if device is None or device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def map_by_length(
    model: nn.Module,
    forward: Callable[[list[int]], Iterable[Any]],
    lengths: Sequence[int],
    batch_size: int | Callable[[int], int],
    label: str | None = None,
) -> list[Any]:
    """Call `forward` on batches of row indices, longest rows first, without dropout or gradients.

    It returns an output for each row of its batch, and these come back in the rows' order. Rows of like length need
    little padding. `batch_size` may be a function of the batch's longest length. `label` names the progress bar.
    A batch for which memory runs out is halved and tried again, but not in lockstep, where the others would go on.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    outputs: dict[int, Any] = {}
    most = len(order)
    with in_mode(model, training=False), torch.no_grad():
        while (done := len(outputs)) < len(order):
            if label:
                report_progress(label, done, len(order))
            size = batch_size(lengths[order[done]]) if callable(batch_size) else batch_size
            rows = order[done : done + min(size, most)]
            try:
                outputs.update(zip(rows, list(forward(rows)), strict=True))
            except (MemoryError, RuntimeError) as error:
                if len(rows) == 1 or in_lockstep() or not is_out_of_memory(error):
                    raise
                most = len(rows) // 2
    if most < len(order):
        warn(f"Memory ran out, so the batch size was lowered to {most:,}.")
    if label:
        report_progress(label, len(order), len(order))
    return [outputs[row] for row in range(len(order))]
