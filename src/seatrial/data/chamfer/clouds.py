"""Padded batches of point clouds as tensors, and the way from each point to its nearest neighbour in another batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from seatrial.core.checks import require_range
from seatrial.core.errors import InputError
from seatrial.data.chamfer.loss_operators import checked_range, nearest_points, take_rows
from seatrial.engines.neighbours.backend import Kernel
from seatrial.engines.neighbours.exact import within


@dataclass(frozen=True)
class Clouds:
    points: Tensor
    """(N, P, D), in float32 or wider, with zeros for padding."""
    normals: Tensor | None
    lengths: Tensor
    """(N,): how many points of each cloud are real."""
    is_real: Tensor
    """(N, P)."""

    @property
    def is_finite(self) -> Tensor:
        """(N,)."""
        return self.points.isfinite().flatten(1).all(1)


@dataclass(frozen=True)
class Matching:
    """Each point of `source`, and its nearest point of `target`."""

    source: Clouds
    target: Clouds
    index: Tensor
    """(N * P1,), into the rows of all the target's clouds."""

    @classmethod
    def of(cls, source: Clouds, target: Clouds, p: float, kernel: Kernel | None) -> "Matching":
        batch, size = target.is_real.shape
        index = nearest_points(
            source.points.detach(), target.points.detach(), source.lengths, target.lengths, float(p), kernel
        )
        return cls(source, target, (index + size * torch.arange(batch, device=index.device)[:, None]).flatten())

    @property
    def is_matched(self) -> Tensor:
        """(N, P1): false for padding, and where the other cloud is empty."""
        return self.source.is_real & (self.target.lengths > 0)[:, None]

    def at_neighbours(self, values: Tensor) -> Tensor:
        """From (N, P2, C) to (N, P1, C)."""
        shape = (*self.source.is_real.shape, values.shape[2])
        if not values.shape[1]:
            return values.sum(1, keepdim=True).expand(shape)
        return take_rows(values.flatten(0, 1), self.index).view(shape)

    def gaps(self) -> Tensor:
        """(N, P1, D), and zero where there is no match. Differences, unlike products, hold far from the origin."""
        return (self.source.points - self.at_neighbours(self.target.points)).where(self.is_matched[..., None], 0.0)


def as_clouds(
    x: Any, y: Any, x_lengths: Any, y_lengths: Any, x_normals: Tensor | None = None, y_normals: Tensor | None = None
) -> tuple[Clouds, Clouds]:
    """Two batches that fit each other, in one type."""
    first, second = _unpacked("x", x, x_lengths, x_normals), _unpacked("y", y, y_lengths, y_normals)
    x, y = first[0], second[0]
    if x.shape[::2] != y.shape[::2] or not x.shape[2]:
        raise InputError(
            f"x has the shape {tuple(x.shape)}, and y {tuple(y.shape)}.\nGive as many clouds in each, with the same "
            "columns: (clouds, points, columns). Transpose a batch that has its points last."
        )
    if x.device != y.device:
        raise InputError(f"x is on {x.device}, and y on {y.device}.\nMove both to one device.")
    dtype = torch.promote_types(_working_type(x), _working_type(y))
    return _padded("x", *first, dtype), _padded("y", *second, dtype)


def _working_type(points: Tensor) -> torch.dtype:
    """Sums of squares overflow float16 from a distance of 256, and float32 rounds integers from 2^24."""
    is_wide = points.element_size() > (4 if points.is_floating_point() else 2)
    return _widest_type(points) if is_wide else torch.float32


def _widest_type(values: Tensor) -> torch.dtype:
    return torch.float32 if values.device.type == "mps" else torch.float64


def lengths_of(gaps: Tensor, p: float) -> Tensor:
    """The lp lengths along the last axis. In float32, the squares of 1e19 would overflow and those of 1e-23 vanish."""
    lengths: Tensor = torch.linalg.vector_norm(gaps.to(_widest_type(gaps)), p, dim=-1)
    return lengths.to(gaps.dtype)


def _unpacked(name: str, points: Any, lengths: Any, normals: Tensor | None) -> tuple[Tensor, Any, Tensor | None]:
    if hasattr(points, "points_padded"):  # pytorch3d's Pointclouds
        return points.points_padded(), points.num_points_per_cloud(), points.normals_padded()
    if isinstance(points, list | tuple) or getattr(points, "is_nested", False):
        raise InputError(
            f"{name} is a list or a nested tensor.\nGive one padded tensor, as from "
            f"torch.nn.utils.rnn.pad_sequence(clouds, batch_first=True), and each cloud's size in {name}_lengths."
        )
    _require_real_tensor(name, points)
    if normals is not None:
        _require_real_tensor(f"{name}_normals", normals)
        if normals.device != points.device:
            raise InputError(
                f"{name}_normals is on {normals.device}, and {name} on {points.device}.\nMove both to one device."
            )
    if points.ndim != 3:
        raise InputError(
            f"{name} has the shape {tuple(points.shape)}.\n"
            f"Give (clouds, points, columns); {name}[None] is a batch of one."
        )
    return points, lengths, normals


def _require_real_tensor(name: str, values: Any) -> None:
    if not isinstance(values, Tensor):
        raise InputError(f"{name} is a {type(values).__name__}.\nGive a tensor, as from torch.as_tensor({name}).")
    if values.is_complex():
        raise InputError(f"{name} holds {values.dtype}.\nGive real numbers, as from torch.view_as_real({name}).")


def _padded(name: str, points: Tensor, lengths: Any, normals: Tensor | None, dtype: torch.dtype) -> Clouds:
    batch, size, _ = points.shape
    if normals is not None and (normals.ndim != 3 or normals.shape[:2] != (batch, size)):
        raise InputError(
            f"{name}_normals has the shape {tuple(normals.shape)}, and {name} {tuple(points.shape)}.\n"
            "Give a normal for each point."
        )
    if lengths is None:
        counts = torch.full((batch,), size, device=points.device)
    else:
        counts = torch.as_tensor(lengths)
        if counts.is_floating_point() or counts.dtype == torch.bool:
            raise InputError(f"{name}_lengths holds {counts.dtype}.\nGive whole numbers of points.")
        counts = per_cloud(counts.long(), f"{name}_lengths", points, size)
    is_real = within(counts, size)

    def cleared(values: Tensor) -> Tensor:
        """Padding may hold NaN, which a product with 0 would pass on to the gradient."""
        return values.to(dtype) if lengths is None else values.to(dtype).where(is_real[..., None], 0.0)

    return Clouds(cleared(points), None if normals is None else cleared(normals), counts, is_real)


def per_cloud(values: Tensor, name: str, points: Tensor, most: int | None = None) -> Tensor:
    """One number for each cloud, from 0 to `most`, beside `points`. Those from the CPU cost no wait for a GPU."""
    batch = points.shape[0]
    if values.shape != (batch,):
        raise InputError(f"{name} has the shape {tuple(values.shape)}.\nGive one number for each of {batch} clouds.")
    return checked_range(values, most, name).to(points.device, non_blocking=points.is_cuda)


def require_search(norm: float, kernel: str | None) -> None:
    require_range(1, 2, norm=norm)
    if kernel not in (None, "torch", "triton"):
        raise InputError(f'unknown kernel "{kernel}".\nGive "torch" or "triton".')
