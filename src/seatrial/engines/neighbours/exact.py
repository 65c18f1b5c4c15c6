"""Distances from differences in float64. They alone decide which row is nearest."""

import torch
from torch import Tensor
from torch.nn.functional import pad

Found = tuple[Tensor, Tensor]
"""The distances (float64) and the indices of each query's nearest rows, nearest first: (N, Q, k) each."""


def scratch_bytes(device: torch.device) -> int:
    """How much memory one step may use. On a GPU, a step must outlast the launches of its kernels."""
    if device.type == "cuda":
        return min(1 << 30, torch.cuda.get_device_properties(device).total_memory // 32)
    return 1 << (24 if device.type == "cpu" else 28)


def distances_between(x: Tensor, y: Tensor, p: float) -> Tensor:
    """The lp distances along the last axis. The other axes broadcast."""
    gaps = x.double() - y
    if gaps.shape[-1] > 32 and (short := -gaps.shape[-1] % 8):
        # The order in which CUDA sums a long row depends on its alignment, and copies of a row must tie.
        gaps = pad(gaps, (0, short))
    return torch.linalg.vector_norm(gaps, p, dim=-1)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """`values[n, indices[n]]` for each cloud n."""
    clouds = torch.arange(len(values), device=values.device)
    return values[clouds.view(-1, *[1] * (indices.ndim - 1)), indices]


def within(lengths: Tensor, size: int) -> Tensor:
    """(N, size): which rows are no padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def decide(x: Tensor, y: Tensor, lengths: Tensor, candidates: Tensor, k: int, p: float) -> Found:
    """The `k` nearest among each query's distinct `candidates` (N, Q, C). Those past a cloud's end do not count."""
    candidates = candidates.sort().values
    distances = distances_between(x[:, :, None], take(y, candidates.clamp(max=y.shape[1] - 1)), p)
    distances, places = _least(distances, candidates < lengths[:, None, None], k)
    return distances, candidates.gather(2, places)


def brute_force(x: Tensor, y: Tensor, lengths: Tensor, k: int, p: float) -> Found:
    step, real = max(1, scratch_bytes(y.device) // (24 * y.numel())), within(lengths, y.shape[1])[:, None]
    parts = [_least(distances_between(part[:, :, None], y[:, None], p), real, k) for part in x.split(step, 1)]
    return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)


def _least(distances: Tensor, real: Tensor, k: int) -> Found:
    """Among equals, the first comes first."""
    distances = torch.where(real & (distances < torch.inf), distances, torch.inf)
    values, places = distances.min(2, keepdim=True) if k == 1 else distances.sort(stable=True)
    return values[..., :k].contiguous(), places[..., :k].contiguous()
