"""Slightly altered patches that a network learns to reject. Patches are (n, 3, side, side), from 0 to 1."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

RADII, MINING_RATE = (0.03, 0.036), 0.005
TRACE_LEVELS = 0.2, 1.0
"""The range of a made-up trace's root mean square, in grey levels."""


def near_boundary(network: Callable[[Tensor], Tensor], patches: Tensor, steps: int, rng: np.random.Generator) -> Tensor:
    """Patches moved by a length within `RADII`: at random, and then downhill on the loss of accepting them.

    As in the authors' code, a step follows the raw gradient of the batch's mean loss.
    """

    def onto_shell(moves: Tensor) -> Tensor:
        lengths = torch.linalg.vector_norm(moves, dim=(1, 2, 3), keepdim=True).clamp_min(1e-20)
        return moves * lengths.clamp(*RADII) / lengths

    move = onto_shell(_like(patches, rng.standard_normal(tuple(patches.shape), np.float32)))
    for _ in range(steps):
        move.requires_grad_()
        (slope,) = torch.autograd.grad(softplus(network((patches + move).clamp(0, 1))).mean(), move)
        move = onto_shell(move.detach() - MINING_RATE * slope)
    return (patches + move).clamp(0, 1)


def with_traces(patches: Tensor, rng: np.random.Generator) -> Tensor:
    """Patches as another generator might leave them: with a faint pattern of period 2 or 4, or faint noise."""
    side, traces = patches.shape[-1], []
    for period in rng.choice([2, 4, side], len(patches)):
        tile = rng.standard_normal((3, period, period))
        tile -= tile.mean(axis=(1, 2), keepdims=True)
        level = np.exp(rng.uniform(*np.log(TRACE_LEVELS)))
        traces.append(np.tile(tile * level / tile.std(), (side // period, side // period)))
    # The patches are already rounded, so without dither a trace under half a level would round away.
    dithered = np.array(traces) + rng.uniform(-0.5, 0.5, tuple(patches.shape))
    return (255 * patches + _like(patches, dithered)).round().clamp(0, 255) / 255


def _like(patches: Tensor, values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values).to(patches.device, patches.dtype)
