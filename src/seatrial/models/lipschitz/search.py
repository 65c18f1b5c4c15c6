"""The search for the multipliers that give the upper bound: FLIP's choice, refinement, and the uniform rule.

FLIP makes a backward pass, then solves one convex problem in one variable a layer.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from seatrial.core.arguments import argument
from seatrial.core.arrays import FloatArray
from seatrial.core.checks import require_range
from seatrial.core.errors import InputError, warn
from seatrial.core.parallel import blas_threads
from seatrial.engines.neighbours import choose_backend
from seatrial.models.lipschitz.graph import search as graphs
from seatrial.models.lipschitz.graph.norms import Product
from seatrial.models.lipschitz.graph.plan import plan
from seatrial.models.lipschitz.interior import optimal_multipliers
from seatrial.models.lipschitz.network.folding import MAX_WIDTH, as_layers, unrolled
from seatrial.models.lipschitz.network.layers import Certificate, Network
from seatrial.models.lipschitz.network.models import as_network
from seatrial.models.lipschitz.network.pools import with_pairs_spelt_out
from seatrial.models.lipschitz.network.steps import Graph
from seatrial.models.lipschitz.refine import BlasObjective, affordable_evaluations, refined_multipliers
from seatrial.models.lipschitz.spectrum import (
    DENSE_UP_TO,
    Matrix,
    gram_times,
    lanczos,
    strongest_output,
    times,
    top_eigenvalue,
)
from seatrial.models.lipschitz.sweep import Chain, Chooser, Slopes, Sweep, sweep
from seatrial.models.lipschitz.verifier import verify_chain

_PROBES, _WIDE_PROBES, _LANCZOS_STEPS = 64, 2, 12
_FLOOR_STEPS, _UNROLLED_UP_TO = 8, 1024
_BOUND = attrgetter("certificate.bound", "log_bound")
"""The logarithm alone rounds close bounds to one value. It settles those beyond the range of a float."""


def certify(
    network: Any, *, refine: bool = True, evaluations: int | None = None, device: Any = None, seed: int = 0
) -> Certificate:
    """The certified upper bound alone.

    `network`, `refine`, `evaluations`, `device` and `seed` are as in `lipschitz_bound`.

    >>> round(certify([[[3.0, 4.0]]]).bound, 9)
    5.0
    """
    network = as_network(network)
    device = search_device(network, device)
    if not network.layers:
        return search_graph(network.graph, refine, evaluations, seed).certificate
    best, _, _ = checked_search(network, chain_on(device, network), refine, evaluations, seed, device=device)
    return replace(best.certificate, stated=network.stated)


def search_device(network: Network, name: Any) -> Any:
    """The `torch.device` to search on, or `None` for the CPU, which needs no torch."""
    if (backend := choose_backend(name, None)) is None:
        return None
    if (device := backend.device).type == "mps":
        raise InputError(f"the proof needs float64, which mps does not have.\nLeave {argument('device')} out.")
    if not network.layers:
        warn(f"Only a chain of dense layers is searched on {device}, so this network's search ran on the CPU.")
        return None
    return device


def chain_on(device: Any, network: Network) -> Chain:
    chain = Chain.of(network)
    if device is None:
        return chain
    from seatrial.models.lipschitz.device import DeviceMatrix

    return replace(chain, resident=[DeviceMatrix.of(weight, device) for weight in chain.weights])


def checked_search(network: Network, chain: Chain, *how: Any, device: Any) -> tuple[Sweep, int, bool]:
    """`search`. The sweep's allowance for rounding is derived for LAPACK, so a device's result is only a proposal."""
    found = search(chain, *how)
    if device is None or verify_chain(network.layers, found[0].certificate, device):
        return found
    warn(f"The proof that was found on {device} failed its check, so the search ran again on the CPU.")
    return search(replace(chain, resident=()), *how)


@dataclass(frozen=True, slots=True, eq=False)
class GraphSearch:
    certificate: Certificate
    evaluations: int
    converged: bool
    product: Product
    so_far: dict[int, float]
    """If asked for: estimates of the bound up to some tensors."""
    candidates: tuple[Certificate, ...]
    """Each proof that was found."""


def search_graph(graph: Graph, refine: bool, evaluations: int | None, seed: int, profile: bool = False) -> GraphSearch:
    """The best of three proofs: the product of the norms, a sweep on a torus, and one on the unrolled matrices.

    A torus takes the border for an activation, and has one multiplier a channel, so on a tiny image unrolling is
    tighter. It is also tried where the tensors share no torus.
    """
    require_range(0, evaluations=evaluations)
    budget, laid = evaluations if refine else 0, plan(graph)
    if laid:
        graphs.require_affordable(laid)
    product = Product.of(graph)
    found = [(product.certificate, 0, True)]
    so_far: dict[int, float] = {}
    if not product.certificate.bound:
        return GraphSearch(*found[0], product, so_far, (product.certificate,))
    spelt, originals = with_pairs_spelt_out(graph)
    # Before refinement, the gates that a spelt-out pool adds cost more than they save.
    if spelt is not graph and budget != 0 and (finer := plan(spelt)) and graphs.is_affordable(finer):
        laid = finer
    if laid:
        is_spelt = laid.graph is not graph
        guide = product.for_form(spelt) if is_spelt else product
        proof, used, converged = graphs.search(laid, guide, budget, profile=profile)
        found.append((replace(proof.certificate, schedule=replace(laid.schedule, pairs=is_spelt)), used, converged))
        so_far = proof.so_far
        if is_spelt:
            so_far = {originals[tensor]: bound for tensor, bound in so_far.items() if tensor in originals}
    matrices = unrolled(spelt, _UNROLLED_UP_TO if laid else MAX_WIDTH)
    if matrices and matrices is not graph:
        if layers := as_layers(matrices):
            best, used, converged = search(Chain.of(Network(layers)), refine, evaluations, seed)
            found.append((best.certificate, used, converged))
        elif (flat := plan(matrices)) and graphs.is_affordable(flat):
            proof, used, converged = graphs.search(flat, Product.of(matrices), budget)
            schedule = replace(flat.schedule, unrolled=True, pairs=spelt is not graph)
            found.append((replace(proof.certificate, schedule=schedule), used, converged))
    certificate, used, converged = min(found, key=lambda each: each[0].bound)
    if certificate is product.certificate:
        _, used, converged = found[-1]
    return GraphSearch(certificate, used, converged, product, so_far, tuple(each for each, _, _ in found))


def search(
    chain: Chain, refine: bool, evaluations: int | None, seed: int, strongest: Sequence[FloatArray | None] = ()
) -> tuple[Sweep, int, bool]:
    """`strongest` is given for a whole `LipschitzBound`, which also needs the bound up to each layer."""
    profile = bool(strongest)
    require_range(0, evaluations=evaluations)
    if chain.constant:
        zero = Sweep(Certificate(0.0, (), ()), -math.inf, [], [math.inf] * len(chain.weights), np.zeros((0, 0)))
        return zero, 0, True
    budget = 0 if not refine else affordable_evaluations(chain) if evaluations is None else evaluations
    swept: Any = partial(sweep, chain, profile=profile)
    objective: Any = BlasObjective
    if chain.resident:
        from seatrial.models.lipschitz.device import DeviceGram, DeviceObjective

        swept, objective = partial(swept, products=DeviceGram), DeviceObjective
    with fitting_threads(chain):
        best, used = swept(flip(chain, seed)), 0
        if chain.slopes and budget:
            choose, used = optimal_multipliers(chain, best.certificate, budget)
            if choose is None:
                choose, more = refined_multipliers(objective(chain), best, budget - used)
                used += more
            if choose:
                best = min(best, swept(choose), key=_BOUND)
        # The uniform rule sometimes wins on trained networks. It is skipped only where it provably cannot.
        if chain.slopes and (chain.widest <= DENSE_UP_TO or best.log_bound > uniform_floor(chain, strongest) - 0.01):
            best = min(best, swept(uniform(chain)), key=_BOUND)
    return best, used, used < budget or not chain.slopes


def fitting_threads(chain: Chain) -> AbstractContextManager[Any]:
    """One thread for a narrow network: more are slower there, and would make the result depend on their number."""
    return blas_threads(1 if chain.widest <= DENSE_UP_TO else None)


def flip(chain: Chain, seed: int) -> Chooser:
    """E_k = e D: D balances what reaches each neuron against what it passes on, and e solves the 1-D problem."""
    random = np.random.default_rng(seed)
    probes, influences = _backward(chain, random)

    def choose(k: int, negated: Matrix, _: int) -> FloatArray:
        balance = np.sqrt(_lifted(-negated.diagonal()) / _lifted(influences[k]))
        eigenvalues, weights = _spectrum(negated, np.sqrt(balance), probes[k], random)
        return best_multiplier(eigenvalues, weights, chain.slopes[k]) * balance

    return choose


def _lifted(values: FloatArray) -> FloatArray:
    return values + (1e-12 * values.max() or 1.0)


def _backward(chain: Chain, random: np.random.Generator) -> tuple[list[FloatArray], list[FloatArray]]:
    """For each hidden layer: rows of the later layers' Jacobian under random slopes, and each neuron's mean square."""
    any_narrow = any(len(weight) <= DENSE_UP_TO for weight in chain.weights[:-1])
    rows: FloatArray = random.normal(size=(_PROBES if any_narrow else _WIDE_PROBES, len(chain.weights[-1])))
    influence: FloatArray = np.ones(rows.shape[1])
    probes, influences = [], []
    squares = np.empty(0)
    for weight, slopes in zip(chain.matrices[:0:-1], chain.slopes[::-1], strict=True):
        if isinstance(weight, np.ndarray):
            if any_narrow:
                rows = blas.get_blas_funcs("gemm", (weight,))(1.0, weight.T, rows.T).T.astype(np.float64)
            else:
                rows = np.array([times(weight, row, transposed=True) for row in rows])
            same = (squares.shape, squares.dtype) == (weight.shape, weight.dtype)
            squares = np.square(weight, out=squares if same else None)
            influence = times(squares, influence, transposed=True)
        else:
            rows, influence = weight.times(rows.T, True).T, weight.squared().times(influence, True)
        rows /= np.abs(rows).max() or 1.0
        influence /= influence.max() or 1.0
        probes.append(rows)
        influences.append(influence)
        rows = rows * np.where(random.random(rows.shape) < 0.5, slopes.low, slopes.high)
        # A row that a narrow layer switched off would tell the layers before it nothing.
        dead = ~rows.any(axis=1)
        rows[dead] = probes[-1][dead]
    return probes[::-1], influences[::-1]


def _spectrum(
    negated: Matrix, root: FloatArray, probes: FloatArray, random: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Eigenvalues of D^-1/2 G D^-1/2, and how much of the probes lies on each."""
    probes, inverse = probes * root, 1 / root
    if len(root) <= DENSE_UP_TO:
        values, vectors, _ = lapack.dsyevd(np.asarray(negated) * -inverse * inverse[:, None])
        return values, (blas.dgemm(1.0, probes, vectors) ** 2).sum(axis=0)
    nodes, weights = [], []
    for probe in probes[:_WIDE_PROBES]:
        # The noise lets Lanczos find a top eigenvector that the probe misses.
        start = probe / (np.abs(probe).max() or 1.0) + 1e-3 * random.normal(size=len(root))
        values, coordinates, _ = lanczos(lambda v: inverse * gram_times(negated, inverse * v), start, _LANCZOS_STEPS)
        nodes.append(values)
        weights.append(coordinates[0] ** 2)
    return np.concatenate(nodes), np.concatenate(weights)


