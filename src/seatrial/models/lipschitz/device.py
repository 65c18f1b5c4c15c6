"""The search's matrices on a torch device, in float64. Its choices are made on the CPU, from vectors."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from seatrial.core.arrays import FloatArray
from seatrial.models.lipschitz.refine import Objective
from seatrial.models.lipschitz.sweep import Chain


@torch.inference_mode(False)  # Or refinement could not differentiate through the result.
def _sent(values: FloatArray, device: torch.device) -> Tensor:
    """Widened on arrival, so that float32 weights cross at half the cost."""
    # torch refuses a reversed axis, which `ascontiguousarray` keeps if its length is 1.
    return torch.tensor(values.ravel().reshape(values.shape), device=device).double()


class DeviceMatrix:
    def __init__(self, tensor: Tensor):
        self.tensor = tensor

    @classmethod
    def of(cls, weight: FloatArray, device: torch.device) -> "DeviceMatrix":
        return cls(_sent(weight, device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> FloatArray:
        return np.array(self.tensor.cpu().numpy(), dtype)

    def diagonal(self) -> FloatArray:
        return self.tensor.diagonal().cpu().numpy()

    def squared(self) -> "DeviceMatrix":
        return DeviceMatrix(self.tensor.square())

    def times(self, columns: FloatArray, transposed: bool = False) -> FloatArray:
        return ((self.tensor.T if transposed else self.tensor) @ _sent(columns, self.tensor.device)).cpu().numpy()


def _weights(chain: Chain) -> list[Tensor]:
    return [cast(DeviceMatrix, each).tensor for each in chain.resident]


class DeviceGram:
    def __init__(self, chain: Chain):
        self._weights, self._slopes = _weights(chain), chain.slopes
        self._negated = -(self._weights[0] @ self._weights[0].T)

    def negated(self) -> DeviceMatrix:
        return DeviceMatrix(self._negated)

    def factor(self, negated: DeviceMatrix, diagonal: FloatArray) -> Tensor | None:
        factor, failed = torch.linalg.cholesky_ex(negated.tensor + _sent(diagonal, self._negated.device).diag())
        return factor if (failed == 0) & factor.diagonal().isfinite().all() else None

    def advance(self, k: int, factor: Tensor, multipliers: FloatArray, exponent: int) -> None:
        slopes, weight = self._slopes[k], self._weights[k + 1]
        scaled = weight * _sent(np.ldexp(multipliers, -exponent), weight.device)
        solved = torch.linalg.solve_triangular(factor, scaled.T, upper=False)
        self._negated = (solved.T @ solved).mul_(-(slopes.middle**2))
        if slopes.product:
            passed = weight * _sent(np.ldexp(np.sqrt(multipliers), -exponent), weight.device)
            self._negated.addmm_(passed, passed.T, alpha=slopes.product)


class DeviceObjective(Objective):
    """The gradient comes from autograd, and Python waits for the device only after the last layer."""

    @torch.inference_mode(False)
    def __init__(self, chain: Chain):
        super().__init__(chain)
        first, *self._weights = _weights(chain)
        self._first = first @ first.T

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _evaluate(self, point: FloatArray, barrier: float, power: float) -> tuple[float, float, FloatArray] | None:
        logs = _sent(point, self._first.device).requires_grad_()
        roots, gram = (logs / 2).exp(), self._first
        log_scale, log_determinant, failures = 0.0, 0.0, 0
        for part, weight, (gain, product) in zip(self.parts, self._weights, self._slopes, strict=True):
            root, mean = roots[part], gram.diagonal().mean()
            room = torch.ones_like(root).diag() - gram / (root.outer(root) * mean)
            factor, failed = torch.linalg.cholesky_ex(room)
            scaled = (weight * root).T
            solved = torch.linalg.solve_triangular(factor, scaled, upper=False)
            gram = gain * (solved.T @ solved)
            if product:
                gram = gram - product * (scaled.T @ scaled)
            log_scale, failures = log_scale + mean.log(), failures + failed.abs()
            log_determinant = log_determinant + 2 * factor.diagonal().log().sum()
        if not (failures == 0) & (gram.sum() + log_scale).isfinite() & gram.any():
            return None
        values = torch.linalg.eigvalsh(gram)
        log_squared = log_scale + values[-1].log()
        value = log_squared + ((values / values[-1]).clamp(min=0) ** power).sum().log() / power
        value = value - barrier * log_determinant
        return log_squared.item(), value.item(), torch.autograd.grad(value, logs)[0].cpu().numpy()
