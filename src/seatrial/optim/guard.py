"""Keeping a gradient that is not finite out of the state, on CUDA without waiting to learn whether there is one."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, distributed

from seatrial.core.errors import warn
from seatrial.optim.rounding import working_dtype
from seatrial.optim.shards import Split

ASYNCHRONOUS = ("cuda",)
"""The devices on which a bad step is masked. Elsewhere the verdict is read, and a bad step is not taken at all."""
_LARGEST_NORM = 1e18
"""The state holds sums of squared gradients, which must fit in float32."""


def all_finite(gradients: Sequence[Tensor], splits: Iterable[Split]) -> Tensor:
    """Whether the state can take these gradients, and those of the other processes of `splits`. A boolean scalar."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for gradient in gradients:
        kinds.setdefault((gradient.device, working_dtype(gradient)), []).append(gradient)
    verdicts = [
        (torch.stack(torch._foreach_norm(alike, 2, dtype=dtype)).max() < _LARGEST_NORM).to(gradients[0].device)
        for (_, dtype), alike in kinds.items()
    ]
    verdict = torch.stack(verdicts).all().int()
    for group, device in {split.group: split.device for split in splits}.items():
        verdict = verdict.to(device)
        distributed.all_reduce(verdict, distributed.ReduceOp.MIN, group)
    return verdict.bool()


class SkippedSteps:
    """Counts the bad steps, and warns of each as soon as the host knows of it."""

    def __init__(self) -> None:
        self._read = self._warned = 0
        self._masked: Tensor | None = None
        self._mirror = torch.zeros((), dtype=torch.int32, device="cpu")
        """The device copies its count here in passing, so it may be a few steps old."""

    def add(self) -> None:
        self._read += 1
        self._warn(self._mirror.tolist())

    def add_unless(self, accepted: Tensor) -> None:
        if self._masked is None:
            self._masked = torch.zeros_like(accepted, dtype=torch.int32)
            self._mirror = self._mirror.pin_memory() if accepted.is_cuda else self._mirror
        self._warn(self._mirror.tolist())
        self._masked += (~accepted).to(self._masked.device)
        self._mirror.copy_(self._masked, non_blocking=True)

    def total(self) -> int:
        """It waits for the device."""
        masked = 0 if self._masked is None else int(self._masked)
        self._warn(masked)
        return self._read + masked

    def _warn(self, masked: int) -> None:
        if self._read + masked > self._warned:
            self._warned = self._read + masked
            warn("FOAM skipped a step whose gradient was not finite, or too large to square. Nothing was changed.")
