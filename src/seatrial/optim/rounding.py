"""16-bit weights are updated in float32, and rounded back."""

import torch
from torch import Tensor


def working_dtype(weight: Tensor) -> torch.dtype:
    """The state and the arithmetic of 16-bit weights stay in float32."""
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def widened(weight: Tensor) -> Tensor:
    """The weight itself if it is wide enough to be updated in place, and else a copy to hand to `store`."""
    return weight.to(working_dtype(weight))


def store(weight: Tensor, updated: Tensor, step: int, position: int) -> None:
    """Write back what `widened` gave.

    bfloat16 keeps 8 bits, so rounding to the nearest would drop every change below about 0.3% of a weight: all of
    weight decay, and most of fine-tuning. Rounding up or down at random keeps them on average. The draws follow from
    the step and the weight's position alone, so replicas and resumed runs agree bit for bit.
    """
    if updated is weight:
        return
    if weight.dtype == torch.bfloat16:
        # The CPU's generator uses 32 bits of its seed. This multiplier keeps nearby pairs apart within them.
        draws = torch.Generator(weight.device).manual_seed((step * 2_654_435_761 + position) % 2**32)
        noise = torch.randint(1 << 16, weight.shape, generator=draws, dtype=torch.int32, device=weight.device)
        updated.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16))
    weight.copy_(updated)
