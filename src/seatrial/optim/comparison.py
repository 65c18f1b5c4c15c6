"""What `compare_optimizers` returns: each optimizer's runs and loss curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from seatrial.core.result import Reportable, Result

FOAM, ADAMW, MUON = "FOAM", "AdamW", "Muon"
Point = tuple[float, float, float]
"""Steps, seconds and loss."""


@dataclass(frozen=True, slots=True)
class Run:
    rate: float
    seed: int
    loss: float
    """On the test windows, at the end. Infinite if the run diverged."""
    choosing_loss: float
    """The same on the tuning windows, which choose the learning rate."""
    curve: list[tuple[int, float, float]]
    """Steps, seconds and loss on the test windows."""
    seconds: float
    state_bytes: int


@dataclass(frozen=True, slots=True)
class Trial:
    """One optimizer's runs."""

    grid: list[Run]
    """One for each rate, ascending, on the first seed."""
    best: list[Run]
    """One for each seed, at the chosen rate."""

    @property
    def rate(self) -> float:
        return self.best[0].rate

    @property
    def loss(self) -> float:
        return fmean(run.loss for run in self.best)

    @property
    def is_tuned(self) -> bool:
        """Whether a lower and a higher rate both did worse."""
        return self.grid[0].rate < self.rate < self.grid[-1].rate


@dataclass(frozen=True, slots=True, repr=False)
class Comparison(Reportable):
    """Optimizers that trained the same model on the same batches, each at several learning rates."""

    trials: dict[str, Trial]
    """By optimizer: its chosen `rate`, its mean held-out `loss` there, and all its runs."""
    steps: int
    """The length of each run."""
    untrained_loss: float
    """The held-out loss before the first step."""
    unit: str = "nats/byte"
    """The unit of the losses."""
    has_given_rates: bool = False
    """Whether the caller chose the learning rates, so that no others were tried."""
    has_given_model: bool = False
    """Whether the model was the caller's, and not the small GPT."""
    weight_decay: float = 0.0
    """That of every optimizer."""
    max_block: int | None = None
    """FOAM's setting of that name."""

    def report(self) -> Result:
        """Whether FOAM beat AdamW fairly and beyond noise, with every run and curve."""
        from seatrial.optim.report import report

        return report(self)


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
