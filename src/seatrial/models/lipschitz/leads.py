"""A bound, over all inputs, on how fast one class's lead over another can change."""

from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.core.errors import InputError
from seatrial.models.lipschitz import sweep as chains
from seatrial.models.lipschitz.graph import sweep as graphs
from seatrial.models.lipschitz.graph.norms import Product
from seatrial.models.lipschitz.graph.plan import plan
from seatrial.models.lipschitz.graph.search import require_affordable
from seatrial.models.lipschitz.network.activations import Activation
from seatrial.models.lipschitz.network.folding import EPSILON, as_layers, pruned
from seatrial.models.lipschitz.network.layers import Certificate, Network
from seatrial.models.lipschitz.network.steps import Activate, Array, Graph, LayerNorm, Weighted
from seatrial.models.lipschitz.search import fitting_threads
from seatrial.models.lipschitz.verifier import proved_graph

_SQUASHING = (Activation("sigmoid"), Activation("tanh"))
_MISMATCH = "the certificate belongs to a network of another shape.\nLeave it out, or certify this one."


def logits_of(network: Network) -> Network:
    """Without its scaler, and without a final sigmoid or tanh, which changes no decision and would shrink the radii."""
    if network.layers:
        *before, last = network.layers
        return Network((*before, replace(last, activation=None)) if last.activation in _SQUASHING else network.layers)
    graph, last_step = network.graph, network.graph.steps[-1]
    if isinstance(last_step, Activate) and last_step.activation in _SQUASHING and last_step.sources[0]:
        graph = pruned(graph.shape, graph.steps, last_step.sources[0])
    return Network((), _graph=graph)


def is_no_logit(graph: Graph) -> bool:
    """Whether its one output is always positive, or is computed from a single probability, as 1 - sigmoid(z) is."""
    positive, from_probability = [False], [False]
    for step in graph.steps:
        follows = all(positive[source] for source in step.sources) and not isinstance(step, LayerNorm)
        if follows and isinstance(step, Weighted):
            follows = bool(step.weight.any() and (step.weight >= 0).all() and (step.bias >= 0).all())
        positive.append(follows or (isinstance(step, Activate) and step.activation.name in ("sigmoid", "softplus")))
        is_probability = isinstance(step, Activate) and step.activation.name == "sigmoid" and step.size == 1
        from_probability.append(is_probability or all(from_probability[source] for source in step.sources))
    return positive[-1] or from_probability[-1]


def lead_bounds(logits: Network, certificate: Certificate) -> Array:
    """The Lipschitz bound of output i minus output j, for all pairs. The multipliers are proved again, not trusted."""
    graph, schedule = logits.graph, certificate.schedule
    if logits.layers and not schedule:
        return _of_chain(chains.Chain.of(logits), certificate)
    if certificate.norms is not None or not np.isfinite(certificate.bound):
        return _of_whole(Product.of(graph).certificate.bound, logits.outputs)
    swept = proved_graph(graph, certificate)
    if swept and schedule:
        return _of_graph(swept, certificate)
    if swept and (layers := as_layers(swept)):
        return _of_chain(chains.Chain.of(Network(layers)), certificate)
    raise InputError(_MISMATCH)


def _of_whole(bound: float, outputs: int) -> Array:
    """From a bound on all outputs together."""
    return np.full((max(outputs, 2),) * 2, bound if outputs == 1 else bound * 2**0.5 * (1 + 4 * EPSILON))


def _of_graph(graph: Graph, certificate: Certificate) -> Array:
    if not (laid := plan(graph)):
        raise InputError(_MISMATCH)
    widths = [len(gate.low) for gate in laid.gates]
    given = certificate.multipliers[: len(widths)]
    if [len(each) for each in given] != widths:
        raise InputError(_MISMATCH)
    require_affordable(laid)
    proof, outputs = graphs.sweep(laid, lambda arrival: given[arrival.index]), graph.steps[-1].size
    whole = _of_whole(proof.certificate.bound, outputs)
    if proof.output is None or outputs == 1:
        return whole
    sums = proof.output.diagonal()[:, None] + proof.output.diagonal()
    return np.fmin(whole, np.sqrt(np.maximum(sums - 2 * proof.output, 0) + 16 * EPSILON * sums))


def _of_chain(chain: chains.Chain, certificate: Certificate) -> Array:
    outputs = len(chain.weights[-1])
    if chain.constant:
        return _of_whole(0.0, outputs)
    widths = [len(weight) for weight in chain.weights[:-1]]
    given = certificate.multipliers[: len(widths)]
    if [len(each) for each in given] != widths or not all(np.isfinite(each).all() for each in given):
        raise InputError(_MISMATCH)

    def choose(k: int, _: Any, exponent: int) -> Any:
        return np.ldexp(given[k], max(-500, min(500, 2 * (certificate.exponents[k] - exponent))))

    with fitting_threads(chain):
        proof = chains.sweep(chain, choose)
    if outputs == 1:
        return _of_whole(proof.certificate.bound, 1)
    gram = proof.output + np.triu(proof.output, 1).T
    squares = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    return proof.certificate.bound * np.sqrt(np.maximum(squares, 0) + 3 * chain.slack)
