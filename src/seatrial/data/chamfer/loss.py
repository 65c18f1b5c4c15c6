"""The Chamfer distance as a training loss, with the arguments and conventions of pytorch3d's `chamfer_distance`."""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.data.chamfer.clouds import Matching, as_clouds, lengths_of, per_cloud, require_search
from seatrial.engines.neighbours.backend import Kernel

Loss: TypeAlias = Tensor | tuple[Tensor, Tensor]
PointReduction = Literal["mean", "sum", "max"] | None
BatchReduction = Literal["mean", "sum"] | None
_SHORTEST_NORMAL = 1e-6


def chamfer_loss(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: BatchReduction = "mean",
    point_reduction: PointReduction = "mean",
    norm: float = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
    *,
    root: bool = False,
    kernel: Kernel | None = None,
) -> tuple[Loss, Loss | None]:
    """The distance between two batches of clouds, and that between their normals (`None` without them).

    By default it is mean_i min_j |x_i - y_j|^2 + mean_j min_i |x_i - y_j|^2, averaged over the batch. Neighbours are
    exact. The gradient is the same on every run, and finite where points coincide. Half precision is computed and
    returned in float32. A cloud with a point that is not finite gives NaN; a pair with an empty cloud gives 0.

    Args:
        x: A tensor (N, P1, D), padded to the largest cloud, or pytorch3d's `Pointclouds`.
        y: The same, (N, P2, D), on the same device.
        x_lengths: (N,): how many points of each cloud of `x` are real. The padding may hold anything.
        y_lengths: The same for `y`.
        x_normals: (N, P1, C). Their term is 1 - |cos| between a point's normal and its neighbour's.
        y_normals: (N, P2, C). Both are needed for that term.
        weights: (N,): a factor for each cloud. The batch's "mean" divides by their sum.
        batch_reduction: "mean", "sum", or `None` for a value a cloud.
        point_reduction: "mean" or "sum", with the two directions added; "max", the largest term of either; or `None`
            for the pair of each point's terms, (N, P1) and (N, P2), which needs `batch_reduction=None`.
        norm: p, from 1 to 2. A point's term is the p-th power of its lp distance: squared for 2, and plain l1 for 1.
        single_directional: Measure only from `x` to `y`.
        abs_cosine: If false, the normals' term is 1 - cos, so that opposite normals differ.
        root: Take the distance itself, and not its p-th power. Its gradient at zero distance is zero.
        kernel: The search: "torch", or on CUDA the fused "triton". By default, compiled trees on a CPU, else "torch".

    >>> x = torch.tensor([[[0.0, 0.0], [3.0, 4.0]]], requires_grad=True)
    >>> loss, _ = chamfer_loss(x, torch.zeros(1, 1, 2))
    >>> loss.backward()
    >>> loss.item(), x.grad.tolist()
    (12.5, [[[0.0, 0.0], [3.0, 4.0]]])
    """
    require_search(norm, kernel)
    first, second = as_clouds(x, y, x_lengths, y_lengths, x_normals, y_normals)
    _require_reductions(batch_reduction, point_reduction, x_normals is not None or y_normals is not None)
    # A product, so that the gradient is NaN too, and a gradient scaler skips the step.
    factors = torch.where(first.is_finite & second.is_finite, 1.0, torch.nan).to(first.points.dtype)
    total: Any = max(len(factors), 1)
    if weights is not None:
        weights = per_cloud(torch.as_tensor(weights, dtype=factors.dtype), "weights", first.points)
        factors, total = factors * weights, weights.sum().where(weights.sum() > 0, 1.0)

    pairs = [(first, second)] if single_directional else [(first, second), (second, first)]
    matchings = [Matching.of(source, target, norm, kernel) for source, target in pairs]

    def reduced(terms: list[Tensor]) -> Loss:
        terms = [each * factors[:, None] for each in terms]
        if point_reduction is None:
            return terms[0] if single_directional else (terms[0], terms[1])
        if point_reduction == "max":
            by_cloud = torch.cat([*terms, torch.zeros_like(factors[:, None])], 1).max(1).values
        else:
            sums = [each.sum(1) for each in terms]
            if point_reduction == "mean":
                sums = [each / way.source.lengths.clamp(min=1) for each, way in zip(sums, matchings, strict=True)]
            by_cloud = sums[0] if single_directional else sums[0] + sums[1]
        if batch_reduction is None:
            return by_cloud
        return by_cloud.sum() / total if batch_reduction == "mean" else by_cloud.sum()

    distance = reduced([_distance_terms(each.gaps(), norm, root) for each in matchings])
    if first.normals is None or second.normals is None or point_reduction == "max":
        return distance, None
    return distance, reduced([_normal_terms(each, abs_cosine) for each in matchings])


def _distance_terms(gaps: Tensor, p: float, root: bool) -> Tensor:
    if root:
        return lengths_of(gaps, p)
    return (gaps.square() if p == 2 else gaps.abs() if p == 1 else gaps.abs() ** p).sum(2)


def _normal_terms(matching: Matching, abs_cosine: bool) -> Tensor:
    mine, theirs = matching.source.normals, matching.target.normals
    assert mine is not None
    assert theirs is not None
    if mine.shape[2] != theirs.shape[2]:
        raise InputError(f"the normals have {mine.shape[2]} and {theirs.shape[2]} columns.\nGive both the same.")
    cosine = torch.cosine_similarity(mine, matching.at_neighbours(theirs), dim=2, eps=_SHORTEST_NORMAL)
    return (1 - (cosine.abs() if abs_cosine else cosine)).where(matching.is_matched, 0.0)


def _require_reductions(batch_reduction: str | None, point_reduction: str | None, has_normals: bool) -> None:
    if batch_reduction not in ("mean", "sum", None):
        raise InputError(f'unknown batch_reduction "{batch_reduction}".\nGive "mean", "sum" or None.')
    if point_reduction not in ("mean", "sum", "max", None):
        raise InputError(f'unknown point_reduction "{point_reduction}".\nGive "mean", "sum", "max" or None.')
    if point_reduction is None and batch_reduction is not None:
        raise InputError("point_reduction=None keeps each point's term.\nGive batch_reduction=None too.")
    if point_reduction == "max" and has_normals:
        raise InputError('point_reduction="max" has no term for normals.\nLeave them out.')
