"""The search for a graph's multipliers: a first choice from the norms, then refinement on an affordable torus."""

import math
from dataclasses import replace

import numpy as np

from seatrial.core.checks import require_within
from seatrial.models.lipschitz.graph.frequencies import Transfer
from seatrial.models.lipschitz.graph.norms import Product
from seatrial.models.lipschitz.graph.plan import Kernel, Plan
from seatrial.models.lipschitz.graph.refine import Objective, refine
from seatrial.models.lipschitz.graph.sweep import Arrival, Chooser, GraphSweep, sweep
from seatrial.models.lipschitz.network.steps import Array
from seatrial.models.lipschitz.refine import MOST_EVALUATIONS

MAX_STATE_BYTES = 12 << 30
_LEAST_BUDGET, _BUDGET_IN_SWEEPS, _MOST_BUDGET = 1e12, 2, 4e13
_EVALUATIONS_WANTED, _FEWEST_EVALUATIONS = 30, 4
_SINGLE_PRECISION_FROM, _REMEMBERED_BYTES, _MOST_TAPE_BYTES = 2e9, 1 << 29, 2 << 30
_LEAST_HEADROOM, _MOST_HEADROOM = 0.02, 100.0


def _matrix_entries(plan: Plan) -> list[tuple[float, float]]:
    """For each round, how many real numbers stand for one entry of a matrix, before and after."""
    return [(math.prod(plan.grid(work.spacings[0])), math.prod(plan.grid(work.spacings[1]))) for work in plan.rounds]


def _state_bytes(plan: Plan) -> int:
    sizes = zip(_matrix_entries(plan), (work.widths for work in plan.rounds), strict=True)
    return int(max(8 * (fine * before**2 + 2 * coarse * after**2) for (fine, coarse), (before, after) in sizes))


def is_affordable(plan: Plan) -> bool:
    return _state_bytes(plan) <= MAX_STATE_BYTES


def require_affordable(plan: Plan) -> None:
    remedy = "Export it for a smaller input."
    require_within(_state_bytes(plan), MAX_STATE_BYTES, where="the network", unit="bytes of matrices", remedy=remedy)


def evaluation_cost(plan: Plan) -> float:
    """In floating-point operations, with what the calls and the passes over memory take in the time of those."""
    cost = 0.0
    for number, (work, (fine, coarse)) in enumerate(zip(plan.rounds, _matrix_entries(plan), strict=True)):
        before, after = work.widths
        kernels = sum(each.kind.weights[..., 0].size for each in work.operations if isinstance(each.kind, Kernel))
        linear = (4 + 4 * (fine > 4)) * fine * (kernels * (before + after) + 50 * (before + after) ** 2)
        gated = len(work.gate.low) if work.gate else 0
        cost += linear * bool(number) + (4 + 4 * (coarse > 4)) * coarse * after**2 * (gated + 100) + 1e7
    return cost + 20 * _matrix_entries(plan)[-1][1] * plan.rounds[-1].widths[1] ** 3


def _tape_entries(plan: Plan) -> float:
    pairs = zip(plan.rounds, _matrix_entries(plan), strict=True)
    return sum(coarse * work.widths[1] * len(work.gate.low) for work, (_, coarse) in pairs if work.gate)


def first_choice(plan: Plan, product: Product) -> Chooser:
    """E = e D. D balances what reaches a channel against what it passes on, and e leaves room for what goes round.

    If every step were a number, a gate that carries the share p of the product would take e = Gamma max|slope| / (p r).
    """
    shares, influences = product.shares(), _influences(plan)

    def choose(arrival: Arrival) -> Array:
        gate = arrival.gate
        balance = np.sqrt(_lifted(arrival.variances) / _lifted(influences[arrival.index]))
        best = np.maximum(gate.high, -gate.low).max() / (shares[abs(gate.tensor)] * gate.reach.max() + 1e-300)
        return balance * arrival.top(balance) * np.clip(best, 1 + _LEAST_HEADROOM, _MOST_HEADROOM)

    return choose


def _lifted(values: Array) -> Array:
    values = np.nan_to_num(values / (values.max() or 1.0))
    return values + 1e-6


