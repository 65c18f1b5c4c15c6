"""The search for a row's largest ball and its multipliers. It allows for no rounding, and nothing rests on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, blas, lapack, qr

from seatrial.models.lipschitz.local.ascent import RANK, Ascent, squares
from seatrial.models.lipschitz.local.lowering import absolute
from seatrial.models.lipschitz.local.sectors import Gate, Sector, run_lengths, run_moves, sector, span_of
from seatrial.models.lipschitz.local.verifier import LocalProof, Norm
from seatrial.models.lipschitz.network.steps import Array, Graph

SWEEPS, ROUNDS = 5, 6
_BOUND_SWEEPS, _BOUND_ROUNDS = 6, 20
_MOST_FAILURES, _CLOSE_ENOUGH = 12, 0.02
# Room for the verifier's rounding, as shares of a neuron's move and of the largest move beside it.
_WIDER, _LEAST_MOVE = 1 + 1e-4, 1e-5
_EXACT_SPECTRUM_UP_TO, _KRYLOV_BLOCKS = 72, 5
_HEADROOMS = 1 + np.geomspace(0.005, 1e6, 120)
# The dual serves the output alone. These floors keep the ranges of the neurons that it overlooks narrow.
_MOVE_FLOOR, _GRADIENT_FLOOR, _INPUT_FLOOR = 0.1, 0.03, 0.3


@dataclass(frozen=True, slots=True, eq=False)
class _Swept:
    proof: LocalProof
    generators: Array
    """Those of the output."""
    sectors: dict[int, Sector]


class Search:
    """For one lowered graph and one norm of the input."""

    def __init__(self, graph: Graph, norm: Norm, seed: int):
        self._graph, self._norm, self._seed = graph, norm, seed
        self._absolute = list(map(absolute, graph.steps))

    def for_radius(self, row: Array, predicted: int, known: float) -> LocalProof | None:
        """The proof of a radius above the `known` one, if one is found. A ball certifies min(ball, lead / bound)."""
        with np.errstate(all="ignore"):
            values = self._graph.values(row[None])
            rivals, leads = _rivals(values[-1][0], predicted)
            if not (leads > 0).all():
                return None
            nearest = np.argsort(leads)[: RANK - 2]
            aims = rivals(np.eye(values[-1].shape[1])).T[nearest]
            at = [np.broadcast_to(each, (len(aims), each.size)) for each in values]
            slopes = np.linalg.norm(self._graph.gradient(at, aims), 1 if self._norm == "max" else 2, axis=1)
            # No sweep can show more than the radius of the network's tangent.
            reaches = np.fmin(leads[nearest] / slopes, 1e3 * (known or 1 + np.abs(row).max()))
            if not reaches.min() > (1 + _CLOSE_ENOUGH) * known:
                return None
            ball = max(math.sqrt(known * reaches.min()), reaches.min() / (4 if self._norm == "euclidean" else 8))
            ascent, sectors = self._start(values)
            best, tried, too_large = None, [], math.inf
            for _ in range(SWEEPS + _MOST_FAILURES):
                aim = np.zeros((RANK, aims.shape[1]))
                aim[: len(aims)] = aims * ((reaches.min() / reaches) ** 3 * leads.min() / leads[nearest])[:, None]
                ascent.climb(sectors, aim, ROUNDS)
                if (swept := self._sweep(values, ascent, ball, from_centre=True)) is None:
                    too_large, ball = ball, ball / 3
                    continue
                each = np.fmin(leads / np.sqrt(squares(rivals(swept.generators))), 1e3 * ball)
                if (radius := min(ball, each.min())) > known:
                    best, known = swept.proof, radius
                tried.append((math.log(ball), math.log(max(each.min() / ball, 1e-300))))
                if len(tried) == SWEEPS or (len(tried) > 1 and abs(tried[-1][1]) < _CLOSE_ENOUGH):
                    break
                ball = min(_next_ball(tried), math.sqrt(ball * too_large))
                sectors, reaches = swept.sectors, each[nearest]
        return best

    def for_bound(self, row: Array, ball: float) -> LocalProof | None:
        """The proof of a Lipschitz bound on the ball, if one is found."""
        best, least = None, math.inf
        with np.errstate(all="ignore"):
            values = self._graph.values(row[None])
            ascent, sectors = self._start(values)
            for _ in range(_BOUND_SWEEPS):
                ascent.climb(sectors, None, _BOUND_ROUNDS)
                if (swept := self._sweep(values, ascent, ball, from_centre=False)) is None:
                    break
                if (bound := float(np.linalg.norm(swept.generators, 2))) < least:
                    best, least = swept.proof, bound
                sectors = swept.sectors
        return best

    def _start(self, values: list[Array]) -> tuple[Ascent, dict[int, Sector]]:
        """Before any sweep, each neuron is taken to move by a part of its layer's spread."""
        sectors = {}
        for tensor, step in enumerate(self._graph.steps, 1):
            if isinstance(step, Gate):
                centre = values[step.sources[0]][0]
                spread = np.full(step.size, centre.std() * (1 if span_of(step) == 1 else 0.1) + 1e-100)
                guess = sector(step, centre, 0.0, spread, from_centre=True)
                sectors[tensor] = Sector(guess.linear, np.nan_to_num(guess.reach, posinf=0.0), guess.steepest)
        return Ascent.at_random(self._graph, self._norm, np.random.default_rng(self._seed)), sectors

    def _sweep(self, values: list[Array], ascent: Ascent, ball: float, *, from_centre: bool) -> _Swept | None:
        roots: list[Any] = [np.empty(0)]
        axes, sectors = np.ones(values[0].size), {}
        if self._norm == "max":
            roots = [_lifted(squares(ascent.gradients[0][0]), _INPUT_FLOOR).astype(np.float32) ** -0.25]
            axes = roots[0] * np.linalg.norm(1 / roots[0].astype(np.float64))
        live, boxes, unread = {0: np.diag(axes)}, [np.ones_like(values[0])], self._graph.readers
        for tensor, step in enumerate(self._graph.steps, 1):
            if isinstance(step, Gate):
                live = _fewer_generators(live)
                least = _LEAST_MOVE * max(math.sqrt(squares(each).max()) for each in live.values())
            given = [live[source] for source in step.sources]
            unread.subtract(step.sources)
            live = {each: kept for each, kept in live.items() if unread[each]}
            if not isinstance(step, Gate):
                live[tensor] = step.push((), *given)
                boxes.append(self._absolute[tensor - 1].push((), *(boxes[source] for source in step.sources)))
                continue
            span, (source,) = span_of(step), step.sources
            moves = _WIDER * np.fmin(run_moves(given[0], span) + least, run_lengths(boxes[source][0], span))
            allowed = sectors[tensor] = sector(step, values[source][0], 0.0, ball * moves, from_centre=from_centre)
            if not np.isfinite(allowed.reach * moves).all():
                return None
            boxes.append((allowed.steepest * moves)[None])
            live[tensor] = allowed.linear(given[0])
            try:
                roots.append(
                    _pass(live, tensor, given[0], allowed.reach * (moves > 1e-80), least, ascent, span)[::span]
                )
            except LinAlgError:
                return None
        output = live[len(self._graph.steps)]
        return _Swept(LocalProof(ball, np.concatenate(roots)), output, sectors) if np.isfinite(output).all() else None