def best_multiplier(eigenvalues: FloatArray, weights: FloatArray, slopes: Slopes) -> float:
    """The e that minimises a mix of the upper bound gain(e, g_max) and the lower bound sum_j w_j gain(e, g_j).

    At the minimum, (sum_j w_j (g_j / (e - g_j))^2)^-1/2 = headroom. The left side is nearly linear in e, so the
    secant method needs a few steps.
    """
    top = int(eigenvalues.argmax())
    largest = float(eigenvalues[top])
    shares = np.maximum(eigenvalues / largest, 0)
    weights = weights / (weights.sum() or 1.0)
    upper_share = min(1.0, 0.08 + 2 * float(weights[top]))
    weights = (1 - upper_share) * weights
    weights[top] += upper_share

    def excess(above: float) -> float:
        return float((weights * (shares / (1 - shares + above)) ** 2).sum()) ** -0.5 - slopes.headroom

    least, most = slopes.headroom * math.sqrt(weights[top]), slopes.headroom
    before, now, excess_before = most, least, excess(most)
    for _ in range(30):
        excess_now = excess(now)
        if abs(now - before) <= 1e-9 * now or excess_now == excess_before:
            break
        step = excess_now * (now - before) / (excess_now - excess_before)
        before, now, excess_before = now, min(max(now - step, least), most), excess_now
    return largest * (1 + now)


