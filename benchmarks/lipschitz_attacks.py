"""Attacks by torch's gradients on a user's own module, against which certified radii are held."""

import math

import numpy as np
import torch
from lipschitz_graphs import Maker, random_module
from torch import nn

from seatrial import InputError
from seatrial.models.lipschitz import as_network


def random_cases(seeds):
    """For each seed, a module, its network, two rows and a norm. A module that crops all of its input is left out."""
    for seed in seeds:
        module, shape = random_classifier(seed)
        try:
            network = as_network(module, input_shape=shape)
        except InputError as error:
            if "only padding" not in str(error):
                raise
            continue
        yield module, network, np.random.default_rng(seed).normal(size=(2, *shape)), ("euclidean", "max")[seed % 2]


def random_classifier(seed, largest=5):
    """A random module with every kind of step, one in three with a layer norm, and the shape of its input."""
    body, shape = random_module(seed, largest)
    maker, width = Maker(seed), body(torch.zeros(1, *shape, dtype=torch.float64)).numel()
    if seed % 3:
        return (body if width <= 4 else nn.Sequential(body, maker.dense((width,), 3))).eval(), shape
    span = maker.pick(2, 4, 8)
    norm = nn.Unflatten(1, (8 // span, span)), maker.filled(nn.LayerNorm(span)), nn.Flatten()
    return nn.Sequential(body, maker.dense((width,), 8), *norm, maker.activation((8,)), maker.dense((8,))).eval(), shape


def least_leads(module, rows, predicted, radii, norm, starts=4, steps=20):
    """For each row, the least lead of its class that projected descent finds within its radius."""
    random = torch.Generator().manual_seed(0)
    rows, predicted, radii = (torch.as_tensor(each).repeat_interleave(starts, 0) for each in (rows, predicted, radii))
    moves = torch.randn(rows.shape, generator=random, dtype=rows.dtype).flatten(1)
    moves[::starts] *= 1e-6
    least = torch.full((len(rows),), math.inf, dtype=rows.dtype)
    for step in range(steps):
        moves = moves.clamp(-1, 1) if norm == "max" else moves / moves.norm(dim=1, keepdim=True).clamp(min=1)
        moves = moves.detach().requires_grad_()
        scores = module(rows + (radii[:, None] * moves).view(rows.shape)).flatten(1)
        if scores.shape[1] == 1:
            scores = torch.cat([_threshold(module, scores), scores], 1)
        leads = scores.gather(1, predicted[:, None]) - scores.scatter(1, predicted[:, None], -math.inf).amax(1, True)
        least = least.minimum(leads.detach()[:, 0])
        (slope,) = torch.autograd.grad(leads.sum(), moves)
        way = slope.sign() if norm == "max" else nn.functional.normalize(slope, eps=1e-300)
        moves = moves - 2 * (1 - step / steps) ** 2 * way
    return least.view(-1, starts).amin(1).numpy()


def _threshold(module, scores):
    """What a lone output is compared with: a half after a sigmoid, and else zero."""
    while isinstance(module, nn.Sequential):
        module = module[-1]
    return torch.full_like(scores, 0.5 * isinstance(module, nn.Sigmoid))
