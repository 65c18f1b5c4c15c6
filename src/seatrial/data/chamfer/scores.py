"""The F-score and the Hausdorff distance, which papers on 3-D shapes report beside the Chamfer distance."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seatrial.core.errors import InputError
from seatrial.data.chamfer.clouds import Clouds, Matching, as_clouds, lengths_of, require_search
from seatrial.engines.neighbours.backend import Kernel


class FScore(NamedTuple):
    """Each is a tensor with a value for each pair of clouds."""

    f_score: Tensor
    """The harmonic mean of the other two, and 0 where both are."""
    precision: Tensor
    """The share of the predicted points that have a true point within the threshold."""
    recall: Tensor
    """The share of the true points that have a predicted point within it."""


def f_score(
    x: Any,
    y: Any,
    threshold: float,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    *,
    norm: float = 2,
    kernel: Kernel | None = None,
) -> FScore:
    """How well the predicted clouds `x` (N, P1, D) and the true clouds `y` (N, P2, D) cover each other.

    A point counts if its distance, not squared, is below `threshold`. An empty cloud scores 0, and one with a point
    that is not finite NaN. `x_lengths`, `y_lengths`, `norm` and `kernel` are as in `chamfer_loss`.

    >>> predicted, true = torch.tensor([[[0.0], [5.0]]]), torch.tensor([[[0.1]]])
    >>> [round(each.item(), 3) for each in f_score(predicted, true, 0.5)]
    [0.667, 0.5, 1.0]
    """
    if isinstance(threshold, list | tuple) or getattr(threshold, "ndim", 0) > 0:
        raise InputError("threshold must be one number.\nCall f_score once for each threshold.")
    if not threshold > 0:
        raise InputError(f"threshold must be above 0, found {threshold}.")
    require_search(norm, kernel)
    first, second = as_clouds(x, y, x_lengths, y_lengths)

    def share(source: Clouds, target: Clouds) -> Tensor:
        distances = _distances(source, target, norm, kernel).detach()
        near = ((distances < threshold) & source.is_real).sum(1).to(distances.dtype)
        return (near / source.lengths.clamp(min=1)).where(source.is_finite & target.is_finite, torch.nan)

    precision, recall = share(first, second), share(second, first)
    return FScore(2 * precision * recall / (precision + recall).where(precision + recall != 0, 1.0), precision, recall)


def hausdorff(
    x: Any,
    y: Any,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    *,
    norm: float = 2,
    single_directional: bool = False,
    kernel: Kernel | None = None,
) -> Tensor:
    """For each pair of clouds of `x` (N, P1, D) and `y` (N, P2, D): the farthest that a point lies from the other.

    It is not squared, and has a gradient. It is infinite if just one cloud is empty, and NaN if a point is not
    finite. `x_lengths`, `y_lengths`, `norm`, `single_directional` and `kernel` are as in `chamfer_loss`.

    >>> hausdorff(torch.tensor([[[0.0, 0.0], [3.0, 4.0]]]), torch.zeros(1, 1, 2)).tolist()
    [5.0]
    """
    require_search(norm, kernel)
    first, second = as_clouds(x, y, x_lengths, y_lengths)
    distances = [_distances(first, second, norm, kernel), first.points.new_zeros(len(first.points), 1)]
    if not single_directional:
        distances.append(_distances(second, first, norm, kernel))
    return torch.cat(distances, 1).max(1).values.where(first.is_finite & second.is_finite, torch.nan)


def _distances(source: Clouds, target: Clouds, p: float, kernel: Kernel | None) -> Tensor:
    """(N, P1): 0 for padding, and infinite where the other cloud is empty."""
    matching = Matching.of(source, target, p, kernel)
    return lengths_of(matching.gaps(), p).where(matching.is_matched == source.is_real, torch.inf)
