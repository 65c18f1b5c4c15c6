"""The proof of a bound on a ball, from multipliers that it does not trust, with an allowance for every rounding.

For each move of the input inside the ball there is one vector w, no longer than the move, such that every tensor moves
by w @ generators, give or take `error` times the input's move. docs/lipschitz-radii.md shows that each step
keeps this true. The search shares only the sectors and the steps' own arithmetic with this module.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy.linalg import LinAlgError, cholesky, solve_triangular

from seatrial.models.lipschitz.local.lowering import Selection, absolute
from seatrial.models.lipschitz.local.sectors import UNIT, UP, Gate, run_lengths, run_moves, sector, span_of
from seatrial.models.lipschitz.network.steps import Array, Convolution, Dense, Graph, LayerNorm, Step, Weighted

Norm = Literal["euclidean", "max"]
# Above anything that underflow can lose, even in a sum of squares.
_FLOOR = 1e-140
_ABSORBING = 1e-7


@dataclass(frozen=True, slots=True, eq=False)
class LocalProof:
    """The multipliers that prove a bound on one ball."""

    ball: float
    """Its radius."""
    multipliers: Array = field(repr=False)
    """The roots of E: in the maximum norm one for each input, then one for each run of each gate, or 0 for none."""


@dataclass(frozen=True, slots=True, eq=False)
class _Tensor:
    centre: Array
    doubt: float
    """How far the exact value at the row can be from `centre`, in Euclidean length."""
    generators: Array
    error: float
    box: Array
    """For each neuron, a second bound on its move over the input's, by interval arithmetic."""


def _length(array: Array) -> float:
    return float(np.linalg.norm(array)) * UP + _FLOOR