def uniform(chain: Chain) -> Chooser:
    """One multiplier a layer, best for its top eigenvalue. For slopes in [0, b] this is ECLipsE-Fast."""
    return lambda k, negated, _: np.full(len(negated), top_eigenvalue(negated, 1e-11) * (1 + chain.slopes[k].headroom))


def uniform_floor(chain: Chain, strongest: Sequence[FloatArray | None] = ()) -> float:
    """log2 of a number that the `uniform` sweep's bound cannot be below, from a few matrix-vector products a layer.

    For a unit v and x = W_{k+1}' v, Jensen's inequality gives lambda_max(G_{k+1}) >= |x|^2 gain(e_k, x' G_k x / |x|^2).
    The gain rises with both of its arguments, and P_{k-1} >= gain(e_{k-1}, 0) I bounds the second from below.
    `strongest` holds a good v for each layer where one is known.
    """
    # In units of the floor on lambda_max(G_k), `least` is a floor on the eigenvalues of P_{k-1}.
    log_squared, least = 0.0, 1.0
    for k, weight in enumerate(chain.matrices):
        known = strongest[k] if strongest else None
        pulled = times(weight, strongest_output(weight, _FLOOR_STEPS)[1] if known is None else known, transposed=True)
        top = squared = blas.dnrm2(pulled) ** 2
        if not squared > 0:
            return -math.inf
        if k:
            slopes = chain.slopes[k - 1]
            seen = least * blas.dnrm2(times(chain.matrices[k - 1], pulled, transposed=True)) ** 2 / squared
            top *= slopes.gain(1 + slopes.headroom, min(seen, 1.0))
            least = slopes.gain(1 + slopes.headroom, 0.0)
        log_squared += math.log2(top) + 2 * chain.exponents[k]
        least /= top
    return log_squared / 2
