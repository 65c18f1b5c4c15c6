"""The whole method on tables in memory: approximate, bound, polish; with the quotas, and then without."""

from functools import reduce

import numpy as np

from seatrial.core.progress import track
from seatrial.data.fair_centers.bound import Relaxation
from seatrial.data.fair_centers.pivots import approximate, spread_pivots
from seatrial.data.fair_centers.polish import polish
from seatrial.data.fair_centers.problem import TIE, Problem, Solution, reconciled


def solve(problem: Problem, starts: int, effort: float, rng: np.random.Generator) -> tuple[Solution, Solution]:
    """The fair solution and the unconstrained one."""
    firsts = rng.choice(len(problem.clients), min(starts, len(problem.clients)), replace=False)
    spreads = [spread_pivots(problem, int(first)) for first in firsts]
    members, columns = spreads[0].rows, spreads[0].suppliers.ravel()
    fair = reduce(Solution.with_best_of, (approximate(problem, pivots) for pivots in spreads))
    tasks = [(problem, fair)]
    if problem.quotas.binding:
        lifted = problem.unconstrained()
        free = reduce(Solution.with_best_of, (approximate(lifted, pivots.unconstrained()) for pivots in spreads))
        tasks.append((lifted, free))
    solutions: list[Solution] = []
    for task, solution in track(tasks, "Bounding and polishing"):
        for earlier in solutions:
            solution = solution.with_best_of(Solution(earlier.centers, earlier.radius, 0))
        if effort and not solution.optimal:
            relaxation = Relaxation(task, solution.centers, members, columns, effort, rng)
            solution = relaxation.tighten(solution)
            solution = polish(task, solution, relaxation.members, relaxation.scores, effort, rng)
            if not solution.optimal and relaxation.refutes(just_below := solution.radius * (1 - TIE)):
                solution = Solution(solution.centers, solution.radius, just_below)
            members, columns = relaxation.members, relaxation.columns
        solutions.append(solution)
    return reconciled(solutions[0], solutions[-1], problem.quotas.met_by(problem.types[solutions[-1].centers]))
