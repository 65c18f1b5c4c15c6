"""The nearest row of one batch of clouds for each row of another."""

import torch
from torch import Tensor

from seatrial.engines.neighbours.choice import Kernel

_PAIRS_AT_ONCE = 1 << 22


@torch.no_grad()
def nearest(
    x: Tensor,
    y: Tensor,
    *,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    p: float = 2.0,
    kernel: Kernel = "torch",
) -> Tensor:
    """For each row of `x` (N, P1, D), the index of its nearest row of `y` (N, P2, D) in lp: (N, P1), int64."""
    found = torch.zeros(x.shape[:2], dtype=torch.int64, device=x.device)
    for cloud in range(len(x)):
        queries = x[cloud, : None if x_lengths is None else int(x_lengths[cloud])].double()
        reference = y[cloud, : None if y_lengths is None else int(y_lengths[cloud])].double()
        step = max(1, _PAIRS_AT_ONCE // max(1, len(reference)))
        for start in range(0, len(queries) if len(reference) else 0, step):
            part = queries[start : start + step]
            lengths = torch.cdist(part, reference, p, compute_mode="donot_use_mm_for_euclid_dist")
            found[cloud, start : start + len(part)] = lengths.argmin(1)
    return found
