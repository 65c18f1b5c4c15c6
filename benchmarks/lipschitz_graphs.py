"""Random networks with every kind of step, and two checks of a bound on them that know nothing of frequencies."""

import math
from fractions import Fraction
from functools import partial, reduce

import numpy as np
import torch
from scipy.linalg import solve_triangular
from torch import nn
from torch.nn import functional

from seatrial.models.lipschitz.network.steps import Activate, Concatenation, MaxPool, Scale, Sum


class Apply(nn.Module):
    """A function of the outputs of some branches, or else of the input."""

    def __init__(self, function, *branches):
        super().__init__()
        self.function, self.branches = function, nn.ModuleList(branches)

    def forward(self, x):
        return self.function(*[branch(x) for branch in self.branches] or [x])


class Maker:
    """Each method makes a layer for items of a shape. One that does not fit raises when it is run."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        # Weights of one sign add up, so that a real slope comes near the bound and would show one that is too low.
        self.mean = self.pick(0, 0, 2)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def each_axis(self, shape, *choices):
        same = self.pick(*choices)
        return tuple(self.pick(same, same, self.pick(*choices)) for _ in shape[1:])

    def normal(self, *shape):
        return torch.as_tensor(self.random.normal(self.mean, size=shape))

    def filled(self, layer):
        for each in layer.double().parameters():
            each.data = self.normal(*each.shape) / math.sqrt(each[0].numel())
        return layer

    def activation(self, shape):
        smooth = nn.Tanh(), nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.ELU(1.5), nn.ReLU6()
        return self.pick(nn.ReLU(), nn.ReLU(), nn.LeakyReLU(0.3), self.filled(nn.PReLU(shape[0])), self.pick(*smooth))

    def convolution(self, shape, filters=None, *, same=False, strides=None):
        groups = math.gcd(self.pick(1, 1, 2, shape[0]), shape[0], filters or 0)
        kernel, dilations = self.each_axis(shape, 1, 3, 3, *[2, 4] * (not same)), self.each_axis(shape, 1, 1, 1, 2)
        pads = tuple(np.multiply(dilations, kernel) // 2 - np.floor_divide(dilations, 2))
        if not same:
            strides, pads = self.each_axis(shape, 1, 1, 2, 2, 3), self.each_axis(shape, 0, 1, 1, 2)
        window = kernel, strides or 1, tuple(map(int, pads)), dilations, groups
        kind = getattr(nn, f"Conv{len(shape) - 1}d")
        return _reading(self.filled(kind(shape[0], filters or groups * self.pick(1, 2), *window)), shape)

    def batch_norm(self, shape):
        norm = self.filled(nn.BatchNorm2d(shape[0]) if len(shape) == 3 else nn.BatchNorm1d(shape[0]))
        norm.running_mean, norm.running_var = self.normal(shape[0]), self.normal(shape[0]) ** 2 + 0.1
        return norm

    def max_pool(self, shape):
        kernel, strides = self.each_axis(shape, 1, 2, 2, 2, 3), self.each_axis(shape, 1, 2, 2, 3)
        window = kernel, strides, self.each_axis(shape, 0, 0, 1), self.each_axis(shape, 1, 1, 1, 2)
        pool = getattr(nn, f"MaxPool{len(shape) - 1}d")(*window, ceil_mode=self.pick(False, False, True))
        return nn.Sequential(self.pick(nn.Identity(), self.activation(shape)), pool)

    def average_pool(self, shape):
        window = self.each_axis(shape, 2, 3), self.each_axis(shape, 1, 2), self.each_axis(shape, 0, 1)
        return getattr(nn, f"AvgPool{len(shape) - 1}d")(*window, self.pick(False, True), self.pick(False, True))

    def global_pool(self, shape):
        kind = getattr(nn, f"Adaptive{self.pick('Avg', 'Avg', 'Max')}Pool{len(shape) - 1}d")
        return kind(tuple(self.pick(1, 1, 1, size) for size in shape[1:]))

    def pad(self, shape):
        pads = [self.pick(-1, 0, 1, 2) for _ in range(2 * len(shape) - 2)]
        return _reading(Apply(partial(functional.pad, pad=pads)), shape)

    def scale(self, shape):
        factors = self.normal(*self.pick(shape, (shape[0], *[1] * (len(shape) - 1))))
        return Apply(lambda x: factors * x)

    def dense(self, shape, outputs=None):
        return nn.Sequential(nn.Flatten(), self.filled(nn.Linear(math.prod(shape), outputs or self.pick(1, 2, 4))))

    def linear(self, shape, channels, strides=None):
        if len(shape) == 1:
            return self.dense(shape, channels)
        return self.convolution(shape, channels, same=True, strides=strides)

    def residual(self, shape):
        inner, strides = (self.pick(1, 2, 3), *shape[1:]), self.pick(None, None, 2)
        hidden = self.linear(shape, inner[0], strides), self.activation(inner)
        branch = nn.Sequential(*hidden, self.linear(inner, shape[0]), self.batch_norm(shape))
        skip = self.linear(shape, shape[0], strides) if strides else nn.Identity()
        return Apply(self.pick(torch.add, torch.add, torch.sub), branch, skip)

    def concatenation(self, shape):
        branch = nn.Sequential(self.linear(shape, shape[0]), self.activation(shape))
        return Apply(lambda *parts: torch.cat(parts, 1), self.pick(nn.Identity(), self.activation(shape)), branch)

    def two_scales(self, shape):
        """Branches whose strides need not agree, which meet as vectors."""
        branches = [nn.Sequential(self.convolution(shape), nn.ReLU(), nn.Flatten()) for _ in range(2)]
        joined = Apply(lambda *parts: torch.cat(parts, 1), *branches)
        return nn.Sequential(joined, self.dense(_shape_after(joined, shape)))

    def image(self, shape):
        sizes = self.pick((1, 4), (1, 2, 2), (2, 3))
        return nn.Sequential(self.dense(shape, math.prod(sizes)), nn.Unflatten(1, sizes), self.convolution(sizes))


_ON_ANY = ("activation", "activation", "activation", "batch_norm", "scale", "residual", "residual", "concatenation")
_ON_IMAGES = (*["convolution"] * 5, *["max_pool"] * 3, "average_pool", "global_pool", "pad", "two_scales", "dense")
_ON_VECTORS = ("dense", "dense", "image")


def _reading(layer, shape):
    if torch.equal(layer(ones := torch.ones(1, *shape, dtype=torch.float64)), layer(0 * ones)):
        raise ValueError("it reads only padding")
    return layer


def _shape_after(layer, shape):
    with torch.no_grad():
        output = layer.eval()(torch.zeros(2, *shape, dtype=torch.float64))
    if not (output.numel() and output.isfinite().all()):
        raise ValueError("a window holds only padding")
    return tuple(output.shape[1:])


def random_module(seed, largest=9):
    """A torch module in double precision, and the shape of its input, whose sides are at most `largest`."""
    maker, layers = Maker(seed), []
    first = shape = (maker.pick(1, 2, 3), *maker.random.integers(2, largest + 1, maker.pick(0, 1, 1, 2, 2, 2)).tolist())
    for _ in range(maker.pick(2, 3, 4, 6)):
        name = maker.pick(*_ON_ANY, *(_ON_IMAGES if len(shape) > 1 else _ON_VECTORS))
        try:
            layer = getattr(maker, name)(shape)
            shape = _shape_after(layer, shape)
        except (RuntimeError, ValueError):
            continue
        layers.append(layer)
    return nn.Sequential(*layers, maker.pick(maker.dense, maker.activation)(shape)).eval(), first


def steepest_secant(module, shape, seed=0, pairs=16, steps=20):
    """The largest |f(x) - f(y)| / |x - y| that ascent by torch's gradients finds."""
    random = torch.Generator().manual_seed(seed)
    points, moves = torch.randn(2, pairs, math.prod(shape), generator=random, dtype=torch.float64)
    points = points + torch.linspace(-2, 4, pairs)[:, None]
    lengths, best = torch.tensor([1e-3, 1.0]).repeat(pairs // 2)[:, None], 0.0
    for _ in range(steps):
        points, moves = points.detach().requires_grad_(), functional.normalize(moves).detach().requires_grad_()
        here, there = module(torch.cat([points, points + lengths * moves]).view(-1, *shape)).flatten(1).chunk(2)
        squares = ((there - here) / lengths).square().sum(1)
        best = max(best, math.sqrt(squares.detach().max()))
        up, along = torch.autograd.grad(squares.sum(), [points, moves])
        points, moves = points + 0.3 * functional.normalize(up), functional.normalize(along) + 0.1 * moves
    return best


class Dyadic:
    """A matrix of whole numbers times a power of two. Floats are such numbers, and so are their sums and products."""

    def __init__(self, whole, exponent):
        self.whole, self.exponent = whole, exponent

    @classmethod
    def of(cls, floats):
        mantissas, exponents = np.frexp(np.asarray(floats, np.float64))
        least = int(exponents.min())
        return cls(
            (mantissas * 2**53).astype(np.int64).astype(object) << (exponents - least).astype(object), least - 53
        )

    def at(self, exponent):
        return self.whole << (self.exponent - exponent)

    def __add__(self, other):
        least = min(self.exponent, other.exponent)
        return Dyadic(self.at(least) + other.at(least), least)

    def __mul__(self, other):
        return Dyadic(self.whole * other.whole, self.exponent + other.exponent)

    def __matmul__(self, other):
        return Dyadic(self.whole @ other.whole, self.exponent + other.exponent)

    def stacked_on(self, other):
        least = min(self.exponent, other.exponent)
        return Dyadic(np.vstack([self.at(least), other.at(least)]), least)

    def squares(self, weights):
        """The quadratic form that sums its rows' squares with these weights."""
        return Dyadic(self.whole.T, self.exponent) @ (Dyadic.of(weights[:, None]) * self)

    def is_positive_definite(self):
        """Floats propose a change of basis, in which the matrix must be diagonally dominant, exactly."""
        rounded = np.array([[float(each * Fraction(2) ** self.exponent) for each in row] for row in self.whole])
        try:
            basis = solve_triangular(np.linalg.cholesky(rounded), np.eye(len(rounded)), lower=True)
        except np.linalg.LinAlgError:
            return False
        whole = (Dyadic.of(basis) @ self @ Dyadic.of(basis.T)).whole
        return bool((2 * whole.diagonal() > np.abs(whole).sum(axis=1)).all())


def unknowns(graph, certificate):
    gated = [stage.gate for stage in certificate.schedule.stages if (stage.gate or 0) > 0]
    return math.prod(graph.shape) + sum(graph.steps[tensor - 1].size for tensor in gated)


def holds_exactly(graph, certificate):
    """Whether a sweep's multipliers prove its bound on the unrolled matrices, in rational numbers.

    Write each gate's move as m z + r w, where |w| <= |z| by channel. The bound L holds if, for all x and w,
    |x|^2 + sum (|w|^2 - |z|^2) / E - |output|^2 / L^2 is not negative.
    """
    stages = [stage for stage in certificate.schedule.stages if stage.gate is not None]
    gates = {stage.gate: (stage, each) for stage, each in zip(stages, certificate.multipliers, strict=True)}
    free, used = np.eye(unknowns(graph, certificate)), math.prod(graph.shape)
    moves = {0: Dyadic.of(free[:used])}
    form = moves[0].squares(np.ones(used))
    for tensor, step in enumerate(graph.steps, 1):
        given = [moves.get(source) for source in step.sources]
        if tensor in gates:
            stage, multipliers = gates[tensor]
            low, high = _slope_range(graph, step, stage)
            z, w = moves[stage.kept[0]], Dyadic.of(free[used : (used := used + step.size)])
            half, positions = Dyadic.of([0.5]), step.size // len(multipliers)
            low, high = (np.broadcast_to(each, len(multipliers)).repeat(positions)[:, None] for each in (low, high))
            moves[tensor] = (Dyadic.of(high) + Dyadic.of(-low)) * half * w
            if not isinstance(step, MaxPool):
                moves[tensor] += (Dyadic.of(high) + Dyadic.of(low)) * half * z
            form += w.squares(1 / multipliers.repeat(positions))
            form += z.squares(-1 / multipliers.repeat(len(z.whole) // len(multipliers)))
        elif isinstance(step, Sum | Concatenation):
            moves[tensor] = reduce(Dyadic.__add__ if isinstance(step, Sum) else Dyadic.stacked_on, given)
        elif not isinstance(step, Activate):  # That is left to the pool after it.
            moves[tensor] = Dyadic.of(step.push((), np.eye(len(given[0].whole))).T) @ given[0]
    output = moves[len(graph.steps)]
    weight = np.nextafter(1 / np.nextafter(certificate.bound**2, 0), np.inf)
    return (form + output.squares(np.full(len(output.whole), -weight))).is_positive_definite()


def _slope_range(graph, step, stage):
    if isinstance(step, MaxPool):
        windows = np.zeros(step.window.inputs)
        for _, _, read in step.window.taps():
            windows[read] += 1
        high = np.nextafter(math.sqrt(windows.max()), np.inf)
        if stage.kept[0] != step.sources[0]:
            high = np.nextafter(high * np.abs(graph.steps[step.sources[0] - 1].activation.slopes).max(), np.inf)
        return -high, high
    if isinstance(step, Scale):
        weights = step.weight.reshape(step.shape[0], -1)
        room = 0.005 * np.abs(weights).max(axis=1)
        low, high = weights.min(axis=1) - room, weights.max(axis=1) + room
    else:
        low, high = step.activation.slopes
    return (np.minimum(low, 0), np.maximum(high, 0)) if stage.clears else (low, high)
