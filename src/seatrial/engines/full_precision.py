"""float32 that is really float32: torch may round operands to TF32 or bfloat16, and cuDNN does by default."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

_REDUCED = ("tf32", "bf16")


def without_autocast(device_type: str) -> AbstractContextManager[Any]:
    is_available = torch.amp.is_autocast_available(device_type)
    return torch.autocast(device_type, enabled=False) if is_available else nullcontext()


@contextmanager
def full_precision(device: torch.device | str) -> Iterator[None]:
    """Switch off autocast on `device`, and reduced precision in products and convolutions, for a block.

    torch keeps the second for the whole process, so other threads are affected until the block ends.
    """
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    with ExitStack() as undo:
        undo.enter_context(without_autocast(torch.device(device).type))
        before = [(switch, switch.fp32_precision) for switch in switches]
        if any(precision in _REDUCED for _, precision in before):
            for switch, precision in before:
                undo.callback(_restore, switch, precision)
            # Some operators raise if this older setting disagrees with the switches. So does reading it.
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            for switch in switches:
                switch.fp32_precision = "ieee"
        yield


def _restore(switch: Any, precision: str) -> None:
    """A switch that followed its parent's setting goes on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