def _rivals(scores: Array, predicted: int) -> tuple[Callable[[Array], Array], Array]:
    """The map from outputs to the lead over each other class, and those leads at `scores`."""

    def leads(outputs: Array) -> Array:
        if len(scores) == 1:
            return outputs if predicted else -outputs
        return outputs[:, [predicted]] - np.delete(outputs, predicted, axis=1)

    return leads, leads(scores[None])[0]


def _next_ball(tried: list[tuple[float, float]]) -> float:
    """A secant step toward the ball that certifies just itself, from (log ball, log of reach over ball)."""
    place, excess = tried[-1]
    slope = -2.0
    if len(tried) > 1 and place != tried[-2][0]:
        slope = min(-1.0, max(-12.0, (excess - tried[-2][1]) / (place - tried[-2][0])))
    return math.exp(place + min(2.0, max(-2.0, -excess / slope)))


def _lifted(values: Array, floor: float, toward: Array | None = None) -> Array:
    """With a mean of about 1, and none near 0."""
    lift = 1.0 if toward is None else toward / (toward.mean() or 1.0) + 1e-9
    return np.nan_to_num(values / (values.mean() or 1.0)) + floor * lift


def _pass(
    live: dict[int, Array], tensor: int, given: Array, reach: Array, least: float, ascent: Ascent, span: int
) -> Array:
    """Choose a gate's multipliers and give their roots. The generators in `live` grow to hold its rest."""
    roots, taken = np.zeros(len(reach)), np.flatnonzero(reach > 1e-12)
    if not len(taken):
        return roots
    gradients = ascent.gradients[tensor]
    felt = squares(gradients[tensor], span)
    moved = _lifted(squares(ascent.moves[tensor], span), _MOVE_FLOOR, squares(given, span))
    shape = ((moved / _lifted(felt, _GRADIENT_FLOOR))[taken] ** 0.5 / reach[taken]) ** 0.5
    scaled = given[:, taken] / shape
    gram = scaled @ scaled.T
    # With E = e shape^2, what the dual sees of the new generators is a sum over the eigenvalues, plus e times a price.
    eigenvalues, weights = _spectrum(gram, np.asarray(sum(gradients[each] @ kept.T for each, kept in live.items())))
    price = ((reach[taken] * shape) ** 2 * (felt + _GRADIENT_FLOOR * felt.mean())[taken]).sum() / span
    scales = (eigenvalues[-1] or 1.0) * _HEADROOMS
    scale = scales[np.argmin((eigenvalues / (scales[:, None] - eigenvalues)) @ weights + price * scales)]
    for _ in range(30):
        # The estimate of the top eigenvalue can be low, and the verifier needs room.
        if not lapack.dpotrf(np.eye(len(gram)) * 0.998 - gram / scale, lower=1, overwrite_a=1)[1]:
            break
        scale *= 1.1
    factor = np.linalg.cholesky(np.eye(len(gram)) - gram / scale)
    roots[taken] = np.maximum(shape * np.sqrt(scale), 10 * least + 1e-80)
    for each, kept in live.items():
        grown = np.zeros((len(kept) + len(taken), kept.shape[1]))
        moving = np.flatnonzero(kept.any(axis=0))
        grown[: len(kept), moving] = blas.dtrsm(1.0, factor, kept[:, moving], lower=1)
        live[each] = grown
    live[tensor][len(given) + np.arange(len(taken)), taken] = (reach * roots)[taken]
    return roots


