"""Loss curves: their mean over seeds, and where they reach a goal."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from seatrial.commands.foam.sweep import Trial

Point = tuple[float, float, float]
"""Steps, seconds and loss."""


def mean_curve(trial: Trial) -> list[Point]:
    """Over the seeds at the best rate, and empty if one diverged. Times are medians, which one stall cannot move."""
    if not math.isfinite(trial.loss):
        return []
    moments = zip(*(run.curve for run in trial.best), strict=True)
    return [(at[0][0], median(point[1] for point in at), fmean(point[2] for point in at)) for at in moments]


def reaching(curve: Sequence[Point], goal: float) -> tuple[float, float] | None:
    """The steps and seconds at which the loss first falls to `goal`, on a line between evaluations.

    >>> reaching([(10, 1.0, 3.0), (20, 2.0, 2.0)], 2.5), reaching([(10, 1.0, 3.0)], 2.5)
    ((15.0, 1.5), None)
    """
    if not curve or not math.isfinite(goal):
        return None
    if curve[0][2] <= goal:
        return curve[0][:2]
    for before, after in pairwise(curve):
        if after[2] <= goal:
            share = (before[2] - goal) / (before[2] - after[2]) if math.isfinite(before[2]) else 1.0
            return before[0] + share * (after[0] - before[0]), before[1] + share * (after[1] - before[1])
    return None


def winning_rates(trial: Trial, goal: float) -> list[float]:
    """The unbroken stretch of the grid, around the best rate, whose runs end below `goal`."""
    stretch: list[float] = []
    for run in trial.grid:
        if run.loss < goal:
            stretch.append(run.rate)
        elif run.rate < trial.rate:
            stretch = []
        else:
            break
    return stretch if trial.rate in stretch else []
