"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass.

Transformers' own needs training mode, and so dropout. It also runs a block again without the hooks that have been
removed since, which gives a wrong gradient wherever a hook ablates a direction or injects a fault.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError

_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs")


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of the model's lists of layers that have weights and can be called."""
    is_stack = isinstance(model, nn.ModuleList | nn.Sequential)
    blocks: list[nn.Module] = []
    for child in model.children():
        if is_stack and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks += [child] if any(True for _ in child.children()) and any(True for _ in child.parameters()) else []
        else:
            blocks += repeated_blocks(child)
    return list(dict.fromkeys(blocks))


@contextmanager
def recomputing(model: nn.Module, *, enabled: bool = True) -> Iterator[None]:
    """Checkpoint every block's activations in the passes that have gradients."""
    blocks = repeated_blocks(model) if enabled else []
    if enabled and not blocks:
        raise InputError(
            f"the model has no list of blocks to checkpoint.\nLeave {argument('activation_checkpointing')} out."
        )
    with ExitStack() as stack:
        for block in blocks:
            if not _is_checkpointed(block):
                stack.enter_context(_replaced(block, forward=partial(_checkpointed, block, block.forward)))
        yield


def is_recomputing(model: nn.Module) -> bool:
    return any(map(_is_checkpointed, repeated_blocks(model)))


def _is_checkpointed(block: nn.Module) -> bool:
    return getattr(block.forward, "func", None) is _checkpointed


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*given, **named)
    hooks = [(each, {name: OrderedDict(getattr(each, name)) for name in _HOOKS}) for each in block.modules()]
    # A second run would add to the running statistics of batch normalisation again.
    norms = [each for each, _ in hooks if each.training and getattr(each, "track_running_stats", False)]

    def again(*inputs: Any) -> Any:
        with ExitStack() as stack:
            if ran:
                for module, then in hooks:
                    stack.enter_context(_replaced(module, **then))
                for norm in norms:
                    stack.enter_context(
                        _replaced(norm, _buffers={key: each.clone() for key, each in norm.named_buffers()})
                    )
            ran.append(True)
            return forward(*inputs, **named)

    ran: list[bool] = []
    return checkpoint(again, *given, use_reentrant=False)


@contextmanager
def _replaced(module: nn.Module, **attributes: Any) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
