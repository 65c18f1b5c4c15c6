"""The product of the steps' norms: the bound to beat, a proof for any graph, and a guide to the first multipliers."""

import math
from dataclasses import dataclass

import numpy as np

from seatrial.core.progress import track
from seatrial.models.lipschitz import sweep as chains
from seatrial.models.lipschitz.graph.plan import plan, require_bounded
from seatrial.models.lipschitz.graph.sweep import sweep
from seatrial.models.lipschitz.network.layers import Certificate, Layer, Network
from seatrial.models.lipschitz.network.steps import (
    Activate,
    Concatenation,
    Convolution,
    Dense,
    Graph,
    MaxPool,
    Scale,
    Step,
)

_ROUNDED_UP = 1 + 2.0**-46


@dataclass(frozen=True, slots=True, eq=False)
class Product:
    graph: Graph
    gains: list[float]
    """Each step's own norm."""
    certificate: Certificate

    @classmethod
    def of(cls, graph: Graph) -> "Product":
        require_bounded(graph)
        steps = track(graph.steps, "Measuring layers")
        proofs = [_norm(step) if isinstance(step, Dense | Convolution) else None for step in steps]
        gains = [proof.bound if proof else _gain(step) for proof, step in zip(proofs, graph.steps, strict=True)]
        bound = _so_far(graph, gains, {})[-1]
        return cls(graph, gains, Certificate(bound, (), (), norms=tuple(filter(None, proofs))))

    def for_form(self, graph: Graph) -> "Product":
        """For another form of the same function, in which most steps have the same weights. It is only a guide."""
        pairs = zip(self.graph.steps, self.gains, strict=True)
        known = {id(step.weight): gain for step, gain in pairs if isinstance(step, Dense | Convolution)}
        gains = [
            known.get(id(step.weight)) or _norm(step).bound if isinstance(step, Dense | Convolution) else _gain(step)
            for step in graph.steps
        ]
        return Product(graph, gains, self.certificate)

    def so_far(self, known: dict[int, float] | None = None) -> list[float]:
        """A bound up to each tensor, using any `known` ones that are lower."""
        return _so_far(self.graph, self.gains, known or {})

    def shares(self) -> list[float]:
        """For each tensor, the share of the product that passes through it."""
        bounds, shares = self.so_far(), [0.0] * len(self.graph.steps) + [1.0]
        for tensor, step in reversed(list(enumerate(self.graph.steps, 1))):
            parts = np.array([bounds[source] for source in step.sources])
            parts = parts / parts.max() if 0 < parts.max() < math.inf else np.ones(len(parts))
            parts **= 1 + isinstance(step, Concatenation)
            for source, part in zip(step.sources, parts / parts.sum(), strict=True):
                shares[source] += part * shares[tensor]
        return shares


def _so_far(graph: Graph, gains: list[float], known: dict[int, float]) -> list[float]:
    bounds = [1.0]
    for tensor, (step, gain) in enumerate(zip(graph.steps, gains, strict=True), 1):
        parts = [bounds[source] for source in step.sources]
        joined = math.hypot(*parts) if isinstance(step, Concatenation) else sum(parts)
        bound = gain and joined and gain * joined * _ROUNDED_UP ** len(parts) + 2.0**-1000
        bounds.append(min(bound, known.get(tensor, math.inf)))
    return bounds


def _norm(step: Dense | Convolution) -> Certificate:
    if not step.weight.any() and step.rounding is None:
        return Certificate(0.0, (), ())
    if isinstance(step, Dense):
        chain = chains.Chain.of(Network((Layer(step.name, step.weight, step.bias, None, step.rounding),)))
        return chains.sweep(chain, lambda *_: np.empty(0)).certificate
    alone = plan(step.alone())
    assert alone
    return sweep(alone, lambda _: np.empty(0)).certificate


def _gain(step: Step) -> float:
    if isinstance(step, Activate):
        return max(map(abs, step.activation.slopes))
    if isinstance(step, Scale):
        return float((np.abs(step.weight) + (0 if step.rounding is None else step.rounding)).max())
    return math.sqrt(step.window.overlap) if isinstance(step, MaxPool) else 1.0
