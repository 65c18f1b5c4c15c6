"""LipSDP itself for a small network, by a primal-dual interior-point method. It only proposes; a sweep proves.

Each neuron is measured in units of the root of its starting multiplier, and the output in units of the starting bound.
A neuron with value z, input x and slopes m ± r contributes the form A = ((z - m x) / r)^2 - x^2, which is never
positive on the network. With A_0 = |input|^2 and C = |output|^2, the program is

    minimise y_0 subject to S = sum_i y_i A_i - C being positive semidefinite.

Every A_i is a signed sum of squares, so Newton's system is an entrywise product of two small matrices.
"""

import math
from itertools import accumulate, pairwise

import numpy as np
from scipy.linalg import lapack

from seatrial.core.arrays import FloatArray
from seatrial.models.lipschitz.network.layers import Certificate
from seatrial.models.lipschitz.sweep import Chain, Chooser

# With more neurons, quasi-Newton refinement is quicker.
_MOST_NEURONS = 80
_MOST_STEPS, _GAP = 25, 1e-4


class _Program:
    def __init__(self, chain: Chain, start: Certificate):
        mantissa, exponent = math.frexp(start.bound)
        roots = [np.ones(1), *map(np.sqrt, start.multipliers), np.array([mantissa])]
        powers = [0, *start.exponents, exponent]
        maps = [
            np.ldexp(weight * roots[k] / roots[k + 1][:, None], chain.exponents[k] + powers[k] - powers[k + 1])
            for k, weight in enumerate(chain.weights)
        ]
        if maps[0].shape[1] > len(maps[0]):
            maps[0] = np.linalg.qr(maps[0].T).R.T
        parts = [slice(*ends) for ends in pairwise([0, *accumulate(each.shape[1] for each in maps)])]
        inputs, size = parts[0].stop, parts[-1].stop
        self.parts = [slice(part.start - inputs + 1, part.stop - inputs + 1) for part in parts[1:]]
        values, entering = np.eye(size), np.zeros((size, size))
        for (before, part), weight, slopes in zip(pairwise(parts), maps, chain.slopes, strict=False):
            entering[part, before] = weight
            values[part] = (values[part] - slopes.middle * entering[part]) / slopes.reach
        self._squared = np.concatenate([values, entering[inputs:]])
        """The linear forms that are squared: one for each input, and two for each neuron."""
        self._inputs, self._size = inputs, size
        self.output = np.zeros((size, size))
        self.output[parts[-1], parts[-1]] = maps[-1].T @ maps[-1]

    def _by_variable(self, by_square: FloatArray) -> FloatArray:
        sums = by_square[self._inputs - 1 : self._size].copy()
        sums[0] = by_square[: self._inputs].sum(axis=0)
        sums[1:] -= by_square[self._size :]
        return sums

    def combine(self, point: FloatArray) -> FloatArray:
        """sum_i point_i A_i."""
        signed = np.concatenate([point[:1].repeat(self._inputs), point[1:], -point[1:]])
        return (self._squared.T * signed) @ self._squared

    def traces(self, matrix: FloatArray) -> FloatArray:
        """tr(A_i matrix) for each i."""
        return self._by_variable(np.einsum("ij,ij->i", self._squared @ matrix, self._squared))

    def newton(self, left: FloatArray, right: FloatArray) -> FloatArray:
        """tr(A_i left A_j right) for each i and j."""
        rows = self._squared
        return self._by_variable(self._by_variable((rows @ left @ rows.T) * (rows @ right @ rows.T)).T)


def optimal_multipliers(chain: Chain, start: Certificate, budget: int) -> tuple[Chooser | None, int]:
    """Multipliers whose bound is within 0.005% of LipSDP's, and the steps that it took.

    `None` if the network is too large or the budget too small to try, or if rounding ends the search first.
    """
    if sum(map(len, start.multipliers)) > _MOST_NEURONS or budget <= _MOST_STEPS or not 0 < start.bound < math.inf:
        return None, 0
    with np.errstate(all="ignore"):
        program = _Program(chain, start)
        point, steps = _solve(program)
    if point is None:
        return None, steps
    chosen = [each * point[0] / point[part] for each, part in zip(start.multipliers, program.parts, strict=True)]
    return lambda k, _, exponent: np.ldexp(chosen[k], 2 * (start.exponents[k] - exponent)), steps


def _solve(program: _Program) -> tuple[FloatArray | None, int]:
    """The steps are those of Helmberg, Rendl, Vanderbei and Wolkowicz (1996), with Mehrotra's corrector."""
    cost = np.eye(1, program.parts[-1].stop)[0]
    # All ones is the starting certificate, on the boundary. This is inside.
    point = 1.5 + cost / 2
    slack, dual = program.combine(point) - program.output, None
    identity, infeasible, steps = np.eye(len(slack)), 1.0, 0
    while steps < _MOST_STEPS:
        steps += 1
        factor, failed = lapack.dpotrf(slack)
        if failed:
            break
        half = lapack.dtrtri(factor)[0]
        inverse = half @ half.T
        if dual is None:
            dual = inverse / program.traces(inverse)[0]
        gap = np.vdot(dual, slack)
        if gap < _GAP * point[0] and infeasible < _GAP:
            return point if (point > 0).all() else None, steps
        system, failed = lapack.dpotrf(program.newton(dual, inverse))
        if failed:
            break
        aim, wanted = np.zeros_like(identity), -cost
        for correcting in (False, True):
            move = lapack.dpotrs(system, wanted)[0]
            slack_move = program.combine(move)
            dual_move = aim - dual @ slack_move @ inverse
            dual_move = (dual_move + dual_move.T) / 2 - dual
            step, dual_step = _reach(slack, slack_move), _reach(dual, dual_move)
            if not correcting:
                left = np.vdot(dual + dual_step * dual_move, slack + step * slack_move) / gap
                aim = (identity * (left**2 * gap / len(slack)) - dual_move @ slack_move) @ inverse
                wanted = program.traces(aim) - cost
        step, dual_step = 0.95 * step, 0.95 * dual_step
        point, slack, dual = point + step * move, slack + step * slack_move, dual + dual_step * dual_move
        infeasible *= 1 - dual_step
    return None, steps


def _reach(matrix: FloatArray, move: FloatArray) -> float:
    """A long step, up to 1, after which the matrix is still positive definite. Trials cost less than eigenvalues."""
    for step in (1.0, 0.9, 0.75, 0.6, 0.45, 0.3, 0.15, 0.05, 0.01, 1e-3):
        if not lapack.dpotrf((matrix + step * move).T, clean=0, overwrite_a=1)[1]:
            return step
    return 0.0