def _spectrum(gram: Array, probes: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, or Ritz values of a large matrix, and how much of the probes lies on each."""
    if len(gram) > _EXACT_SPECTRUM_UP_TO:
        noise = np.random.default_rng(0).normal(size=probes.shape)
        blocks = [(probes / (np.abs(probes).max() or 1.0) + 1e-3 * noise).T]
        for _ in range(_KRYLOV_BLOCKS - 1):
            blocks.append(gram @ blocks[-1] / (np.trace(gram) or 1.0))
        basis = qr(np.hstack(blocks), mode="economic", check_finite=False)[0]
        gram, probes = basis.T @ gram @ basis, probes @ basis
    values, vectors = np.linalg.eigh(gram)
    return np.maximum(values, 0), squares(probes @ vectors)


def _fewer_generators(live: dict[int, Array]) -> dict[int, Array]:
    """The same ellipsoid, with no more generators than neurons."""
    sizes = [each.shape[1] for each in live.values()]
    if len(next(iter(live.values()))) <= sum(sizes):
        return live
    stacked = np.hstack(list(live.values()))
    gram = stacked.T @ stacked
    np.fill_diagonal(gram, gram.diagonal() * (1 + 1e-8) + 1e-280)
    return dict(zip(live, np.split(lapack.dpotrf(gram)[0], np.cumsum(sizes[:-1]), axis=1), strict=True))
