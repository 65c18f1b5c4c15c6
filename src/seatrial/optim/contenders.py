"""The optimizers in the sweep. All share one rate, the betas, and AdamW for the parameters outside the body."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Muon, Optimizer

from seatrial.optim.foam import FOAM
from seatrial.optim.sorting import treatments

Contender = Callable[[nn.Module, float], list[Optimizer]]
"""Builds the optimizers of a model, at a learning rate."""

BETAS = (0.9, 0.95)


class Float32Muon(Muon):
    """torch's Muon without its cast to bfloat16, which is many times slower on a CPU that has to emulate it."""

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalised(weight.grad.lerp(momentum, group["momentum"]), group)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-0.2 * max(weight.shape) ** 0.5 * group["lr"])


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T, group).T
    linear, cubic, quintic = group["ns_coefficients"]
    matrix = matrix / matrix.norm().clamp_min(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


def foam(model: nn.Module, rate: float, *, weight_decay: float = 0.0, **settings: Any) -> list[Optimizer]:
    return [FOAM(model, rate, BETAS, weight_decay=weight_decay, **settings)]


def adamw(model: nn.Module, rate: float, *, weight_decay: float = 0.0) -> list[Optimizer]:
    return [_adamw(model.parameters(), rate, weight_decay)]


def muon(model: nn.Module, rate: float, *, weight_decay: float = 0.0, float32: bool | None = None) -> list[Optimizer]:
    if float32 is None:
        # Every x86 processor with AMX has these instructions too. torch has no public test before 2.11.
        float32 = next(model.parameters()).is_cpu and not getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    # Its own default of 0.95 would handicap it in runs as short as the sweep's.
    kind = partial(Float32Muon if float32 else Muon, momentum=BETAS[0], adjust_lr_fn="match_rms_adamw")
    return on_the_body(kind, model, rate, weight_decay=weight_decay)


def on_the_body(
    kind: Callable[..., Optimizer], model: nn.Module, rate: float, *, weight_decay: float = 0.0
) -> list[Optimizer]:
    """`kind` for the matrices that FOAM would precondition, and AdamW for the rest."""
    treated = treatments(model)
    body: list[Tensor] = []
    rest: list[Tensor] = []
    for name, weight in model.named_parameters():
        (body if treated[name] != "adamw" and weight.ndim == 2 else rest).append(weight)
    return [kind(body, lr=rate, weight_decay=weight_decay), *([_adamw(rest, rate, weight_decay)] if rest else [])]


def held_bytes(optimizers: Iterable[Optimizer]) -> int:
    """The state that these optimizers hold now, without step counters."""

    def size(value: Any) -> int:
        if isinstance(value, Tensor):
            return value.nbytes if value.ndim else 0
        return sum(map(size, value)) if isinstance(value, list | tuple) else 0

    return sum(size(list(state.values())) for optimizer in optimizers for state in optimizer.state.values())


def _adamw(weights: Iterable[Tensor], rate: float, weight_decay: float) -> Optimizer:
    every = list(weights)
    groups = [
        {"params": [weight for weight in every if weight.ndim >= 2], "weight_decay": weight_decay},
        {"params": [weight for weight in every if weight.ndim < 2], "weight_decay": 0.0},
    ]
    return AdamW(groups, rate, BETAS, fused=every[0].device.type in ("cpu", "cuda") or None)
