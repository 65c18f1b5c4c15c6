"""The sweep over a graph, which is the proof: whatever chooses the multipliers, the bound that comes out is valid.

S bounds the moves of the stacked tensors at each frequency. Linear steps T give T S T'. A gate on the rows z gives

    S + S[:, z] (E - S[z, z])^-1 S[z, :],  then the rows and columns z times m,  then r^2 E added to S[z, z].

After each, the diagonal is raised by more than the rounding error, so S stays above its value in exact arithmetic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import get_blas_funcs

from seatrial.core.progress import track
from seatrial.models.lipschitz.graph.frequencies import Transfer, adjoint, diagonals, in_blocks, top_eigenvalue
from seatrial.models.lipschitz.graph.plan import Gate, Kernel, Plan
from seatrial.models.lipschitz.network.layers import Certificate
from seatrial.models.lipschitz.network.steps import Array

# Four times the unit roundoff, so that each allowance is four times what `verify` asks for.
_UNIT = 2.0**-51
# Floors that keep underflow far below the allowances.
_LEAST_MOVE, _LEAST_MULTIPLIER = 2.0**-448, 2.0**-400


@dataclass(frozen=True, slots=True, eq=False)
class Arrival:
    """What reaches a gate."""

    index: int
    gate: Gate
    gram: Array
    """Gamma = S[z, z] at each frequency."""
    variances: Array
    """By channel: no neuron moves more than the root of this times the input's move."""

    def top(self, multipliers: Array | None = None) -> float:
        """An estimate of Gamma's largest eigenvalue, in units of `multipliers`."""
        return top_eigenvalue(self.gram, None if multipliers is None else multipliers**-0.5)


Chooser = Callable[[Arrival], Array]
"""Proposes the diagonal of E. It is raised if it does not exceed Gamma."""
Narrower = Callable[[Gate, Array], Gate]
"""Given a gate and its `variances`, gives it `within` the slopes that can occur."""


@dataclass(frozen=True, slots=True, eq=False)
class GraphSweep:
    certificate: Certificate
    so_far: dict[int, float]
    """If asked for: the bound up to each gate's input, as estimated."""
    output: Array | None
    """For an output of one position: a matrix above J J' for every secant Jacobian J."""


def sweep(plan: Plan, choose: Chooser, *, narrow: Narrower | None = None, profile: bool = False) -> GraphSweep:
    """With `narrow`, the bound holds where those slopes do, and `verify` does not accept its certificate."""
    kept: list[Array] = []
    state, so_far = None, {}
    with np.errstate(all="ignore"):
        for work in track(plan.rounds, "Bounding layers"):
            transfer = Transfer(plan, work)
            state = transfer.forward(state, _allowance(transfer))
            if not np.isfinite(diagonals(state)).all():
                return GraphSweep(Certificate(math.inf, (), ()), {}, None)
            if gate := work.gate:
                gram = state[:, : len(gate.low), : len(gate.low)]
                variances = transfer.coarse.shares @ diagonals(gram).real * (1 + (len(gram) + 4) * _UNIT)
                arrival = Arrival(len(kept), narrow(gate, variances) if narrow else gate, gram, variances)
                if profile:
                    so_far[gate.source] = math.sqrt(arrival.top())
                kept.append(_pass(state, arrival.gate, choose(arrival)))
        assert state is not None
        wanted = np.full(state.shape[1], top_eigenvalue(state) * (1 + 3 * _slack(state)))
        bound = math.nextafter(math.sqrt(_factors(state, wanted, _slack(state))[1][0]), math.inf)
    certificate = Certificate(bound, tuple(kept), (0,) * len(kept), schedule=plan.schedule)
    return GraphSweep(certificate, so_far, state[0].real if len(plan.graph.steps[-1].shape) == 1 else None)


def _allowance(transfer: Transfer) -> Callable[[Array, Array], Array]:
    """Entry (i, j) of T S T' errs by at most share v_i v_j, where v is |T| times the root of S's diagonal."""
    share, sizes = (2 * transfer.aliases + 20) * _UNIT, {}
    for operation in transfer.work.operations:
        kernel, terms = operation.kind, len(operation.sources)
        if isinstance(kernel, Kernel):
            terms = sum(kernel.weights.shape[2:])
            size = np.abs(kernel.weights).sum(axis=3, dtype=np.float64)
            if kernel.rounding is not None:
                size += kernel.rounding.sum(axis=3) / ((terms + 20) * _UNIT / 2)
            sizes[operation.tensor] = size[None]
        share += 10 * (terms + 20) * _UNIT

    def floored(made: Array, source: Array) -> Array:
        return made + _LEAST_MOVE * (1 + source.max(axis=1, keepdims=True))

    def mend(before: Array, after: Array) -> Array:
        moves = transfer.apply(sizes, np.sqrt(diagonals(before).real)[..., None], floored)[..., 0]
        after = (after + adjoint(after)) / 2
        diagonals(after)[:] += share * after.shape[1] * moves**2 + _LEAST_MOVE**2
        return after

    return mend


def _slack(state: Array) -> float:
    return 16 * (state.shape[1] + 2) ** 2 * _UNIT


def _factors(gram: Array, wanted: Array, slack: float) -> tuple[list[Array], Array]:
    """The Cholesky factors of (1 - slack) E - Gamma, and the E, raised if need be, at which they all exist."""
    multipliers = np.maximum(np.nan_to_num(wanted, nan=0.0, posinf=np.inf), _LEAST_MULTIPLIER)

    def factored(block: slice) -> Array:
        part = -gram[block]
        diagonals(part)[:] += multipliers * (1 - slack)
        # Some LAPACKs let NaN through.
        if not np.isfinite(diagonals(factors := np.linalg.cholesky(part))).all():
            raise np.linalg.LinAlgError
        return factors

    # A near miss is rounding. Anything more is a poor estimate, and a nearly singular factor would loosen the bound.
    for growth in (4 * slack, 1e-6, 1e-3, 0.02, *[0.2] * 5, *[3.0] * 1100):
        if not np.isfinite(multipliers).all():
            break
        try:
            return [each for part in in_blocks(factored, *gram.shape[:2]) for each in part], multipliers
        except np.linalg.LinAlgError:
            multipliers = multipliers * (1 + growth)
    return [], np.full(len(wanted), np.inf)


def _pass(state: Array, gate: Gate, wanted: Array) -> Array:
    """Take the gate in place, and give the multipliers that were used."""
    z, slack, middle = slice(len(wanted)), _slack(state), gate.middle
    factors, multipliers = _factors(state[:, z, z], wanted, slack)
    if not factors:
        state[:] = np.inf
        return multipliers
    solve = get_blas_funcs("trsm", (state,))
    # A pool's own rows are replaced whole.
    rest = slice(0 if middle.any() else z.stop, None)

    def update(block: slice) -> None:
        part = state[block]
        if part[:, rest].size:
            pairs = zip(factors[block], part[:, z, rest], strict=True)
            solved = np.array([solve(1.0, factor.T, rows.T, side=1).T for factor, rows in pairs])
            added = adjoint(solved) @ solved
            part[:, rest, rest] += (added + adjoint(added)) / 2
        scale = np.concatenate([middle, np.ones(state.shape[1] - z.stop)])
        part *= scale[:, None] * scale
        diagonals(part)[:, z] += gate.reach**2 * multipliers
        diagonals(part)[:] = diagonals(part).real * (1 + slack) + _LEAST_MOVE**2

    list(in_blocks(update, *state.shape[:2]))
    return multipliers