def _influences(plan: Plan) -> list[Array]:
    """For each gate and channel, the mean square of its effect on the output, as if all weights had random signs."""
    channels, influences = [shape[0] for shape in plan.graph.shapes], []
    point = replace(plan, torus=plan.period)
    stack = np.ones((1, plan.rounds[-1].widths[1], 1))
    with np.errstate(all="ignore"):
        for work in reversed(plan.rounds):
            if gate := work.gate:
                influences.append(stack[0, : len(gate.low), 0].copy())
                stack[0, : len(gate.low), 0] *= (gate.low**2 + gate.high**2) / 2
            kernels = {each.tensor: each.kind for each in work.operations if isinstance(each.kind, Kernel)}
            squares = {key: np.einsum("goit,goit->gio", *[each.weights] * 2)[None] for key, each in kernels.items()}
            stack = Transfer(point, work).apply_adjoint(squares, stack, channels)
            stack = stack / (stack.max() or 1.0)
    return influences[::-1]


def search(
    plan: Plan, product: Product, evaluations: int | None, *, profile: bool = False
) -> tuple[GraphSweep, int, bool]:
    """The sweep, the evaluations that refinement took, and whether it stopped before its budget ran out."""
    choose = first_choice(plan, product)
    coarse, affordable = _affordable(plan)
    budget = affordable if evaluations is None else evaluations
    if not (plan.gates and budget):
        return sweep(plan, choose, profile=profile), 0, not plan.gates
    first_point: list[tuple[Array, float]] = []

    def first(arrival: Arrival) -> Array:
        multipliers = choose(arrival)
        first_point.append((multipliers, 1 / arrival.top(multipliers) - 1))
        return multipliers

    start = sweep(coarse, first, profile=profile and coarse is plan)
    if not math.isfinite(start.certificate.bound):
        return start, 0, True
    precision = np.float32 if evaluation_cost(coarse) > _SINGLE_PRECISION_FROM else np.float64
    with np.errstate(all="ignore"):
        remember = 16 * _tape_entries(coarse) < _REMEMBERED_BYTES
        objective = Objective(coarse, first_point, precision, remember=remember)
    refine(objective, budget)
    if (best := objective.best) is not None:

        def choose(arrival: Arrival) -> Array:
            return objective.multipliers(*best, arrival.index, arrival.gram)[0]

        if coarse is not plan:
            choose = _with_the_same_headroom(coarse, choose)
    found = sweep(plan, choose, profile=profile)
    if coarse is plan and start.certificate.bound < found.certificate.bound:
        found = start
    return found, objective.evaluations, objective.evaluations < budget


def _affordable(plan: Plan) -> tuple[Plan, int]:
    """The plan to refine on, and its evaluations. Multipliers by channel change little with the size of the torus."""
    budget = min(max(_LEAST_BUDGET, _BUDGET_IN_SWEEPS * evaluation_cost(plan)), _MOST_BUDGET)
    while evaluation_cost(plan) * _EVALUATIONS_WANTED > budget or 4 * _tape_entries(plan) > _MOST_TAPE_BYTES:
        counts = np.floor_divide(plan.torus, plan.period)
        smaller = tuple((np.where(counts > 2, np.maximum(2, counts * 3 // 4), counts) * plan.period).tolist())
        if smaller == plan.torus:
            break
        plan = replace(plan, torus=smaller)
    evaluations = min(MOST_EVALUATIONS, int(budget / evaluation_cost(plan)))
    return plan, evaluations if evaluations >= _FEWEST_EVALUATIONS else 0


def _with_the_same_headroom(coarse: Plan, choose: Chooser) -> Chooser:
    """Frequencies that refinement did not see may be larger, so each E is scaled to stay as far above Gamma."""
    noted: list[tuple[Array, float]] = []

    def noting(arrival: Arrival) -> Array:
        multipliers = choose(arrival)
        noted.append((multipliers, min(arrival.top(multipliers), 1 - 1e-4)))
        return multipliers

    sweep(coarse, noting)

    def scaled(arrival: Arrival) -> Array:
        # The smaller sweep stops early if it overflows.
        multipliers, top = noted[arrival.index] if arrival.index < len(noted) else (_lifted(arrival.variances), 0.5)
        return multipliers * arrival.top(multipliers) / top

    return scaled