class Verifier:
    """For one lowered graph and one norm of the input."""

    def __init__(self, graph: Graph, norm: Norm):
        self._graph, self._norm = graph, norm
        self._absolute = list(map(absolute, graph.steps))
        sizes = list(map(math.prod, graph.shapes))
        with np.errstate(all="ignore"):
            self._norms = [_gain_and_noise(step, sizes[step.sources[0]]) for step in graph.steps]
        runs = [step.size // span_of(step) for step in graph.steps if isinstance(step, Gate)]
        self._ends = np.cumsum([sizes[0] * (norm == "max"), *runs])

    def radius(self, row: Array, predicted: int, proof: LocalProof) -> float:
        """No shorter move from `row` takes the class away from `predicted`. 0 if `proof` shows nothing."""
        with np.errstate(all="ignore"):
            if (output := self._output(row, proof, from_centre=True)) is None:
                return 0.0
            scores, moves = output.centre, output.generators
            if len(scores) == 1:
                scores, moves = np.array([0.0, scores[0]]), np.hstack([np.zeros_like(moves), moves])
            leads = (scores[predicted] - scores) / UP - 2 * output.doubt
            bounds = run_moves(moves[:, [predicted]] - moves, 1) + 2 * output.error
            reach = float(np.delete(leads / bounds, predicted).min()) / UP
        return min(proof.ball, reach) if reach > 0 else 0.0

    def bound(self, row: Array, proof: LocalProof) -> float:
        """A Lipschitz bound between any two points of the ball. Infinite if `proof` shows nothing."""
        with np.errstate(all="ignore"):
            if (output := self._output(row, proof, from_centre=False)) is None:
                return math.inf
            try:
                root = float(np.linalg.norm(output.generators, 2)) * (1 + 1e-6) + _FLOOR
                _room_left(output.generators / root)
            except (LinAlgError, ValueError):
                return math.inf
        return (root + output.error) * UP

    def _output(self, row: Array, proof: LocalProof, *, from_centre: bool) -> _Tensor | None:
        roots = np.asarray(proof.multipliers, np.float64)
        is_usable = roots.shape == (self._ends[-1],) and ((roots == 0) | ((roots > 1e-100) & (roots < 1e100))).all()
        if not (is_usable and 0 < proof.ball < math.inf):
            return None
        first, *by_gate = np.split(roots, self._ends[:-1])
        if not first.all():
            return None
        # The ellipsoid with these axes holds the cube.
        axes = first * _length(1 / first) if self._norm == "max" else np.ones(len(row))
        live = {0: _Tensor(row, 2 * UNIT * _length(row), np.diag(axes), 0.0, np.ones(len(row)))}
        unread = self._graph.readers
        try:
            for tensor, step in enumerate(self._graph.steps, 1):
                if isinstance(step, Gate):
                    live = _compressed(live)
                given = [live[source] for source in step.sources]
                unread.subtract(step.sources)
                live = {each: kept for each, kept in live.items() if unread[each]}
                if isinstance(step, Gate):
                    live = _through_gate(live, tensor, step, given[0], by_gate.pop(0), proof.ball, from_centre)
                else:
                    live[tensor] = _through_affine(step, self._absolute[tensor - 1], *self._norms[tensor - 1], given)
                if not math.isfinite(live[tensor].doubt + live[tensor].error + _length(live[tensor].centre)):
                    return None
        except (LinAlgError, ValueError):  # The second is SciPy's answer to a number that is not finite.
            return None
        return live[len(self._graph.steps)]


def _gain_and_noise(step: Step, inputs: int) -> tuple[float, float]:
    """Bounds on an affine step's norm, and on the error of its product with a vector of length 1."""
    if not isinstance(step, Weighted):
        return 1.0, len(step.sources) * UNIT

    def schur(weight: Array) -> float:
        sizes = replace(step, weight=weight)
        rows, columns = sizes.push((), np.ones((1, inputs))), sizes.pull((), np.ones((1, step.size)))[0]
        return math.sqrt(rows.max()) * math.sqrt(columns.max()) * UP + _FLOOR

    gain = schur(abs(step.weight))
    terms = 2 if isinstance(step, Selection) else step.weight[0].size
    noise = (terms + 2) * UNIT * gain + (0.0 if step.rounding is None else schur(step.rounding))
    if isinstance(step, Dense | Convolution):
        matrix = step.weight.reshape(len(step.weight), -1)
        matrix = matrix / (peak := np.abs(matrix).max() + _FLOOR)
        gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
        # The 8-norm of the singular values is above the largest. A convolution reads each input `overlap` times.
        copies = step.window.overlap if isinstance(step, Convolution) else 1
        gain = min(gain, 1.01 * peak * _length(gram @ gram) ** 0.25 * math.sqrt(copies))
    return gain + noise, noise


def _through_affine(step: Step, sizes: Step, gain: float, noise: float, given: list[_Tensor]) -> _Tensor:
    centre = step(*(each.centre[None] for each in given))[0]
    doubt = sum(gain * each.doubt + noise * _length(each.centre) for each in given) + UNIT * _length(centre)
    error = sum(gain * each.error + noise * _length(each.generators) for each in given)
    box = sizes.push((), *(each.box[None] for each in given))[0] * UP + _FLOOR
    generators = step.push((), *(each.generators for each in given))
    return _Tensor(centre, doubt * UP + _FLOOR, generators, error * UP + _FLOOR, box)


def _through_gate(
    waiting: dict[int, _Tensor], tensor: int, gate: Gate, given: _Tensor, roots: Array, ball: float, from_centre: bool
) -> dict[int, _Tensor]:
    span = span_of(gate)
    moves = np.fmin(run_moves(given.generators, span) + given.error + _FLOOR, run_lengths(given.box, span))
    roots = roots.repeat(span)
    allowed = sector(gate, given.centre, given.doubt, ball * moves * UP, from_centre=from_centre)
    steepest, share = float(allowed.steepest.max()), 16 * (span + 8) * UNIT
    centre, taken = gate(given.centre[None])[0], np.flatnonzero(roots)
    gain = steepest if isinstance(gate, LayerNorm) else max(map(abs, gate.activation.slopes))
    doubt = gain * (given.doubt + share * _length(given.centre)) + share * _length(centre)
    # What no multiplier answers for is an error like any other.
    error = steepest * (given.error + share * _length(given.generators)) + _length((allowed.reach * moves)[roots == 0])
    made = _Tensor(centre, doubt * UP, allowed.linear(given.generators), error * UP, allowed.steepest * moves * UP)
    live = waiting | {tensor: made}
    if not len(taken):
        return live
    factor = _room_left(given.generators[:, taken] / roots[taken])
    for each, old in live.items():
        solved, added = solve_triangular(factor, old.generators, lower=True), np.zeros((len(taken), len(old.centre)))
        if each == tensor:
            added[np.arange(len(taken)), taken] = (allowed.reach * roots)[taken] * UP
        error = old.error + (len(factor) + 2) ** 1.5 * UNIT * _length(solved)
        live[each] = replace(old, generators=np.vstack([solved, added]), error=error * UP)
    return live


def _room_left(scaled: Array) -> Array:
    """A lower triangular F with F F' + scaled scaled' below the identity in exact arithmetic, or `LinAlgError`."""
    count, width = scaled.shape
    slack = 2 * (count + 2) * (count + width + 4) * UNIT
    return _factor((1 - slack) * np.eye(count) - scaled @ scaled.T, lower=True)


def _factor(matrix: Array, *, lower: bool) -> Array:
    factor: Array = cholesky(matrix, lower=lower)
    if not np.isfinite(factor.diagonal()).all():
        raise LinAlgError
    return factor


def _compressed(live: dict[int, _Tensor]) -> dict[int, _Tensor]:
    """With no more generators than neurons. The errors are taken into them, so that they do not grow with depth."""
    sizes = [len(each.centre) for each in live.values()]
    count, width = len(next(iter(live.values())).generators), sum(sizes)
    if count <= width:
        return live
    stacked = np.hstack([each.generators for each in live.values()])
    gram, errors = stacked.T @ stacked * (1 + 2 * _ABSORBING), sum(each.error * each.error for each in live.values())
    raised = (gram.diagonal() + 2 * errors / _ABSORBING) * (1 + 2 * (width + 2) * (width + count + 4) * UNIT)
    np.fill_diagonal(gram, raised + _FLOOR**2)
    parts = np.split(_factor(gram, lower=False), np.cumsum(sizes[:-1]), axis=1)
    return {
        each: replace(old, generators=part, error=0.0) for (each, old), part in zip(live.items(), parts, strict=True)
    }
