"""Losses on logits. A large vocabulary makes those the largest activations, so they are scored a slice at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from seatrial.models.faults.tasks import NO_TARGET

Term = Callable[..., Tensor]
"""From targets (n,) and the log-probabilities (n, classes) of each pass, to a loss for each of the n predictions."""

_LOGITS_AT_ONCE = {"cpu": 1 << 20}
_LOGITS_ON_ACCELERATORS = 1 << 24


def cross_entropy(targets: Tensor, logs: Tensor) -> Tensor:
    return functional.nll_loss(logs, targets, ignore_index=NO_TARGET, reduction="none")


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first, second)."""
    # A class that the first rules out adds nothing, though its term would be 0 times infinity.
    return (first.exp() * (first - second).masked_fill(first.isneginf(), 0)).sum(-1)


def mean_of(term: Term, targets: Tensor, *logits: Tensor) -> Tensor:
    """The mean of `term` over the positions that have a target. It keeps only each gradient, in the logits' type.

    >>> logits = torch.zeros(1, 2, 4)
    >>> round(mean_of(cross_entropy, torch.tensor([[3, NO_TARGET]]), logits).exp().item())
    4
    """
    mean: Tensor = _Sliced.apply(term, targets.flatten(), *(each.flatten(0, 1) for each in logits))
    return mean


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Term, targets: Tensor, *logits: Tensor) -> Tensor:
        device, classes = logits[0].device, logits[0].shape[1]
        targets, wide = targets.to(device), torch.promote_types(logits[0].dtype, torch.float32)
        shares = (targets != NO_TARGET).to(wide)
        shares, total = shares / shares.sum(), shares.new_zeros(())
        slopes = {
            place: torch.empty_like(each) for place, each in enumerate(logits) if context.needs_input_grad[2 + place]
        }
        size = max(1, _LOGITS_AT_ONCE.get(device.type, _LOGITS_ON_ACCELERATORS) // classes)
        for start in range(0, len(targets), size):
            rows = slice(start, start + size)
            parts = [each[rows].detach().to(wide).requires_grad_(place in slopes) for place, each in enumerate(logits)]
            with torch.enable_grad():
                loss = (term(targets[rows], *(each.log_softmax(-1) for each in parts)) * shares[rows]).sum()
            found = torch.autograd.grad(loss, [parts[place] for place in slopes]) if slopes else ()
            for slope, part in zip(slopes.values(), found, strict=True):
                slope[rows] = part
            total += loss.detach()
        context.save_for_backward(*map(slopes.get, range(len(logits))))
        return total

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if each is None else each * factor for each in context.saved_tensors)
